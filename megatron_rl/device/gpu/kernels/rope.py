"""Rotary position embedding in one pass, computed in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_HEADS = 8


def apply_rope(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """`x` is [rows, heads, head_dim] and `angles` [rows, rotary_dim], one for each column that turns."""
    assert angles.dtype == torch.float32 and not angles.requires_grad
    assert x.dim() == 3 and angles.dim() == 2 and angles.shape[0] == x.shape[0]
    assert angles.shape[1] % 2 == 0 and 0 < angles.shape[1] <= x.shape[2]
    return _rope(x, angles, interleaved, False)


@torch.library.custom_op("megatron_rl::rope", mutates_args=())
def _rope(x: Tensor, angles: Tensor, interleaved: bool, transposed: bool) -> Tensor:
    rows, heads, head_dim = x.shape
    pairs = angles.shape[1] // 2
    output = x.new_empty(x.shape)
    if x.stride(2) != 1:
        x = x.contiguous()
    if rows:
        _rope_kernel[(rows,)](
            *(x, angles.contiguous(), output, x.stride(0), x.stride(1), heads, head_dim, pairs),
            *(1 << (head_dim - 1).bit_length(), 1 << (pairs - 1).bit_length(), _TILE_HEADS, interleaved, transposed),
            num_warps=2,
            enable_fp_fusion=True,
        )
    return output


@_rope.register_fake
def _(x: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape)


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, bool, bool], output: Tensor) -> None:
    _, angles, ctx.interleaved, ctx.transposed = inputs
    ctx.save_for_backward(angles)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _rope(grad, ctx.saved_tensors[0], ctx.interleaved, not ctx.transposed), None, None, None


_rope.register_autograd(_backward, setup_context=_remember)


@triton.jit
def _rope_kernel(
    x,
    angles,
    output,
    row_stride,
    head_stride,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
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
        target = output + (row * HEADS + heads) * HEAD_DIM
        turns = (heads < HEADS) & (pairs < PAIRS)
        a = tl.load(source + left, turns, other=0.0).to(tl.float32)
        b = tl.load(source + right, turns, other=0.0).to(tl.float32)
        tl.store(target + left, (a * left_stays + b * to_left).to(output.dtype.element_ty), turns)
        tl.store(target + right, (b * right_stays + a * to_right).to(output.dtype.element_ty), turns)
        if 2 * PAIRS < HEAD_DIM:
            columns = tl.arange(0, PADDED_DIM)[None, :]
            passes = (heads < HEADS) & (columns >= 2 * PAIRS) & (columns < HEAD_DIM)
            tl.store(target + columns, tl.load(source + columns, passes), passes)
