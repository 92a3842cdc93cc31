"""From Megatron's CUDA-graph flags to `Graphs`."""

import argparse

from megatron.core.transformer.enums import InferenceCudaGraphScope as Scope

from megatron_rl.config.layers import attention_shape
from megatron_rl.config.layout import uses_engine
from megatron_rl.config.memory import has_memory_saver, saver_conflicts
from megatron_rl.config.parsing import Flags, first_obstacle
from megatron_rl.device import machine
from megatron_rl.device.gpu import kernel_choice
from megatron_rl.errors import UserError
from megatron_rl.generation.megatron.graphs import Graphs

_SIZES = """
    inference_dynamic_batching_num_cuda_graphs decode_only_cuda_graphs inference_cuda_graph_all_prefills
    inference_cuda_graph_max_tokens inference_dynamic_batching_cuda_graph_mixed_prefill_count
    inference_dynamic_batching_cuda_graph_sizing_distribution inference_cuda_graph_scope
    moe_pad_experts_for_cuda_graph_inference"""
_PARTS = ["cuda_graph_modules", "cuda_graph_scope_deprecated"]


def resolve_graphs(flags: Flags, sees_images: bool) -> Graphs | None:
    """Takes the flags out of the arguments, so that only the models that need graphs are built for them."""
    args = flags.args
    asked = "enable_cuda_graph" if args.enable_cuda_graph else "cuda_graph_impl"
    impl = "local" if args.enable_cuda_graph else args.cuda_graph_impl
    scope = Scope[args.inference_cuda_graph_scope] if args.inference_cuda_graph_scope else None
    in_training = args.rl_training_cuda_graphs
    if "full_iteration_inference" in (*args.cuda_graph_modules, *(args.cuda_graph_scope_deprecated or ())):
        scope = Scope.block
    else:
        flags.no_effect(_PARTS, "here, where a graph always holds whole layers")
    if asked not in flags.given and uses_engine(args) and not machine.gpu_lack():
        if obstacle := _against_the_default(args, scope, in_training, sees_images):
            flags.step_aside("generation runs without CUDA graphs", obstacle)
        else:
            impl = "local"
    for name in ("enable_cuda_graph", "cuda_graph_impl", "inference_cuda_graph_scope", "rl_training_cuda_graphs"):
        setattr(args, name, flags.defaults[name])
    args.cuda_graph_modules, args.cuda_graph_scope_deprecated = [], None
    args.moe_pad_experts_for_cuda_graph_inference = False

    if impl == "none":
        if in_training:
            raise UserError("--rl-training-cuda-graphs needs graphs; add --cuda-graph-impl local")
        flags.no_effect([*_SIZES.split(), "cuda_graph_warmup_steps"], "without --cuda-graph-impl local")
        return None
    if impl != "local":
        raise UserError(f"--cuda-graph-impl {impl} is not supported: it has no graphs for generation; use local")
    flags.require(asked, machine.gpu_lack())
    if not uses_engine(args):
        flags.no_effect([*_SIZES.split(), *[asked] * (not in_training)], "when Megatron's engine does not generate")
        if not in_training:
            return None
    elif args.num_experts and args.moe_token_dispatcher_type != "alltoall":
        raise UserError("CUDA graphs of experts need --moe-token-dispatcher-type alltoall; use that, the default")
    if (count := args.inference_dynamic_batching_num_cuda_graphs) < 1 and count != -1:
        raise UserError(f"--inference-dynamic-batching-num-cuda-graphs is {count}; it must be positive, or -1")
    if in_training:
        _check_training(flags)
    args.te_rng_tracker |= args.transformer_impl == "transformer_engine"  # as Megatron does
    return Graphs(_scope(args, scope, in_training, sees_images), in_training)


def _against_the_default(
    args: argparse.Namespace, scope: Scope | None, in_training: bool, sees_images: bool
) -> str | None:
    """What would be refused beside `--cuda-graph-impl local`."""
    offloads_weights = args.rl_offload_inference_model_weights
    moves = offloads_weights or args.kv_cache_management_mode != "persist"
    keeps_addresses = args.static_kv_memory_pointers and not args.inference_dynamic_batching_unified_memory_level
    is_saver_needed = (
        args.kv_cache_management_mode == "offload"
        or (args.kv_cache_management_mode == "recompute" and keeps_addresses)
        or (offloads_weights and not args.rl_inference_model_unified_memory_level)
    )
    is_scope_refused = scope == Scope.none or (scope == Scope.block and _needs_layers(args, in_training, sees_images))
    return first_obstacle(
        {
            "a hybrid model": args.hybrid_layer_pattern,
            "--fp8-recipe delayed": args.fp8 and args.fp8_recipe == "delayed",
            "--moe-token-dispatcher-type": args.num_experts and args.moe_token_dispatcher_type != "alltoall",
            "offloading without torch_memory_saver": is_saver_needed and not has_memory_saver(),
            "expandable_segments:True beside torch_memory_saver": moves and saver_conflicts(),
            "--inference-cuda-graph-scope": is_scope_refused,
            "--inference-dynamic-batching-num-cuda-graphs 0": args.inference_dynamic_batching_num_cuda_graphs == 0,
        }
    )


def _needs_layers(args: argparse.Namespace, in_training: bool, sees_images: bool) -> str | None:
    """What keeps the whole model out of one graph, which would leave Python nothing to do between layers."""
    # A stage's input arrives in a new tensor at each step, which is no argument of that graph.
    stages = args.rl_inference_pipeline_model_parallel_size or args.pipeline_model_parallel_size
    return first_obstacle(
        {
            "FP8": args.fp8,
            "a model that sees images": sees_images,  # they replace embeddings, outside any graph
            "--rl-training-cuda-graphs": in_training,
            "pipeline stages": stages > 1,
        }
    )


def _scope(args: argparse.Namespace, asked: Scope | None, in_training: bool, sees_images: bool) -> Scope:
    obstacle = _needs_layers(args, in_training, sees_images)
    if asked == Scope.none or (asked == Scope.block and obstacle):
        raise UserError(f"--inference-cuda-graph-scope {asked.name} does not go with {obstacle or 'graphs'}; remove it")
    return asked or (Scope.layer if obstacle else Scope.block)


def _check_training(flags: Flags) -> None:
    args = flags.args
    obstacles = {
        "experts, whose shares of a bin vary": args.num_experts,
        "pipeline stages, which need the same number of bins in every step": args.pipeline_model_parallel_size > 1,
        "context parallelism, whose lists of keys vary": args.context_parallel_size > 1,
        "--recompute-granularity full": args.recompute_granularity == "full",
        "--hidden-dropout, which the old log-probs would then have too": args.hidden_dropout,
        "a KV cache that moves, which deletes all graphs (add --rl-persist-cuda-graphs)": (
            args.kv_cache_management_mode != "persist" and not args.static_kv_memory_pointers
        ),
    }
    if obstacle := first_obstacle(obstacles):
        raise UserError(f"--rl-training-cuda-graphs does not go with {obstacle}; remove one of the two")
    if not kernel_choice.has_fused_spans(*attention_shape(args)):
        flags.require("rl_training_cuda_graphs", "needs fused attention: bf16 or fp16, on an A100 or later; remove it")
    if args.rl_prefix_sharing and args.rl_use_sequence_packing:
        flags.warnings.append(
            "with --rl-training-cuda-graphs every bin has one shape, so prompts are not shared and bins are padded"
        )
    args.rl_prefix_sharing = False
