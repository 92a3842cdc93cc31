"""Matrix products on a CPU, and weights' gradients that go straight into Megatron's buffer."""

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
    wrap(f"{_LAYERS}:_linear_forward", _with_own_product)
    for layer in ("ColumnParallelLinear", "RowParallelLinear"):
        wrap(f"{_LAYERS}:{layer}._forward_impl", _without_autograd)
    # Megatron's backward passes call this method, where other code writes `@` or calls the function.
    wrap("torch:Tensor.matmul", _with_own_product_of_rows)
    # Apex's kernel, for gradient accumulation fusion.
    vars(importlib.import_module(_LAYERS))["fused_weight_gradient_mlp_cuda"] = SimpleNamespace(
        wgrad_gemm_accum_fp32=lambda rows, grad, total: add_product(total, grad.T, rows)
    )
    # A dense gradient of the embedding is as large as the embedding, and nearly all zeros.
    replace(f"{_LAYERS}:VocabParallelEmbedding._fuse_wgrad_accumulation", lambda *args: False)
    wrap("torch.nn.functional:embedding", _with_sparse_gradient)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where `right` is a matrix."""
    if left.dim() < 2 or not _is_faster(rows := left.flatten(0, -2), right):
        return left @ right
    # No view of it is returned, which autograd would not let Megatron add a bias to.
    count, width = rows.shape[0], right.shape[1]
    result = left.new_empty(count * width + _SLACK).resize_(*left.shape[:-1], width)
    library.call("product", result.data_ptr(), width, 1, rows, right, count, width, rows.shape[1], False)
    return result


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if _is_faster(left, right) and library.replaces(total) and total.shape == (left.shape[0], right.shape[1]):
        library.call("product", total, left, right, *total.shape, right.shape[0], True)
    else:
        total.addmm_(left, right)


def gradient_buffer(weight: Tensor) -> Tensor | None:
    """Where Megatron sums this weight's gradient, if a backward pass may add to that. It then returns `no_gradient`."""
    return getattr(weight, "main_grad", None) if weight.is_cpu and weight.dtype == torch.float32 else None


def no_gradient(weight: Tensor) -> Tensor:
    """Zeros that take no memory. Megatron starts a bucket's reduction only when each weight has had a gradient."""
    indices, values = weight.new_empty(1, 0, dtype=torch.long), weight.new_empty(0, *weight.shape[1:])
    return torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)


def suits_rows(count: int) -> bool:
    """With AVX-512, PyTorch's products have twice the width, which pays unless reading the weights takes the time."""
    return count <= _FEW_ROWS or torch.backends.cpu.get_cpu_capability() == "AVX2"


def _is_faster(left: Tensor, right: Tensor) -> bool:
    return suits_rows(left.shape[0]) and left.shape[1] == right.shape[0] and library.replaces(left, right)


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = product(rows, weight.T)
    return output if bias is None else output + bias


def _with_own_product(linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(rows: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
        return _linear(rows, weight, bias) if dtype in (None, rows.dtype) else linear(rows, weight, bias, dtype)

    return forward


def _without_autograd(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In decoding, the way through an autograd function takes a tenth as long as the product."""

    def direct(layer: Any, input: Tensor, weight: Tensor, **given: Any) -> Tensor:
        is_plain = given["gtp_remat_size"] == 1 and given.get("output_dtype") in (None, input.dtype)
        if torch.is_grad_enabled() or given["sequence_parallel"] or not is_plain:
            return forward(layer, input, weight, **given)
        return _linear(input, weight, given["bias"])

    return direct


def _with_own_product_of_rows(matmul: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda rows, other: product(rows, other) if other.dim() == 2 else matmul(rows, other)


def _with_sparse_gradient(embedding: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def look_up(ids: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or gradient_buffer(weight) is None:
            return embedding(ids, weight, *args, **kwargs)
        return embedding(ids, weight, sparse=True)

    return look_up
