"""An algorithm's auxiliary models, each with its own optimizer and checkpoint, and the runner of all its models."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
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

from megatron_rl.algorithms.auxiliary import AuxiliaryModel, FitLoss, Optimisation, Outputs, ResponseLoss
from megatron_rl.device.patches.optimizer import follow_flags
from megatron_rl.models.head import Head, ScoreHead, install_score_layer
from megatron_rl.rollout import Group
from megatron_rl.rollouts.data_cursor import Schedule
from megatron_rl.rollouts.policy import Policy
from megatron_rl.runtime.passes import OLD_OUTPUT, backward_response_loss, backward_token_loss, compute_outputs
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

    def step[T](self, backward: Callable[[], T], lr: float) -> tuple[T, float]:
        """One update, by the gradient that `backward` accumulates: (what that gives, the gradient's norm)."""
        assert self.optimizer is not None and self.spec.optimisation is not None
        for group in self.optimizer.param_groups:
            group["lr"], group["weight_decay"] = lr, self.spec.optimisation.weight_decay * group.get("wd_mult", 1.0)
        for _ in range(_ATTEMPTS):
            for chunk in self.chunks:
                chunk.zero_grad_buffer()
            self.optimizer.zero_grad()
            result = backward()
            stepped, norm, _ = self.optimizer.step()
            if stepped:
                return result, float(norm or 0)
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
    schedule: Schedule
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
        trained, optimisation = self._trained(model)
        lr = optimisation.rate(self.iteration, self.schedule.iterations)
        if not (batches := self._batches(groups, trained.spec.batch_size)):
            return self._by_group(groups, [], []), {}
        outputs, losses, norms = [], [], []
        for batch in batches:
            batch.complete_split_rollouts(trained.chunks, trained.head)
            arguments = trained.chunks, batch.bins, batch.totals.responses, trained.head, loss
            (own, total), norm = trained.step(functools.partial(backward_response_loss, *arguments), lr)
            outputs.append(own)
            losses.append({"loss": total})
            norms.append(norm)
        report = self._report(model, losses, sum(batch.totals.responses for batch in batches), norms)
        return self._by_group(groups, batches, outputs), report | {"lr": lr}

    def fit(
        self, model: str, groups: list[Group], loss: FitLoss, old: Outputs | None = None
    ) -> tuple[Outputs, dict[str, float]]:
        (trained, optimisation), schedule = self._trained(model), self.schedule
        for group, outputs in zip(groups, old or (), strict=False):
            for rollout, own in zip(group.rollouts, outputs, strict=True):
                rollout.token_notes[OLD_OUTPUT] = own
        size = trained.spec.batch_size
        batches = self._batches(groups, size) if size else self._mini_batches(groups)
        if not (batches := [batch for batch in batches if batch.totals.tokens]):
            return self._by_group(groups, [], []), {}
        for batch in batches[1:] if old is None else ():  # the first keeps those of its training pass
            for bin, values in zip(batch.bins, compute_outputs(trained.chunks, batch.bins, trained.head), strict=False):
                bin.token_notes[OLD_OUTPUT] = values

        steps, sums, norms, rates = batches * (trained.spec.passes or schedule.passes), [], [], []
        for number, batch in enumerate(steps):
            policys_step = self.iteration + number * schedule.steps_per_rollout_batch // len(steps)
            rates.append(optimisation.rate(min(policys_step, schedule.iterations - 1), schedule.iterations))
            arguments = trained.chunks, batch.bins, batch.totals.tokens, trained.head, loss
            own_sums, norm = trained.step(functools.partial(backward_token_loss, *arguments), rates[-1])
            sums.append(own_sums)
            norms.append(norm)
        if old is None:  # only the last pipeline stage has them
            kept = [[bin.token_notes.get(OLD_OUTPUT) for bin in batch.bins] for batch in batches]
            old = self._by_group(groups, batches, kept)
        return old, self._report(model, sums, sum(batch.totals.tokens for batch in steps), norms) | {"lr": fmean(rates)}

    def log_ratios_to_reference(self, groups: list[Group]) -> Outputs:
        if self.reference is None:
            raise RuntimeError("the algorithm runs the reference without asking for one")
        # Packed as for the policy's steps, so that the first one's ratios are 1 and not rounding.
        batches = [batch for batch in self._mini_batches(groups) if batch.totals.tokens]
        head = self.policy.head.without_entropy()
        old = self._by_group(groups, batches, [compute_outputs(self.policy.chunks, b.bins, head) for b in batches])
        reference = self._by_group(groups, batches, self.reference(batches, head) if batches else [])
        for group, outputs in zip(groups, old, strict=True):
            for rollout, own in zip(group.rollouts, outputs, strict=True):
                rollout.old_logprobs = own.astype(np.float32)
        return [[own - other for own, other in zip(*pair, strict=True)] for pair in zip(old, reference, strict=True)]

    def gather[T](self, values: Sequence[T]) -> list[T]:
        return self.policy.ranks.concatenate(values)

    def _trained(self, model: str) -> tuple[LoadedModel, Optimisation]:
        trained = self.auxiliary.get(model)
        if trained is None or trained.spec.optimisation is None:
            raise RuntimeError(f"the algorithm trains the {model} without asking for one that has an optimizer")
        return trained, trained.spec.optimisation

    def _report(self, model: str, sums: list[dict[str, float]], count: int, norms: list[float]) -> dict[str, float]:
        """From each step's sums on this rank, their means over `count` on all ranks."""
        ranks = self.policy.ranks
        mine = {name: sum(own.get(name, 0.0) for own in sums) for name in {name for own in sums for name in own}}
        everyone = ranks.gather((mine if ranks.reports_loss else {}, fmean(norms)))
        names = sorted({name for own, _ in everyone for name in own})
        means = {name: math.fsum(own.get(name, 0.0) for own, _ in everyone) / count for name in names}
        if not math.isfinite(means["loss"]):
            raise RuntimeError(f"the loss of {model} is {means['loss']}, so its weights are damaged or diverged")
        return means | {"grad_norm": max(norm for _, norm in everyone)}

    def _batches(self, groups: list[Group], size: int | None) -> list[Batch]:
        ranks = self.policy.ranks
        return make_batches(groups, self.batching, ranks, lambda count: list(range(0, count, size or count or 1)))

    def _mini_batches(self, groups: list[Group]) -> list[Batch]:
        """Cut as the policy's are. Some may be empty."""
        parts, ranks = self.schedule.batches, self.policy.ranks
        return make_batches(groups, self.batching, ranks, lambda count: [count * n // parts for n in range(parts)])

    def _by_group(
        self, groups: list[Group], batches: list[Batch], outputs: Sequence[Sequence[Tensor | None]]
    ) -> Outputs:
        results, empty = return_to_groups(batches, outputs, self.policy.ranks), np.empty(0)
        return [
            [results.get((group.index, member), empty).astype(np.float64) for member in range(len(group.rollouts))]
            for group in groups
        ]
