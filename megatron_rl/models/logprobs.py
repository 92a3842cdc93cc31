"""Log-probs of target tokens from hidden states, a few vocabulary columns at a time."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_MIN_TILE_COLUMNS = 1024
_TILE_LOGITS = {"cpu": 2**21, "cuda": 2**26}


def target_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab_size: int,
    temperature: float,
    group: dist.ProcessGroup | None = None,
    with_entropy: bool = False,
) -> Tensor:
    """log softmax(hidden·Wᵀ / temperature)[target], where `weight` is this rank's rows of W."""
    first = 0 if group is None else group.rank() * len(weight)
    real_rows = min(max(vocab_size - first, 0), len(weight))
    return _TargetLogProbs.apply(hidden, weight, targets - first, real_rows, temperature, group, with_entropy)


def _logit_tiles(
    hidden: Tensor, weight: Tensor, targets: Tensor, real_rows: int, temperature: float
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """(vocabulary rows, their float32 logits, each target's column, whether it lies in this tile)."""
    width = max(_MIN_TILE_COLUMNS, _TILE_LOGITS[hidden.device.type] // max(1, len(hidden)))
    for start in range(0, real_rows, width):
        stop = min(start + width, real_rows)
        logits = (hidden @ weight[start:stop].T).float()
        if temperature != 1:
            logits /= temperature
        column = (targets - start).clamp(0, stop - start - 1)[:, None]
        yield slice(start, stop), logits, column, (targets >= start) & (targets < stop)


class _TargetLogProbs(torch.autograd.Function):
    """The backward pass computes each tile again, so no tokens × vocabulary tensor ever exists."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        real_rows: int,
        temperature: float,
        group: dist.ProcessGroup | None,
        with_entropy: bool,
    ) -> Tensor:
        chosen = hidden.new_zeros(len(hidden), dtype=torch.float32)
        # Near 30, float32 steps are 2e-6, and every probability would be off by that same factor. Real
        # embeddings share a large mean, which would turn that into an error of 1e-4 in some gradients.
        lse = torch.full_like(chosen, -torch.inf, dtype=torch.float64)
        mean = torch.zeros_like(lse)  # of the logits under the softmax; the entropy is lse − mean
        for _, logits, column, inside in _logit_tiles(hidden, weight, targets, real_rows, temperature):
            chosen = torch.where(inside, logits.gather(1, column).squeeze(1), chosen)
            top = logits.amax(dim=1)
            logits.sub_(top[:, None])
            weights = logits.exp() if with_entropy else logits.exp_()
            total = weights.sum(dim=1).double()
            tile_lse = top + total.log()
            lse = torch.logaddexp(lse, tile_lse)
            if with_entropy:
                mean += (tile_lse - lse).exp() * (top + logits.mul_(weights).sum(dim=1) / total - mean)
        if group is not None and group.size() > 1 and len(hidden):
            parts = [lse.new_empty(3, len(lse)) for _ in range(group.size())]
            dist.all_gather(parts, torch.stack([chosen.double(), lse, mean]), group=group)
            chosens, lses, means = torch.stack(parts, dim=1)
            chosen, lse, mean = chosens.sum(dim=0), lses.logsumexp(dim=0), (lses.softmax(dim=0) * means).sum(dim=0)
        ctx.save_for_backward(hidden, weight, targets, lse, mean)
        ctx.real_rows, ctx.temperature, ctx.with_entropy = real_rows, temperature, with_entropy
        return (torch.stack([chosen - lse, lse - mean]) if with_entropy else chosen - lse).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, lse, mean = ctx.saved_tensors
        grad = (grad / ctx.temperature)[..., None]
        grad, grad_entropy = grad if ctx.with_entropy else (grad, None)
        shift = lse.float()[:, None]
        rounding = (shift - lse[:, None]).exp().float()  # what making `lse` a float32 left out
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight)
        grad_weight[ctx.real_rows :] = 0
        for rows, logits, column, inside in _logit_tiles(hidden, weight, targets, ctx.real_rows, ctx.temperature):
            # ∂ℓ/∂z = one-hot − softmax, and ∂H/∂z = −softmax·(z − mean)
            scale = -grad * rounding
            if grad_entropy is not None:
                scale = (logits - mean.float()[:, None]).mul_(-grad_entropy * rounding).add_(scale)
            grad_logits = logits.sub_(shift).exp_().mul_(scale)
            grad_logits = grad_logits.scatter_add_(1, column, grad * inside[:, None]).to(hidden.dtype)
            grad_hidden += grad_logits @ weight[rows]
            torch.mm(grad_logits.T, hidden, out=grad_weight[rows])
        return grad_hidden.to(hidden.dtype), grad_weight, None, None, None, None, None
