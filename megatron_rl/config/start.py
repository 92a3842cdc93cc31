"""Where a run's weights come from: its starting model, and the checkpoint that it continues."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.config import megatron_args
from megatron_rl.config.algorithm import weights_arguments
from megatron_rl.config.damage import last_sound, require_sound_weights
from megatron_rl.config.flags import Flags
from megatron_rl.config.options import IMAGE_SETTINGS
from megatron_rl.config.saved_optimizer import SavedOptimizer
from megatron_rl.errors import UserError
from megatron_rl.models.families import load_family
from megatron_rl.models.huggingface import HuggingFaceModel, family_of, open_model, same_setting
from megatron_rl.models.vision import ImageSettings, VisionTower
from megatron_rl.runtime.launch import FirstRank
from megatron_rl.storage.checkpoints import DAMAGED, RUN_FILE, STATE, CheckpointFolder, step_of
from megatron_rl.storage.state import RunState

_ABOUT_THE_START = [
    "finetune",
    "ckpt_step",
    "no_load_optim",
    "no_load_rng",
    "override_ckpt_iteration",
    "load_main_params_from_ckpt",
]
# `--use-checkpoint-args` leaves these out, though a model that differs in them would load without a word.
ARCHITECTURE_MEGATRON_OMITS = """
    layernorm_epsilon layernorm_zero_centered_gamma qk_layernorm qk_l2_norm vocab_size window_size softmax_type
    attn_logit_softcapping use_rope_scaling rope_scaling_factor rotary_seq_len_interpolation_factor no_rope_freq
    quick_geglu activation_func_clamp_value glu_linear_offset apply_residual_connection_post_layernorm
    moe_router_num_groups moe_router_group_topk use_mup mup_width_mult mup_base_hidden_size mup_embedding_mult
    mup_output_mult mup_base_head_dim mup_attn_scale_power window_attn_skip_freq attention_output_gate
    multi_latent_attention linear_attention_freq moe_shared_expert_gate rotary_scaling_factor mscale mscale_all_dim
    yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow yarn_correction_range_round_to_int"""


@dataclass(frozen=True)
class Start:
    huggingface: HuggingFaceModel | None
    """Gives the architecture, and the starting weights unless a checkpoint does."""
    checkpoint: str | None
    """Megatron weights that the run starts from at iteration 0."""
    checkpoint_step: int | None
    resumes: str | None
    """A checkpoint whose run is continued."""
    iteration: int = 0
    state: RunState | None = None
    """Both are that checkpoint's. One that Megatron wrote alone has no state."""
    is_own: bool = False
    """Whether it is in `--save`. If not, this run branches from it."""
    damaged: tuple[Path, ...] = ()
    """The later checkpoints in that folder, which were passed over."""
    optimizer: SavedOptimizer | None = None

    @property
    def vision(self) -> VisionTower | None:
        return self.huggingface.vision if self.huggingface else None

    def __str__(self) -> str:
        return self.checkpoint or (self.huggingface.name if self.huggingface else self.resumes or "random weights")


