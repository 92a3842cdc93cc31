"""Whether generation gets a model of its own, built from Megatron's inference-optimised layers."""

import argparse

from megatron_rl.config import footprint, layout
from megatron_rl.config.memory import has_memory_saver, saver_conflicts
from megatron_rl.config.parsing import Flags, first_obstacle
from megatron_rl.device import machine
from megatron_rl.device.gpu import transformer_engine
from megatron_rl.errors import UserError
from megatron_rl.generation.megatron.graphs import Graphs

_LEAST_ROOM = 0.25
"""Of a GPU's memory, which the second copy of the weights must leave for activations and the KV cache."""


def resolve_inference_layers(flags: Flags, models: footprint.Models, graphs: Graphs | None, sees_images: bool) -> None:
    """Turns `--rl-inference-layers auto` into one of the other two."""
    args, asked = flags.args, flags.args.rl_inference_layers
    args.rl_inference_layers = "training"
    if not layout.uses_engine(args):
        flags.no_effect(["rl_inference_layers"], "when Megatron's engine does not generate")
        return
    if asked == "training" or (asked == "auto" and not _would_gain(args)):
        return
    obstacle = _obstacle(args, sees_images)
    if asked == "optimized":
        if lack := transformer_engine.lack():
            flags.require("rl_inference_layers", lack)
            return
        if obstacle:
            named = flags.given["rl_inference_layers"]
            raise UserError(f"{named} asks for inference-optimised layers, which do not go with {obstacle}; remove it")
    elif obstacle := obstacle or _cannot_be_offloaded(args, graphs) or _too_little_memory(flags, models):
        flags.step_aside("generation does not use Megatron's inference-optimised layers", obstacle)
        return
    args.rl_inference_layers = "optimized"
    if graphs is not None:
        flags.no_effect(["moe_pad_experts_for_cuda_graph_inference"], "on inference-optimised layers, which need none")


def _would_gain(args: argparse.Namespace) -> bool:
    """What they have for a dense model is collectives over NVLink's switch, which came with the H100."""
    if machine.gpu_lack():
        return False
    return bool(args.num_experts) or (_tensor_ranks(args) > 1 and machine.capability() >= (9, 0) and args.bf16)


def _tensor_ranks(args: argparse.Namespace) -> int:
    return args.rl_inference_tensor_model_parallel_size or args.tensor_model_parallel_size


def _obstacle(args: argparse.Namespace, sees_images: bool) -> str | None:
    obstacles = {
        "local layers, without Transformer Engine": args.transformer_impl != "transformer_engine",
        "FP8": args.fp8,
        "LoRA": args.rl_lora_rank,
        "a hybrid model": args.hybrid_layer_pattern,
        "a model that sees images": sees_images,
        "biases in linear layers": args.add_bias_linear or args.add_qkv_bias,
        "LayerNorm": args.normalization != "RMSNorm",
        "--use-te-activation-func": args.use_te_activation_func,
    }
    if args.num_experts:
        cut = args.rl_inference_expert_tensor_model_parallel_size or args.expert_tensor_parallel_size
        is_clamped = {args.activation_func_clamp_value, args.activation_func_tanh_clamp_scale} != {None}
        is_changed = is_clamped or args.glu_linear_offset or args.moe_mlp_glu_interleave_size
        obstacles |= {
            "experts that are not in bf16": not args.bf16,
            "experts cut by tensor parallelism (--rl-inference-expert-tensor-model-parallel-size 1 joins them)": (
                cut or _tensor_ranks(args)
            )
            > 1,
            "experts without --moe-grouped-gemm": not args.moe_grouped_gemm,
            "an activation other than plain SwiGLU": not args.swiglu or is_changed,
            "a router that is not in fp32": args.moe_router_dtype != "fp32",
            "--moe-router-num-groups": args.moe_router_num_groups,
            "this router's score function": args.moe_router_score_function not in ("softmax", "sigmoid"),
            "--moe-apply-probs-on-input": args.moe_apply_probs_on_input,
            "--moe-latent-size": args.moe_latent_size,
            "--inference-grouped-gemm-backend flashinfer": args.inference_grouped_gemm_backend == "flashinfer",
            "--inference-moe-nvfp4-recipe": args.inference_moe_nvfp4_recipe,
        }
    return first_obstacle(obstacles)


def _cannot_be_offloaded(args: argparse.Namespace, graphs: Graphs | None) -> str | None:
    """Graphs need the copy to come back to the same addresses."""
    if graphs is None or not args.rl_offload_inference_model_weights:
        return None
    is_saver_missing = not (has_memory_saver() or args.rl_inference_model_unified_memory_level)
    return "offloading without a usable torch_memory_saver" if is_saver_missing or saver_conflicts() else None


def _too_little_memory(flags: Flags, models: footprint.Models) -> str | None:
    args, total = flags.args, machine.gpu_memory_bytes()
    if total is None or layout.has_inference_model(args):  # the copy is there anyway
        return None
    generation = argparse.Namespace(**vars(args) | {"transformer_impl": "inference_optimized"})
    room = footprint.estimate(args, generation, models, total).room
    return "too little memory for a second copy of the weights" if room < _LEAST_ROOM * total else None
