"""The CPU's answers to `Backend`: the C++ kernels where they apply, and otherwise PyTorch's operators."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from megatron_rl.device.attention import AttentionSpec
from megatron_rl.device.cpu import logit_pairs, operators
from megatron_rl.device.cpu import matmul as matmuls
from megatron_rl.device.cpu.attention import CpuAttention, kernel_fits
from megatron_rl.device.cpu.native import library

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

TILE_LOGITS = 2**21
TILE_MULTIPLE = 1
_WIDENED_COLUMNS = 4096  # at a time, so that no float32 copy of a whole weight exists

widens_operands = False
"""Whether `matmul` multiplies 16-bit operands in float32. If not, PyTorch rounds its result to their type."""

logit_statistics, logit_gradient = operators.logit_statistics, operators.logit_gradient
pair_statistics, pair_gradient = logit_pairs.statistics, logit_pairs.gradient


def attention(spec: AttentionSpec, config: "TransformerConfig", tensor_ranks: int) -> CpuAttention:
    return CpuAttention(spec)


def transformer_layer(config: "TransformerConfig") -> type | None:
    from megatron_rl.device.cpu import dense_layer  # it imports Megatron

    return dense_layer.DenseLayer if dense_layer.suits(config) else None


def delta_step() -> None:
    return None


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if widens_operands and left.dtype != torch.float32:
        rows = left.float()
        return torch.cat([matmuls.matmul(rows, part.float()) for part in right.split(_WIDENED_COLUMNS, dim=1)], dim=1)
    return matmuls.matmul(left, right).float()


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        matmuls.add_matmul(total, left, right)
    else:
        total += matmul(left, right)


def sums_in_float32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32


def training_kernel(has_transformer_engine: bool, dtype: torch.dtype, head_dim: int) -> str:
    return "C++" if kernel_fits(dtype, head_dim) else "PyTorch's fused CPU kernel"


def generation_kernel(dtype: torch.dtype, head_dim: int, block_size: int) -> str:
    return "C++" if kernel_fits(dtype, head_dim) else "PyTorch"


def other_kernels() -> tuple[str, str]:
    lack = library.lack()
    return "matmuls, norms, head", f"PyTorch; the C++ kernels are off, as {lack}" if lack else "C++"


def slowdown(dtype: torch.dtype) -> str | None:
    if dtype == torch.float32 and library.suits_this_machine() and library.lack():
        return "without the C++ kernels (see megatron-rl doctor)"
    return None
