"""An algorithm's auxiliary models, each with its own optimizer and checkpoint, and the runner of all its models."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import MegatronOptimizer, get_standard_config_overrides
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import get_model_config
from megatron.training import training as megatron_training
from megatron.training.checkpointing import load_checkpoint, save_checkpoint
from megatron.training.global_vars import get_run_config
from torch import Tensor

from megatron_rl.algorithms.auxiliary import AuxiliaryModel, Optimisation, Outputs, ResponseLoss
from megatron_rl.device.patches.optimizer import follow_flags
from megatron_rl.models.head import Head, ScoreHead, install_score_layer
from megatron_rl.rollout import Group
from megatron_rl.rollouts.policy import Policy
from megatron_rl.runtime.passes import backward_response_loss, compute_outputs
from megatron_rl.storage.checkpoints import auxiliary_folder
from megatron_rl.training.batches import Batch, Batching, Reference, make_batches, return_to_groups
from megatron_rl.training.model_source import ModelSource

_ATTEMPTS = 64  # in fp16, a step that overflows lowers the loss scale, and its few steps are too precious to skip


class LoadedModel:
    def __init__(self, name: str, spec: AuxiliaryModel, source: ModelSource, policy: Policy, iteration: int) -> None:
        """The model as it was after `iteration` steps."""
        self.name, self.spec, config = name, spec, get_run_config()
        self.huggingface = source.huggingface
        has_scores = spec.output == "scores"
        self.head: Head = ScoreHead(max_length=policy.head.max_length) if has_scores else policy.head.plain()
        hooks = [install_score_layer] if has_scores else []
        self.optimizer: MegatronOptimizer | None = None
        if spec.optimisation is None or config.validation.skip_train:
            self.chunks = source.build(policy.chunks, *hooks)
        else:
            # Its few steps would gain little from overlapping, and the head reads weights outside any layer.
            ddp = dataclasses.replace(config.ddp, overlap_grad_reduce=False, overlap_param_gather=False)
            ddp.fp8_param_gather = ddp.reuse_grad_buf_for_mxfp8_param_ag = False  # its weights are not kept in FP8
            self.chunks = source.build(policy.chunks, *hooks, ddp_config=ddp)
            self.optimizer = _build_optimizer(self.chunks, spec.optimisation)
        if iteration and spec.optimisation is not None:
            self._load(iteration)

    def step(self, batch: Batch, loss: ResponseLoss, lr: float) -> tuple[list[Tensor], float, float]:
        """One update: (each bin's outputs from before it, this rank's summed loss, the gradient's norm)."""
        assert self.optimizer is not None and self.spec.optimisation is not None
        for group in self.optimizer.param_groups:
            group["lr"], group["weight_decay"] = lr, self.spec.optimisation.weight_decay * group.get("wd_mult", 1.0)
        batch.complete_split_rollouts(self.chunks, self.head)
        for _ in range(_ATTEMPTS):
            for chunk in self.chunks:
                chunk.zero_grad_buffer()
            self.optimizer.zero_grad()
            outputs, total = backward_response_loss(self.chunks, batch.bins, batch.totals.responses, self.head, loss)
            stepped, norm, _ = self.optimizer.step()
            if stepped:
                return outputs, total, float(norm or 0)
        raise RuntimeError(f"the gradient of {self.name} overflows at every loss scale, so its weights have diverged")

    def save(self, iteration: int) -> None:
        if self.optimizer is not None:
            folder = auxiliary_folder(Path(get_run_config().checkpoint.save), self.name)
            save_checkpoint(iteration, self.chunks, self.optimizer, None, 0, save=str(folder))

    def _load(self, iteration: int) -> None:
        """Restore what was saved with the policy's checkpoint of this iteration."""
        state, trains = megatron_training.get_train_state(), self.optimizer is not None
        policy_state = copy.copy(vars(state))  # Megatron restores an optimizer only together with these counters
        folder = str(auxiliary_folder(Path(get_run_config().checkpoint.load), self.name))
        place = {"load_dir": folder, "ckpt_step": iteration, "pretrained_checkpoint": None}
        load_checkpoint(
            self.chunks, self.optimizer, None, finetune=False, load_rng=False, restore_training_state=trains, **place
        )
        vars(state).update(policy_state)
        if trains:
            follow_flags(self.optimizer)


def _build_optimizer(chunks: list[MegatronModule], optimisation: Optimisation) -> MegatronOptimizer:
    config = get_run_config()
    own = copy.copy(config.optimizer)
    own.lr, own.min_lr, own.decoupled_lr, own.decoupled_min_lr = optimisation.lr, 0.0, None, None
    own.weight_decay, own.clip_grad = optimisation.weight_decay, optimisation.clip_grad
    own.overlap_param_gather = own.overlap_param_gather_with_optimizer_step = False
    own.timers, own.reuse_grad_buf_for_mxfp8_param_ag = None, False
    # Looked up where device/ has made it safe to resume.
    optimizer = megatron_training.get_megatron_optimizer(
        own,
        chunks,
        config_overrides=get_standard_config_overrides(own),
        use_gloo_process_groups=config.dist.use_gloo_process_groups,
    )
    # Megatron's loop sets these for the policy alone. Without the first, replicas would drift apart.
    model_config = get_model_config(chunks[0])
    model_config.finalize_model_grads_func = finalize_model_grads
    model_config.grad_scale_func = optimizer.scale_loss
    return optimizer


@dataclass
class MegatronModelRunner:
    """Rollouts go out to bins on all ranks, and each token's result comes back to its group."""

    policy: Policy
    reference: Reference | None
    auxiliary: Mapping[str, LoadedModel]
    batching: Batching
    iterations: int
    iteration: int = 0

    def run(self, model: str, groups: list[Group]) -> Outputs:
        # Every such pass packs alike, so that two models with equal weights give log-ratios of exactly 0.
        sizes = [each.spec.batch_size for each in self.auxiliary.values() if each.spec.batch_size]
        batches, plain = self._batches(groups, min(sizes, default=None)), self.policy.head.plain()
        if (auxiliary := self.auxiliary.get(model)) is not None:
            outputs = [compute_outputs(auxiliary.chunks, batch.bins, auxiliary.head) for batch in batches]
        elif model == "reference" and self.reference is not None:
            outputs = self.reference(batches, plain)
        elif model == "policy":
            outputs = [compute_outputs(self.policy.chunks, batch.bins, plain) for batch in batches]
        else:
            raise RuntimeError(f"the algorithm runs the {model} without asking for one")
        return self._by_group(groups, batches, outputs)

    def train(
        self, groups: list[Group], loss: ResponseLoss, model: str = "reward_model"
    ) -> tuple[Outputs, dict[str, float]]:
        """With no rollouts there is no step: Adam's momentum would move the weights."""
        trained, ranks = self.auxiliary.get(model), self.policy.ranks
        if trained is None or trained.spec.optimisation is None:
            raise RuntimeError(f"the algorithm trains the {model} without asking for one that has an optimizer")
        lr = trained.spec.optimisation.rate(self.iteration, self.iterations)
        if not (batches := self._batches(groups, trained.spec.batch_size)):
            return self._by_group(groups, [], []), {}
        outputs, losses, norms = zip(*(trained.step(batch, loss, lr) for batch in batches), strict=True)
        everyone = ranks.gather((sum(losses) if ranks.reports_loss else 0.0, fmean(norms)))
        mean = math.fsum(total for total, _ in everyone) / sum(batch.totals.responses for batch in batches)
        if not math.isfinite(mean):
            raise RuntimeError(f"the loss of {model} is {mean}, so its weights are damaged or diverged")
        report = {"loss": mean, "grad_norm": max(norm for _, norm in everyone), "lr": lr}
        return self._by_group(groups, batches, outputs), report

    def gather[T](self, values: Sequence[T]) -> list[T]:
        return self.policy.ranks.concatenate(values)

    def _batches(self, groups: list[Group], size: int | None) -> list[Batch]:
        ranks = self.policy.ranks
        return make_batches(groups, self.batching, ranks, lambda count: list(range(0, count, size or count or 1)))

    def _by_group(self, groups: list[Group], batches: list[Batch], outputs: Sequence[list[Tensor]]) -> Outputs:
        results, empty = return_to_groups(batches, outputs, self.policy.ranks), np.empty(0)
        return [
            [results.get((group.index, member), empty).astype(np.float64) for member in range(len(group.rollouts))]
            for group in groups
        ]
