"""Parallel layouts: whether one fits the model and the launch, and the one that generation uses."""

import itertools
import math

from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

from megatron_rl.config.flags import Flags
from megatron_rl.config.megatron_args import megatron_checks
from megatron_rl.errors import UserError

_TENSOR, _PIPELINE, _CONTEXT = "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"
_EXPERT, _EXPERT_TENSOR = "expert_model_parallel_size", "expert_tensor_parallel_size"
_INFERENCE = {
    _TENSOR: "rl_inference_tensor_model_parallel_size",
    _PIPELINE: "rl_inference_pipeline_model_parallel_size",
    _EXPERT: "rl_inference_expert_model_parallel_size",
    _EXPERT_TENSOR: "rl_inference_expert_tensor_model_parallel_size",
}
_VIRTUAL = ("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank")
_UNEVEN = (
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "pipeline_model_parallel_layout"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
)
RECOMPUTE = (
    *("recompute_granularity", "recompute_activations", "recompute_method", "recompute_num_layers"),
    *("recompute_modules", "moe_layer_recompute"),
)
_REFIT = ["refit_method", "refit_execution_batch_bytes", "rl_verify_model_weights_swap"]


def resolve_training_layout(flags: Flags) -> Flags:
    if flags.num_experts and flags[_TENSOR] > 1:
        flags = flags.with_values(sequence_parallel=True)  # Megatron's expert layers refuse to train without it
    if flags.tensor_model_parallel_size == 1:
        flags.no_effect(["sequence_parallel"], "without --tensor-model-parallel-size")
    _check(flags, {})
    _check_stages(flags)
    if flags.context_parallel_size > 1 and (flags.seq_length or 0) % (2 * flags.context_parallel_size):
        raise UserError(
            f"--context-parallel-size {flags.context_parallel_size} cannot share --seq-length {flags.seq_length}; "
            f"make it a multiple of {2 * flags.context_parallel_size}"
        )
    return flags


def count_replicas(flags: Flags) -> int:
    return flags.world_size // math.prod(flags[name] for name in (_TENSOR, _PIPELINE, _CONTEXT))


def count_launched(flags: Flags) -> int:
    """The ranks that train, and those that only generate."""
    return flags.world_size + (flags.rl_generator_ranks or 0)


def has_even_stages(flags: Flags) -> bool:
    return not (any(flags[name] for name in _UNEVEN) or _marked_stages(flags))


