"""What a pass over full bins holds at its peak: the tensors that a GPU's kernels keep for the backward pass, and
those of the one layer at work.

A width is a count of numbers in the model's dtype, for each token of a context-parallel shard.
"""

from megatron_rl.config.flags import Flags
from megatron_rl.config.footprint import parameters, shapes
from megatron_rl.config.footprint.shapes import Block, Layer, Stage
from megatron_rl.config.recurrent_states import delta_sizes, mamba_heads
from megatron_rl.device.gpu.backend import TILE_LOGITS

EXPERT_IMBALANCE = 1.25
"""The fullest expert-parallel rank's tokens, over the mean."""
_DELTA_CHUNK = 64


def training_bytes(flags: Flags, stage: Stage) -> float:
    kept, recomputed = zip(*(_of_chunk(flags, chunk) for chunk in stage.chunks), strict=True)
    waiting = _chunks_in_flight(flags, stage) * sum(kept) / len(kept)
    in_a_layer = max(recomputed) + max((_gradients(flags, block) for block in stage.blocks), default=0)
    tokens, size = _tokens(flags), shapes.itemsize(flags)
    at_work = max(tokens * size * in_a_layer, _head_bytes(flags, tokens) if stage.is_last else 0)
    angles = 4 * flags.inference_max_seq_length * shapes.head_size(flags)
    return tokens * size * waiting + at_work + size * parameters.of_one_backward_pass(flags, stage) + angles


def forward_bytes(flags: Flags, stage: Stage, tokens: float | None = None) -> float:
    """Without gradients, of a bin or of so many tokens."""
    tokens = tokens or _tokens(flags)
    layer = tokens * shapes.itemsize(flags) * max((_kept(flags, block) for block in stage.blocks), default=0)
    return max(layer, _head_bytes(flags, tokens) if stage.is_last else 0)


def _tokens(flags: Flags) -> float:
    return flags.seq_length * flags.micro_batch_size / flags.context_parallel_size


def _chunks_in_flight(flags: Flags, stage: Stage) -> int:
    """The forward passes that Megatron's schedule has run here before the first backward pass."""
    stages, chunks = flags.pipeline_model_parallel_size, len(stage.chunks)
    later = stages - stage.number - 1
    if chunks == 1:
        return later + 1
    return 2 * later + (chunks - 1) * (flags.microbatch_group_size_per_vp_stage or stages) + 1


def _of_chunk(flags: Flags, layers: list[Layer]) -> tuple[float, float]:
    """The width that waits for the backward pass, and the most that this then computes again."""
    by_layer = {layer: sum(_kept(flags, block) for block in layer) for layer in set(layers)}
    widths, residual = [by_layer[layer] for layer in layers], _residual(flags)
    if flags.recompute_granularity != "full" or not layers:
        dropped = {layer: sum(_recomputed(flags, block) for block in layer) for layer in by_layer}
        return residual + sum(widths) - sum(map(dropped.__getitem__, layers)), max(dropped.values(), default=0)
    size = flags.recompute_num_layers or 1
    if flags.recompute_method == "block":  # the first so many, one by one
        return residual * (1 + min(size, len(layers))) + sum(widths[size:]), max(0, max(widths) - sum(widths[size:]))
    groups = [sum(widths[start : start + size]) for start in range(0, len(widths), size)]
    return residual * (1 + len(groups)), max(groups)


def _residual(flags: Flags) -> float:
    return flags.hidden_size / _sequence_ranks(flags)


def _sequence_ranks(flags: Flags) -> int:
    return flags.tensor_model_parallel_size if flags.sequence_parallel else 1


def _input_share(flags: Flags) -> float:
    """Under FP8, a linear layer keeps its input at one byte a number."""
    return 1 / shapes.itemsize(flags) if flags.fp8 else 1


def _kept(flags: Flags, block: Block) -> float:
    """With the inputs of the block's norms, and its own input."""
    around = _residual(flags) * (shapes.norms_of_a_block(flags) + _input_share(flags))
    ranks = flags.tensor_model_parallel_size
    match block:
        case "attention":
            return around + _attention(flags)
        case "delta":
            # The projection, the convolution's input, the rule's inputs and triangles, and its output twice.
            (keys, values), heads = delta_sizes(flags), flags.linear_num_value_heads
            return around + (4 * keys + 6 * values + heads * (2 * flags.linear_key_head_dim + _DELTA_CHUNK)) / ranks
        case "mamba":  # the projection, and the output before the gate, before the norm and after it
            inner = mamba_heads(flags) * flags.mamba_head_dim
            return around + (5 * inner + 2 * flags.mamba_num_groups * flags.mamba_state_dim) / ranks
        case "mlp":
            return around + _mlp(flags, shapes.mlp_units(flags)) / ranks
        case "experts":
            return around + _router(flags) + _routed(flags) + _shared(flags)


