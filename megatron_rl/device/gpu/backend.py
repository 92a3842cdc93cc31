"""The GPU's answers to `Backend`. Triton is imported where it is used: macOS has none. Not yet run on a GPU."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from megatron_rl.device.attention import AttentionSpec
from megatron_rl.device.gpu import kernel_choice
from megatron_rl.device.gpu.attention import GpuAttention, TEAttention

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

TILE_LOGITS = 2**26
TILE_MULTIPLE = 128  # cuBLAS has its fast kernels only for aligned sizes

training_kernel, generation_kernel = kernel_choice.training_kernel, kernel_choice.generation_kernel


def attention(spec: AttentionSpec, config: "TransformerConfig", tensor_ranks: int) -> GpuAttention:
    # Whether Transformer Engine takes sinks in packed sequences depends on its version and on cuDNN's.
    if config.transformer_impl == "local" or config.attention_backend.name == "local" or spec.has_sink:
        return GpuAttention(spec)
    return TEAttention(
        spec, config.num_attention_heads // tensor_ranks, max(1, config.num_query_groups // tensor_ranks)
    )


def transformer_layer(config: "TransformerConfig") -> None:
    return None  # CUDA graphs take the Python out of decoding


def delta_step() -> Callable[..., None]:
    from megatron_rl.device.gpu.kernels.delta_step import delta_step

    return delta_step


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return left @ right if left.dtype == torch.float32 else torch.mm(left, right, out_dtype=torch.float32)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        _add_to_float32(total, left, right)


@torch.library.custom_op("megatron_rl::add_to_float32", mutates_args=("total",))
def _add_to_float32(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`addmm_` takes no `out_dtype`. An operator of its own, as torch 2.11 fails at this form on fake tensors."""
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def sums_in_float32(dtype: torch.dtype) -> bool:
    return True


def logit_statistics(logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Tensor:
    from megatron_rl.device.gpu.kernels import logit_tiles

    return logit_tiles.statistics(logits, targets, temperature, with_entropy)


def logit_gradient(
    logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool, terms: Tensor, dtype: torch.dtype
) -> Tensor:
    from megatron_rl.device.gpu.kernels import logit_tiles

    return logit_tiles.gradient(logits, targets, temperature, with_entropy, terms, dtype)


def pair_statistics(logits: Tensor, others: Tensor, targets: Tensor, temperature: float) -> Tensor:
    from megatron_rl.device.gpu.kernels import logit_pairs

    return logit_pairs.statistics(logits, others, targets, temperature)


def pair_gradient(
    logits: Tensor, others: Tensor, targets: Tensor, temperature: float, terms: Tensor, dtype: torch.dtype
) -> Tensor:
    from megatron_rl.device.gpu.kernels import logit_pairs

    return logit_pairs.gradient(logits, others, targets, temperature, terms, dtype)


def other_kernels() -> tuple[str, str]:
    return "RoPE, log-probs", "Triton"


def slowdown(dtype: torch.dtype) -> None:
    return None  # a run without Triton is refused
