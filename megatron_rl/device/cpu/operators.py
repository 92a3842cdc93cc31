"""Faster forms of a layer's operators on a CPU, where eager PyTorch pays for every pass over memory."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_rl.device.cpu.native import library, rows
from megatron_rl.device.patching import replace, wrap


def tune_operators() -> None:
    # torch has no fused RMSNorm for a CPU: it takes six passes, and keeps three tensors for the backward pass.
    wrap("torch.nn:RMSNorm.forward", _with_fused_norm)
    # Megatron leaves these to torch.compile.
    wrap("megatron.core.fusions.fused_bias_swiglu:swiglu", functools.partial(_either, rows.swiglu))
    wrap("megatron.core.fusions.fused_bias_swiglu:swiglu_back", functools.partial(_either, rows.swiglu_gradient))
    # Without Apex, clipping would make a scaled copy of each gradient.
    replace("megatron.core.optimizer.clip_grads:multi_tensor_scale_impl", _scale)


def apply_rope(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Rotary position embedding. `x` is [rows, heads, head_dim] and `angles` [rows, rotary_dim]."""
    rotary_dim = angles.shape[1]
    if rotary_dim < x.shape[2]:
        return torch.cat([apply_rope(x[..., :rotary_dim], angles, interleaved), x[..., rotary_dim:]], dim=2)
    if not interleaved and angles.shape == x.shape[::2] and library.takes(x, angles):
        return rows.apply_rope(x, angles)
    first, second = x.unflatten(2, (-1, 2)).unbind(3) if interleaved else x.chunk(2, 2)
    partners = torch.stack([-second, first], dim=3 if interleaved else 2).flatten(2)
    return torch.addcmul(x * angles.cos()[:, None], partners, angles.sin()[:, None]).to(x.dtype)


def _scale(chunk_size: int, flag: Tensor, tensors: list[list[Tensor]], factor: float) -> None:
    for source, target in zip(*tensors, strict=True):
        torch.mul(source, factor, out=target)


def _with_fused_norm(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def normalise(norm: torch.nn.RMSNorm, x: Tensor) -> Tensor:
        weight = norm.weight
        if weight is None or norm.eps is None or weight.shape != x.shape[-1:] or not library.takes(x, weight):
            return forward(norm, x)
        return rows.rms_norm(x, weight, norm.eps)

    return normalise


def _either(kernel: Callable[..., Tensor], original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *tensors: (kernel if library.replaces(*tensors) else original)(*tensors)
