"""Parallel layouts: whether one fits the model and the launch, and the one that generation uses."""

import argparse
import copy
import itertools
import math

from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

from megatron_rl.config.parsing import Flags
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
_REFIT = ["refit_method", "refit_execution_batch_bytes", "rl_verify_model_weights_swap"]


def check_training_layout(flags: Flags) -> None:
    args = flags.args
    if args.num_experts and getattr(args, _TENSOR) > 1:
        args.sequence_parallel = True  # Megatron's expert layers refuse to train without it
    if args.tensor_model_parallel_size == 1:
        flags.no_effect(["sequence_parallel"], "without --tensor-model-parallel-size")
    _check(args, {})
    _check_stages(flags)
    if args.context_parallel_size > 1 and (args.seq_length or 0) % (2 * args.context_parallel_size):
        raise UserError(
            f"--context-parallel-size {args.context_parallel_size} cannot share --seq-length {args.seq_length}; "
            f"make it a multiple of {2 * args.context_parallel_size}"
        )


def count_replicas(args: argparse.Namespace) -> int:
    return args.world_size // math.prod(getattr(args, name) for name in (_TENSOR, _PIPELINE, _CONTEXT))


def has_even_stages(args: argparse.Namespace) -> bool:
    return not (any(getattr(args, name) for name in _UNEVEN) or _marked_stages(args))


