"""What a layer's attention computes, and the calls by which each back end offers it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.packing.layout import Layout


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One layer's arithmetic. Every path of every back end is handed this, in training and in generation."""

    scale: float
    head_dim: int
    value_head_dim: int
    window: int | None = None
    """How many keys a query sees, its own included, counted along its own path in the tree. None for all."""
    has_sink: bool = False
    """Whether each head's softmax has one more logit, which belongs to no key."""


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
    """One layer's attention on one device.

    Queries are [rows, heads, head_dim], and results [rows, heads, value_head_dim].
    `sinks` is [heads], of any float type, and is given if the spec has a sink.
    """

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
    def over_bin(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: Layout,
        key_order: Tensor | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """In training. Keys and values are [keys, groups, their width]; `key_order` puts gathered shards in order."""

    @abstractmethod
    def over_cache(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        layout: StepLayout,
        in_megatron: Callable[..., Tensor],
        sinks: Tensor | None = None,
    ) -> Tensor:
        """In generation, where the query and the result are [rows, 1, heads, their width].

        The caches are [blocks, block size, groups, their width]. `in_megatron` is Megatron's own way, with flash-attn,
        which takes the window from the model's config.
        """

    @abstractmethod
    def over_latents(self, query: Tensor, cache: Tensor, layout: StepLayout) -> Tensor:
        """In generation with multi-latent attention, which has no window or sink. Padding rows come back as zeros.

        `cache` is [blocks, block size, head_dim]: one key for all heads, whose first `value_head_dim` columns are the
        value.
        """


def at_one_width(attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """For kernels that take keys and values of one width. Columns of zeros change no score and no other column."""
    width = max(key.shape[-1], value.shape[-1])
    output = attend(*(widened(each, width) for each in (query, key, value)))
    return output if value.shape[-1] == width else output[..., : value.shape[-1]].contiguous()


def widened(tensor: Tensor, width: int) -> Tensor:
    """With zeros up to `width` columns, and with its columns side by side in memory, which fused kernels assume."""
    if tensor.shape[-1] < width:
        tensor = F.pad(tensor, (0, width - tensor.shape[-1]))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def add_sinks(output: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp, [rows, heads], once each softmax includes its head's sink.

    A sink is a key whose value is zero. So a kernel's backward pass, given these two, is exact for the real keys.
    """
    sinks = sinks.to(lse.dtype)
    return (output * torch.sigmoid(lse - sinks)[..., None]).to(output.dtype), torch.logaddexp(lse, sinks)


def sink_gradient(grad: Tensor, output: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """−Σ exp(sink − lse) · (grad · output) over the rows, for the output and log-sum-exp that `add_sinks` gave."""
    weights = (sinks.to(lse.dtype) - lse).exp()
    return -(weights * (grad.to(lse.dtype) * output).sum(dim=-1)).sum(dim=0).to(sinks.dtype)
