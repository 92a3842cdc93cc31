"""Importing Megatron sooner where nothing will be compiled."""

import contextlib
from typing import Any
from unittest import mock

import torch

from megatron_rl.device.machine import has_gpu


def without_a_compiler() -> contextlib.AbstractContextManager[Any]:
    """Megatron's `@torch.compile` imports all of Inductor, though on a CPU those functions stay eager."""
    return contextlib.nullcontext() if has_gpu() else mock.patch.object(torch, "compile", _unchanged)


def _unchanged(function: Any = None, **options: Any) -> Any:
    return _unchanged if function is None else function
