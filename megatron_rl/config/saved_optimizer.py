"""How the checkpoint that a run continues was optimised, and fitting this command to that."""

from dataclasses import dataclass
from pathlib import Path

import torch
import yaml

from megatron_rl.config.flags import Flags
from megatron_rl.errors import UserError
from megatron_rl.storage.checkpoints import RUN_CONFIG, TRAIN_STATE
from megatron_rl.storage.integrity import YAML_LOADER

_DISTRIBUTED, _LAYER_WISE = "use_distributed_optimizer", "use_layer_wise_distributed_optimizer"
_TURN_IT_ON = (_DISTRIBUTED, _LAYER_WISE, "fp8_param_gather", "optimizer_cpu_offload")


@dataclass(frozen=True)
class SavedOptimizer:
    name: str
    is_distributed: bool
    is_mixed_precision: bool
    has_decoupled_lr: bool
    is_sharded: bool
    """Whether it is in the `torch_dist` format."""
    batch_size: int
    samples: int
    """Trained on so far."""

    @classmethod
    def read(cls, folder: Path) -> "SavedOptimizer | None":
        """None for a checkpoint from a Megatron that wrote no such files, or from a run without an optimizer."""
        if not ((folder / RUN_CONFIG).is_file() and (folder / TRAIN_STATE).is_file()):
            return None
        config = yaml.load((folder / RUN_CONFIG).read_bytes(), YAML_LOADER) or {}
        optimizer, counters = config.get("optimizer"), torch.load(folder / TRAIN_STATE, weights_only=True)
        batch_size = (config.get("train") or {}).get("global_batch_size")
        if not (optimizer and batch_size and "consumed_train_samples" in counters):
            return None
        return cls(
            name=optimizer["optimizer"],
            is_distributed=bool(optimizer[_DISTRIBUTED] or optimizer.get(_LAYER_WISE)),
            is_mixed_precision=bool(optimizer["bf16"] or optimizer["fp16"]),
            has_decoupled_lr=optimizer.get("decoupled_lr") is not None,
            is_sharded=(folder / ".metadata").exists(),
            batch_size=batch_size,
            samples=int(counters["consumed_train_samples"]),
        )


def fit_optimizer(flags: Flags, saved: SavedOptimizer | None, folder: str | None) -> Flags:
    """Each kind of optimizer stores its state under names of its own, so only the same kind can load it."""
    if saved is not None and saved.is_sharded and flags.ckpt_format == "torch":
        raise UserError(f"--ckpt-format torch cannot load the torch_dist checkpoint in {folder}; remove the flag")
    if saved is None or flags.no_load_optim or flags.skip_train or (flags.rl_rollout_only and flags.lr is None):
        return flags

    def refuse(then: str, remedy: str) -> None:
        raise UserError(
            f"the optimizer in {folder} was saved {then}, and loads only so; {remedy}, or start a new optimizer with "
            f"--load {folder} --no-load-optim and a new --rl-output-dir"
        )

    if flags.optimizer != saved.name:
        refuse(f"as {saved.name}", f"pass --optimizer {saved.name}")
    is_distributed = flags.use_distributed_optimizer or flags.values.get(_LAYER_WISE)
    if saved.is_distributed and not is_distributed:
        flags = flags.with_recorded(use_distributed_optimizer=True)
        flags.warn("--use-distributed-optimizer stays on, as the checkpoint's optimizer was saved with it")
    elif is_distributed and not saved.is_distributed:
        causes = [flags.given[name] for name in _TURN_IT_ON if name in flags.given]
        refuse("without --use-distributed-optimizer", f"remove {' and '.join(causes)}")
    has_master_weights = flags.bf16 or flags.fp16
    if not saved.is_distributed and saved.is_mixed_precision != has_master_weights:
        then = "for 16-bit weights" if saved.is_mixed_precision else "for float32 weights"
        refuse(then, "pass --bf16" if saved.is_mixed_precision else "continue on a CPU, without --bf16 or --fp16")
    if saved.has_decoupled_lr != (flags.decoupled_lr is not None) and not flags.rl_lora_rank:  # a group of its own
        then, remedy = ("with", "pass it") if saved.has_decoupled_lr else ("without", "remove it")
        refuse(f"{then} --decoupled-lr", remedy)
    return flags
