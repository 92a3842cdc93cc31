"""Megatron's configs for the policy, its copy for generation and the reference, and the tokenizer."""

import functools
import math
from pathlib import Path

from megatron.core.inference.utils import model_eos_token_ids
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.training.checkpointing import checkpoint_exists
from megatron.training.models.base import ModelConfig
from megatron.training.vocab_utils import calculate_padded_vocab_size

from megatron_rl.algorithms import Algorithm
from megatron_rl.algorithms.auxiliary import AuxiliaryModel
from megatron_rl.config import megatron_args
from megatron_rl.config.algorithm import weights_arguments
from megatron_rl.config.flags import Flags
from megatron_rl.config.lora import adapter_hooks
from megatron_rl.config.options import IMAGE_SETTINGS
from megatron_rl.config.start import Start
from megatron_rl.device.patches.startup import load_tokenizers_with
from megatron_rl.envs.mix import Entry
from megatron_rl.errors import UserError
from megatron_rl.generation.megatron.inference_model import InferenceLayout
from megatron_rl.models.checkpoint_names import guard_checkpoint_names, has_score_layer, is_hybrid_checkpoint
from megatron_rl.models.export import as_trained
from megatron_rl.models.head import install_score_layer
from megatron_rl.models.huggingface import HuggingFaceModel, open_model, same_setting
from megatron_rl.models.mamba import BinHybridStack
from megatron_rl.models.quantised import check_sizes, quantise_only_in_training
from megatron_rl.models.spec import layer_spec
from megatron_rl.models.tokenizer import PromptTokenizer, explained, from_pretrained
from megatron_rl.models.vision import VisionTower
from megatron_rl.models.weights import load_weights
from megatron_rl.storage.checkpoints import auxiliary_folder
from megatron_rl.training.model_source import ModelSource


def load_tokenizer(flags: Flags, start: Start) -> PromptTokenizer | None:
    """Megatron's tokenizer, if the run needs one."""
    if not flags.langrl_env_config and flags.vocab_size is not None:
        return None
    if flags.tokenizer_type is None:
        raise UserError("no tokenizer is given; pass --tokenizer-type and --tokenizer-model")
    load_tokenizers_with(from_pretrained)
    with explained(flags.tokenizer_model, "check --tokenizer-type and --tokenizer-model"):
        built = megatron_args.build_tokenizer(flags)
    stops = {token for token in model_eos_token_ids(built) if token >= 0}
    stops |= start.huggingface.stop_tokens if start.huggingface else set()
    tokenizer = PromptTokenizer(built, stops, flags.rl_skip_bos_token, start.vision)
    if tokenizer.bos is None and flags.rl_skip_bos_token:
        flags.no_effect(["rl_skip_bos_token"], "as the tokenizer has no BOS token")
    return tokenizer


def resolve_vocabulary(flags: Flags, tokenizer: PromptTokenizer | None) -> Flags:
    if tokenizer is None:
        flags = flags.with_values(save_tokenizer_assets=False)
    elif not flags.vocab_size:
        flags = flags.with_values(vocab_size=tokenizer.vocab_size)
    elif not tokenizer.limit_to(flags.vocab_size):
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens and the model only {flags.vocab_size}; "
            "use the model's own tokenizer"
        )
    if flags.padded_vocab_size is None:
        multiple = flags.make_vocab_size_divisible_by if flags.pad_vocab_size else 1
        # One size for both layouts, or the refit could not map one onto the other.
        ranks = math.lcm(flags.tensor_model_parallel_size, flags.rl_inference_tensor_model_parallel_size or 1)
        flags = flags.with_values(padded_vocab_size=calculate_padded_vocab_size(flags.vocab_size, multiple, ranks))
    if flags.padded_vocab_size < flags.vocab_size:
        raise UserError(f"--padded-vocab-size is below the vocabulary's {flags.vocab_size} tokens; raise or remove it")
    return flags


