"""A stand-in for Megatron's kernels that split the QKV projection, norm it and rotate it, which only a GPU can run.

It has as many operators as there are kernels, one forward and two backward, and works on fake tensors too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.device.patching import replace


def _turned(x, angles):
    left, right = x.chunk(2, dim=-1)
    return x * angles.cos()[:, None, None] + torch.cat([-right, left], dim=-1) * angles.sin()[:, None, None]


def _parts(mixed, head_dim):
    heads = mixed.unflatten(3, (-1, head_dim))
    return heads[:, :, :, :-2].flatten(2, 3), heads[:, :, :, -2], heads[:, :, :, -1]


def _forward(mixed: Tensor, angles: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float) -> list[Tensor]:
    query, key, value = _parts(mixed, len(query_weight))
    normed = (F.rms_norm(x, weight.shape, weight, eps) for x, weight in ((query, query_weight), (key, key_weight)))
    return [*(_turned(x.float(), angles).to(x.dtype).contiguous() for x in normed), value.clone()]


def _backward(
    mixed: Tensor, angles: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float, grads: list[Tensor]
) -> list[Tensor]:
    """The projection's gradient, and each row's part of the two weights'."""
    results, partials = [], []
    for x, weight, grad in zip(_parts(mixed.float(), len(key_weight)), (query_weight, key_weight), grads, strict=False):
        scale, grad = (x.square().mean(-1, keepdim=True) + eps).rsqrt(), _turned(grad.float(), -angles)
        unit, weighted = x * scale, grad * weight
        results.append(scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True)))
        partials.append((grad * unit).sum((1, 2)))
    by_group = [each.reshape(*mixed.shape[:3], -1) for each in (*results, grads[2])]
    return [torch.cat(by_group, dim=3).to(mixed.dtype), torch.stack(partials, dim=1).to(key_weight.dtype)]


def _operator(name, function):
    operator = torch.library.custom_op(f"tests::{name}", function, mutates_args=())
    operator.register_fake(function)
    return operator


_FORWARD, _BACKWARD = _operator("qk_norm_forward", _forward), _operator("qk_norm_backward", _backward)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, mixed, angles, query_weight, key_weight, eps):
        ctx.save_for_backward(mixed, angles, query_weight, key_weight)
        ctx.eps = eps
        return tuple(_FORWARD(mixed, angles, query_weight, key_weight, eps))

    @staticmethod
    def backward(ctx, *grads):
        grad, partials = _BACKWARD(*ctx.saved_tensors, ctx.eps, list(grads))
        return grad, None, *partials.sum(0), None


def fused(mixed, angles, key_angles, query_weight, key_weight, group_heads, eps):
    head_dim = len(query_weight)
    assert key_angles is None and angles.shape == (len(mixed), head_dim) and head_dim.bit_count() == 1
    assert mixed.shape[3] == (group_heads + 2) * head_dim
    return _Fused.apply(mixed, angles, query_weight, key_weight, eps)


def install():
    replace("megatron.core.fusions.fused_qkv_qknorm_rope:fused_qkv_qknorm_rope", fused)
