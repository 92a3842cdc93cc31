"""Readying Megatron for this machine. Entry points call `install`; importing this changes nothing."""

import functools

from megatron_rl.device.cpu import as_cuda, backend, matmul, memory, operators
from megatron_rl.device.machine import has_gpu
from megatron_rl.device.patches import checkpoints, generation, kept_states, optimizer, optimizer_shards, startup


@functools.cache
def install() -> None:
    if has_gpu():
        generation.keep_logits_unrounded()
    else:
        as_cuda.adapt_torch()
        as_cuda.adapt_megatron()
        operators.tune_operators()
        matmul.adapt_layers()
        memory.keep_freed_memory()
    startup.adapt_megatron()
    optimizer.adapt_megatron()
    optimizer_shards.adapt_megatron()
    checkpoints.adapt_megatron()
    generation.adapt_megatron()
    kept_states.adapt_megatron()


@functools.cache
def keep_logits_in_float32() -> None:
    """In the engine and the trainer. A GPU always does; a CPU has to widen the operands, which takes time."""
    if not has_gpu():
        backend.widens_operands = True
        generation.keep_logits_unrounded()