def resolve_start(flags: Flags, output_dir: Path, on_first_rank: FirstRank) -> tuple[Flags, Start]:
    """A checkpoint in `--save` is always continued, so that a requeued command never starts again."""
    start = _find_sound_checkpoints(flags, on_first_rank)
    _protect_earlier_results(flags, output_dir, start)
    others = [(flags[name], None) for name in ("rl_reference_model", *weights_arguments(flags))]
    require_sound_weights(flags, [(start.checkpoint, start.checkpoint_step), *others], on_first_rank)
    if start.is_own and (start.state or start.checkpoint or flags.finetune or _loads_elsewhere(flags)):
        flags = _let_starting_flags_lapse(flags, start)
    elif start.state is not None and not flags.skip_train:
        flags = flags.with_defaults(override_opt_param_scheduler=not flags.use_checkpoint_opt_param_scheduler)
        if not (start.state.has_optimizer or flags.no_load_optim):
            flags = flags.with_values(no_load_optim=True)
            flags.warn(f"the checkpoint in {start.resumes} has no optimizer, so a new one starts")
    elif not (start.resumes or start.checkpoint):
        flags.no_effect(_ABOUT_THE_START, "without a checkpoint to load")
    loaded = start.resumes or (start.checkpoint if start.checkpoint != flags.pretrained_checkpoint else None)
    flags = flags.with_values(load=loaded)

    if flags.use_checkpoint_args:
        flags = _read_checkpoint_args(flags, start)
    flags = flags.with_values(ckpt_step=(start.iteration or None) if start.resumes else start.checkpoint_step)
    flags = _adopt_layer_pattern(flags)
    if flags.skip_train and start.state is not None:  # a checkpoint is evaluated as it was trained
        flags = flags.with_defaults(**{name: start.state.identity.settings.get(name) for name in IMAGE_SETTINGS})
    _check_users_family(flags)
    images = ImageSettings.of(flags.values)
    huggingface = open_model(flags.hf_model, flags.rl_model_family, images) if flags.hf_model else None
    if huggingface is not None:
        if start.state and (difference := huggingface.read_as_before(start.state.identity)):
            flags.warn(difference)
        flags = _adopt_architecture(flags, huggingface)
    elif flags.num_layers is None or flags.hidden_size is None or flags.num_attention_heads is None:
        raise UserError(
            "no model is given; pass --hf-model NAME_OR_DIR, or Megatron's architecture flags "
            "(--num-layers, --hidden-size, --num-attention-heads) with --pretrained-checkpoint"
        )
    if huggingface or start.checkpoint or start.resumes:
        flags = flags.with_defaults(perform_initialization=False)
    elif not flags.perform_initialization:
        raise UserError("--no-initialization leaves the model without weights; add --pretrained-checkpoint")
    else:
        flags.warn("the model starts from random weights, as no checkpoint or --hf-model is given")
    return flags, dataclasses.replace(start, huggingface=huggingface)


def start_from_config(flags: Flags) -> tuple[Flags, Start]:
    """The architecture of `--hf-model`, for which no weights, tokenizer or checkpoints are read."""
    flags = _adopt_layer_pattern(flags)
    model = HuggingFaceModel(flags.hf_model, flags.rl_model_family, ImageSettings.of(flags.values))
    return _adopt_architecture(flags, model), Start(model, None, None, None)


def _loads_elsewhere(flags: Flags) -> bool:
    return flags.load is not None and Path(flags.load).resolve() != Path(flags.save).resolve()


def _find_sound_checkpoints(flags: Flags, on_first_rank: FirstRank) -> Start:
    start, candidates = on_first_rank(lambda: _find_folders(flags))  # another run may be adding to those folders
    folder, damaged = last_sound(flags, candidates, on_first_rank) if candidates else (None, {})
    start = dataclasses.replace(start, iteration=step_of(folder) or 0 if folder else 0, damaged=tuple(damaged))
    for each, damage in damaged.items():
        moves = f", and moves it to {each.parent / DAMAGED}" if start.is_own and not flags.rl_dry_run else ""
        flags.warn(f"{each.name} is damaged: {damage}; the run goes back to step {start.iteration}{moves}")
    return on_first_rank(lambda: _read_state(flags, start, folder))


def _find_folders(flags: Flags) -> tuple[Start, list[Path]]:
    """With the checkpoints that the run may continue from, the best first."""

    def has_any(name: str | None) -> bool:
        return name is not None and CheckpointFolder(Path(name)).latest() is not None

    is_own, elsewhere = has_any(flags.save), _loads_elsewhere(flags)
    needs_load = elsewhere and not flags.pretrained_checkpoint and (flags.finetune or not is_own)
    for name in ("pretrained_checkpoint", "load") if needs_load else ("pretrained_checkpoint",):
        if (given := flags[name]) is not None and not has_any(given):
            raise UserError(
                f"{flags.given[name]} {given} holds no Megatron checkpoint; give the folder that has "
                "latest_checkpointed_iteration.txt, or use --hf-model for a Hugging Face model"
            )
    other = flags.load if elsewhere and has_any(flags.load) else None
    checkpoint = other if other and flags.finetune else flags.pretrained_checkpoint
    resumes = flags.save if is_own else None if flags.finetune else other
    start, step = Start(None, checkpoint, None, resumes, is_own=is_own), None if is_own else flags.ckpt_step
    if resumes is None or (folder := CheckpointFolder(Path(resumes)).find(step)) is None:
        return start, []
    return start, [folder, *(CheckpointFolder(Path(resumes)).fallbacks(folder) if step is None else [])]