def layer_counts(flags: Flags) -> list[int]:
    """Of each chunk of layers, in the model's order. Chunk `n` is on pipeline stage `n % stages`."""
    stages = flags.pipeline_model_parallel_size
    if flags.hybrid_layer_pattern:
        return list(map(len, hybrid_stages(flags)))
    if (text := flags.pipeline_model_parallel_layout) is not None:
        return [chunk.count(LayerType.decoder) for chunk in PipelineParallelLayerLayout.parse_str_to_list(text)]
    ends = flags.account_for_embedding_in_pipeline_split, flags.account_for_loss_in_pipeline_split
    by_stage = _shared_out(flags, flags.num_layers + sum(ends))
    chunks = flags.num_virtual_stages_per_pipeline_rank or 1
    if per_chunk := flags.num_layers_per_virtual_pipeline_stage:
        chunks = max(1, by_stage[0] // per_chunk)
    counts = [count // chunks for count in by_stage] * chunks if stages > 1 else by_stage
    counts[0] -= ends[0]
    counts[-1] -= ends[1]
    return counts


def _shared_out(flags: Flags, layers: int) -> list[int]:
    first, last = ([] if (count := flags[name]) is None else [count] for name in _UNEVEN[:2])
    others = flags.pipeline_model_parallel_size - len(first + last)
    return [*first, *[(layers - sum(first + last)) // max(others, 1)] * others, *last]


def hybrid_stages(flags: Flags) -> list[str]:
    """The layer pattern of each pipeline stage."""
    pattern, stages = flags.hybrid_layer_pattern, flags.pipeline_model_parallel_size
    if _marked_stages(flags) or stages == 1:
        return pattern.split("|")
    counts = _shared_out(flags, len(pattern))
    return [pattern[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(counts)])]


def _marked_stages(flags: Flags) -> int:
    """How many a hybrid's pattern sets apart, or 0 if it leaves that to the other flags."""
    marks = (flags.hybrid_layer_pattern or "").count("|")
    return marks and marks + 1


def has_inference_model(flags: Flags) -> bool:
    """The engine takes neither context parallelism nor a model in several virtual stages."""
    is_asked = any(flags[own] is not None for own in _INFERENCE.values())
    is_asked |= flags.rl_inference_layers == "optimized"
    return uses_engine(flags) and (is_asked or is_virtual(flags) or flags.context_parallel_size > 1)


def uses_engine(flags: Flags) -> bool:
    return flags.generates and flags.rl_generator == "megatron"


def shares_ranks(flags: Flags) -> bool:
    """Whether the engine runs on the ranks that train, and so in their memory."""
    return uses_engine(flags) and not flags.rl_generator_ranks


def generation_sizes(flags: Flags) -> Flags | None:
    """The arguments with the parallel sizes and the layers of the separate model for generation, if there is one."""
    if not has_inference_model(flags):
        return None
    sizes = {name: flags[own] or flags[name] for name, own in _INFERENCE.items()}
    inference = flags.with_values(
        **sizes, context_parallel_size=1, world_size=flags.rl_generator_ranks or flags.world_size
    )
    dropped = [*_VIRTUAL, "microbatch_group_size_per_vp_stage", "overlap_param_gather_with_optimizer_step"]
    if inference[_PIPELINE] != flags[_PIPELINE]:
        dropped += _UNEVEN
    elif is_virtual(flags):
        dropped.append("pipeline_model_parallel_layout")
    inference = inference.without(dropped)
    if _marked_stages(flags) not in (0, stages := inference[_PIPELINE]):
        # Neighbouring stages are joined if they can be, since the user may have marked them to divide the layers.
        marked, size = hybrid_stages(flags), _marked_stages(flags) // stages
        joined = ["".join(marked)] if len(marked) % stages else map("".join, itertools.batched(marked, size))
        inference = inference.with_values(hybrid_layer_pattern="|".join(joined))
    _check(inference, _INFERENCE)
    return _with_optimised_layers(inference) if flags.rl_inference_layers == "optimized" else inference


def inference_layout(flags: Flags) -> Flags | None:
    """The arguments of a separate model for generation, or None if the training weights themselves serve."""
    if (inference := generation_sizes(flags)) is None:
        flags.no_effect([*_INFERENCE.values(), *_REFIT], "without a separate model for generation")
        return None
    if flags.distributed_backend == "nccl":  # over gloo, every weight would pass through host memory and TCP
        inference = inference.with_defaults(refit_method="nccl")
    if flags.rl_inference_layers == "optimized":
        # Its kernels are not training's, so the first refit is checked, unless rounding may choose other experts.
        verifies = not flags.num_experts or flags.moe_enable_routing_replay
        inference = inference.with_defaults(rl_verify_model_weights_swap=verifies)
    # It takes no batches, but Megatron checks that its replicas could share one, and that saves fall between them.
    prompts = flags.micro_batch_size * count_replicas(inference)
    return inference.with_values(
        perform_initialization=False,
        grpo_prompts_per_step=prompts,
        grpo_iterations=1,
        global_batch_size=prompts * flags.grpo_group_size,
    )


def _with_optimised_layers(flags: Flags) -> Flags:
    # Megatron's layer takes the branch for recomputation in generation too, and that skips the fused residual.
    return flags.without([*RECOMPUTE, "distribute_saved_activations"]).with_values(
        transformer_impl="inference_optimized",
        sequence_parallel=flags[_TENSOR] > 1,
        moe_token_dispatcher_type="alltoall",
        moe_shared_expert_overlap=False,
    )


def is_virtual(flags: Flags) -> bool:
    layout = flags.pipeline_model_parallel_layout
    stages = _marked_stages(flags) if layout is None else PipelineParallelLayerLayout.get_num_stages_from_str(layout)
    return any(flags[name] for name in _VIRTUAL) or stages > flags.pipeline_model_parallel_size


def _check_stages(flags: Flags) -> None:
    stages, virtual = flags.pipeline_model_parallel_size, flags.num_virtual_stages_per_pipeline_rank or 1
    if marked := _marked_stages(flags):
        if marked % stages or stages == 1 or "" in hybrid_stages(flags):
            raise UserError(
                f"--hybrid-layer-pattern marks {marked} stages, and --pipeline-model-parallel-size is {stages}; "
                "mark a multiple of that, none of them empty, or remove every |"
            )
        return
    if flags.pipeline_model_parallel_layout is not None:
        with megatron_checks():
            counts = layer_counts(flags)
        if len(counts) % stages or sum(counts) != flags.num_layers:
            raise UserError(
                f"--pipeline-model-parallel-layout has {sum(counts)} layers in {len(counts)} stages; give it the "
                f"model's {flags.num_layers}, in a multiple of --pipeline-model-parallel-size {stages}"
            )
        return
    ends = [count for name in _UNEVEN[:2] if (count := flags[name]) is not None]
    layers = flags.num_layers + flags.account_for_embedding_in_pipeline_split + flags.account_for_loss_in_pipeline_split
    rest, others = layers - sum(ends), stages - len(ends)
    unit = virtual * (flags.num_layers_per_virtual_pipeline_stage or 1)
    fits = rest == 0 if others == 0 else others > 0 and rest > 0 and rest % (others * unit) == 0
    if not (fits and all(count % virtual == 0 for count in ends)):
        given = (name for name in (_PIPELINE, *_VIRTUAL, *_UNEVEN) if name in flags.given)
        named = ", ".join(f"{flags.given[name]} {flags[name]}" for name in given)
        raise UserError(
            f"the model's {flags.num_layers} layers cannot be shared out by {named}; make the counts add up"
        )


def _check(flags: Flags, renamed: dict[str, str]) -> None:
    """`renamed` gives the flag to blame for a size, where it is not the size's own."""

    def size(name: str) -> int:
        return flags[name] or flags[_TENSOR]  # experts are cut like the rest unless told otherwise

    def flag(name: str) -> str:
        return f"--{renamed.get(name, name).replace('_', '-')} {size(name)}"

    def divides(name: str, count: int | None, what: str) -> None:
        if count is not None and count % size(name):
            raise UserError(f"{flag(name)} does not divide the model's {count} {what}; choose a divisor of {count}")

    if not flags.num_experts and size(_EXPERT) > 1:
        raise UserError(f"{flag(_EXPERT)} needs a model with experts; remove it")
    divides(_TENSOR, flags.num_attention_heads, "attention heads")
    if flags.group_query_attention and size(_TENSOR) % flags.num_query_groups:
        divides(_TENSOR, flags.num_query_groups, "key-value heads")
    divides(_TENSOR, flags.ffn_hidden_size, "MLP units")
    if "M" in (flags.hybrid_layer_pattern or ""):
        divides(_TENSOR, flags.mamba_num_groups, "groups of Mamba heads")
    if flags.linear_attention_freq:
        divides(_TENSOR, flags.linear_num_key_heads, "key heads in gated delta layers")
        divides(_CONTEXT, flags.linear_num_key_heads // size(_TENSOR), "key heads a rank in gated delta layers")
    if has_even_stages(flags):
        divides(_PIPELINE, flags.num_layers, "layers")
    grids = [(_TENSOR, _PIPELINE, _CONTEXT)]
    if flags.num_experts:
        divides(_EXPERT, flags.num_experts, "experts")
        divides(_EXPERT_TENSOR, flags.moe_ffn_hidden_size, "units in each expert")
        grids.append((_EXPERT_TENSOR, _EXPERT, _PIPELINE))
    for grid in grids:
        if flags.world_size % (ranks := math.prod(map(size, grid))):
            has = f"this launch has {flags.world_size}; start that many with torchrun or srun"
            if flags.rl_generator_ranks:
                side = "generate" if renamed else "train"
                has = f"--rl-generator-ranks {flags.rl_generator_ranks} has {flags.world_size} {side}; change it"
            raise UserError(
                f"{' × '.join(flag(name) for name in grid if size(name) > 1)} needs a multiple of {ranks} ranks, "
                f"and {has}, or lower those flags"
            )
