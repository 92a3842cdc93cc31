"""Whether generation gets a model of its own, built from Megatron's inference-optimised layers."""

from megatron_rl.config import layout
from megatron_rl.config.flags import Flags, first_obstacle
from megatron_rl.config.footprint.resident import Models
from megatron_rl.config.memory import has_memory_saver, room_for_passes, saver_conflicts
from megatron_rl.device import machine
from megatron_rl.device.gpu import transformer_engine
from megatron_rl.errors import UserError
from megatron_rl.generation.megatron.graphs import Graphs

_LEAST_ROOM = 0.25
"""Of a GPU's memory, which the second copy of the weights must leave for activations and the KV cache."""


def choose_inference_layers(flags: Flags, models: Models, graphs: Graphs | None, sees_images: bool) -> str:
    """What `--rl-inference-layers` comes to: "training" or "optimized"."""
    asked = flags.rl_inference_layers
    if not layout.uses_engine(flags):
        flags.no_effect(["rl_inference_layers"], "when Megatron's engine does not generate")
        return "training"
    if asked == "training" or (asked == "auto" and not _would_gain(flags)):
        return "training"
    obstacle = _obstacle(flags, sees_images)
    if asked == "optimized":
        if lack := transformer_engine.lack():
            flags.require("rl_inference_layers", lack)
            return "training"
        if obstacle:
            named = flags.given["rl_inference_layers"]
            raise UserError(f"{named} asks for inference-optimised layers, which do not go with {obstacle}; remove it")
    elif obstacle := obstacle or _cannot_be_offloaded(flags, graphs) or _too_little_memory(flags, models):
        flags.skip_default("generation does not use Megatron's inference-optimised layers", obstacle)
        return "training"
    if graphs is not None:
        flags.no_effect(["moe_pad_experts_for_cuda_graph_inference"], "on inference-optimised layers, which need none")
    return "optimized"


def _would_gain(flags: Flags) -> bool:
    """What they have for a dense model is collectives over NVLink's switch, which came with the H100."""
    if machine.gpu_lack():
        return False
    return bool(flags.num_experts) or (_tensor_ranks(flags) > 1 and machine.capability() >= (9, 0) and flags.bf16)


def _tensor_ranks(flags: Flags) -> int:
    return flags.rl_inference_tensor_model_parallel_size or flags.tensor_model_parallel_size


def _obstacle(flags: Flags, sees_images: bool) -> str | None:
    obstacles = {
        "local layers, without Transformer Engine": flags.transformer_impl != "transformer_engine",
        "FP8": flags.fp8,
        "LoRA": flags.rl_lora_rank,
        "a hybrid model": flags.hybrid_layer_pattern,
        "latent attention": flags.multi_latent_attention,
        "norms that multiply by 1 + weight": flags.layernorm_zero_centered_gamma,
        "a model that sees images": sees_images,
        "biases in linear layers": flags.add_bias_linear or flags.add_qkv_bias,
        "LayerNorm": flags.normalization != "RMSNorm",
        "--use-te-activation-func": flags.use_te_activation_func,
    }
    if flags.num_experts:
        cut = flags.rl_inference_expert_tensor_model_parallel_size or flags.expert_tensor_parallel_size
        is_clamped = {flags.activation_func_clamp_value, flags.activation_func_tanh_clamp_scale} != {None}
        is_changed = is_clamped or flags.glu_linear_offset or flags.moe_mlp_glu_interleave_size
        obstacles |= {
            "experts that are not in bf16": not flags.bf16,
            "experts cut by tensor parallelism (--rl-inference-expert-tensor-model-parallel-size 1 joins them)": (
                cut or _tensor_ranks(flags)
            )
            > 1,
            "experts without --moe-grouped-gemm": not flags.moe_grouped_gemm,
            "an activation other than plain SwiGLU": not flags.swiglu or is_changed,
            "a router that is not in fp32": flags.moe_router_dtype != "fp32",
            "--moe-router-num-groups": flags.moe_router_num_groups,
            "this router's score function": flags.moe_router_score_function not in ("softmax", "sigmoid"),
            "--moe-apply-probs-on-input": flags.moe_apply_probs_on_input,
            "--moe-latent-size": flags.moe_latent_size,
            "--inference-grouped-gemm-backend flashinfer": flags.inference_grouped_gemm_backend == "flashinfer",
            "--inference-moe-nvfp4-recipe": flags.inference_moe_nvfp4_recipe,
        }
    return first_obstacle(obstacles)


def _cannot_be_offloaded(flags: Flags, graphs: Graphs | None) -> str | None:
    """Graphs need the copy to come back to the same addresses."""
    if graphs is None or not flags.rl_offload_inference_model_weights:
        return None
    is_saver_missing = not (has_memory_saver() or flags.rl_inference_model_unified_memory_level)
    return "offloading without a usable torch_memory_saver" if is_saver_missing or saver_conflicts() else None


def _too_little_memory(flags: Flags, models: Models) -> str | None:
    total = machine.gpu_memory_bytes()
    if total is None or layout.has_inference_model(flags):  # the copy is there anyway
        return None
    room = room_for_passes(flags.with_values(rl_inference_layers="optimized"), models, total)
    return "too little memory for a second copy of the weights" if room < _LEAST_ROOM * total else None