def hybrid_stages(args: argparse.Namespace) -> list[str]:
    """The layer pattern of each pipeline stage."""
    pattern, stages = args.hybrid_layer_pattern, args.pipeline_model_parallel_size
    if _marked_stages(args) or stages == 1:
        return pattern.split("|")
    first, last = ([] if (count := getattr(args, name)) is None else [count] for name in _UNEVEN[:2])
    others = stages - len(first + last)
    counts = [*first, *[(len(pattern) - sum(first + last)) // max(others, 1)] * others, *last]
    return [pattern[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(counts)])]


def _marked_stages(args: argparse.Namespace) -> int:
    """How many a hybrid's pattern sets apart, or 0 if it leaves that to the other flags."""
    marks = (args.hybrid_layer_pattern or "").count("|")
    return marks and marks + 1


def has_inference_model(args: argparse.Namespace) -> bool:
    """The engine takes neither context parallelism nor a model in several virtual stages."""
    is_asked = any(getattr(args, own) is not None for own in _INFERENCE.values())
    is_asked |= args.rl_inference_layers == "optimized"
    return uses_engine(args) and (is_asked or _is_virtual(args) or args.context_parallel_size > 1)


def uses_engine(args: argparse.Namespace) -> bool:
    return args.langrl_env_config is not None and args.rl_generator == "megatron"


def generation_sizes(args: argparse.Namespace) -> argparse.Namespace | None:
    """The arguments with the parallel sizes and the layers of the separate model for generation, if there is one."""
    if not has_inference_model(args):
        return None
    inference = copy.deepcopy(args)
    vars(inference).update({name: getattr(args, own) or getattr(args, name) for name, own in _INFERENCE.items()})
    inference.context_parallel_size = 1
    if args.rl_inference_layers == "optimized":
        _use_optimised_layers(inference)
    return inference


def inference_layout(flags: Flags) -> argparse.Namespace | None:
    """The arguments of a separate model for generation, or None if the training weights themselves serve."""
    args = flags.args
    if (inference := generation_sizes(args)) is None:
        flags.no_effect([*_INFERENCE.values(), *_REFIT], "without a separate model for generation")
        return None
    if args.distributed_backend == "nccl" and "refit_method" not in flags.given:
        inference.refit_method = "nccl"  # over gloo, every weight would pass through host memory and TCP
    if args.rl_inference_layers == "optimized" and "rl_verify_model_weights_swap" not in flags.given:
        # Its kernels are not training's, so the first refit is checked, unless rounding may choose other experts.
        inference.rl_verify_model_weights_swap = not args.num_experts or args.moe_enable_routing_replay
    dropped = [*_VIRTUAL, "microbatch_group_size_per_vp_stage", "overlap_param_gather_with_optimizer_step"]
    if getattr(inference, _PIPELINE) != getattr(args, _PIPELINE):
        dropped += _UNEVEN
    elif _is_virtual(args):
        dropped.append("pipeline_model_parallel_layout")
    vars(inference).update({name: flags.defaults[name] for name in dropped}, perform_initialization=False)
    if _marked_stages(args) not in (0, stages := getattr(inference, _PIPELINE)):
        # Neighbouring stages are joined if they can be, since the user may have marked them to divide the layers.
        marked, size = hybrid_stages(args), _marked_stages(args) // stages
        joined = ["".join(marked)] if len(marked) % stages else map("".join, itertools.batched(marked, size))
        inference.hybrid_layer_pattern = "|".join(joined)
    _check(inference, _INFERENCE)
    # It takes no batches, but Megatron checks that its replicas could share one, and that saves fall between them.
    inference.grpo_prompts_per_step, inference.grpo_iterations = args.micro_batch_size * count_replicas(inference), 1
    inference.global_batch_size = inference.grpo_prompts_per_step * args.grpo_group_size
    return inference


def _use_optimised_layers(args: argparse.Namespace) -> None:
    args.transformer_impl, args.sequence_parallel = "inference_optimized", getattr(args, _TENSOR) > 1
    args.moe_token_dispatcher_type, args.moe_shared_expert_overlap = "alltoall", False
    # Megatron's layer takes the branch for recomputation in generation too, and that skips the fused residual.
    args.recompute_granularity = args.recompute_method = args.recompute_num_layers = args.recompute_modules = None
    args.recompute_activations = args.distribute_saved_activations = args.moe_layer_recompute = False


def _is_virtual(args: argparse.Namespace) -> bool:
    layout = args.pipeline_model_parallel_layout
    stages = _marked_stages(args) if layout is None else PipelineParallelLayerLayout.get_num_stages_from_str(layout)
    return any(getattr(args, name) for name in _VIRTUAL) or stages > args.pipeline_model_parallel_size


def _check_stages(flags: Flags) -> None:
    args = flags.args
    stages, virtual = args.pipeline_model_parallel_size, args.num_virtual_stages_per_pipeline_rank or 1
    if marked := _marked_stages(args):
        if marked % stages or stages == 1 or "" in hybrid_stages(args):
            raise UserError(
                f"--hybrid-layer-pattern marks {marked} stages, and --pipeline-model-parallel-size is {stages}; "
                "mark a multiple of that, none of them empty, or remove every |"
            )
        return
    ends = [count for name in _UNEVEN[:2] if (count := getattr(args, name)) is not None]
    layers = args.num_layers + args.account_for_embedding_in_pipeline_split + args.account_for_loss_in_pipeline_split
    rest, others = layers - sum(ends), stages - len(ends)
    unit = virtual * (args.num_layers_per_virtual_pipeline_stage or 1)
    fits = rest == 0 if others == 0 else others > 0 and rest > 0 and rest % (others * unit) == 0
    if args.pipeline_model_parallel_layout is None and not (fits and all(count % virtual == 0 for count in ends)):
        given = (name for name in (_PIPELINE, *_VIRTUAL, *_UNEVEN) if name in flags.given)
        named = ", ".join(f"{flags.given[name]} {getattr(args, name)}" for name in given)
        raise UserError(f"the model's {args.num_layers} layers cannot be shared out by {named}; make the counts add up")


def _check(args: argparse.Namespace, renamed: dict[str, str]) -> None:
    """`renamed` gives the flag to blame for a size, where it is not the size's own."""

    def size(name: str) -> int:
        return getattr(args, name) or getattr(args, _TENSOR)  # experts are cut like the rest unless told otherwise

    def flag(name: str) -> str:
        return f"--{renamed.get(name, name).replace('_', '-')} {size(name)}"

    def divides(name: str, count: int | None, what: str) -> None:
        if count is not None and count % size(name):
            raise UserError(f"{flag(name)} does not divide the model's {count} {what}; choose a divisor of {count}")

    if not args.num_experts and size(_EXPERT) > 1:
        raise UserError(f"{flag(_EXPERT)} needs a model with experts; remove it")
    divides(_TENSOR, args.num_attention_heads, "attention heads")
    if args.group_query_attention and size(_TENSOR) % args.num_query_groups:
        divides(_TENSOR, args.num_query_groups, "key-value heads")
    divides(_TENSOR, args.ffn_hidden_size, "MLP units")
    if "M" in (args.hybrid_layer_pattern or ""):
        divides(_TENSOR, args.mamba_num_groups, "groups of Mamba heads")
    if has_even_stages(args):
        divides(_PIPELINE, args.num_layers, "layers")
    grids = [(_TENSOR, _PIPELINE, _CONTEXT)]
    if args.num_experts:
        divides(_EXPERT, args.num_experts, "experts")
        divides(_EXPERT_TENSOR, args.moe_ffn_hidden_size, "units in each expert")
        grids.append((_EXPERT_TENSOR, _EXPERT, _PIPELINE))
    for grid in grids:
        if args.world_size % (ranks := math.prod(map(size, grid))):
            raise UserError(
                f"{' × '.join(flag(name) for name in grid if size(name) > 1)} needs a multiple of {ranks} ranks, "
                f"and this launch has {args.world_size}; start that many with torchrun or srun, or lower those flags"
            )
