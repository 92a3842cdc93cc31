"""How many parameters a pipeline stage has, on one of its ranks."""

from collections.abc import Iterator
from typing import NamedTuple

from megatron_rl.config.flags import Flags
from megatron_rl.config.footprint import shapes
from megatron_rl.config.footprint.shapes import Block, Stage
from megatron_rl.config.recurrent_states import delta_sizes, layer_state_sizes, mamba_heads

# Where a family has one module for several of the usual ones, LoRA has one adapter for them.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


class Count(NamedTuple):
    dense: float = 0.0
    experts: float = 0.0
    """The routed ones, which have replicas of their own."""

    @property
    def total(self) -> float:
        return self.dense + self.experts


class Parameters(NamedTuple):
    own: Count
    adapters: Count
    in_linear_layers: float
    """Those of `own` that FP8 applies to."""


class _Matrix(NamedTuple):
    name: str
    """As transformers and peft have it."""
    inputs: int
    outputs: int
    is_cut: bool = True


def count(flags: Flags, stage: Stage, has_scores: bool = False) -> Parameters:
    """With `has_scores`, a head for one score replaces the output layer."""
    ranks, hidden = flags.tensor_model_parallel_size, flags.hidden_size
    norm = hidden * (1 if flags.normalization == "RMSNorm" else 2)
    dense = linear = adapters = 0.0
    for block, times in stage.blocks.items():
        matrices = list(_matrices(flags, block))
        own = sum(each.inputs * each.outputs / (ranks if each.is_cut else 1) for each in matrices)
        dense += times * (own + _vectors(flags, block) + norm * shapes.norms_of_a_block(flags))
        linear += times * sum(each.inputs * each.outputs / ranks for each in matrices if each.is_cut)
        adapters += times * _adapters(flags, matrices)
    embedding = flags.padded_vocab_size * hidden / ranks
    if stage.number == 0:
        has_positions = flags.position_embedding_type == "learned_absolute" and not flags.use_rotary_position_embeddings
        dense += embedding + (flags.max_position_embeddings * hidden if has_positions else 0)
    if stage.is_last:
        shares_embedding = stage.number == 0 and not flags.untie_embeddings_and_output_weights
        dense += norm + (hidden if has_scores else 0 if shares_embedding else embedding)
    held = stage.blocks["experts"] * (flags.num_experts or 0) / flags.expert_model_parallel_size
    weights, biases, pairs = (held * each for each in _expert(flags))
    return Parameters(Count(dense, weights + biases), Count(adapters, pairs), linear + weights)


def of_one_backward_pass(flags: Flags, stage: Stage) -> float:
    """The weights that have a gradient outside Megatron's buffer at once.

    Transformer Engine keeps a placeholder for each shape. Otherwise there is one gradient at a time.
    """
    if flags.rl_lora_rank:
        return 0
    ranks = flags.tensor_model_parallel_size
    sizes = [each.inputs * each.outputs / ranks for block in stage.blocks for each in _matrices(flags, block)]
    if flags.transformer_impl == "local":
        embedding = flags.padded_vocab_size * flags.hidden_size / ranks if stage.number == 0 else 0
        return max([embedding, *sizes])
    return sum(sizes) + (_expert(flags)[0] if stage.blocks["experts"] else 0)


def of_whole_model(flags: Flags) -> Count:
    """As transformers counts the language model's: without padding, and a tied embedding once."""
    whole = flags.with_values(
        **dict.fromkeys(["tensor_model_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size"], 1),
        padded_vocab_size=flags.vocab_size,
    )
    chunks = [chunk for stage in shapes.stages_of(flags) for chunk in stage.chunks]
    return count(whole, Stage(0, chunks, is_last=True)).own


def active(flags: Flags, own: Count) -> float:
    """Those that one token meets."""
    return own.dense + own.experts * flags.moe_router_topk / (flags.num_experts or 1)