def _read_state(flags: Flags, start: Start, folder: Path | None) -> Start:
    """The state of the run in `folder`, and the step of the checkpoint that it started from."""
    checkpoint = start.checkpoint
    state = RunState.read(folder / STATE) if folder else None
    loads_another_run = _loads_elsewhere(flags) and CheckpointFolder(Path(flags.load)).latest() is not None
    step = None if loads_another_run and not flags.finetune else flags.ckpt_step
    if state is not None and (start.is_own or step is None):
        # If that step is not there, this is another model, which the comparison of the two runs will say.
        pinned = state.identity.start_step
        step = pinned if checkpoint and pinned in CheckpointFolder(Path(checkpoint)).steps() else None
    first = CheckpointFolder(Path(checkpoint)).find(step) if checkpoint else None
    saved = SavedOptimizer.read(folder) if folder and start.iteration else None
    return dataclasses.replace(start, checkpoint_step=step_of(first) if first else None, state=state, optimizer=saved)


def _let_starting_flags_lapse(flags: Flags, start: Start) -> Flags:
    flags.no_effect(_ABOUT_THE_START, f"now that the run has its own checkpoint in {flags.save}")
    has_optimizer = start.state.has_optimizer if start.state else not flags.no_save_optim
    return flags.without(_ABOUT_THE_START).with_values(no_load_optim=not has_optimizer, no_load_rng=flags.no_save_rng)


def _protect_earlier_results(flags: Flags, output_dir: Path, start: Start) -> None:
    state = start.state
    if flags.skip_train and (start.is_own or (output_dir / "rollouts").exists()):
        raise UserError(
            f"--skip-train would write into the training run in {output_dir}; pass --load {flags.save} "
            "and a new --rl-output-dir"
        )
    is_requeued = state is not None and state.identity.settings.get("finetune")
    if flags.finetune and start.is_own and not (start.checkpoint or flags.hf_model or is_requeued):
        raise UserError(
            f"--finetune would overwrite the checkpoint it starts from in {flags.save}; pass that folder as "
            "--pretrained-checkpoint and save elsewhere"
        )
    is_new = flags.ckpt_step != state.identity.settings.get("ckpt_step") if state else not start.checkpoint
    if flags.ckpt_step is not None and start.is_own and is_new and (state or not _loads_elsewhere(flags)):
        raise UserError(
            f"--ckpt-step {flags.ckpt_step} would take the run in {flags.save} back at every requeue; to branch from "
            f"that step, pass --load {flags.save} and a new --rl-output-dir and --save"
        )
    if start.resumes and not (start.is_own or flags.skip_train):
        _protect_the_original(flags, output_dir, start)
    sound = set(CheckpointFolder(Path(flags.save)).steps()) - set(map(step_of, start.damaged)) if start.is_own else ()
    if later := sorted(step for step in sound if step > start.iteration):
        raise UserError(
            f"{flags.save} continues from step {start.iteration} but holds step {later[-1]} too, which a requeue would "
            "take up; move the later ones away, or pass it as --load with a new --rl-output-dir and --save"
        )
    for name in ("hf_model", "rl_reference_model", *weights_arguments(flags)):
        exports = (folder.resolve() for folder in (output_dir / "hf", *output_dir.glob("hf_*_model")))
        if name in flags.given and any(map(Path(flags[name]).resolve().is_relative_to, exports)):
            raise UserError(f"{flags.given[name]} is an export that this run would replace; change --rl-output-dir")


def _protect_the_original(flags: Flags, output_dir: Path, start: Start) -> None:
    is_another_runs = (output_dir / "metrics.jsonl").exists() and not (Path(flags.save) / RUN_FILE).exists()
    if is_another_runs:
        raise UserError(f"the branch would write over its original, or another run, in {output_dir}; name a new folder")
    for name in ("wandb_run_id", "tensorboard_dir", "rl_profile_dir"):
        if start.state and name in flags.given and flags[name] == start.state.identity.settings.get(name):
            raise UserError(f"the branch would write into its original's {flags.given[name]}; change or remove that")


