"""An algorithm's `ModelRunner`: rollouts go out to bins on all ranks, and each token's result comes back to its group."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal

import numpy as np
from torch import Tensor

from megatron_rl.algorithms.auxiliary import Outputs, ResponseLoss
from megatron_rl.rollout import Group
from megatron_rl.runtime.passes import compute_outputs
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.training.auxiliary import SecondModel
from megatron_rl.training.batches import Batch, make_batches, return_to_groups
from megatron_rl.training.reference import Reference
from megatron_rl.training.settings import Settings


class MegatronModelRunner:
    def __init__(
        self,
        settings: Settings,
        ranks: Ranks,
        policy: list[Any],
        reference: Reference | None,
        second: SecondModel | None,
    ) -> None:
        self._settings, self._ranks, self._second = settings, ranks, second
        self._policy, self._reference = policy, reference
        self.iteration = 0

    def run(self, model: Literal["reward_model", "reference", "policy"], groups: list[Group]) -> Outputs:
        batches, plain = self._batches(groups), self._settings.head.plain()
        if model == "reward_model" and self._second is not None:
            outputs = [compute_outputs(self._second.model, batch.bins, self._second.head) for batch in batches]
        elif model == "reference" and self._reference is not None:
            outputs = self._reference.logprobs(batches, plain)
        elif model == "policy":
            outputs = [compute_outputs(self._policy, batch.bins, plain) for batch in batches]
        else:
            raise RuntimeError(f"the algorithm runs the {model} without asking for one")
        return self._by_group(groups, batches, outputs)

    def train(self, groups: list[Group], loss: ResponseLoss) -> tuple[Outputs, dict[str, float]]:
        """With no rollouts there is no step: Adam's momentum would move the weights."""
        assert self._second is not None and self._second.spec.optimisation is not None
        rate = self._second.spec.optimisation.rate(self.iteration, self._settings.schedule.iterations)
        if not (batches := self._batches(groups)):
            return self._by_group(groups, [], []), {}
        outputs, losses, norms = zip(*(self._second.step(batch, loss, rate) for batch in batches), strict=True)
        everyone = self._ranks.gather((sum(losses) * self._ranks.reports_loss, fmean(norms)))
        mean = math.fsum(total for total, _ in everyone) / sum(batch.totals.responses for batch in batches)
        if not math.isfinite(mean):
            raise RuntimeError(f"the reward model's loss is {mean}, so its weights are damaged or diverged")
        report = {"loss": mean, "grad_norm": max(norm for _, norm in everyone), "lr": rate}
        return self._by_group(groups, batches, outputs), report

    def gather[T](self, values: Sequence[T]) -> list[T]:
        return [value for part in self._ranks.gather(values) for value in part]

    def _batches(self, groups: list[Group]) -> list[Batch]:
        """Every pass packs alike, so that two models with equal weights give log-ratios of exactly 0."""
        size = self._second.spec.batch_size if self._second else None
        return make_batches(groups, self._settings, self._ranks, lambda count: _starts(count, size or count))

    def _by_group(self, groups: list[Group], batches: list[Batch], outputs: Sequence[list[Tensor]]) -> Outputs:
        results = return_to_groups(batches, outputs, self._ranks)
        return [
            [
                results.get((group.index, member), np.empty(0)).astype(np.float64)
                for member in range(len(group.rollouts))
            ]
            for group in groups
        ]


def _starts(count: int, size: int) -> list[int]:
    return list(range(0, count, max(size, 1)))
