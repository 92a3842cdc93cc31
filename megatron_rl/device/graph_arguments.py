"""Megatron's CUDA graphs check their arguments' exact types, and so would refuse a subclass of its context."""

import functools
from collections.abc import Callable
from typing import Any

from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext

from megatron_rl.device.patching import wrap


@functools.cache
def accept_any_context() -> None:
    def forgiving(check: Callable[[Any], None]) -> Callable[[Any], None]:
        return lambda argument: None if issubclass(argument.type, DynamicInferenceContext) else check(argument)

    wrap("megatron.core.transformer.cuda_graphs:_check_supported_type", forgiving)
