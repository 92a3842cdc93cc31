"""Readying Megatron for this machine. Entry points call `install`; importing this changes nothing."""

import functools
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace

from megatron_rl.device import cpu, gloo
from megatron_rl.device.machine import has_gpu
from megatron_rl.device.patching import nothing, replace, wrap
from megatron_rl.device.torch_adam import with_resumable_state


@functools.cache
def install() -> None:
    if not has_gpu():
        cpu.adapt_torch()
        cpu.adapt_megatron()
        gloo.adapt_collectives()

    # Megatron runs `make` to build its pretraining dataset helpers. The wheel has no Makefile, and RL no use.
    wrap(
        "megatron.training.training:initialize_megatron",
        lambda original: functools.partial(original, allow_no_cuda=not has_gpu(), skip_dependency_compilation=True),
    )
    wrap("megatron.training.training:get_megatron_optimizer", with_resumable_state)
    # Before saving, ranks compare their unsharded state by pickling it. Megatron's restricted tensor
    # unpickler fails on torch 2.16, and the comparison needs only the values, such as Adam's step.
    wrap(
        "megatron.training.training:preprocess_common_state_dict",
        lambda original: lambda state: dict_list_map_outplace(_as_plain_value, original(state)),
    )
    # Generation and training share this scratch buffer. Made in inference mode, training could not write to it.
    wrap("megatron.core.utils:GlobalMemoryBuffer.get_tensor", torch.inference_mode(False))
    # The warm-up compiles for one fixed shape and a full cross-entropy; bins have neither.
    replace("megatron.training.training:set_jit_fusion_options", nothing)
    replace("megatron.training.training:warmup_training_kernels", nothing)
    # Attention asserts that flash-attn is installed before it reaches the paged attention that replaces it.
    replace("megatron.core.transformer.attention:is_fa_min_version", lambda *args, **kwargs: True)


def _as_plain_value(value: Any) -> Any:
    return value.tolist() if torch.is_tensor(value) else value
