"""The frozen reference model for the KL term, sharded like the policy."""

from dataclasses import dataclass
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training.checkpointing import load_checkpoint

from megatron_rl.device.machine import current_device


@dataclass(frozen=True)
class Reference:
    """Its weights come from its config's pre-wrap hooks or a checkpoint; with neither, from the policy."""

    model_config: Any
    checkpoint: str | None = None
    checkpoint_step: int | None = None
    copies_policy: bool = False

    def build(self, policy: list[Any]) -> list[Any]:
        model = self.model_config.get_builder_cls()(self.model_config).build_distributed_models(
            ProcessGroupCollection.use_mpu_process_groups(), wrap_with_ddp=False, device=current_device()
        )
        for chunk in model:
            chunk.requires_grad_(False).eval()
        if self.checkpoint is not None:
            load_checkpoint(
                model,
                None,
                None,
                load_dir=self.checkpoint,
                finetune=True,
                ckpt_step=self.checkpoint_step,
                pretrained_checkpoint=None,
            )
        if self.copies_policy:
            for frozen, trained in zip(model, policy, strict=True):
                for target, source in zip(frozen.parameters(), trained.parameters(), strict=True):
                    target.copy_(source.detach())
        return model
