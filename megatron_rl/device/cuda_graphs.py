"""Readying Megatron's CUDA graphs for this package's context and layers."""

import functools
from collections.abc import Callable
from typing import Any

from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext

from megatron_rl.device.patching import replace, wrap


@functools.cache
def adapt_graphs() -> None:
    # They check their arguments' exact types, and so would refuse a subclass of the engine's context.
    wrap("megatron.core.transformer.cuda_graphs:_check_supported_type", _with_any_context)
    # Where Transformer Engine is installed, a training graph gives up each input that no Python function has saved
    # for the backward pass. torch's own norm and attention save theirs in C++, and would read what overwrote them.
    replace("megatron.core.transformer.cuda_graphs:make_weakref", lambda tensor, inplace=True: tensor)


def _with_any_context(check: Callable[[Any], None]) -> Callable[[Any], None]:
    return lambda argument: None if issubclass(argument.type, DynamicInferenceContext) else check(argument)
