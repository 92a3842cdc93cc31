"""The log-prob head's two passes over a tile of float32 logits. Each reads it once. `models.logprobs` defines them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 2048
# A fused multiply-add would skip the rounding of logit / temperature in some of its uses, and not in others.
_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


@torch.library.custom_op("megatron_rl::tile_statistics", mutates_args=())
def statistics(logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Tensor:
    rows, size = logits.shape
    result = logits.new_empty((4, rows))
    if rows:
        _statistics[(rows,)](
            logits.contiguous(),
            targets.contiguous(),
            result,
            size,
            1 / temperature,
            with_entropy,
            _COLUMNS,
            **_OPTIONS,
        )
    return result


@statistics.register_fake
def _(logits: Tensor, *others: object) -> Tensor:
    return logits.new_empty((4, logits.shape[0]))


@torch.library.custom_op("megatron_rl::tile_gradient", mutates_args=())
def gradient(
    logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool, terms: Tensor, dtype: torch.dtype
) -> Tensor:
    """Writes `dtype` directly: working in place would leave the conversion as a second pass."""
    rows, size = logits.shape
    result = logits.new_empty(logits.shape, dtype=dtype)
    if rows:
        _gradient[rows, -(-size // _COLUMNS)](
            *(logits.contiguous(), targets.contiguous(), terms.contiguous(), result),
            *(size, 1 / temperature, with_entropy, _COLUMNS),
            **_OPTIONS,
        )
    return result


@gradient.register_fake
def _(
    logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool, terms: Tensor, dtype: torch.dtype
) -> Tensor:
    return logits.new_empty(logits.shape, dtype=dtype)


@triton.jit
def _statistics(logits, targets, result, size, logit_scale, WITH_ENTROPY: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0)
    rows = tl.num_programs(0)
    line = logits + row.to(tl.int64) * size
    top = tl.load(line) * logit_scale
    total = tl.zeros([], tl.float32)
    moment = tl.zeros([], tl.float32)
    for first in range(0, size, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        z = tl.load(line + columns, columns < size, other=float("-inf")) * logit_scale
        new_top = tl.maximum(top, tl.max(z, 0))
        shrink = tl.exp(top - new_top)
        weights = tl.exp(z - new_top)
        if WITH_ENTROPY:
            below = tl.where(columns < size, z - new_top, 0.0)
            moment = (moment + (top - new_top) * total) * shrink + tl.sum(weights * below, 0)
        total = total * shrink + tl.sum(weights, 0)
        top = new_top
    target = tl.load(targets + row)
    tl.store(result + row, tl.load(line + target, (target >= 0) & (target < size), other=0.0) * logit_scale)
    tl.store(result + rows + row, top)
    tl.store(result + 2 * rows + row, total)
    tl.store(result + 3 * rows + row, moment)


@triton.jit
def _gradient(logits, targets, terms, result, size, logit_scale, WITH_ENTROPY: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0)
    rows = tl.num_programs(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    places = row.to(tl.int64) * size + columns
    shift = tl.load(terms + rows + row)
    z = tl.where(columns < size, tl.load(logits + places, columns < size, other=0.0) * logit_scale, shift)
    scale = tl.load(terms + 2 * rows + row)
    if WITH_ENTROPY:
        scale = (z - tl.load(terms + 3 * rows + row)) * tl.load(terms + 4 * rows + row) + scale
    grad = tl.exp(z - shift) * scale + tl.where(columns == tl.load(targets + row), tl.load(terms + row), 0.0)
    tl.store(result + places, grad.to(result.dtype.element_ty), columns < size)