def _attention(flags: Flags) -> float:
    query, key, value, output = shapes.heads_of(flags)
    is_local = flags.transformer_impl == "local" or flags.softmax_type != "vanilla"
    is_latent = flags.multi_latent_attention
    if is_latent and is_local:  # that kernel needs values as wide as the keys
        value, output = key, output + key
    width = (
        query + (key + value) * flags.context_parallel_size + output * (1 + (_input_share(flags) if flags.fp8 else 0))
    )
    angles = (flags.qk_pos_emb_head_dim if is_latent else shapes.head_size(flags)) * 4 / shapes.itemsize(flags)
    if is_latent:  # each latent, before and after its norm
        return width + angles + 2 * ((flags.q_lora_rank or 0) + flags.kv_lora_rank) / _sequence_ranks(flags)
    if flags.qk_layernorm:  # the projection
        width += query + key + value
    elif is_local and flags.context_parallel_size == 1:  # the values are a view of it
        width += query + key
    return width + angles + (2 * query if flags.attention_output_gate else 0)


def _mlp(flags: Flags, units: int) -> float:
    """The first layer's output, and the activation's."""
    if not shapes.is_gated(flags):
        return units * (1 + _input_share(flags))
    steps = 0 if flags.bias_swiglu_fusion or flags.use_te_activation_func else 1  # an unfused one keeps them too
    if steps and (flags.activation_func_clamp_value or flags.glu_linear_offset):
        steps = 4
    return units * (2 + steps + _input_share(flags))


def _routed_rows(flags: Flags) -> float:
    """That this rank's experts get, for each token."""
    imbalance = EXPERT_IMBALANCE if flags.expert_model_parallel_size > 1 else 1
    return flags.moe_router_topk * imbalance * shapes.expert_tensor_ranks(flags) / flags.tensor_model_parallel_size


def _routed(flags: Flags) -> float:
    own = _mlp(flags, shapes.expert_units(flags)) / shapes.expert_tensor_ranks(flags)
    return _routed_rows(flags) * (flags.hidden_size * _input_share(flags) + own)


def _shared(flags: Flags) -> float:
    gated = _residual(flags) if flags.moe_shared_expert_gate else 0
    return _mlp(flags, flags.moe_shared_expert_intermediate_size or 0) / flags.tensor_model_parallel_size + gated


def _router(flags: Flags) -> float:
    """Each expert's score, and three indices for each chosen one."""
    return (5 * flags.num_experts + 24 * flags.moe_router_topk) / shapes.itemsize(flags) / _sequence_ranks(flags)


def _recomputed(flags: Flags, block: Block) -> float:
    """What selective recomputation drops of `_kept`. Fused attention has no scores to drop."""
    is_selective = flags.recompute_granularity == "selective"
    modules = {*((flags.recompute_modules or ()) if is_selective else ()), *["moe"] * flags.moe_layer_recompute}
    dropped = _residual(flags) * _input_share(flags) if "layernorm" in modules and block == "experts" else 0.0
    if block == "mlp" and "mlp" in modules:
        return _kept(flags, block) - _residual(flags)
    if block != "experts":
        return dropped
    if "moe" in modules:
        return dropped + _router(flags) + _routed(flags) + _shared(flags)
    if "moe_act" in modules:
        dropped += _routed_rows(flags) * shapes.expert_units(flags) / shapes.expert_tensor_ranks(flags)
    return dropped + (_shared(flags) if "shared_experts" in modules else 0)


def _gradients(flags: Flags, block: Block) -> float:
    """The most that a block's backward pass adds, less what it has freed by then."""
    hidden, wide = flags.hidden_size, 1 + shapes.is_gated(flags)
    if block == "experts":
        own = wide * shapes.expert_units(flags) / shapes.expert_tensor_ranks(flags)
        # The rows' copies, on their way between ranks, and as the last bias is added to them.
        is_sent = shapes.expert_ranks(flags) > 1
        copies = 2 + is_sent + 2 * flags.add_bias_linear
        return _residual(flags) + _routed_rows(flags) * max(copies * hidden, own)
    if block == "mlp":
        return _residual(flags) + max(2 * hidden, wide * shapes.mlp_units(flags) / flags.tensor_model_parallel_size)
    return _residual(flags) + 2 * hidden


def _head_bytes(flags: Flags, tokens: float) -> float:
    """A tile of logits in float32 and its gradient; the rows that are projected, and their gradient in float32."""
    size, columns = shapes.itemsize(flags), flags.padded_vocab_size / flags.tensor_model_parallel_size
    return (4 + size) * (min(TILE_LOGITS, tokens * columns) + tokens * flags.hidden_size)
