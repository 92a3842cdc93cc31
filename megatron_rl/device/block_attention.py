"""Attention as a list of blocks, merged by their log-sum-exps: no key is copied, and no mask exceeds a block."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_rl.device.attention import AttentionSpec, add_sinks, sink_gradient
from megatron_rl.packing.layout import Block

_TILE_SCORES = 2**26


class Kernel(NamedTuple):
    """Attention over one block. Queries are [1, heads, rows, head_dim]; keys and values [1, groups, rows, head_dim]."""

    forward: Callable[[Tensor, Tensor, Tensor, Block, AttentionSpec], tuple[Tensor, Tensor]]
    """The output and its log-sum-exp."""
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Block, AttentionSpec], tuple[Tensor, ...]]
    """This block's share of the gradient, from the output and log-sum-exp of the *merged* attention."""


def block_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Sequence[Block],
    spec: AttentionSpec,
    kernel: Kernel,
    sinks: Tensor | None = None,
) -> Tensor:
    """`query` and the result are [rows, heads, head_dim]; `key` and `value` are [keys, groups, head_dim]."""
    return _BlockAttention.apply(query, key, value, sinks, blocks, spec, kernel)


def hidden_keys(block: Block, device: torch.device, rows: slice = slice(None)) -> Tensor:
    """[rows, keys]: which keys these of its queries do not see, for a block that is causal or has a reach."""
    queries = torch.arange(block.queries.stop - block.queries.start, device=device)[rows, None]
    keys = torch.arange(block.keys.stop - block.keys.start, device=device)
    if block.reach is None:
        return keys > queries
    too_old = keys <= queries - block.reach
    return too_old | (keys > queries) if block.causal else too_old


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        blocks: Sequence[Block],
        spec: AttentionSpec,
        kernel: Kernel,
    ) -> Tensor:
        merged = query.new_empty(query.shape, dtype=torch.float32)
        merged_lse = merged.new_empty(query.shape[:2])
        q, k, v, out, lse = _heads_first(query, key, value, merged, merged_lse)
        for block in blocks:
            rows, keys = block.queries, block.keys
            part, part_lse = kernel.forward(q[:, :, rows], k[:, :, keys], v[:, :, keys], block, spec)
            if block.causal:
                out[:, :, rows], lse[:, :, rows] = part, part_lse
            else:
                share = torch.sigmoid(part_lse - lse[:, :, rows])
                out[:, :, rows].lerp_(part.float(), share[..., None])
                lse[:, :, rows] = torch.logaddexp(lse[:, :, rows], part_lse)
        if sinks is not None:
            merged, merged_lse = add_sinks(merged, merged_lse, sinks)
        output = merged.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, merged_lse, sinks)
        ctx.blocks, ctx.spec, ctx.kernel = blocks, spec, kernel
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *saved, sinks = ctx.saved_tensors
        totals = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in saved[:3]]
        grad, q, k, v, out, lse, grad_q, grad_k, grad_v = _heads_first(grad_output.contiguous(), *saved, *totals)
        for block in ctx.blocks:
            rows, keys = block.queries, block.keys
            inputs = grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows]
            part_q, part_k, part_v = ctx.kernel.backward(*inputs, lse[:, :, rows], block, ctx.spec)
            grad_q[:, :, rows] += part_q
            grad_k[:, :, keys] += part_k
            grad_v[:, :, keys] += part_v
        grad_sinks = None if sinks is None else sink_gradient(grad_output, saved[3], saved[4], sinks)
        return *(total.to(grad_output.dtype) for total in totals), grad_sinks, None, None, None


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    """[1, heads, …] as [groups, heads a group, …], so that keys broadcast over their query heads."""
    return tensor[0].unflatten(0, (groups, -1)).float()


def _score_tiles(q: Tensor, k: Tensor, block: Block, scale: float) -> Iterator[tuple[slice, Tensor]]:
    """Scores for a few queries at a time, which keeps memory linear in the length."""
    height = max(1, _TILE_SCORES // (q.shape[0] * q.shape[1] * k.shape[2]))
    for start in range(0, q.shape[2], height):
        rows = slice(start, start + height)
        scores = q[:, :, rows] @ k.mT * scale
        if block.causal or block.reach is not None:
            scores.masked_fill_(hidden_keys(block, q.device, rows), -torch.inf)
        yield rows, scores


def _tiled_forward(q: Tensor, k: Tensor, v: Tensor, block: Block, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
    dtype, groups = q.dtype, k.shape[1]
    q, k, v = (_by_group(tensor, groups) for tensor in (q, k, v))
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:-1])
    for rows, scores in _score_tiles(q, k, block, spec.scale):
        lse[:, :, rows] = scores.logsumexp(dim=-1)
        out[:, :, rows] = scores.softmax(dim=-1) @ v
    return out.flatten(0, 1)[None].to(dtype), lse.flatten(0, 1)[None]


def _tiled_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block, spec: AttentionSpec
) -> tuple[Tensor, ...]:
    groups = k.shape[1]
    grad, q, k, v, out, lse = (_by_group(tensor, groups) for tensor in (grad, q, k, v, out, lse))
    grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    mean = (grad * out).sum(dim=-1, keepdim=True)
    for rows, scores in _score_tiles(q, k, block, spec.scale):
        weights = (scores - lse[:, :, rows, None]).exp()
        grad_scores = weights * (grad[:, :, rows] @ v.mT - mean[:, :, rows]) * spec.scale
        grad_q[:, :, rows] = grad_scores @ k
        grad_k += (grad_scores.mT @ q[:, :, rows]).sum(dim=1, keepdim=True)
        grad_v += (weights.mT @ grad[:, :, rows]).sum(dim=1, keepdim=True)
    return tuple(tensor.flatten(0, 1)[None] for tensor in (grad_q, grad_k, grad_v))


TILED = Kernel(_tiled_forward, _tiled_backward)
"""Plain PyTorch, for any device."""
