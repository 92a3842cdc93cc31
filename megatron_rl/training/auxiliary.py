"""An algorithm's auxiliary models: Megatron models beside the policy, each with its own optimizer and checkpoint."""

import copy
import dataclasses
from collections.abc import Mapping
from pathlib import Path

from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import MegatronOptimizer, get_standard_config_overrides
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import get_model_config
from megatron.training import training as megatron_training
from megatron.training.checkpointing import load_checkpoint, save_checkpoint
from megatron.training.global_vars import get_run_config
from torch import Tensor

from megatron_rl.algorithms import Algorithm
from megatron_rl.algorithms.auxiliary import AuxiliaryModel, Optimisation, ResponseLoss
from megatron_rl.device.patches.optimizer_settings import follow_flags
from megatron_rl.models.head import Head, LogProbHead, ScoreHead, install_score_layer
from megatron_rl.runtime.passes import backward_response_loss
from megatron_rl.storage.checkpoints import auxiliary_folder
from megatron_rl.training.batches import Batch
from megatron_rl.training.model_source import ModelSource

_ATTEMPTS = 64  # in fp16, a step that overflows lowers the loss scale, and its few steps are too precious to skip


class LoadedModel:
    def __init__(
        self, name: str, spec: AuxiliaryModel, source: ModelSource, policy: list[MegatronModule], head: LogProbHead
    ) -> None:
        self.name, self.spec, config = name, spec, get_run_config()
        has_scores = spec.output == "scores"
        self.head: Head = ScoreHead(max_length=head.max_length) if has_scores else head.plain()
        hooks = [install_score_layer] if has_scores else []
        self.optimizer: MegatronOptimizer | None = None
        if spec.optimisation is None or config.validation.skip_train:
            self.chunks = source.build(policy, *hooks)
        else:
            # Its few steps would gain little from overlapping, and the head reads weights outside any layer.
            ddp = dataclasses.replace(config.ddp, overlap_grad_reduce=False, overlap_param_gather=False)
            ddp.fp8_param_gather = ddp.reuse_grad_buf_for_mxfp8_param_ag = False  # its weights are not kept in FP8
            self.chunks = source.build(policy, *hooks, ddp_config=ddp)
            self.optimizer = _build_optimizer(self.chunks, spec.optimisation)

    def step(self, batch: Batch, loss: ResponseLoss, lr: float) -> tuple[list[Tensor], float, float]:
        """One update: (each bin's outputs from before it, this rank's summed loss, the gradient's norm)."""
        assert self.optimizer is not None and self.spec.optimisation is not None
        for group in self.optimizer.param_groups:
            group["lr"], group["weight_decay"] = lr, self.spec.optimisation.weight_decay * group.get("wd_mult", 1.0)
        for _ in range(_ATTEMPTS):
            for chunk in self.chunks:
                chunk.zero_grad_buffer()
            self.optimizer.zero_grad()
            outputs, total = backward_response_loss(self.chunks, batch.bins, batch.totals.responses, self.head, loss)
            stepped, norm, _ = self.optimizer.step()
            if stepped:
                return outputs, total, float(norm or 0)
        raise RuntimeError(f"the gradient of {self.name} overflows at every loss scale, so its weights have diverged")

    def load(self, iteration: int) -> None:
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


class AuxiliaryModels:
    """All of a run's, as they were after `iteration` steps. There may be none."""

    def __init__(
        self,
        sources: Mapping[str, ModelSource],
        algorithm: Algorithm,
        head: LogProbHead,
        policy: list[MegatronModule],
        iteration: int,
    ) -> None:
        self.by_name: dict[str, LoadedModel] = {}
        for name, spec in algorithm.auxiliary_models.items():
            if spec is not None and name in sources:
                self.by_name[name] = LoadedModel(name, spec, sources[name], policy, head)
                if iteration and spec.optimisation is not None:
                    self.by_name[name].load(iteration)

    def save(self, iteration: int) -> None:
        for name, model in self.by_name.items():
            if model.optimizer is not None:
                folder = auxiliary_folder(Path(get_run_config().checkpoint.save), name)
                save_checkpoint(iteration, model.chunks, model.optimizer, None, 0, save=str(folder))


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
