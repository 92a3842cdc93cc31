"""Log-probs of target tokens from hidden states, a few vocabulary columns at a time."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.device.cpu import matmul as cpu_products
from megatron_rl.device.cpu.native import library as native
from megatron_rl.device.cpu.native.rows import logit_gradient, logit_statistics

_MIN_TILE_COLUMNS = 1024
_TILE_LOGITS = {"cpu": 2**21, "cuda": 2**26}
_TILE_MULTIPLE = {"cpu": 1, "cuda": 128}
"""cuBLAS has its fast kernels only for aligned widths."""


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


def _has_wide_products(operand: Tensor) -> bool:
    """Whether a product of 16-bit operands can hand over its float32 sums unrounded."""
    return operand.is_cuda and operand.dtype != torch.float32


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In float32: near 30, bfloat16 logits are 0.125 apart."""
    if _has_wide_products(left):
        return torch.mm(left, right, out_dtype=torch.float32)
    return cpu_products.product(left, right).float()


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` has the operands' type or is float32."""
    if total.dtype == left.dtype:
        cpu_products.add_product(total, left, right)  # on a GPU, this is `addmm_`
    elif _has_wide_products(left):
        _add_wide_product(total, left, right)
    else:
        total += _product(left, right)


@torch.library.custom_op("megatron_rl::add_wide_product", mutates_args=("total",))
def _add_wide_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`addmm_` takes no `out_dtype`. An operator of its own, as torch 2.11 fails at this form on fake tensors."""
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def _gradient_buffer(weight: Tensor) -> Tensor | None:
    """Megatron's sum of this weight's gradients, if a product can add straight to it.

    Megatron still adds what autograd brings, such as a tied embedding's part, as `grad_added_to_main_grad` stays unset.
    """
    buffer = getattr(weight, "main_grad", None) if weight.requires_grad else None
    if buffer is None or not (weight.dtype == torch.float32 or _has_wide_products(weight)):
        return None
    return buffer if buffer.dtype in (torch.float32, weight.dtype) else None


def _logit_tiles(
    hidden: Tensor, weight: Tensor, targets: Tensor, real_rows: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """(vocabulary rows, their logits before the temperature, each target's column, which may lie outside)."""
    width = max(_MIN_TILE_COLUMNS, _TILE_LOGITS[hidden.device.type] // max(1, len(hidden)))
    multiple = _TILE_MULTIPLE[hidden.device.type]
    edges = {*range(0, real_rows, width - width % multiple), real_rows - real_rows % multiple, real_rows}
    for start, stop in itertools.pairwise(sorted(edges)):
        yield slice(start, stop), _product(hidden, weight[start:stop].T), targets - start


def _statistics(logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Tensor:
    """[4, rows], of z = logits / temperature: the target's z or 0, max z, Σ exp(z − max), Σ exp(z − max)·(z − max)."""
    if temperature != 1:
        logits /= temperature
    column = targets.clamp(0, logits.shape[1] - 1)
    chosen = torch.where(column == targets, logits.gather(1, column[:, None]).squeeze(1), 0)
    top = logits.amax(dim=1)
    logits.sub_(top[:, None])
    weights = logits.exp() if with_entropy else logits.exp_()
    moment = logits.mul_(weights).sum(dim=1) if with_entropy else torch.zeros_like(top)
    return torch.stack([chosen, top, weights.sum(dim=1), moment])


def _gradient(
    logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool, terms: Tensor, dtype: torch.dtype
) -> Tensor:
    """grad·one-hot + exp(z − shift)·(scale + (z − mean)·slope), for `terms` [5, rows] in that order."""
    if temperature != 1:
        logits /= temperature
    grad, shift, scale, mean, slope = terms[..., None]
    if with_entropy:
        scale = (logits - mean).mul_(slope).add_(scale)
    column = targets.clamp(0, logits.shape[1] - 1)[:, None]
    return logits.sub_(shift).exp_().mul_(scale).scatter_add_(1, column, grad * (column == targets[:, None])).to(dtype)


def _passes(fused: bool) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """A tile's statistics and its gradient. Either may overwrite the tile."""
    if not fused:
        return (_statistics, _gradient) if native.lack() else (logit_statistics, logit_gradient)
    from megatron_rl.device.gpu.kernels import logit_tiles

    return logit_tiles.statistics, logit_tiles.gradient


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
        statistics, _ = _passes(hidden.is_cuda)
        for _rows, logits, columns in _logit_tiles(hidden, weight, targets, real_rows):
            tile_chosen, top, total, moment = statistics(logits, columns, temperature, with_entropy)
            chosen += tile_chosen
            total = total.double()
            tile_lse = top + total.log()
            lse = torch.logaddexp(lse, tile_lse)
            if with_entropy:
                mean += (tile_lse - lse).exp() * (top + moment / total - mean)
        if group is not None and group.size() > 1 and len(hidden):
            parts = [lse.new_empty(3, len(lse)) for _ in range(group.size())]
            dist.all_gather(parts, torch.stack([chosen.double(), lse, mean]), group=group)
            chosens, lses, means = torch.stack(parts, dim=1)
            chosen, lse, mean = chosens.sum(dim=0), lses.logsumexp(dim=0), (lses.softmax(dim=0) * means).sum(dim=0)
        ctx.save_for_backward(hidden, weight, targets, lse, mean)
        ctx.buffer = _gradient_buffer(weight)
        ctx.real_rows, ctx.temperature, ctx.with_entropy = real_rows, temperature, with_entropy
        return (torch.stack([chosen - lse, lse - mean]) if with_entropy else chosen - lse).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, lse, mean = ctx.saved_tensors
        grad = grad / ctx.temperature
        grad, grad_entropy = grad if ctx.with_entropy else (grad, torch.zeros_like(grad))
        shift = lse.float()
        rounding = (shift - lse).exp().float()  # what making `lse` a float32 left out
        # ∂ℓ/∂z = one-hot − softmax, and ∂H/∂z = −softmax·(z − mean)
        terms = torch.stack([grad, shift, -grad * rounding, mean.float(), -grad_entropy * rounding])
        grad_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if weight.requires_grad and ctx.buffer is None else None
        if grad_weight is not None:
            grad_weight[ctx.real_rows :] = 0
        _, gradient = _passes(hidden.is_cuda)
        for rows, logits, columns in _logit_tiles(hidden, weight, targets, ctx.real_rows):
            grad_logits = gradient(logits, columns, ctx.temperature, ctx.with_entropy, terms, hidden.dtype)
            _add_product(grad_hidden, grad_logits, weight[rows])
            if ctx.buffer is not None:
                _add_product(ctx.buffer[rows], grad_logits.T, hidden)
            elif grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[rows])
        if ctx.buffer is not None:
            grad_weight = cpu_products.no_gradient(weight)
        return grad_hidden.to(hidden.dtype), grad_weight, None, None, None, None, None
