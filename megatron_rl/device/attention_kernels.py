"""Attention over one block, with the log-sum-exp that lets blocks be merged.

Queries are [1, heads, rows, width]; keys and values are [1, groups, rows, width]. The backward functions
take the output and log-sum-exp of the *merged* attention, and so return this block's share of the gradient.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_TILE_SCORES = 2**26


class Kernel(NamedTuple):
    forward: Callable[[Tensor, Tensor, Tensor, bool, float], tuple[Tensor, Tensor]]
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, bool, float], tuple[Tensor, ...]]


def kernel_for(device: torch.device) -> Kernel:
    return FUSED_CPU if device.type == "cpu" else TILED


def masked_forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """For a batch of any size, on a CPU. `mask` is added to the scores."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask.to(q.dtype), scale=scale)


def _fused_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)


def _fused_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, ...]:
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(grad, q, k, v, out, lse, 0.0, causal, scale=scale)


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    """[1, heads, …] as [groups, heads a group, …], so that keys broadcast over their query heads."""
    return tensor[0].unflatten(0, (groups, -1)).float()


def _score_tiles(q: Tensor, k: Tensor, causal: bool, scale: float) -> Iterator[tuple[slice, Tensor]]:
    """Scores for a few queries at a time, which keeps memory linear in the length."""
    height = max(1, _TILE_SCORES // (q.shape[0] * q.shape[1] * k.shape[2]))
    for start in range(0, q.shape[2], height):
        rows = slice(start, start + height)
        scores = q[:, :, rows] @ k.mT * scale
        if causal:
            future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(start + 1)
            scores.masked_fill_(future, -torch.inf)
        yield rows, scores


def _tiled_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    dtype, groups = q.dtype, k.shape[1]
    q, k, v = (_by_group(tensor, groups) for tensor in (q, k, v))
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:-1])
    for rows, scores in _score_tiles(q, k, causal, scale):
        lse[:, :, rows] = scores.logsumexp(dim=-1)
        out[:, :, rows] = scores.softmax(dim=-1) @ v
    return out.flatten(0, 1)[None].to(dtype), lse.flatten(0, 1)[None]


def _tiled_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, ...]:
    groups = k.shape[1]
    grad, q, k, v, out, lse = (_by_group(tensor, groups) for tensor in (grad, q, k, v, out, lse))
    grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    mean = (grad * out).sum(dim=-1, keepdim=True)
    for rows, scores in _score_tiles(q, k, causal, scale):
        weights = (scores - lse[:, :, rows, None]).exp()
        grad_scores = weights * (grad[:, :, rows] @ v.mT - mean[:, :, rows]) * scale
        grad_q[:, :, rows] = grad_scores @ k
        grad_k += (grad_scores.mT @ q[:, :, rows]).sum(dim=1, keepdim=True)
        grad_v += (weights.mT @ grad[:, :, rows]).sum(dim=1, keepdim=True)
    return tuple(tensor.flatten(0, 1)[None] for tensor in (grad_q, grad_k, grad_v))


FUSED_CPU = Kernel(_fused_forward, _fused_backward)
TILED = Kernel(_tiled_forward, _tiled_backward)
"""Plain PyTorch, for any device."""
