"""From Megatron's CUDA-graph flags to `Graphs`."""

from megatron.core.transformer.enums import InferenceCudaGraphScope as Scope

from megatron_rl.config.flags import Flags, first_obstacle
from megatron_rl.config.layers import attention_shape
from megatron_rl.config.layout import uses_engine
from megatron_rl.config.memory import has_memory_saver, saver_conflicts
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


def graphs_of(flags: Flags, sees_images: bool) -> Graphs | None:
    asked = "enable_cuda_graph" if flags.enable_cuda_graph else "cuda_graph_impl"
    impl = "local" if flags.enable_cuda_graph else flags.cuda_graph_impl
    scope = Scope[flags.inference_cuda_graph_scope] if flags.inference_cuda_graph_scope else None
    in_training = flags.rl_training_cuda_graphs
    if "full_iteration_inference" in (*flags.cuda_graph_modules, *(flags.cuda_graph_scope_deprecated or ())):
        scope = Scope.block
    else:
        flags.no_effect(_PARTS, "here, where a graph always holds whole layers")
    if asked not in flags.given and uses_engine(flags) and not machine.gpu_lack():
        if obstacle := _against_the_default(flags, scope, in_training, sees_images):
            flags.skip_default("generation runs without CUDA graphs", obstacle)
        else:
            impl = "local"

    if impl == "none":
        if in_training:
            raise UserError("--rl-training-cuda-graphs needs graphs; add --cuda-graph-impl local")
        flags.no_effect([*_SIZES.split(), "cuda_graph_warmup_steps"], "without --cuda-graph-impl local")
        return None
    if impl != "local":
        raise UserError(f"--cuda-graph-impl {impl} is not supported: it has no graphs for generation; use local")
    flags.require(asked, machine.gpu_lack())
    if not uses_engine(flags):
        unused = _SIZES.split() if in_training else [*_SIZES.split(), asked]
        flags.no_effect(unused, "when Megatron's engine does not generate")
        if not in_training:
            return None
    elif flags.num_experts and flags.moe_token_dispatcher_type != "alltoall":
        raise UserError("CUDA graphs of experts need --moe-token-dispatcher-type alltoall; use that, the default")
    if (count := flags.inference_dynamic_batching_num_cuda_graphs) < 1 and count != -1:
        raise UserError(f"--inference-dynamic-batching-num-cuda-graphs is {count}; it must be positive, or -1")
    if in_training:
        _check_training(flags)
    return Graphs(_scope(flags, scope, in_training, sees_images), in_training)


def fit_to_graphs(flags: Flags, graphs: Graphs) -> Flags:
    if flags.transformer_impl == "transformer_engine":  # as Megatron does
        flags = flags.with_values(te_rng_tracker=True)
    if not graphs.in_training:
        return flags
    if flags.rl_prefix_sharing and flags.rl_use_sequence_packing:
        flags.warn(
            "with --rl-training-cuda-graphs every bin has one shape, so prompts are not shared and bins are padded"
        )
    return flags.with_values(rl_prefix_sharing=False)


def _against_the_default(flags: Flags, scope: Scope | None, in_training: bool, sees_images: bool) -> str | None:
    """What would be refused beside `--cuda-graph-impl local`."""
    offloads_weights = flags.rl_offload_inference_model_weights
    moves = offloads_weights or flags.kv_cache_management_mode != "persist"
    keeps_addresses = flags.static_kv_memory_pointers and not flags.inference_dynamic_batching_unified_memory_level
    is_saver_needed = (
        flags.kv_cache_management_mode == "offload"
        or (flags.kv_cache_management_mode == "recompute" and keeps_addresses)
        or (offloads_weights and not flags.rl_inference_model_unified_memory_level)
    )
    is_scope_refused = scope == Scope.none or (scope == Scope.block and _needs_layers(flags, in_training, sees_images))
    return first_obstacle(
        {
            "a hybrid model": flags.hybrid_layer_pattern,
            "--fp8-recipe delayed": flags.fp8 and flags.fp8_recipe == "delayed",
            "--moe-token-dispatcher-type": flags.num_experts and flags.moe_token_dispatcher_type != "alltoall",
            "offloading without torch_memory_saver": is_saver_needed and not has_memory_saver(),
            "expandable_segments:True beside torch_memory_saver": moves and saver_conflicts(),
            "--inference-cuda-graph-scope": is_scope_refused,
            "--inference-dynamic-batching-num-cuda-graphs 0": flags.inference_dynamic_batching_num_cuda_graphs == 0,
        }
    )


def _needs_layers(flags: Flags, in_training: bool, sees_images: bool) -> str | None:
    """What keeps the whole model out of one graph, which would leave Python nothing to do between layers."""
    # A stage's input arrives in a new tensor at each step, which is no argument of that graph.
    stages = flags.rl_inference_pipeline_model_parallel_size or flags.pipeline_model_parallel_size
    return first_obstacle(
        {
            "FP8": flags.fp8,
            "a model that sees images": sees_images,  # they replace embeddings, outside any graph
            "--rl-training-cuda-graphs": in_training,
            "pipeline stages": stages > 1,
        }
    )


def _scope(flags: Flags, asked: Scope | None, in_training: bool, sees_images: bool) -> Scope:
    obstacle = _needs_layers(flags, in_training, sees_images)
    if asked == Scope.none or (asked == Scope.block and obstacle):
        raise UserError(f"--inference-cuda-graph-scope {asked.name} does not go with {obstacle or 'graphs'}; remove it")
    return asked or (Scope.layer if obstacle else Scope.block)


def _check_training(flags: Flags) -> None:
    obstacles = {
        "experts, whose shares of a bin vary": flags.num_experts,
        "pipeline stages, which need the same number of bins in every step": flags.pipeline_model_parallel_size > 1,
        "context parallelism, whose lists of keys vary": flags.context_parallel_size > 1,
        "--recompute-granularity full": flags.recompute_granularity == "full",
        "--hidden-dropout, which the old log-probs would then have too": flags.hidden_dropout,
        "a KV cache that moves, which deletes all graphs (add --rl-persist-cuda-graphs)": (
            flags.kv_cache_management_mode != "persist" and not flags.static_kv_memory_pointers
        ),
    }
    if obstacle := first_obstacle(obstacles):
        raise UserError(f"--rl-training-cuda-graphs does not go with {obstacle}; remove one of the two")
    if not kernel_choice.has_fused_spans(*attention_shape(flags)):
        flags.require("rl_training_cuda_graphs", "needs fused attention: bf16 or fp16, on an A100 or later; remove it")
