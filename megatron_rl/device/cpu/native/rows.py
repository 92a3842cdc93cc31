"""The norm, the activation, RoPE and the softmax, each in one pass over memory."""

from typing import Any

import torch
from torch import Tensor

from megatron_rl.device.cpu.native.library import call


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _RMSNorm.apply(x, weight, eps) if torch.is_grad_enabled() else _normalise(x, weight, eps)[0]


def apply_rope(x: Tensor, angles: Tensor) -> Tensor:
    """`x` is [rows, heads, head_dim], and `angles` [rows, head_dim]. Pairs are half a head apart."""
    return _RoPE.apply(x, angles) if torch.is_grad_enabled() else _apply_rope(x, angles, is_transposed=False)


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
        return _apply_rope(x, angles, is_transposed=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (angles,) = ctx.saved_tensors
        return _apply_rope(grad, angles, is_transposed=True), None


def swiglu(both: Tensor) -> Tensor:
    gate, linear = _rows(both).chunk(2, 1)
    output = both.new_empty(*both.shape[:-1], gate.shape[1])
    call("swiglu", gate, linear, output.view_as(gate), *gate.shape)
    return output


def swiglu_gradient(grad: Tensor, both: Tensor) -> Tensor:
    result, grad = both.new_empty(both.shape), _rows(grad)
    call("swiglu_gradient", *_rows(both).chunk(2, 1), grad, *_rows(result).chunk(2, 1), *grad.shape)
    return result


def logit_statistics(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    result = logits.new_empty(4, logits.shape[0])
    call("logit_statistics", _adjacent(logits), targets.long(), result, *logits.shape, float(temperature))
    return result


def logit_gradient(logits: Tensor, targets: Tensor, temperature: float, terms: Tensor) -> Tensor:
    logits = _adjacent(logits)
    call("logit_gradient", logits, targets.long(), terms.float(), *logits.shape, float(temperature))
    return logits


def _normalise(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    rows, output = _rows(x), x.new_empty(x.shape)
    scale = x.new_empty(rows.shape[0])
    call("rms_norm", rows, weight.contiguous(), output.view_as(rows), scale, *rows.shape, float(eps))
    return output, rows, scale


def _apply_rope(x: Tensor, angles: Tensor, is_transposed: bool) -> Tensor:
    output = x.new_empty(x.shape)
    call("rope", *map(_adjacent, (x, angles)), output, *x.shape, is_transposed)
    return output


def _adjacent(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _rows(x: Tensor) -> Tensor:
    return _adjacent(x.reshape(-1, x.shape[-1]))
