"""From the LoRA flags to `Lora`."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from megatron_rl.config.flags import Flags, first_obstacle
from megatron_rl.config.lora_targets import resolve_targets
from megatron_rl.config.start import Start
from megatron_rl.errors import UserError
from megatron_rl.models.lora import EXPERTS, Lora
from megatron_rl.storage.state import Identity

_OTHERS = ["rl_lora_alpha", "rl_lora_dropout", "rl_lora_targets", "rl_lora_export"]


def resolve_lora(flags: Flags, start: Start) -> Flags:
    """With the scale and the targets spelled out, for the checkpoint to record."""
    if flags.skip_train and start.state is not None:  # a run that trains compares itself with its checkpoint later
        flags = _adopt_saved_adapters(flags, start, start.state.identity)
    if flags.rl_lora_rank is None:
        flags.no_effect(_OTHERS, "without --rl-lora-rank")
        return flags.with_values(rl_lora_alpha=None, rl_lora_targets=None)
    if start.huggingface is None or start.checkpoint is not None:
        raise UserError(
            "adapters belong to a Hugging Face model's weights; convert the checkpoint with megatron-rl export, "
            "and pass that as --hf-model"
        )
    if start.huggingface.adapter is not None:
        flags = flags.with_defaults(rl_lora_export="merged")
        if flags.rl_lora_export != "merged":
            raise UserError(
                f"{flags.hf_model} has an adapter, and no second one loads on it; pass --rl-lora-export merged"
            )
    obstacles = {
        "--fp8-param-gather, as no FP8 weight is trained": flags.fp8_param_gather,
        "--rl-training-cuda-graphs, whose graphs would keep the adapters on": flags.rl_training_cuda_graphs,
    }
    if obstacle := first_obstacle(obstacles):
        raise UserError(f"--rl-lora-rank does not go with {obstacle}; remove one of the two")
    if flags.rl_lora_alpha is None:
        flags = flags.with_values(rl_lora_alpha=2.0 * flags.rl_lora_rank)
    if flags.rl_lora_rank < 1 or not 0 < flags.rl_lora_alpha < math.inf or not 0 <= flags.rl_lora_dropout < 1:
        raise UserError("--rl-lora-rank and --rl-lora-alpha must be positive, and --rl-lora-dropout from 0 to below 1")
    saved = start.state.identity.architecture.get("rl_lora_targets") if start.state else None
    flags = flags.with_values(rl_lora_targets=resolve_targets(flags, start.huggingface.family, saved or ()))
    if flags.rl_lora_dropout and EXPERTS in flags.rl_lora_targets:
        raise UserError(f"peft could not load adapters on {EXPERTS} that have --rl-lora-dropout; remove one of the two")
    if flags.rl_lora_targets == [EXPERTS] and flags.overlap_param_gather_with_optimizer_step:
        raise UserError(f"--overlap-param-gather-with-optimizer-step needs adapters outside the {EXPERTS}; remove it")
    if flags.rl_lora_dropout and not flags.skip_train:
        flags.warn(
            "--rl-lora-dropout adds noise to the trainer's log-probs, and so to ratios, corrections and the mismatch"
        )
    return flags


def _adopt_saved_adapters(flags: Flags, start: Start, saved: Identity) -> Flags:
    settings = {name: saved.architecture.get(name) for name in ("rl_lora_rank", "rl_lora_alpha", "rl_lora_targets")}
    flags.no_effect([*settings], "in an evaluation, which takes the checkpoint's own")
    weights = start.huggingface and start.huggingface.fingerprint()
    if settings["rl_lora_rank"] and weights != saved.models.get("starting model"):
        raise UserError(f"the adapters in {start.resumes} were trained on other weights; pass those as --hf-model")
    return flags.with_values(**settings)


def lora_of(values: Mapping[str, Any]) -> Lora | None:
    """From a run's flags or a checkpoint's, by argument name."""
    if values.get("rl_lora_rank") is None:
        return None
    rank, alpha, dropout, targets = (values[f"rl_lora_{name}"] for name in ("rank", "alpha", "dropout", "targets"))
    return Lora(rank, alpha, dropout, tuple(targets))


def adapter_hooks(flags: Flags, start: Start) -> list[Callable[..., object]]:
    lora = lora_of(flags.values)
    return [functools.partial(lora.install, start.huggingface, flags.seed)] if lora and start.huggingface else []
