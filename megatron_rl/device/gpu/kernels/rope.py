"""Rotary position embedding in one pass, computed in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_HEADS = 8


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """`x` is [rows, heads, width] and `angles` [rows, rotary width], one for each column that turns."""
    assert angles.dtype == torch.float32 and not angles.requires_grad
    assert x.dim() == 3 and angles.dim() == 2 and angles.shape[0] == x.shape[0]
    assert angles.shape[1] % 2 == 0 and 0 < angles.shape[1] <= x.shape[2]
    return _rotate(x, angles, interleaved, False)


@torch.library.custom_op("megatron_rl::rotate", mutates_args=())
def _rotate(x: Tensor, angles: Tensor, interleaved: bool, transposed: bool) -> Tensor:
    rows, heads, width = x.shape
    pairs = angles.shape[1] // 2
    output = x.new_empty(x.shape)
    if x.stride(2) != 1:
        x = x.contiguous()
    if rows:
        _turn[(rows,)](
            *(x, angles.contiguous(), output, x.stride(0), x.stride(1), heads, width, pairs),
            *(1 << (width - 1).bit_length(), 1 << (pairs - 1).bit_length(), _TILE_HEADS, interleaved, transposed),
            num_warps=2,
            enable_fp_fusion=True,
        )
    return output


@_rotate.register_fake
def _(x: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape)


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, bool, bool], output: Tensor) -> None:
    _, angles, ctx.interleaved, ctx.transposed = inputs
    ctx.save_for_backward(angles)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _rotate(grad, ctx.saved_tensors[0], ctx.interleaved, not ctx.transposed), None, None, None


_rotate.register_autograd(_backward, setup_context=_remember)


@triton.jit
def _turn(
    x,
    angles,
    output,
    row_stride,
    head_stride,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    """A program takes one row, so that all its heads share the sines."""
    row = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, PADDED_PAIRS)[None, :]
    if INTERLEAVED:
        left = 2 * pairs
        right = left + 1
    else:
        left = pairs
        right = left + PAIRS
    left_angle = tl.load(angles + row * (2 * PAIRS) + left, pairs < PAIRS, other=0.0)
    right_angle = tl.load(angles + row * (2 * PAIRS) + right, pairs < PAIRS, other=0.0)
    left_stays = tl.cos(left_angle)
    right_stays = tl.cos(right_angle)
    if TRANSPOSED:
        to_left = tl.sin(right_angle)
        to_right = -tl.sin(left_angle)
    else:
        to_left = -tl.sin(left_angle)
        to_right = tl.sin(right_angle)

    for first in range(0, HEADS, TILE_HEADS):
        heads = first + tl.arange(0, TILE_HEADS)[:, None]
        source = x + row * row_stride + heads.to(tl.int64) * head_stride
        target = output + (row * HEADS + heads) * WIDTH
        turns = (heads < HEADS) & (pairs < PAIRS)
        a = tl.load(source + left, turns, other=0.0).to(tl.float32)
        b = tl.load(source + right, turns, other=0.0).to(tl.float32)
        tl.store(target + left, (a * left_stays + b * to_left).to(output.dtype.element_ty), turns)
        tl.store(target + right, (b * right_stays + a * to_right).to(output.dtype.element_ty), turns)
        if 2 * PAIRS < WIDTH:
            columns = tl.arange(0, PADDED_WIDTH)[None, :]
            passes = (heads < HEADS) & (columns >= 2 * PAIRS) & (columns < WIDTH)
            tl.store(target + columns, tl.load(source + columns, passes), passes)
