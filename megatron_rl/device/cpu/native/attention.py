"""Attention and its gradient. Queries are [rows, heads, head_dim]; keys and values are [slots, groups, head_dim]."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_rl.device.attention import AttentionSpec
from megatron_rl.device.cpu.native import library
from megatron_rl.packing.layout import Block

_MOST_HEAD_DIM = 256
_LANES = 16
_MOST_COPIES = 16
"""In the backward pass each thread sums into its own copy of the keys' gradient."""
_ONE_PAGE = 2**62


class Reads(NamedTuple):
    """Which query rows read which keys. A row is in one causal read, and may be in others."""

    blocks: Tensor
    """A line for each read, the causal ones first: its first place in `rows`, its number of rows, its first place in
    `pages`, the start and stop of its positions in those pages, and whether the rows are the last of those."""
    rows: Tensor
    pages: Tensor
    block_count: int
    page_size: int


@functools.lru_cache(maxsize=1)  # every layer asks for the same
def reads_of(blocks: tuple[Block, ...]) -> Reads:
    """Of a bin, whose keys lie in one page."""
    lines = [(rows.start, rows.stop - rows.start, 0, keys.start, keys.stop, causal) for rows, keys, causal in blocks]
    every_row = torch.arange(max(block.queries.stop for block in blocks))
    return Reads(torch.tensor(lines), every_row, torch.zeros(1, dtype=torch.long), len(lines), _ONE_PAGE)


def fits(dtype: torch.dtype, head_dim: int) -> bool:
    return dtype == torch.float32 and head_dim <= _MOST_HEAD_DIM and library.lack() is None


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    is_adjacent = query.stride(2) == key.stride(2) == value.stride(2) == 1
    return is_adjacent and query.shape[2] == value.shape[2] <= _MOST_HEAD_DIM and library.takes(query, key, value)


def attend(query: Tensor, key: Tensor, value: Tensor, reads: Reads, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
    """The output, with zeros in rows that read nothing, and each head's log-sum-exp."""
    output, lse = query.new_zeros(query.shape), query.new_zeros(query.shape[:2])
    library.call("attention", *_fields(query, key, value, output, lse, reads, spec))
    return output, lse


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, reads: Reads, spec: AttentionSpec) -> Tensor:
        output, lse = attend(query, key, value, reads, spec)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.reads, ctx.spec = reads, spec
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        (slots, groups, head_dim), threads = key.shape, min(torch.get_num_threads(), _MOST_COPIES)
        of_query = torch.zeros_like(output)
        copies = [key.new_zeros(threads, slots * groups, head_dim + -head_dim % _LANES) for _ in range(2)]
        inputs = _fields(query, key, value, output, lse, ctx.reads, ctx.spec)
        library.call("attention_gradient", *inputs, grad.contiguous(), of_query, *copies, threads=threads)
        return of_query, *(each[..., :head_dim].sum(dim=0).view(key.shape) for each in copies), None, None


def _fields(
    query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, reads: Reads, spec: AttentionSpec
) -> tuple[Tensor | int | float, ...]:
    return query, key, value, output, lse, *reads, query.shape[1], *key.shape[1:], float(spec.scale)