def settle_export_files(
    flags: Flags, model: HuggingFaceModel, tokenizer: PromptTokenizer | None, entries: list[Entry]
) -> dict[str, bytes]:
    """Give exports this run's tokenizer, template and stop tokens. Returns their files, if any has changed."""
    own = model.companion_files  # read now: the source may be gone by the last step
    if tokenizer is None or not entries or flags.skip_train:
        return {}
    promptings = {entry.agent.env_id: entry.agent.prompting for entry in entries if entry.weight > 0}
    templates = {env_id: each.template or flags.chat_template for env_id, each in promptings.items() if each.is_chat}
    if len(set(templates.values())) > 1:
        flags.warn("the environments' chat templates differ, so an export has each under its env_id")
    is_another = flags.tokenizer_type == "HuggingFaceTokenizer" and flags.tokenizer_model != model.name
    model.companion_files = as_trained(
        model, flags.tokenizer_model if is_another else None, templates, tokenizer.stop_tokens
    )
    return {} if model.companion_files == own else model.companion_files


def policy_config(flags: Flags, start: Start) -> ModelConfig:
    adapters = adapter_hooks(flags, start)  # with these, a checkpoint holds nothing else
    if not adapters and (checkpoint := start.resumes or start.checkpoint):
        _check_kind(flags, checkpoint, flags.ckpt_step)
    config = _model_config(flags, start.huggingface, bool(adapters) or not (start.checkpoint or start.resumes))
    if start.huggingface and "Classification" in str(start.huggingface.raw_config.get("architectures")):
        flags.warn(f"{start.huggingface.name} is a classifier, and the policy leaves out its score head")
    config.pre_wrap_hooks += adapters
    if flags.fp8 and flags.fp8_recipe == "delayed":
        config.pre_wrap_hooks.append(quantise_only_in_training)
    return config


def config_without_weights(flags: Flags, model: HuggingFaceModel | None) -> ModelConfig:
    return _model_config(flags, model, has_weights=False)


def resolve_inference_model(flags: Flags, start: Start) -> InferenceLayout:
    adapters = adapter_hooks(flags, start)
    config = _model_config(_for_another_model(flags), start.huggingface, has_weights=bool(adapters))
    config.pre_wrap_hooks += adapters
    return InferenceLayout(
        config,
        flags.refit_method,
        flags.refit_execution_batch_bytes,
        flags.rl_verify_model_weights_swap,
        flags.use_tp_pp_dp_mapping,
    )


def auxiliary_specs(flags: Flags, algorithm: Algorithm) -> dict[str, AuxiliaryModel]:
    """Those of the algorithm's models that this run builds."""
    return {name: spec for name, spec in algorithm.auxiliary_models.items() if spec and not flags.rl_rollout_only}


def needs_reference(flags: Flags, algorithm: Algorithm) -> bool:
    has_kl = algorithm.needs_reference or algorithm.penalises_rewards
    for_training = has_kl and not (flags.skip_train or flags.rl_rollout_only)
    return for_training or any(spec.needs_reference for spec in auxiliary_specs(flags, algorithm).values())


def resolve_reference(flags: Flags, start: Start) -> ModelSource:
    """The starting policy unless another is named; never the checkpoint that a run continues from."""
    if start.resumes and not (flags.rl_reference_model or start.checkpoint or start.huggingface):
        raise UserError(
            f"the run in {start.resumes} has no starting model to be its KL reference; pass "
            "--pretrained-checkpoint, --rl-reference-model or --grpo-kl-beta 0"
        )
    return _beside_the_policy(flags, start, flags.rl_reference_model, "reference", loads=True)