def _read_checkpoint_args(flags: Flags, start: Start) -> Flags:
    if flags.load is None and flags.pretrained_checkpoint is None:
        raise UserError("--use-checkpoint-args has no checkpoint to read; add --pretrained-checkpoint")
    # Megatron would also take pretraining's dropout and auxiliary loss, over the user's own.
    own = {name: flags[name] for name in ("hidden_dropout", "attention_dropout", "moe_aux_loss_coeff")}
    for source in ("pretrained_checkpoint", "load"):
        is_resumed = source == "load" and start.resumes
        flags = flags.with_values(ckpt_step=start.iteration if is_resumed else start.checkpoint_step)
        if source == "pretrained_checkpoint" and flags.pretrained_checkpoint != start.checkpoint:
            continue
        has_length = flags.seq_length is not None
        flags, saved = megatron_args.from_checkpoint(flags, source)
        flags = flags.with_defaults(
            **{name: saved[name] for name in ARCHITECTURE_MEGATRON_OMITS.split() if name in saved}
        )
        if not has_length:  # the limit on a sequence follows this, so it may not depend on that run's GPU
            flags = flags.with_values(seq_length=saved.get("seq_length_before_fitting", flags.seq_length))
    return flags.with_values(**own, moe_grouped_gemm=False)


def _adopt_layer_pattern(flags: Flags) -> Flags:
    """A hybrid's pattern gives its number of layers."""
    if (older := flags.hybrid_override_pattern) is not None:
        if "hybrid_layer_pattern" in flags.given:
            raise UserError(
                "--hybrid-override-pattern is the old name of --hybrid-layer-pattern; remove one of the two"
            )
        flags = flags.with_values(hybrid_layer_pattern=older, hybrid_override_pattern=None)
        if "hybrid_override_pattern" in flags.given:
            flags = flags.implying("hybrid_layer_pattern", cause="hybrid_override_pattern")
    if (pattern := flags.hybrid_layer_pattern) is None:
        return flags
    if "hybrid_layer_pattern" not in flags.given and pattern.count("|") + 1 != flags.pipeline_model_parallel_size:
        # Those were the stages of the checkpoint's run.
        flags = flags.with_values(hybrid_layer_pattern=pattern.replace("|", ""))
    count = len(pattern.replace("|", ""))
    if "num_layers" in flags.given and flags.num_layers != count:
        raise UserError(f"--num-layers {flags.num_layers} contradicts the layer pattern, which has {count}; remove it")
    return flags.with_values(num_layers=count)


def _check_users_family(flags: Flags) -> None:
    if (path := flags.rl_model_family) is None:
        return
    family = load_family(path)
    auxiliary = [flags[name] for name in weights_arguments(flags)]
    models = [flags.hf_model, *auxiliary, None if flags.rl_reference_url else flags.rl_reference_model]
    if not any(family_of(name, path) is family for name in models if name):
        flags.no_effect(["rl_model_family"], f"as no model has the model_type {' or '.join(family.model_types)}")


def _adopt_architecture(flags: Flags, model: HuggingFaceModel) -> Flags:
    model.check_flags(flags.defaults)
    for name, value in model.flags.items():
        if name in flags.given and not same_setting(name, flags[name], value):
            raise UserError(f"{flags.given[name]} contradicts {model.name}, whose {name} is {value}; remove the flag")
        flags = flags.with_defaults(**{name: value})
    if flags.moe_router_enable_expert_bias:  # as transformers routes, and with a bias that RL leaves alone
        flags = flags.with_defaults(moe_router_dtype="fp32", moe_router_bias_update_rate=0.0)
    if Path(model.name).is_dir():  # `megatron-rl export` reads the path from the checkpoint
        flags = flags.with_values(hf_model=str(Path(model.name).resolve()))
    return flags.with_values(has_post_norms=model.has_post_norms).with_defaults(
        max_position_embeddings=min(model.config.max_position_embeddings, model.length_limit or math.inf),
        tokenizer_type="HuggingFaceTokenizer",
        tokenizer_model=model.name,
    )
