"""The passes over a tile of the policy's logits and the teacher's. Each reads both once. `Backend` defines them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.device.gpu.kernels.logit_tiles import _COLUMNS, _OPTIONS


@torch.library.custom_op("megatron_rl::pair_statistics", mutates_args=())
def statistics(logits: Tensor, others: Tensor, targets: Tensor, temperature: float) -> Tensor:
    rows, size = logits.shape
    result = logits.new_empty((7, rows))
    if rows:
        tensors = logits.contiguous(), others.contiguous(), targets.contiguous(), result
        _statistics[(rows,)](*tensors, size, 1 / temperature, _COLUMNS, **_OPTIONS)
    return result


@statistics.register_fake
def _(logits: Tensor, *rest: object) -> Tensor:
    return logits.new_empty((7, logits.shape[0]))


@torch.library.custom_op("megatron_rl::pair_gradient", mutates_args=())
def gradient(
    logits: Tensor, others: Tensor, targets: Tensor, temperature: float, terms: Tensor, dtype: torch.dtype
) -> Tensor:
    rows, size = logits.shape
    result = logits.new_empty(logits.shape, dtype=dtype)
    if rows:
        tensors = logits.contiguous(), others.contiguous(), targets.contiguous(), terms.contiguous(), result
        _gradient[rows, -(-size // _COLUMNS)](*tensors, size, 1 / temperature, _COLUMNS, **_OPTIONS)
    return result


@gradient.register_fake
def _(logits: Tensor, others: Tensor, targets: Tensor, temperature: float, terms: Tensor, dtype: torch.dtype) -> Tensor:
    return logits.new_empty(logits.shape, dtype=dtype)


@triton.jit
def _statistics(logits, others, targets, result, size, logit_scale, COLUMNS: tl.constexpr):
    row = tl.program_id(0)
    rows = tl.num_programs(0)
    start = row.to(tl.int64) * size
    top = tl.load(logits + start) * logit_scale
    other_top = tl.load(others + start) * logit_scale
    total = tl.zeros([], tl.float32)
    moment = tl.zeros([], tl.float32)
    gap = tl.zeros([], tl.float32)
    other_total = tl.zeros([], tl.float32)
    for first in range(0, size, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        inside = columns < size
        # Beyond the end, a value that is no higher than the running maximum and is then given no weight.
        z = tl.where(inside, tl.load(logits + start + columns, inside, other=0.0) * logit_scale, top)
        y = tl.where(inside, tl.load(others + start + columns, inside, other=0.0) * logit_scale, other_top)
        new_top = tl.maximum(top, tl.max(z, 0))
        shrink = tl.exp(top - new_top)
        weights = tl.where(inside, tl.exp(z - new_top), 0.0)
        moment = (moment + (top - new_top) * total) * shrink + tl.sum(weights * (z - new_top), 0)
        gap = gap * shrink + tl.sum(weights * (z - y), 0)
        total = total * shrink + tl.sum(weights, 0)
        top = new_top
        new_top = tl.maximum(other_top, tl.max(y, 0))
        other_total = other_total * tl.exp(other_top - new_top) + tl.sum(tl.where(inside, tl.exp(y - new_top), 0.0), 0)
        other_top = new_top
    target = tl.load(targets + row)
    tl.store(result + row, tl.load(logits + start + target, (target >= 0) & (target < size), other=0.0) * logit_scale)
    tl.store(result + rows + row, top)
    tl.store(result + 2 * rows + row, total)
    tl.store(result + 3 * rows + row, moment)
    tl.store(result + 4 * rows + row, gap)
    tl.store(result + 5 * rows + row, other_top)
    tl.store(result + 6 * rows + row, other_total)


@triton.jit
def _gradient(logits, others, targets, terms, result, size, logit_scale, COLUMNS: tl.constexpr):
    row = tl.program_id(0)
    rows = tl.num_programs(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    places, inside, own = row.to(tl.int64) * size + columns, columns < size, terms + row
    shift = tl.load(own + rows)
    z = tl.where(inside, tl.load(logits + places, inside, other=0.0) * logit_scale, shift)
    y = tl.load(others + places, inside, other=0.0) * logit_scale
    factor = tl.load(own + 2 * rows) + (z - tl.load(own + 3 * rows)) * tl.load(own + 4 * rows)
    factor += (z - y - tl.load(own + 5 * rows)) * tl.load(own + 6 * rows)
    grad = tl.exp(z - shift) * factor + tl.where(columns == tl.load(targets + row), tl.load(own), 0.0)
    tl.store(result + places, grad.to(result.dtype.element_ty), inside)