def resolve_auxiliary_model(flags: Flags, start: Start, name: str, spec: AuxiliaryModel) -> ModelSource:
    """The starting policy unless another is named. One that trains continues from its own checkpoint."""
    resumes, has_scores = spec.optimisation is not None and start.resumes is not None, spec.output == "scores"
    folder, role = str(auxiliary_folder(Path(flags.load or ""), name)), name.replace("_", " ")
    if resumes and (not checkpoint_exists(folder) or has_score_layer(folder, start.iteration) == (not has_scores)):
        raise UserError(
            f"the run in {start.resumes} has no {role} for --rl-algorithm {flags.rl_algorithm} to continue; "
            "pass its checkpoint as --pretrained-checkpoint, with a new --rl-output-dir"
        )
    source = _beside_the_policy(flags, start, flags[f"rl_{name}"], role, not resumes, has_scores)
    if spec.optimisation is not None and source.huggingface is not None and not flags.rl_dry_run:
        source.huggingface.prepare_export()
    return source


def resolve_teacher(flags: Flags, start: Start, name: str) -> ModelSource:
    return _beside_the_policy(flags, start, name, "teacher", loads=True)


def with_architecture(flags: Flags, start: Start, model: HuggingFaceModel) -> Flags:
    """The flags with this model's layers and sizes in place of the policy's."""
    of_the_policy = start.huggingface.flags if start.huggingface else {}
    own = flags.without(of_the_policy.keys() - model.flags.keys()).with_values(**model.flags)
    own = own.with_values(has_post_norms=model.has_post_norms)
    if flags.num_experts and not own.num_experts:  # expert-parallel ranks are then plain replicas of it
        own = own.without(name for name in own.defaults if name.startswith(("moe_", "expert_")))
        own = own.with_values(recompute_modules=own.recompute_modules and [*filter(_is_dense, own.recompute_modules)])
    return own


def _is_dense(module: str) -> bool:
    return module not in ("moe", "moe_act", "shared_experts")


def _beside_the_policy(
    flags: Flags, start: Start, name: str | None, role: str, loads: bool, may_have_scores: bool = False
) -> ModelSource:
    flags = _for_another_model(flags).with_values(
        disable_parameter_transpose_cache=True,  # its FP8 casts would stay on the device between its few passes
        perform_initialization=False,
        moe_enable_routing_replay=False,  # it is a model of its own, with its own routes
        # Balancing losses are scaled for a mean over tokens, and an auxiliary model's is over responses.
        moe_aux_loss_coeff=[0.0] * len(flags.moe_aux_loss_coeff) if isinstance(flags.moe_aux_loss_coeff, list) else 0.0,
        moe_z_loss_coeff=None,
        moe_router_bias_update_rate=0.0,
    )
    checkpoint = start.checkpoint if name is None else name if checkpoint_exists(name) else None
    if checkpoint is not None:
        step = start.checkpoint_step if name is None else None
        _check_kind(flags, checkpoint, step)
        config = _model_config(flags, start.huggingface, has_weights=False)
        if loads and has_score_layer(checkpoint, step):
            if not may_have_scores:
                raise UserError(f"{checkpoint} has a score head, and the {role} here is a language model; name one")
            config.pre_wrap_hooks.append(install_score_layer)
        return ModelSource(config, checkpoint if loads else None, step, huggingface=start.huggingface)
    model = start.huggingface if name is None else open_model(name, flags.rl_model_family)
    if model is None:
        return ModelSource(_model_config(flags, None, has_weights=False), copies_policy=loads)
    # A family's larger models often have more unused rows. A teacher's are left out of its softmax.
    vocab_size = flags.vocab_size
    if model.config.vocab_size < vocab_size or (model.config.vocab_size > vocab_size and role != "teacher"):
        raise UserError(
            f"the {role} {model.name} has {model.config.vocab_size} tokens and the policy {flags.vocab_size}; "
            f"use a {role} with the policy's vocabulary"
        )
    pattern, own = flags.hybrid_layer_pattern, model.flags.get("hybrid_layer_pattern")
    is_alike = same_setting("hybrid_layer_pattern", pattern, own)
    if not is_alike and (pattern is None or "|" in pattern or flags.moe_router_enable_expert_bias):
        raise UserError(
            f"the {role} {model.name} has the layer pattern {own} and the policy {pattern}, so they cannot be laid "
            f"out alike; use a {role} with the policy's"
        )
    model.check_flags(flags.defaults)
    flags = with_architecture(flags, start, model)
    flags = flags.with_values(hybrid_layer_pattern=pattern if is_alike else own, vocab_size=vocab_size)
    has_scores = loads and (may_have_scores or name is not None) and model.has_score_head()
    if has_scores and not may_have_scores:
        raise UserError(f"{model.name} has a score head, and the {role} here is a language model; name one")
    config = _model_config(flags, model, has_weights=loads)
    if has_scores:
        config.pre_wrap_hooks.insert(-1, install_score_layer)  # before the weights are loaded
    return ModelSource(config, huggingface=model)


