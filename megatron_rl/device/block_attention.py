"""Attention as a list of blocks, merged by their log-sum-exps: no mask is built and no key is copied."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_rl.device.attention_kernels import Kernel, kernel_for
from megatron_rl.device.cpu.native import attention as native
from megatron_rl.packing.bins import Block


def block_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Sequence[Block],
    scale: float,
    kernel: Kernel | None = None,
) -> Tensor:
    """`query` and the result are [rows, heads, width]; `key` and `value` are [keys, groups, width]."""
    if kernel is None and native.takes(query, key, value):
        # As a view, the values would keep the unrotated queries and keys until the backward pass.
        return native.Attention.apply(query, key, value.contiguous(), _reads(tuple(blocks)), scale)
    return _BlockAttention.apply(query, key, value, blocks, scale, kernel or kernel_for(query.device))


@functools.lru_cache(maxsize=1)  # every layer asks for the same
def _reads(blocks: tuple[Block, ...]) -> native.Reads:
    return native.Reads.of(
        native.Read(range(rows.start, rows.stop), (0,), keys.start, keys.stop, causal) for rows, keys, causal in blocks
    )


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: Sequence[Block],
        scale: float,
        kernel: Kernel,
    ) -> Tensor:
        merged = query.new_empty(query.shape, dtype=torch.float32)
        merged_lse = merged.new_empty(query.shape[:2])
        q, k, v, out, lse = _heads_first(query, key, value, merged, merged_lse)
        for rows, keys, causal in blocks:
            part, part_lse = kernel.forward(q[:, :, rows], k[:, :, keys], v[:, :, keys], causal, scale)
            if causal:
                out[:, :, rows], lse[:, :, rows] = part, part_lse
            else:
                share = torch.sigmoid(part_lse - lse[:, :, rows])
                out[:, :, rows].lerp_(part.float(), share[..., None])
                lse[:, :, rows] = torch.logaddexp(lse[:, :, rows], part_lse)
        output = merged.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, merged_lse)
        ctx.blocks, ctx.scale, ctx.kernel = blocks, scale, kernel
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        totals = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in saved[:3]]
        grad, q, k, v, out, lse, grad_q, grad_k, grad_v = _heads_first(grad_output.contiguous(), *saved, *totals)
        for rows, keys, causal in ctx.blocks:
            inputs = grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows]
            part_q, part_k, part_v = ctx.kernel.backward(*inputs, lse[:, :, rows], causal, ctx.scale)
            grad_q[:, :, rows] += part_q
            grad_k[:, :, keys] += part_k
            grad_v[:, :, keys] += part_v
        return *(total.to(grad_output.dtype) for total in totals), None, None, None
