"""Where a run's weights come from, and where it writes."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.training.checkpointing import checkpoint_exists, load_args_from_checkpoint

from megatron_rl.cli.parsing import Flags
from megatron_rl.errors import UserError
from megatron_rl.models.huggingface import HuggingFaceModel

_ABOUT_THE_START = ["finetune", "ckpt_step", "no_load_optim", "no_load_rng"]
# `--use-checkpoint-args` leaves these out, though a model that differs in them would load without a word.
_ARCHITECTURE_MEGATRON_OMITS = """
    layernorm_epsilon layernorm_zero_centered_gamma qk_layernorm qk_l2_norm vocab_size window_size softmax_type
    attn_logit_softcapping use_rope_scaling rope_scaling_factor rotary_seq_len_interpolation_factor no_rope_freq
    quick_geglu activation_func_clamp_value glu_linear_offset apply_residual_connection_post_layernorm
    moe_router_num_groups moe_router_group_topk use_mup mup_width_mult mup_base_hidden_size mup_embedding_mult
    mup_output_mult mup_base_head_dim mup_attn_scale_power"""


@dataclass(frozen=True)
class Start:
    huggingface: HuggingFaceModel | None
    """Gives the architecture, and the starting weights unless a checkpoint does."""
    checkpoint: str | None
    """Megatron weights that the run starts from at iteration 0."""
    checkpoint_step: int | None
    resumes: str | None
    """A checkpoint whose run is continued."""

    def __str__(self) -> str:
        return self.checkpoint or (self.huggingface.name if self.huggingface else self.resumes or "random weights")


def resolve_output_dir(flags: Flags, store: Any) -> Path:
    args = flags.args
    if args.rl_output_dir or args.save:
        folder = Path(args.rl_output_dir or args.save)
    else:
        if args.rank == 0:  # the ranks' clocks differ
            store.set("output_dir", f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        folder = Path(store.get("output_dir").decode())
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"cannot write to {folder}: {existing} is not a writable folder; change --rl-output-dir")
    flags.supply(save=str(folder / "checkpoints"), tensorboard_dir=str(folder / "tensorboard"))
    return folder


def resolve_start(flags: Flags, output_dir: Path) -> Start:
    """A checkpoint in `--save` is always continued, so that a requeued command never starts again."""
    args = flags.args
    loads_elsewhere = args.load is not None and Path(args.load).resolve() != Path(args.save).resolve()
    for name in ("pretrained_checkpoint", *(["load"] if loads_elsewhere and not args.pretrained_checkpoint else [])):
        if (folder := getattr(args, name)) is not None and not checkpoint_exists(folder):
            raise UserError(
                f"{flags.given[name]} {folder} holds no Megatron checkpoint; give the folder that has "
                "latest_checkpointed_iteration.txt, or use --hf-model for a Hugging Face model"
            )
    other = args.load if loads_elsewhere and checkpoint_exists(args.load) else None
    checkpoint = other if other and args.finetune else args.pretrained_checkpoint
    resumes = None if args.finetune else other
    checkpoint_step = None if resumes else args.ckpt_step
    _protect_earlier_results(flags, output_dir, has_start=bool(checkpoint or args.hf_model))
    if checkpoint_exists(args.save):
        resumes = args.load = args.save
        if checkpoint or other or args.finetune:  # these flags were about the starting checkpoint
            args.finetune, args.ckpt_step = False, None
            args.no_load_optim, args.no_load_rng = args.no_save_optim, args.no_save_rng
            flags.no_effect(_ABOUT_THE_START, f"now that the run has its own checkpoint in {args.save}")
    elif other is None:
        args.load = None
        if checkpoint is None:
            flags.no_effect(_ABOUT_THE_START, "without a checkpoint to load")

    if args.use_checkpoint_args:
        _read_checkpoint_args(flags)
    huggingface = HuggingFaceModel(args.hf_model) if args.hf_model else None
    if huggingface is not None:
        _adopt_architecture(flags, huggingface)
    elif args.num_layers is None or args.hidden_size is None or args.num_attention_heads is None:
        raise UserError(
            "no model is given; pass --hf-model NAME_OR_DIR, or Megatron's architecture flags "
            "(--num-layers, --hidden-size, --num-attention-heads) with --pretrained-checkpoint"
        )
    if huggingface or checkpoint or resumes:
        flags.supply(perform_initialization=False)
    elif not args.perform_initialization:
        raise UserError("--no-initialization leaves the model without weights; add --pretrained-checkpoint")
    else:
        flags.warnings.append("the model starts from random weights, as no checkpoint or --hf-model is given")
    return Start(huggingface, checkpoint, checkpoint_step, resumes)


def _protect_earlier_results(flags: Flags, output_dir: Path, has_start: bool) -> None:
    args = flags.args
    if args.skip_train and (checkpoint_exists(args.save) or (output_dir / "rollouts").exists()):
        raise UserError(
            f"--skip-train would write into the training run in {output_dir}; pass --load {args.save} "
            "and a new --rl-output-dir"
        )
    if args.finetune and checkpoint_exists(args.save) and not has_start:
        raise UserError(
            f"--finetune would overwrite the checkpoint it starts from in {args.save}; pass that folder as "
            "--pretrained-checkpoint and save elsewhere"
        )
    for name in ("hf_model", "rl_reference_model", "rl_reward_model"):
        if name in flags.given and Path(getattr(args, name)).resolve().is_relative_to((output_dir / "hf").resolve()):
            raise UserError(f"{flags.given[name]} is an export that this run would replace; change --rl-output-dir")


def _read_checkpoint_args(flags: Flags) -> None:
    args = flags.args
    if args.load is None and args.pretrained_checkpoint is None:
        raise UserError("--use-checkpoint-args has no checkpoint to read; add --pretrained-checkpoint")
    # Megatron would also take pretraining's dropout and auxiliary loss, over the user's own.
    own = {name: getattr(args, name) for name in ("hidden_dropout", "attention_dropout", "moe_aux_loss_coeff")}
    for source in ("pretrained_checkpoint", "load"):
        if isinstance(loaded := load_args_from_checkpoint(args, load_arg=source), tuple):
            saved = vars(loaded[1])
            flags.supply(**{name: saved[name] for name in _ARCHITECTURE_MEGATRON_OMITS.split() if name in saved})
    vars(args).update(own, moe_grouped_gemm=False)


def _adopt_architecture(flags: Flags, model: HuggingFaceModel) -> None:
    args = flags.args
    for name, value in model.flags.items():
        if name in flags.given and getattr(args, name) != value:
            raise UserError(f"{flags.given[name]} contradicts {model.name}, whose {name} is {value}; remove the flag")
        setattr(args, name, value)
    if Path(model.name).is_dir():
        args.hf_model = str(Path(model.name).resolve())  # `megatron-rl export` reads it from the checkpoint
    window = getattr(model.config, "sliding_window", None) or math.inf
    flags.supply(
        max_position_embeddings=min(model.config.max_position_embeddings, window),
        tokenizer_type="HuggingFaceTokenizer",
        tokenizer_model=model.name,
    )
