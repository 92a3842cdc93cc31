"""From the LoRA flags to `Lora`."""

import argparse
import functools
import math
from typing import Any

from megatron_rl.config.parsing import Flags
from megatron_rl.config.start import Start
from megatron_rl.errors import UserError, suggestion
from megatron_rl.models.lora import ATTENTION, MLP, Lora
from megatron_rl.storage.state import Identity

_OTHERS = ["rl_lora_alpha", "rl_lora_dropout", "rl_lora_targets", "rl_lora_export"]


def resolve_lora(flags: Flags, start: Start) -> Lora | None:
    """Writes the defaults back, for the checkpoint to record."""
    args = flags.args
    if args.skip_train and start.state is not None:  # a run that trains compares itself with its checkpoint later
        _adopt_saved_adapters(flags, start, start.state.identity)
    if args.rl_lora_rank is None:
        flags.no_effect(_OTHERS, "without --rl-lora-rank")
        args.rl_lora_alpha = args.rl_lora_targets = None
        return None
    if start.huggingface is None or start.checkpoint is not None:
        raise UserError(
            "adapters belong to a Hugging Face model's weights; convert the checkpoint with megatron-rl export, "
            "and pass that as --hf-model"
        )
    if start.huggingface.adapter is not None:
        flags.supply(rl_lora_export="merged")
        if args.rl_lora_export != "merged":
            raise UserError(
                f"{args.hf_model} has an adapter, and no second one loads on it; pass --rl-lora-export merged"
            )
    obstacles = {
        "--fp8-param-gather, as no FP8 weight is trained": args.fp8_param_gather,
        "--rl-training-cuda-graphs, whose graphs would keep the adapters on": args.rl_training_cuda_graphs,
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):
        raise UserError(f"--rl-lora-rank does not go with {obstacle}; remove one of the two")
    args.rl_lora_alpha = 2.0 * args.rl_lora_rank if args.rl_lora_alpha is None else args.rl_lora_alpha
    if args.rl_lora_rank < 1 or not 0 < args.rl_lora_alpha < math.inf or not 0 <= args.rl_lora_dropout < 1:
        raise UserError("--rl-lora-rank and --rl-lora-alpha must be positive, and --rl-lora-dropout from 0 to below 1")
    in_model = {name.split(".")[-2] for source in start.huggingface.family.tensors.values() for name in source.names}
    known = [name for name in (*ATTENTION, *(() if args.num_experts else MLP)) if name in in_model]
    targets = [name for word in args.rl_lora_targets or ["all-linear"] for name in word.split(",") if name]
    for name in (name for name in targets if name not in (*known, "all-linear")):
        remedy = "experts take no adapters" if name in MLP and args.num_experts else suggestion(name, known)
        raise UserError(f"--rl-lora-targets has {name!r}, which is not supported on this model; {remedy}")
    args.rl_lora_targets = [name for name in known if not targets or {name, "all-linear"} & set(targets)]
    if args.rl_lora_dropout and not args.skip_train:
        flags.warnings.append(
            "--rl-lora-dropout adds noise to the trainer's log-probs, and so to ratios, corrections and the mismatch"
        )
    return lora_of(args)


def _adopt_saved_adapters(flags: Flags, start: Start, saved: Identity) -> None:
    settings = {name: saved.architecture.get(name) for name in ("rl_lora_rank", "rl_lora_alpha", "rl_lora_targets")}
    flags.no_effect([*settings], "in an evaluation, which takes the checkpoint's own")
    vars(flags.args).update(settings)
    weights = start.huggingface and start.huggingface.fingerprint()
    if settings["rl_lora_rank"] and weights != saved.models.get("starting model"):
        raise UserError(f"the adapters in {start.resumes} were trained on other weights; pass those as --hf-model")


def lora_of(args: argparse.Namespace) -> Lora | None:
    """Also of a checkpoint's arguments."""
    if getattr(args, "rl_lora_rank", None) is None:
        return None
    return Lora(args.rl_lora_rank, args.rl_lora_alpha, args.rl_lora_dropout, tuple(args.rl_lora_targets))


def adapter_hooks(args: argparse.Namespace, start: Start) -> list[Any]:
    lora = lora_of(args)
    return [functools.partial(lora.install, start.huggingface, args.seed)] if lora and start.huggingface else []
