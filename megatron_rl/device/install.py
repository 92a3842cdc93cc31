"""Readying Megatron for this machine. Entry points call `install`; importing this changes nothing."""

import functools

from megatron_rl.device.cpu import as_cuda, gloo, matmul, memory, operators
from megatron_rl.device.machine import has_gpu
from megatron_rl.device.patches import adam, checkpoints, generation, optimizer_settings, optimizer_shards, startup


@functools.cache
def install() -> None:
    if has_gpu():
        generation.keep_logits_unrounded()
    else:
        as_cuda.adapt_torch()
        as_cuda.adapt_megatron()
        gloo.adapt_collectives()
        operators.tune_operators()
        matmul.adapt_layers()
        memory.keep_freed_memory()
    startup.adapt_megatron()
    adam.adapt_megatron()
    optimizer_settings.adapt_megatron()
    optimizer_shards.adapt_megatron()
    checkpoints.adapt_megatron()
    generation.adapt_megatron()
