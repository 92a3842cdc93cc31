"""The `ModelRunner`: rollouts go out to bins on all ranks, and each token's result comes back to its group."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from megatron_rl.algorithms.auxiliary import Outputs, ResponseLoss
from megatron_rl.models.head import LogProbHead
from megatron_rl.rollout import Group
from megatron_rl.runtime.passes import compute_outputs
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.training.auxiliary import LoadedModel
from megatron_rl.training.batches import Batch, Batching, make_batches, return_to_groups
from megatron_rl.training.reference import Reference


class MegatronModelRunner:
    def __init__(
        self,
        batching: Batching,
        head: LogProbHead,
        iterations: int,
        ranks: Ranks,
        policy: list[MegatronModule],
        reference: Reference | None,
        auxiliary: Mapping[str, LoadedModel],
    ) -> None:
        self._batching, self._head, self._iterations, self._ranks = batching, head, iterations, ranks
        self._policy, self._reference, self._auxiliary = policy, reference, auxiliary
        self.iteration = 0

    def run(self, model: str, groups: list[Group]) -> Outputs:
        # Every such pass packs alike, so that two models with equal weights give log-ratios of exactly 0.
        sizes = [each.spec.batch_size for each in self._auxiliary.values() if each.spec.batch_size]
        batches, plain = self._batches(groups, min(sizes, default=None)), self._head.plain()
        if (auxiliary := self._auxiliary.get(model)) is not None:
            outputs = [compute_outputs(auxiliary.chunks, batch.bins, auxiliary.head) for batch in batches]
        elif model == "reference" and self._reference is not None:
            outputs = self._reference.logprobs(batches, plain)
        elif model == "policy":
            outputs = [compute_outputs(self._policy, batch.bins, plain) for batch in batches]
        else:
            raise RuntimeError(f"the algorithm runs the {model} without asking for one")
        return self._by_group(groups, batches, outputs)

    def train(
        self, groups: list[Group], loss: ResponseLoss, model: str = "reward_model"
    ) -> tuple[Outputs, dict[str, float]]:
        """With no rollouts there is no step: Adam's momentum would move the weights."""
        trained = self._auxiliary.get(model)
        if trained is None or trained.spec.optimisation is None:
            raise RuntimeError(f"the algorithm trains the {model} without asking for one that has an optimizer")
        lr = trained.spec.optimisation.rate(self.iteration, self._iterations)
        if not (batches := self._batches(groups, trained.spec.batch_size)):
            return self._by_group(groups, [], []), {}
        outputs, losses, norms = zip(*(trained.step(batch, loss, lr) for batch in batches), strict=True)
        everyone = self._ranks.gather((sum(losses) if self._ranks.reports_loss else 0.0, fmean(norms)))
        mean = math.fsum(total for total, _ in everyone) / sum(batch.totals.responses for batch in batches)
        if not math.isfinite(mean):
            raise RuntimeError(f"the loss of {model} is {mean}, so its weights are damaged or diverged")
        report = {"loss": mean, "grad_norm": max(norm for _, norm in everyone), "lr": lr}
        return self._by_group(groups, batches, outputs), report

    def gather[T](self, values: Sequence[T]) -> list[T]:
        return self._ranks.concatenate(values)

    def _batches(self, groups: list[Group], size: int | None) -> list[Batch]:
        return make_batches(
            groups, self._batching, self._ranks, lambda count: list(range(0, count, size or count or 1))
        )

    def _by_group(self, groups: list[Group], batches: list[Batch], outputs: Sequence[list[Tensor]]) -> Outputs:
        results = return_to_groups(batches, outputs, self._ranks)
        return [
            [
                results.get((group.index, member), np.empty(0)).astype(np.float64)
                for member in range(len(group.rollouts))
            ]
            for group in groups
        ]
