"""What lies between a layer's matrix products in generation, in one launch each. Computed in float32; no gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SWIGLU_COLUMNS = 1024


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """RMSNorm of `x + residual` over the last dimension, and that sum, which is `x` itself if there is no residual."""
    assert weight.shape == x.shape[-1:]
    assert residual is None or (residual.shape, residual.dtype) == (x.shape, x.dtype)
    normed, summed = _add_rms_norm(x, residual, weight, eps)
    return normed, x if residual is None else summed


@torch.library.custom_op("megatron_rl::add_rms_norm", mutates_args=())
def _add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """An operator may not return its input, so the sum is empty if there is no residual."""
    normed, summed = _norm_results(x, residual)
    if x.numel():
        width = x.shape[-1]
        padded_width = triton.next_power_of_2(width)
        _add_and_normalise[(x.numel() // width,)](
            *(x.contiguous(), None if residual is None else residual.contiguous(), weight.contiguous()),
            *(normed, summed, eps, width, padded_width),
            num_warps=min(16, max(1, padded_width // 512)),
            enable_fp_fusion=True,
        )
    return normed, summed


def _norm_results(x: Tensor, residual: Tensor | None, *others: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((0,) if residual is None else x.shape)


_add_rms_norm.register_fake(_norm_results)


@torch.library.custom_op("megatron_rl::swiglu", mutates_args=())
def swiglu(x: Tensor) -> Tensor:
    """`silu(x[..., :n]) * x[..., n:]`, rounded once."""
    assert x.shape[-1] % 2 == 0
    width = x.shape[-1] // 2
    output = x.new_empty((*x.shape[:-1], width))
    if x.numel():
        _gate[output.numel() // width, triton.cdiv(width, _SWIGLU_COLUMNS)](
            x.contiguous(), output, width, _SWIGLU_COLUMNS, num_warps=4, enable_fp_fusion=True
        )
    return output


@swiglu.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


@triton.jit
def _add_and_normalise(x, residual, weight, normed, summed, eps, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr):
    columns = tl.arange(0, PADDED_WIDTH)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(x + places, inside, other=0.0)
    if residual is not None:
        # The norm sees the rounded sum, as it does in training.
        total = (total.to(tl.float32) + tl.load(residual + places, inside, other=0.0).to(tl.float32)).to(total.dtype)
        tl.store(summed + places, total, inside)
    total = total.to(tl.float32)
    gain = tl.load(weight + columns, inside, other=0.0).to(tl.float32)
    result = total * tl.rsqrt(tl.sum(total * total, 0) / WIDTH + eps) * gain
    tl.store(normed + places, result.to(normed.dtype.element_ty), inside)


@triton.jit
def _gate(x, output, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gate = tl.load(x + row * (2 * WIDTH) + columns, inside, other=0.0).to(tl.float32)
    up = tl.load(x + row * (2 * WIDTH) + WIDTH + columns, inside, other=0.0).to(tl.float32)
    tl.store(output + row * WIDTH + columns, (gate / (1 + tl.exp(-gate)) * up).to(output.dtype.element_ty), inside)
