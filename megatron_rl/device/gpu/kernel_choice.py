"""Which attention kernels a GPU uses. The back end and the checks of the flags both ask here."""

import functools

import torch

from megatron_rl.device import machine

_HALF = (torch.bfloat16, torch.float16)
FLASH_BLOCK_SIZE = 256
"""FlashAttention-2 reads a paged cache only in multiples of this."""


def has_fused_spans(dtype: torch.dtype, head_dim: int) -> bool:
    """Whether PyTorch's variable-length kernel can train. If not, attention goes block by block."""
    return machine.capability() >= (8, 0) and dtype in _HALF and head_dim % 8 == 0 and head_dim <= 256


def training_kernel(has_transformer_engine: bool, dtype: torch.dtype, head_dim: int) -> str:
    if has_fused_spans(dtype, head_dim):
        return "Transformer Engine" if has_transformer_engine else "PyTorch's fused variable-length kernel"
    return "plain PyTorch, which is slow"


def generation_kernel(dtype: torch.dtype, head_dim: int, block_size: int) -> str:
    is_usable = has_fused_spans(dtype, head_dim) and block_size % FLASH_BLOCK_SIZE == 0
    return "flash-attn" if is_usable and flash_versions() else "Triton"


def flash_versions() -> tuple[int, ...]:
    """The generations of flash-attn that Megatron has found."""
    return (2, 3, 4) if machine.assumed else _installed_flash_versions()


@functools.cache
def _installed_flash_versions() -> tuple[int, ...]:
    from megatron.core.transformer import attention
    from megatron.core.utils import is_fa_min_version

    has_second = attention.flash_attn_varlen_func is not None and is_fa_min_version("2.7.3")
    return tuple(number for number, has in ((2, has_second), (3, attention.HAVE_FA3), (4, attention.HAVE_FA4)) if has)


def best_flash_version() -> int | None:
    """For generation. Before Blackwell, version 4 does not split a request's keys among blocks of threads, so the last
    few long responses would leave most of the GPU idle. Version 3 is for Hopper and older."""
    order = (4, 2) if machine.capability() >= (10, 0) else (3, 2)
    return next((version for version in order if version in flash_versions()), None)
