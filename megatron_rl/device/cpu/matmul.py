"""Matmuls on a CPU, and weights' gradients that go straight into Megatron's buffer."""

import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from megatron_rl.device.cpu.native import library
from megatron_rl.device.patching import replace, wrap

_LAYERS = "megatron.core.tensor_parallel.layers"
_FEW_ROWS = 96
_SLACK = 2048
"""glibc needs room to align a block, so a freed result of the exact size could not hold another of its shape."""


def adapt_layers() -> None:
    wrap(f"{_LAYERS}:_linear_forward", _with_own_matmul)
    for layer in ("ColumnParallelLinear", "RowParallelLinear"):
        wrap(f"{_LAYERS}:{layer}._forward_impl", _without_autograd)
    # Megatron's backward passes call this method, where other code writes `@` or calls the function.
    wrap("torch:Tensor.matmul", _with_own_matmul_of_rows)
    # Apex's kernel, for gradient accumulation fusion.
    vars(importlib.import_module(_LAYERS))["fused_weight_gradient_mlp_cuda"] = SimpleNamespace(
        wgrad_gemm_accum_fp32=lambda rows, grad, total: add_matmul(total, grad.T, rows)
    )
    # A dense gradient of the embedding is as large as the embedding, and nearly all zeros.
    replace(f"{_LAYERS}:VocabParallelEmbedding._fuse_wgrad_accumulation", lambda *args: False)
    wrap("torch.nn.functional:embedding", _with_sparse_gradient)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where `right` is a matrix."""
    if left.dim() < 2 or not _is_faster(rows := left.flatten(0, -2), right):
        return left @ right
    # No view of it is returned, which autograd would not let Megatron add a bias to.
    count, columns = rows.shape[0], right.shape[1]
    result = left.new_empty(count * columns + _SLACK).resize_(*left.shape[:-1], columns)
    library.call("matmul", result.data_ptr(), columns, 1, rows, right, count, columns, rows.shape[1], False)
    return result


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    if _is_faster(left, right) and library.replaces(total) and total.shape == (left.shape[0], right.shape[1]):
        library.call("matmul", total, left, right, *total.shape, right.shape[0], True)
    else:
        total.addmm_(left, right)


def suits_rows(count: int) -> bool:
    """With AVX-512, PyTorch's vectors are twice as long, which pays unless reading the weights takes the time."""
    return count <= _FEW_ROWS or torch.backends.cpu.get_cpu_capability() == "AVX2"


def _is_faster(left: Tensor, right: Tensor) -> bool:
    return suits_rows(left.shape[0]) and left.shape[1] == right.shape[0] and library.replaces(left, right)


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = matmul(rows, weight.T)
    return output if bias is None else output + bias


def _with_own_matmul(linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(rows: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
        return _linear(rows, weight, bias) if dtype in (None, rows.dtype) else linear(rows, weight, bias, dtype)

    return forward


def _without_autograd(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In decoding, the way through an autograd function takes a tenth as long as the matmul."""

    def direct(layer: object, input: Tensor, weight: Tensor, **given: Any) -> Tensor:
        is_plain = given["gtp_remat_size"] == 1 and given.get("output_dtype") in (None, input.dtype)
        if torch.is_grad_enabled() or given["sequence_parallel"] or not is_plain:
            return forward(layer, input, weight, **given)
        return _linear(input, weight, given["bias"])

    return direct


def _with_own_matmul_of_rows(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda rows, other: matmul(rows, other) if other.dim() == 2 else original(rows, other)


def _with_sparse_gradient(embedding: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def look_up(ids: Tensor, weight: Tensor, *args: object, **kwargs: object) -> Tensor:
        has_buffer = getattr(weight, "main_grad", None) is not None and weight.is_cpu and weight.dtype == torch.float32
        if args or kwargs or not has_buffer:
            return embedding(ids, weight, *args, **kwargs)
        return embedding(ids, weight, sparse=True)

    return look_up
