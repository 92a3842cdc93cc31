"""The flags that choose attention kernels."""

import argparse

import torch

from megatron_rl.config.parsing import Flags
from megatron_rl.device import kernel_choice, kernels, machine
from megatron_rl.errors import UserError


def attention_shape(args: argparse.Namespace) -> tuple[torch.dtype, int]:
    """What decides the kernel, before Megatron has filled it in: the dtype, and a head's width."""
    dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
    return dtype, args.kv_channels or args.hidden_size // args.num_attention_heads


def resolve_kernels(flags: Flags) -> None:
    args = flags.args
    if machine.has_gpu():
        if lack := kernels.lack():
            raise UserError(f"the GPU kernels cannot be built: {lack}")
        flags.no_effect(["apply_rope_fusion"], "on this package's own rotation kernel")
    dtype, width = attention_shape(args)
    pinned = args.flash_attention_version
    has_flash = kernel_choice.generation_kernel(dtype, width, kernel_choice.FLASH_BLOCK_SIZE) == "flash-attn"
    if has_flash and (pinned or kernel_choice.best_flash_version()):
        flags.supply(inference_dynamic_batching_block_size=kernel_choice.FLASH_BLOCK_SIZE)
    if pinned is None:
        return
    if pinned not in kernel_choice.flash_versions():
        flags.require("flash_attention_version", f"{pinned} is not installed; install it, or remove the flag")
    elif kernel_choice.generation_kernel(dtype, width, args.inference_dynamic_batching_block_size) != "flash-attn":
        needs = f"an A100 or later, bf16 or fp16, and KV blocks of a multiple of {kernel_choice.FLASH_BLOCK_SIZE}"
        flags.require("flash_attention_version", f"needs {needs}; remove it")
