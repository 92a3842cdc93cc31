"""A model's layers by pipeline stage, and the sizes that Megatron has not yet filled in."""

import functools
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from megatron_rl.config.flags import Flags
from megatron_rl.config.layout import layer_counts

type Block = Literal["attention", "delta", "mamba", "mlp", "experts"]
type Layer = tuple[Block, ...]
"""Each of its blocks has a norm before it and a residual around it."""

_OF_A_HYBRID: dict[str, Layer] = {"*": ("attention",), "M": ("mamba",), "-": ("mlp",), "E": ("experts",)}


@dataclass(frozen=True)
class Stage:
    number: int
    chunks: list[list[Layer]]
    """More than one under virtual pipeline stages."""
    is_last: bool

    @functools.cached_property
    def blocks(self) -> Counter[Block]:
        return Counter(block for chunk in self.chunks for layer in chunk for block in layer)


class Heads(NamedTuple):
    """The widths of a token's queries, keys and values, and of attention's output, on one tensor-parallel rank."""

    query: float
    key: float
    value: float
    output: float


def stages_of(flags: Flags) -> list[Stage]:
    layers, count = _layers(flags), flags.pipeline_model_parallel_size
    edges = [0, *itertools.accumulate(layer_counts(flags))]
    chunks = [layers[start:stop] for start, stop in itertools.pairwise(edges)]
    return [Stage(number, chunks[number::count], number == count - 1) for number in range(count)]


def _layers(flags: Flags) -> list[Layer]:
    if pattern := flags.hybrid_layer_pattern:
        return [_OF_A_HYBRID[kind] for kind in pattern.replace("|", "")]
    sparse = flags.moe_layer_freq if flags.num_experts else [0] * flags.num_layers
    if isinstance(sparse, int):
        sparse = [layer % sparse == 0 for layer in range(flags.num_layers)]
    kinds = zip(flags.linear_attention_freq or itertools.repeat(0), sparse, strict=False)
    return [("delta" if is_delta else "attention", "experts" if is_sparse else "mlp") for is_delta, is_sparse in kinds]


def heads_of(flags: Flags) -> Heads:
    ranks, size = flags.tensor_model_parallel_size, head_size(flags)
    heads = flags.num_attention_heads / ranks
    if flags.multi_latent_attention:
        return Heads(heads * size, heads * size, heads * flags.v_head_dim, heads * flags.v_head_dim)
    keys = max(1, query_groups(flags) / ranks) * size
    return Heads(heads * size, keys, keys, heads * size)


def cached_token_bytes(flags: Flags) -> int:
    """In one layer, on one rank. Every rank holds a token's whole latent."""
    if flags.multi_latent_attention:
        return (flags.kv_lora_rank + flags.qk_pos_emb_head_dim) * itemsize(flags)
    return round(2 * heads_of(flags).key) * itemsize(flags)


def itemsize(flags: Flags) -> int:
    return 2 if flags.bf16 or flags.fp16 else 4


def head_size(flags: Flags) -> int:
    return flags.kv_channels or flags.hidden_size // flags.num_attention_heads


def query_groups(flags: Flags) -> int:
    return flags.num_query_groups if flags.group_query_attention else flags.num_attention_heads


def is_gated(flags: Flags) -> bool:
    return flags.swiglu or flags.quick_geglu


def mlp_units(flags: Flags) -> int:
    usual = int(4 * flags.hidden_size * 2 / 3 / 64) * 64 if flags.swiglu else 4 * flags.hidden_size
    return flags.ffn_hidden_size or usual


def expert_units(flags: Flags) -> int:
    return flags.moe_ffn_hidden_size or mlp_units(flags)


def expert_tensor_ranks(flags: Flags) -> int:
    return flags.expert_tensor_parallel_size or flags.tensor_model_parallel_size


def expert_ranks(flags: Flags) -> int:
    """Those that together hold one copy of a layer's experts."""
    return flags.expert_model_parallel_size * expert_tensor_ranks(flags)


def norms_of_a_block(flags: Flags) -> int:
    return 2 if flags.values.get("has_post_norms") else 1
