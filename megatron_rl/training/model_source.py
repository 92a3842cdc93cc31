"""Building a model beside the policy, sharded like it: the frozen reference, or an auxiliary model."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import unwrap_model
from megatron.training.checkpointing import load_checkpoint
from megatron.training.models import ModelConfig

from megatron_rl.device.machine import current_device
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.weights import precise_parameters

type Chunks = list[MegatronModule]


@dataclass(frozen=True)
class ModelSource:
    """The weights come from the config's pre-wrap hooks, from a checkpoint, or from the policy."""

    model_config: ModelConfig
    checkpoint: str | None = None
    checkpoint_step: int | None = None
    copies_policy: bool = False
    huggingface: HuggingFaceModel | None = None
    """The model whose architecture it has, and as which it is exported."""

    def build(
        self,
        policy: Chunks,
        *hooks: Callable[[Chunks], Chunks],
        ddp_config: DistributedDataParallelConfig | None = None,
    ) -> Chunks:
        """`hooks` get the chunks once they have their weights. Without `ddp_config`, the model is frozen."""
        before = [*self.model_config.pre_wrap_hooks, lambda chunks: self._fill(chunks, policy), *hooks]
        config = dataclasses.replace(self.model_config, pre_wrap_hooks=before)
        model = config.get_builder_cls()(config).build_distributed_models(
            ProcessGroupCollection.use_mpu_process_groups(),
            ddp_config=ddp_config,
            wrap_with_ddp=ddp_config is not None,
            data_parallel_random_init=False,
            device=current_device(),
        )
        if ddp_config is None:
            for chunk in model:
                chunk.requires_grad_(False).eval()
        return model

    @torch.no_grad()
    def _fill(self, chunks: Chunks, policy: Chunks) -> Chunks:
        if self.checkpoint is not None:
            place = {"load_dir": self.checkpoint, "ckpt_step": self.checkpoint_step, "pretrained_checkpoint": None}
            load_checkpoint(chunks, None, None, finetune=True, **place)
        if self.copies_policy:
            for own, trained in zip(chunks, unwrap_model(policy), strict=True):
                for (_, target), (_, source) in zip(own.named_parameters(), precise_parameters(trained), strict=True):
                    target.copy_(source)
        return chunks
