"""Attention and its gradient. Queries are [rows, heads, width]; keys and values are [slots, groups, width]."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_rl.device.cpu.native import library

_MOST_WIDTH = 256
_LANES = 16
_MOST_COPIES = 16
"""In the backward pass each thread sums into its own copy of the keys' gradient."""
_ONE_PAGE = 2**62


class Read(NamedTuple):
    """Query rows that read positions `start` to `stop` of these pages."""

    rows: Sequence[int]
    pages: tuple[int, ...]
    start: int
    stop: int
    causal: bool
    """If so, the rows are the last of those positions. A row is in one such read, and may be in others."""


class Reads:
    def __init__(self, blocks: Tensor, rows: Tensor, pages: Tensor, page_size: int) -> None:
        """A line of `blocks` is a read: its first place in `rows`, its number of rows, its first place in `pages`,
        and its start, stop and causal. The causal ones come first."""
        self.fields: tuple[Tensor | int, ...] = blocks, rows, pages, len(blocks), page_size

    @classmethod
    def of(cls, reads: Iterable[Read]) -> "Reads":
        """Of keys that lie in one page."""
        blocks, rows, pages = [], list[int](), list[int]()
        for read in sorted(reads, key=lambda read: not read.causal):
            blocks.append((len(rows), len(read.rows), len(pages), read.start, read.stop, read.causal))
            rows += read.rows
            pages += read.pages
        first, second, third = (torch.tensor(each, dtype=torch.long) for each in (blocks, rows, pages))
        return cls(first, second, third, _ONE_PAGE)


def fits(dtype: torch.dtype, width: int) -> bool:
    return dtype == torch.float32 and width <= _MOST_WIDTH and library.lack() is None


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    is_adjacent = query.stride(2) == key.stride(2) == value.stride(2) == 1
    return is_adjacent and query.shape[2] == value.shape[2] <= _MOST_WIDTH and library.takes(query, key, value)


def attend(query: Tensor, key: Tensor, value: Tensor, reads: Reads, scale: float) -> tuple[Tensor, Tensor]:
    """The output, with zeros in rows that read nothing, and each head's log-sum-exp."""
    output, lse = query.new_zeros(query.shape), query.new_zeros(query.shape[:2])
    library.call("attention", *_fields(query, key, value, output, lse, reads, scale))
    return output, lse


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, reads: Reads, scale: float) -> Tensor:
        output, lse = attend(query, key, value, reads, scale)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.reads, ctx.scale = reads, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        (slots, groups, width), threads = key.shape, min(torch.get_num_threads(), _MOST_COPIES)
        of_query = torch.zeros_like(output)
        copies = [key.new_zeros(threads, slots * groups, width + -width % _LANES) for _ in range(2)]
        inputs = _fields(query, key, value, output, lse, ctx.reads, ctx.scale)
        library.call("attention_gradient", *inputs, grad.contiguous(), of_query, *copies, threads=threads)
        return of_query, *(each[..., :width].sum(dim=0).view(key.shape) for each in copies), None, None


def _fields(
    query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, reads: Reads, scale: float
) -> tuple[Tensor | int | float, ...]:
    return query, key, value, output, lse, *reads.fields, query.shape[1], *key.shape[1:], float(scale)
