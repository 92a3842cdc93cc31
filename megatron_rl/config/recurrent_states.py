"""The engine's states for Mamba and gated delta layers: their types, and the memory that they take."""

import itertools
import math

from megatron_rl.config import layout
from megatron_rl.config.flags import Flags
from megatron_rl.errors import UserError

_KEPT_GB = "inference_dynamic_batching_prefix_caching_mamba_gb"
_OF_THE_ENGINE = [_KEPT_GB, "mamba_inference_conv_states_dtype", "mamba_inference_ssm_states_dtype"]
_MAMBA_WINDOW = 4


def has_states(flags: Flags) -> bool:
    return bool(flags.hybrid_layer_pattern or flags.linear_attention_freq)


def resolve_state_types(flags: Flags) -> Flags:
    if not has_states(flags):
        flags.no_effect(_OF_THE_ENGINE, "on a model without Mamba layers or gated delta layers")
        return flags
    if not layout.uses_engine(flags):
        flags.no_effect(_OF_THE_ENGINE, "when Megatron's engine does not generate")
    # Megatron's default rounds the state to bf16 at every token, and the sampler would drift from the trainer.
    own = "bf16" if flags.bf16 else "fp16" if flags.fp16 else "fp32"
    return flags.with_defaults(mamba_inference_ssm_states_dtype="fp32", mamba_inference_conv_states_dtype=own)


def mamba_heads(flags: Flags) -> int:
    return flags.mamba_num_heads or 2 * flags.hidden_size // flags.mamba_head_dim


def engine_stages(engine: Flags) -> list[str]:
    """For each pipeline stage, a `*` for each layer with a KV cache and an `M` for each with a state."""
    if engine.hybrid_layer_pattern:
        return layout.hybrid_stages(engine)
    kinds = "".join("M" if each else "*" for each in engine.linear_attention_freq or [0] * engine.num_layers)
    edges = [0, *itertools.accumulate(layout.layer_counts(engine))]
    stages = [kinds[start:stop] for start, stop in itertools.pairwise(edges)]
    if engine.linear_attention_freq:  # the engine is told of both kinds, even if a stage lacks one
        return [stage + "".join(kind for kind in "M*" if kind not in stage) for stage in stages]
    return stages


def layer_state_sizes(flags: Flags) -> tuple[int, int]:
    """How many numbers one request's convolution window and its memory have, in one layer on all ranks together."""
    if flags.hybrid_layer_pattern:
        inner = mamba_heads(flags) * flags.mamba_head_dim
        channels = inner + 2 * flags.mamba_num_groups * flags.mamba_state_dim
        return channels * _MAMBA_WINDOW, inner * flags.mamba_state_dim
    keys, values = delta_sizes(flags)
    return (2 * keys + values) * flags.linear_conv_kernel_dim, values * flags.linear_key_head_dim


def delta_sizes(flags: Flags) -> tuple[int, int]:
    """Of a gated delta layer's keys, and of its values."""
    keys = flags.linear_num_key_heads * flags.linear_key_head_dim
    return keys, flags.linear_num_value_heads * flags.linear_value_head_dim


def state_gb(flags: Flags, engine: Flags) -> float:
    """The recurrent state of one request, on the fullest rank of the layout that generates."""
    stages = engine_stages(engine)
    if not all("*" in stage for stage in stages):
        raise UserError(
            f"Megatron's engine needs an attention layer in every pipeline stage, and they are {'|'.join(stages)}; "
            "place a | in --hybrid-layer-pattern, or lower --rl-inference-pipeline-model-parallel-size"
        )
    window, memory = layer_state_sizes(flags)
    layer_bytes = window * dtype_bytes(flags.mamba_inference_conv_states_dtype)
    layer_bytes += memory * dtype_bytes(flags.mamba_inference_ssm_states_dtype)
    return max(stage.count("M") for stage in stages) * layer_bytes / engine.tensor_model_parallel_size / 2**30


def dtype_bytes(dtype: object) -> int:
    """Of a flag's word for it, or of the dtype that Megatron's checks make of that."""
    return 4 if "32" in str(dtype) else 1 if "8" in str(dtype) else 2


def resolve_prefix_states(flags: Flags, engine: Flags) -> Flags:
    """The engine skips a cached prefix only if it has kept the state at its end, in memory beside the KV cache."""
    each_gb = state_gb(flags, engine)
    if not (flags.inference_dynamic_batching_enable_prefix_caching and each_gb):
        flags.no_effect([_KEPT_GB], "without prefix caching and Mamba layers")
        return flags.with_values(**{_KEPT_GB: None})
    if not all("M" in stage for stage in engine_stages(engine)):
        if flags[_KEPT_GB]:
            raise UserError(f"{flags.given[_KEPT_GB]} needs a Mamba layer in every pipeline stage; remove it")
        flags.warn("a pipeline stage has no Mamba layer, so the engine computes each prompt for each response")
        return flags
    requests, block = flags.inference_dynamic_batching_max_requests, flags.inference_dynamic_batching_block_size
    in_a_step = min(math.ceil(flags.inference_dynamic_batching_max_tokens / block), 3 * requests)  # Megatron's scratch
    kept = 2 * math.ceil(requests / flags.grpo_group_size)
    if flags.inference_dynamic_batching_prefix_caching_eviction_policy == "lru":  # episodes of several turns
        kept += requests
    flags = flags.with_defaults(**{_KEPT_GB: (in_a_step + kept + 0.5) * each_gb})
    if (size := flags[_KEPT_GB]) and not (in_a_step + 1) * each_gb <= size < math.inf:
        raise UserError(
            f"{flags.given[_KEPT_GB]} cannot hold one prompt's state; raise it to "
            f"{(in_a_step + 1) * each_gb * 1.01:.3g}, or pass 0 to keep none"
        )
    return flags