def _matrices(flags: Flags, block: Block) -> Iterator[_Matrix]:
    hidden = flags.hidden_size
    match block:
        case "attention" if flags.multi_latent_attention:
            yield from _latent_matrices(flags)
        case "attention":
            queries, size = flags.num_attention_heads * shapes.head_size(flags), shapes.head_size(flags)
            yield _Matrix("q_proj", hidden, queries * (2 if flags.attention_output_gate else 1))
            yield from (_Matrix(name, hidden, shapes.query_groups(flags) * size) for name in ("k_proj", "v_proj"))
            yield _Matrix("o_proj", queries, hidden)
        case "delta":
            (keys, values), heads = delta_sizes(flags), flags.linear_num_value_heads
            parts = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
            yield from (_Matrix(f"in_proj_{part}", hidden, size) for part, size in parts.items())
            yield _Matrix("out_proj", values, hidden)
        case "mamba":
            inner, keys = mamba_heads(flags) * flags.mamba_head_dim, flags.mamba_num_groups * flags.mamba_state_dim
            yield _Matrix("mixer.in_proj", hidden, 2 * inner + 2 * keys + mamba_heads(flags))
            yield _Matrix("mixer.out_proj", inner, hidden)
        case "mlp":
            yield from _mlp(flags, shapes.mlp_units(flags))
        case "experts":
            yield _Matrix("router", hidden, flags.num_experts, is_cut=False)
            if shared := flags.moe_shared_expert_intermediate_size:
                yield from _mlp(flags, shared)


def _latent_matrices(flags: Flags) -> Iterator[_Matrix]:
    hidden, heads = flags.hidden_size, flags.num_attention_heads
    if flags.q_lora_rank:
        yield _Matrix("q_a_proj", hidden, flags.q_lora_rank, is_cut=False)
    yield _Matrix("q_b_proj" if flags.q_lora_rank else "q_proj", flags.q_lora_rank or hidden, heads * flags.kv_channels)
    yield _Matrix("kv_a_proj_with_mqa", hidden, flags.kv_lora_rank + flags.qk_pos_emb_head_dim, is_cut=False)
    yield _Matrix("kv_b_proj", flags.kv_lora_rank, heads * (flags.qk_head_dim + flags.v_head_dim))
    yield _Matrix("o_proj", heads * flags.v_head_dim, hidden)


def _mlp(flags: Flags, units: int) -> Iterator[_Matrix]:
    if shapes.is_gated(flags):
        yield _Matrix("gate_proj", flags.hidden_size, units)
    yield _Matrix("up_proj", flags.hidden_size, units)
    yield _Matrix("down_proj", units, flags.hidden_size)


def _vectors(flags: Flags, block: Block) -> float:
    """Biases, inner norms, sinks, convolutions and decays."""
    ranks, hidden, has_biases = flags.tensor_model_parallel_size, flags.hidden_size, flags.add_bias_linear
    match block:
        case "attention" if flags.multi_latent_attention:
            return (flags.q_lora_rank or 0) + flags.kv_lora_rank
        case "attention":
            projected = sum(each.outputs for each in _matrices(flags, block) if each.name != "o_proj")
            cut = projected if has_biases or flags.add_qkv_bias else 0
            cut += flags.num_attention_heads if flags.softmax_type == "learnable" else 0
            return cut / ranks + has_biases * hidden + (2 * shapes.head_size(flags) if flags.qk_layernorm else 0)
        case "delta":
            return (
                layer_state_sizes(flags)[0] + 2 * flags.linear_num_value_heads
            ) / ranks + flags.linear_value_head_dim
        case "mamba":  # a convolution of four taps and a bias; three numbers a head; the gated norm
            return (layer_state_sizes(flags)[0] * 5 / 4 + mamba_heads(flags) * (3 + flags.mamba_head_dim)) / ranks
        case "mlp":
            return has_biases * ((1 + shapes.is_gated(flags)) * shapes.mlp_units(flags) / ranks + hidden)
        case "experts":
            return has_biases * flags.num_experts + (hidden if flags.moe_shared_expert_gate else 0)


def _adapters(flags: Flags, matrices: list[_Matrix]) -> float:
    """Every tensor-parallel rank holds them whole."""
    total = 0
    for target in flags.rl_lora_targets or ():
        if parts := [each for each in matrices if each.name in _FUSED.get(target, (target,))]:
            total += flags.rl_lora_rank * (parts[0].inputs + sum(each.outputs for each in parts))
    return total


def _expert(flags: Flags) -> tuple[float, float, float]:
    """One routed expert's weights, biases and adapters."""
    hidden, units, ranks = flags.hidden_size, shapes.expert_units(flags), shapes.expert_tensor_ranks(flags)
    first = (1 + shapes.is_gated(flags)) * units
    pairs = flags.rl_lora_rank * (2 * hidden + first + units) if "experts" in (flags.rl_lora_targets or ()) else 0
    return hidden * (first + units) / ranks, flags.add_bias_linear * (first / ranks + hidden), pairs
