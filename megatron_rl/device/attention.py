"""What a layer's attention computes, and the calls by which each back end offers it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from megatron_rl.errors import UserError
from megatron_rl.packing.layout import Layout


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One layer's arithmetic. Every path of every back end is handed this, in training and in generation."""

    scale: float
    head_dim: int
    value_head_dim: int
    window: int | None = None
    """How many keys a query sees, its own included. None for all."""
    has_sink: bool = False
    """Whether each head's softmax has one more logit, which belongs to no key."""

    def __post_init__(self) -> None:
        if self.window is not None:
            raise UserError(f"attention with a sliding window (of {self.window} tokens) is not supported")
        if self.has_sink:
            raise UserError("attention sinks are not supported")
        if self.value_head_dim != self.head_dim:
            raise UserError("attention whose values have another head dimension than its keys is not supported")


class StepLayout(NamedTuple):
    """The requests of an engine step, in the order of Megatron's arguments. Their queries are their last positions."""

    most_queries: int
    most_keys: int
    query_starts: Tensor  # [requests + 1]
    key_starts: Tensor  # [requests + 1]
    key_lengths: Tensor  # [requests]
    block_table: Tensor  # [requests, blocks]
    is_decode_only: bool


class Attention(ABC):
    """One layer's attention on one device. Queries and results are [rows, heads, head_dim]."""

    flash_attention_version: int | None = None
    """For Megatron's own attention over the cache."""
    norm_rope_append: Callable[..., Tensor] | None = None
    """One kernel, if there is one, that splits the QKV projection, applies QK-norm and RoPE, and fills the cache."""
    split_norm_rope: Callable[..., tuple[Tensor, ...]] | None = None
    """The same for training: it returns queries, keys and values, and has a gradient."""

    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec

    @abstractmethod
    def apply_rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        """`angles` is [rows, rotary_dim], one for each column of a head that is rotated."""

    @abstractmethod
    def over_bin(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, key_order: Tensor | None) -> Tensor:
        """In training. Keys and values are [keys, groups, head_dim]; `key_order` puts gathered shards in order."""

    @abstractmethod
    def over_cache(
        self, query: Tensor, keys: Tensor, values: Tensor, layout: StepLayout, in_megatron: Callable[..., Tensor]
    ) -> Tensor:
        """In generation, where the query and the result are [rows, 1, heads, head_dim].

        The caches are [blocks, block size, groups, head_dim]. `in_megatron` is Megatron's own way, with flash-attn.
        """
