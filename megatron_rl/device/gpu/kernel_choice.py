"""Which attention kernels this machine uses. The layers, the start-up summary and `doctor` all ask here."""

import functools
from typing import Literal

import torch

from megatron_rl.device import machine
from megatron_rl.device.cpu.native import attention as native

_HALF = (torch.bfloat16, torch.float16)
FLASH_BLOCK_SIZE = 256
"""FlashAttention-2 reads a paged cache only in multiples of this."""


def has_fused_spans(dtype: torch.dtype, head_width: int) -> bool:
    """Whether PyTorch's variable-length kernel can train. If not, attention goes block by block."""
    return _fits_flash(dtype, head_width)


def training_kernel(has_transformer_engine: bool, dtype: torch.dtype, head_width: int) -> str:
    if has_fused_spans(dtype, head_width):
        return "Transformer Engine" if has_transformer_engine else "PyTorch's fused variable-length kernel"
    if machine.has_gpu():
        return "plain PyTorch, which is slow"
    return "C++" if native.fits(dtype, head_width) else "PyTorch's fused CPU kernel"


def generation_kernel(
    dtype: torch.dtype, head_width: int, block_size: int
) -> Literal["flash-attn", "Triton", "C++", "PyTorch"]:
    if not machine.has_gpu():
        return "C++" if native.fits(dtype, head_width) else "PyTorch"
    is_usable = _fits_flash(dtype, head_width) and block_size % FLASH_BLOCK_SIZE == 0
    return "flash-attn" if is_usable and flash_versions() else "Triton"


@functools.cache
def flash_versions() -> tuple[int, ...]:
    """The generations of flash-attn that Megatron has found."""
    from megatron.core.transformer import attention
    from megatron.core.utils import is_fa_min_version

    has_second = attention.flash_attn_varlen_func is not None and is_fa_min_version("2.7.3")
    return tuple(number for number, has in ((2, has_second), (3, attention.HAVE_FA3), (4, attention.HAVE_FA4)) if has)


def best_flash_version() -> int | None:
    """For generation. Before Blackwell, version 4 does not split a request's keys among blocks of threads, so the last
    few long responses would leave most of the GPU idle. Version 3 is for Hopper and older."""
    order = (4, 2) if machine.capability() >= (10, 0) else (3, 2)
    return next((version for version in order if version in flash_versions()), None)


def _fits_flash(dtype: torch.dtype, head_width: int) -> bool:
    return machine.capability() >= (8, 0) and dtype in _HALF and head_width % 8 == 0 and head_width <= 256
