"""Patches to how Megatron starts. This module does not import Megatron, since one of them must come before that."""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from unittest import mock

import torch

from megatron_rl.device.machine import has_gpu
from megatron_rl.device.patching import intercept, nothing, replace, wrap


def adapt_megatron() -> None:
    # The gated delta layer asks for flash-linear-attention even to be built. models/delta_net.py chooses the kernels.
    replace("megatron.core.ssm.gated_delta_net.common:HAVE_FLA", True)
    # Megatron runs `make` to build its pretraining dataset helpers. The wheel has no Makefile, and RL no use.
    wrap(
        "megatron.training.training:initialize_megatron",
        lambda original: functools.partial(original, allow_no_cuda=not has_gpu(), skip_dependency_compilation=True),
    )
    # The warm-up compiles for one fixed shape and a full cross-entropy; bins have neither.
    replace("megatron.training.training:set_jit_fusion_options", nothing)
    replace("megatron.training.training:warmup_training_kernels", nothing)
    # The output layer asks for Apex's kernel, though the head never calls that layer's backward pass.
    replace("megatron.core.tensor_parallel.layers:_grad_accum_fusion_available", True)


def without_a_compiler() -> contextlib.AbstractContextManager[object]:
    """Megatron's `@torch.compile` imports all of Inductor, though on a CPU those functions stay eager."""
    return contextlib.nullcontext() if has_gpu() else mock.patch.object(torch, "compile", _unchanged)


def _unchanged(function: object = None, **options: object) -> object:
    return _unchanged if function is None else function


def load_tokenizers_with(from_pretrained: Callable[..., object]) -> None:
    target = "megatron.core.tokenizers.text.libraries.huggingface_tokenizer:AutoTokenizer"
    replace(target, SimpleNamespace(from_pretrained=from_pretrained))


def outlast_wandb(warn: Callable[[str], None]) -> None:
    """SLURM's signal ends W&B's service too, and Megatron's next log line would raise before the run has saved."""
    warn_once = functools.cache(warn)

    def forgiving(call: Callable[..., object], *args: object, **kwargs: object) -> None:
        try:
            call(*args, **kwargs)
        except Exception as error:  # its errors have no common base
            warn_once(f"W&B no longer takes this run's metrics ({type(error).__name__}); metrics.jsonl has them")

    for name in ("log", "finish"):
        intercept(f"wandb:{name}", forgiving)
