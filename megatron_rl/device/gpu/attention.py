"""Attention over a bin's spans, in one call of a fused variable-length kernel. Not yet run on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_rl.packing.spans import Spans


def torch_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
    """FlashAttention-2, as built into PyTorch, whose causal mask is aligned at the bottom right.

    The public `varlen_attn` takes grouped keys only after torch 2.11, and may choose a kernel that aligns otherwise.
    """
    longest = max(spans.most_queries, 2), max(spans.most_keys, 2)  # at 1 it takes the call for a decoding step
    starts = spans.query_starts, spans.key_starts
    flash = torch.ops.aten._flash_attention_forward
    return flash(query, key, value, *starts, *longest, 0.0, True, False, scale=scale)[0]


def over_spans(
    attend: Callable[[Tensor, Tensor, Tensor, Spans], Tensor], query: Tensor, key: Tensor, value: Tensor, spans: Spans
) -> Tensor:
    """Give each span its keys. The backward pass gathers them again, so no layer keeps a prompt's copies."""
    if (rows := spans.key_rows) is None:
        return attend(query, key, value, spans)
    keys, values = _Gather.apply(key, rows), _Gather.apply(value, rows)
    sources = {id(keys): key.detach(), id(values): value.detach()}

    def pack(tensor: Tensor) -> tuple[Tensor, bool]:
        return (sources[id(tensor)], True) if id(tensor) in sources else (tensor.detach(), False)

    def unpack(packed: tuple[Tensor, bool]) -> Tensor:
        return packed[0].index_select(0, rows) if packed[1] else packed[0]

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return attend(query, keys, values, spans)


class _Gather(torch.autograd.Function):
    """Sums a prompt's gradients in float32. Autograd's own would round to bf16 after each response."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, rows: Tensor) -> Tensor:
        ctx.shape, ctx.rows = source.shape, rows
        return source.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.rows, grad.float()).to(grad.dtype), None
