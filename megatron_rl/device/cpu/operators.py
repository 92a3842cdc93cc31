"""The norm, the activation, RoPE and the softmax on a CPU, where eager PyTorch pays for every pass over memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_rl.device.cpu.native import library
from megatron_rl.device.cpu.native.library import call
from megatron_rl.device.patching import replace, wrap


def tune_operators() -> None:
    # torch has no fused RMSNorm for a CPU: it takes six passes, and keeps three tensors for the backward pass.
    wrap("torch.nn:RMSNorm.forward", _with_fused_norm)
    # Megatron leaves these to torch.compile.
    wrap("megatron.core.fusions.fused_bias_swiglu:swiglu", functools.partial(_either, swiglu))
    wrap("megatron.core.fusions.fused_bias_swiglu:swiglu_back", functools.partial(_either, swiglu_gradient))
    # Without Apex, clipping would make a scaled copy of each gradient.
    replace("megatron.core.optimizer.clip_grads:multi_tensor_scale_impl", _scale)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _RMSNorm.apply(x, weight, eps) if torch.is_grad_enabled() else _normalise(x, weight, eps)[0]


def swiglu(both: Tensor) -> Tensor:
    gate, linear = _rows(both).chunk(2, 1)
    output = both.new_empty(*both.shape[:-1], gate.shape[1])
    call("swiglu", gate, linear, output.view_as(gate), *gate.shape)
    return output


def swiglu_gradient(grad: Tensor, both: Tensor) -> Tensor:
    result, grad = both.new_empty(both.shape), _rows(grad)
    call("swiglu_gradient", *_rows(both).chunk(2, 1), grad, *_rows(result).chunk(2, 1), *grad.shape)
    return result


def apply_rope(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Rotary position embedding. `x` is [rows, heads, head_dim] and `angles` [rows, rotary_dim]."""
    rotary_dim = angles.shape[1]
    if rotary_dim < x.shape[2]:
        return torch.cat([apply_rope(x[..., :rotary_dim], angles, interleaved), x[..., rotary_dim:]], dim=2)
    if not interleaved and angles.shape == x.shape[::2] and library.takes(x, angles):
        return _RoPE.apply(x, angles) if torch.is_grad_enabled() else _rope(x, angles, is_transposed=False)
    first, second = x.unflatten(2, (-1, 2)).unbind(3) if interleaved else x.chunk(2, 2)
    partners = torch.stack([-second, first], dim=3 if interleaved else 2).flatten(2)
    return torch.addcmul(x * angles.cos()[:, None], partners, angles.sin()[:, None]).to(x.dtype)


def logit_statistics(logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Tensor:
    if library.lack() is None:
        result = logits.new_empty(4, logits.shape[0])
        call("logit_statistics", _adjacent(logits), targets.long(), result, *logits.shape, float(temperature))
        return result
    if temperature != 1:
        logits /= temperature
    column = targets.clamp(0, logits.shape[1] - 1)
    chosen = torch.where(column == targets, logits.gather(1, column[:, None]).squeeze(1), 0)
    top = logits.amax(dim=1)
    logits.sub_(top[:, None])
    weights = logits.exp() if with_entropy else logits.exp_()
    moment = logits.mul_(weights).sum(dim=1) if with_entropy else torch.zeros_like(top)
    return torch.stack([chosen, top, weights.sum(dim=1), moment])


def logit_gradient(
    logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool, terms: Tensor, dtype: torch.dtype
) -> Tensor:
    if library.lack() is None:
        logits = _adjacent(logits)
        call("logit_gradient", logits, targets.long(), terms.float(), *logits.shape, float(temperature))
        return logits.to(dtype)
    if temperature != 1:
        logits /= temperature
    grad, shift, scale, mean, slope = terms[..., None]
    if with_entropy:
        scale = (logits - mean).mul_(slope).add_(scale)
    column = targets.clamp(0, logits.shape[1] - 1)[:, None]
    return logits.sub_(shift).exp_().mul_(scale).scatter_add_(1, column, grad * (column == targets[:, None])).to(dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        output, rows, scale = _normalise(x, weight, eps)
        ctx.save_for_backward(rows, weight, scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, scale = ctx.saved_tensors
        of_rows, of_weight = rows.new_empty(rows.shape), rows.new_zeros(torch.get_num_threads(), rows.shape[1])
        call("rms_norm_gradient", rows, weight.contiguous(), scale, _rows(grad), of_rows, of_weight, *rows.shape)
        return of_rows.view(grad.shape), of_weight.sum(dim=0), None


class _RoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor) -> Tensor:
        ctx.save_for_backward(angles)
        return _rope(x, angles, is_transposed=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (angles,) = ctx.saved_tensors
        return _rope(grad, angles, is_transposed=True), None


def _normalise(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    rows, output = _rows(x), x.new_empty(x.shape)
    scale = x.new_empty(rows.shape[0])
    call("rms_norm", rows, weight.contiguous(), output.view_as(rows), scale, *rows.shape, float(eps))
    return output, rows, scale


def _rope(x: Tensor, angles: Tensor, is_transposed: bool) -> Tensor:
    """Pairs are half a head apart."""
    output = x.new_empty(x.shape)
    call("rope", *map(_adjacent, (x, angles)), output, *x.shape, is_transposed)
    return output


def _adjacent(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _rows(x: Tensor) -> Tensor:
    return _adjacent(x.reshape(-1, x.shape[-1]))


def _scale(chunk_size: int, flag: Tensor, tensors: list[list[Tensor]], factor: float) -> None:
    for source, target in zip(*tensors, strict=True):
        torch.mul(source, factor, out=target)


def _with_fused_norm(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def normalise(norm: torch.nn.RMSNorm, x: Tensor) -> Tensor:
        weight = norm.weight
        if weight is None or norm.eps is None or weight.shape != x.shape[-1:] or not library.takes(x, weight):
            return forward(norm, x)
        return rms_norm(x, weight, norm.eps)

    return normalise


def _either(kernel: Callable[..., Tensor], original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *tensors: (kernel if library.replaces(*tensors) else original)(*tensors)
