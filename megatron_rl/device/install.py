"""Readying Megatron for this machine. Entry points call `install`; importing this changes nothing."""

import functools

from megatron_rl.device import cpu
from megatron_rl.device.machine import has_gpu
from megatron_rl.device.patching import nothing, replace, wrap
from megatron_rl.device.torch_adam import with_resumable_state


@functools.cache
def install() -> None:
    if not has_gpu():
        cpu.adapt_torch()
        cpu.adapt_megatron()

    # Megatron runs `make` to build its pretraining dataset helpers. The wheel has no Makefile, and RL no use.
    wrap(
        "megatron.training.training:initialize_megatron",
        lambda original: functools.partial(original, allow_no_cuda=not has_gpu(), skip_dependency_compilation=True),
    )
    wrap("megatron.training.training:get_megatron_optimizer", with_resumable_state)
    # The warm-up compiles for one fixed shape and a full cross-entropy; bins have neither.
    replace("megatron.training.training:set_jit_fusion_options", nothing)
    replace("megatron.training.training:warmup_training_kernels", nothing)
    # Attention asserts that flash-attn is installed before it reaches the paged attention that replaces it.
    replace("megatron.core.transformer.attention:is_fa_min_version", lambda *args, **kwargs: True)
