"""Faster forms of a layer's operators on a CPU, where eager PyTorch pays for every pass over memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.device.patching import replace, wrap

_FEW_ROWS, _MANY_ROWS = 12, 256
_ROW_MULTIPLE = 16
"""The width of MKL's kernel. At 44 rows it is slower than at 48."""


def tune_operators() -> None:
    # torch has no fused RMSNorm for a CPU: it takes six passes, and keeps three tensors for the backward pass.
    wrap("torch.nn:RMSNorm.forward", _with_two_passes)
    # Megatron leaves these to torch.compile.
    replace("megatron.core.fusions.fused_bias_swiglu:swiglu", swiglu)
    replace("megatron.core.fusions.fused_bias_swiglu:swiglu_back", swiglu_gradient)


def tune_decoding() -> None:
    # With few rows, MKL spends its time rearranging the weights, unless they are the left factor.
    if torch.backends.mkl.is_available():
        wrap("megatron.core.tensor_parallel.layers:_linear_forward", _with_thin_products)


def thin_product(rows: Tensor, weight: Tensor) -> Tensor:
    """rows·weightᵀ, for a few rows."""
    count, threads = len(rows), torch.get_num_threads()
    if count > _FEW_ROWS:
        padded = F.pad(rows, (0, 0, 0, -count % _ROW_MULTIPLE)) if count % _ROW_MULTIPLE else rows
        # With a third dimension, torch transposes on all threads.
        return (weight @ padded.T).T[:count, None].contiguous().squeeze(1)
    if len(weight) % threads:
        return rows @ weight.T
    # MKL would leave so small a product to one thread, which cannot read the weights at the memory's full speed.
    return torch.bmm(rows.expand(threads, -1, -1), weight.unflatten(0, (threads, -1)).mT).transpose(0, 1).flatten(1)


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Rotary position embedding. `x` is [rows, heads, width] and `angles` [rows, rotary width]."""
    width = angles.shape[1]
    if width < x.shape[2]:
        return torch.cat([rotate(x[..., :width], angles, interleaved), x[..., width:]], dim=2)
    partners = x.unflatten(2, (-1, 2)).flip(3).flatten(2) if interleaved else x.roll(width // 2, 2)
    angles = (angles * _signs(width, interleaved))[:, None]
    return torch.addcmul(x * angles.cos(), partners, angles.sin()).to(x.dtype)


def swiglu(both: Tensor) -> Tensor:
    gate, linear = both.chunk(2, -1)
    return F.silu(gate).mul_(linear)


def swiglu_gradient(grad: Tensor, both: Tensor) -> Tensor:
    result = torch.empty_like(both)
    (gate, linear), (of_gate, of_linear) = both.chunk(2, -1), result.chunk(2, -1)
    torch.ops.aten.silu_backward(torch.mul(grad, linear, out=of_gate), gate, grad_input=of_gate)
    torch.ops.aten.silu(gate, out=of_linear).mul_(grad)
    return result


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """LayerNorm's fused gradient at a mean of 0, without its term for the mean."""
        x, weight, scale = ctx.saved_tensors
        of_x, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, ctx.needs_input_grad[1], False]
        )
        return of_x.add_((grad @ weight)[..., None] * scale / len(weight)), of_weight, None


@functools.cache
@torch.inference_mode(False)
def _signs(width: int, interleaved: bool) -> Tensor:
    """−1 for the first column of each pair. The cosine ignores it."""
    pair = torch.tensor([-1.0, 1.0])
    return pair.repeat(width // 2) if interleaved else pair.repeat_interleave(width // 2)


def _with_two_passes(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def normalise(norm: torch.nn.RMSNorm, x: Tensor) -> Tensor:
        weight = norm.weight
        if weight is None or weight.dim() > 1 or norm.eps is None or not x.dtype == weight.dtype == torch.float32:
            return forward(norm, x)
        return RMSNorm.apply(x, weight, norm.eps)

    return normalise


def _with_thin_products(linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(rows: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
        is_thin = 0 < rows.numel() <= _MANY_ROWS * rows.shape[-1] and rows.dim() > 1
        if not (is_thin and rows.dtype == torch.float32 and dtype in (None, rows.dtype)):
            return linear(rows, weight, bias, dtype)
        output = thin_product(rows.flatten(0, -2), weight).unflatten(0, rows.shape[:-1])
        return output if bias is None else output + bias

    return forward
