"""The reward model: a second Megatron model with its own optimizer, schedule and checkpoint."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import get_standard_config_overrides
from megatron.core.utils import get_model_config
from megatron.training import training as megatron_training
from megatron.training.checkpointing import load_checkpoint, save_checkpoint
from megatron.training.global_vars import get_run_config
from torch import Tensor

from megatron_rl.algorithms.auxiliary import ResponseLoss, RewardModel
from megatron_rl.device.patches.optimizer_settings import follow_flags
from megatron_rl.models.head import Head, LogProbHead
from megatron_rl.models.score_head import ScoreHead, install_score_layer
from megatron_rl.runtime.passes import descend_response_loss
from megatron_rl.storage.checkpoints import REWARD_MODEL
from megatron_rl.training.batches import Batch
from megatron_rl.training.model_source import ModelSource

_ATTEMPTS = 64  # in fp16, a step that overflows lowers the loss scale, and its few steps are too precious to skip


class SecondModel:
    def __init__(self, spec: RewardModel, source: ModelSource, policy: list[Any], head: LogProbHead) -> None:
        self.spec, config = spec, get_run_config()
        has_scores = spec.output == "scores"
        self.head: Head = ScoreHead(max_length=head.max_length) if has_scores else head.plain()
        self._optimizer: Any = None
        ddp = None
        if spec.optimisation is not None and not config.validation.skip_train:
            # Its few steps would gain little from overlapping, and the head reads weights outside any layer.
            ddp = dataclasses.replace(config.ddp, overlap_grad_reduce=False, overlap_param_gather=False)
            ddp.fp8_param_gather = ddp.reuse_grad_buf_for_mxfp8_param_ag = False  # its weights are not kept in FP8
        self.model = source.build(policy, *[install_score_layer] * has_scores, ddp_config=ddp)
        if ddp is not None and spec.optimisation is not None:
            own = copy.copy(config.optimizer)
            own.lr, own.min_lr, own.decoupled_lr, own.decoupled_min_lr = spec.optimisation.lr, 0.0, None, None
            own.weight_decay, own.clip_grad = spec.optimisation.weight_decay, spec.optimisation.clip_grad
            own.overlap_param_gather = own.overlap_param_gather_with_optimizer_step = False
            own.timers, own.reuse_grad_buf_for_mxfp8_param_ag = None, False
            # Looked up where device/ has made it safe to resume.
            self._optimizer = megatron_training.get_megatron_optimizer(
                own,
                self.model,
                config_overrides=get_standard_config_overrides(own),
                use_gloo_process_groups=config.dist.use_gloo_process_groups,
            )
            # Megatron's loop sets these for the policy alone. Without the first, replicas would drift apart.
            model_config = get_model_config(self.model[0])
            model_config.finalize_model_grads_func = finalize_model_grads
            model_config.grad_scale_func = self._optimizer.scale_loss

    def step(self, batch: Batch, loss: ResponseLoss, rate: float) -> tuple[list[Tensor], float, float]:
        """One update: (each bin's outputs from before it, this rank's summed loss, the gradient's norm)."""
        assert self.spec.optimisation is not None
        for group in self._optimizer.param_groups:
            group["lr"], group["weight_decay"] = rate, self.spec.optimisation.weight_decay * group.get("wd_mult", 1.0)
        for _ in range(_ATTEMPTS):
            for chunk in self.model:
                chunk.zero_grad_buffer()
            self._optimizer.zero_grad()
            outputs, total = descend_response_loss(self.model, batch.bins, batch.totals.responses, self.head, loss)
            stepped, norm, _ = self._optimizer.step()
            if stepped:
                return outputs, total, float(norm or 0)
        raise RuntimeError("the reward model's gradient overflows at every loss scale, so its weights have diverged")

    def save(self, iteration: int) -> None:
        if self._optimizer is not None:
            folder = Path(get_run_config().checkpoint.save) / REWARD_MODEL
            save_checkpoint(iteration, self.model, self._optimizer, None, 0, save=str(folder))

    def load(self, iteration: int) -> None:
        """The state that was saved with the policy's checkpoint of this iteration."""
        state, trains = megatron_training.get_train_state(), self._optimizer is not None
        policys = copy.copy(vars(state))  # Megatron restores an optimizer only together with these counters
        folder = str(Path(get_run_config().checkpoint.load) / REWARD_MODEL)
        place = {"load_dir": folder, "ckpt_step": iteration, "pretrained_checkpoint": None}
        load_checkpoint(
            self.model, self._optimizer, None, finetune=False, load_rng=False, restore_training_state=trains, **place
        )
        vars(state).update(policys)
        if trains:
            follow_flags(self._optimizer)