def _check_kind(flags: Flags, checkpoint: str, step: int | None) -> None:
    """Megatron would load a transformer into a hybrid's other layers, and leave its Mamba layers without weights."""
    is_hybrid = is_hybrid_checkpoint(checkpoint, step)
    if is_hybrid not in (None, flags.hybrid_layer_pattern is not None):
        saved, built = ("a hybrid", "is not one") if is_hybrid else ("no hybrid", "is one")
        raise UserError(f"{checkpoint} holds {saved} model, and this run's {built}; give the flags it was saved with")


def _for_another_model(flags: Flags) -> Flags:
    """It computes as the policy does outside training, from weights that are not kept in FP8."""
    return flags.with_values(fp8_param_gather=False, fp8=None if flags.fp8_recipe == "delayed" else flags.fp8)


def _model_config(flags: Flags, model: HuggingFaceModel | None, has_weights: bool) -> ModelConfig:
    config = megatron_args.model_config(flags)
    if flags.hybrid_layer_pattern is None:
        config.transformer_layer_spec = layer_spec
    else:
        config.hybrid_stack_spec = ModuleSpec(BinHybridStack)
    if model is not None:
        model.family.configure(config.transformer)
    check_sizes(config.transformer)
    # Pipeline stages tell one another each bin's length. Set late, because the config would refuse it
    # beside the all-gather dispatcher, for which the expert layer pads.
    config.transformer.variable_seq_lengths = True
    config.pre_wrap_hooks.append(guard_checkpoint_names)
    if model is not None:
        model.check_length(flags.inference_max_seq_length)
        config.pre_wrap_hooks.append(model.family.adapt)
        if has_weights:
            model.check_has_weights()
            config.pre_wrap_hooks.append(functools.partial(load_weights, model))
    return config


def check_image_flags(flags: Flags, start: Start) -> None:
    if (vision := start.vision) is None:
        flags.no_effect(IMAGE_SETTINGS, "as the model reads only text")
        return
    flags.no_effect(vision.unused_settings, "on this model's images")
    vision.once_in_use(functools.partial(_check_for_images, flags, vision))
    if flags.rank == 0 and not (flags.rl_dry_run or vision.is_on_demand):
        _ = vision.weights  # read now: an export needs them, and the source may be gone by the last step


def _check_for_images(flags: Flags, vision: VisionTower) -> None:
    if vision.reaches_layers and flags.rl_training_cuda_graphs:
        raise UserError("--rl-training-cuda-graphs would leave out what images add between layers; remove it")
    if not vision.has_whole_tiles and (flags.rl_generator == "vllm" or flags.rl_reference_url):
        raise UserError("vLLM takes tiles of the vision tower's own size alone; change --rl-image-tile-size to that")
    local_reference = [] if flags.rl_reference_url else ["rl_reference_model"]
    for name in (*weights_arguments(flags), *local_reference):
        check_tower(flags, vision, flags.given.get(name, name), flags[name])


def check_tower(flags: Flags, vision: VisionTower, label: str, other: str | None) -> None:
    if other and not checkpoint_exists(other) and not vision.is_in(open_model(other, flags.rl_model_family)):
        raise UserError(
            f"{label} {other} lacks the policy's vision tower and connector, by which it would see the images; "
            "name a model that has the same"
        )
