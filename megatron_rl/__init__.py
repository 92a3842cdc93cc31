"""Reinforcement learning for language models, as a plugin on unmodified Megatron-Core."""

import importlib
import sys
from typing import TYPE_CHECKING

from megatron_rl._moved import OldPaths
from megatron_rl.errors import UserError

if TYPE_CHECKING:
    from megatron_rl.api import Run, evaluate, train

__all__ = ["Run", "UserError", "evaluate", "train"]
__version__ = "0.1.0"

sys.meta_path.insert(0, OldPaths())


def __getattr__(name: str) -> object:
    """The API is imported on first use, since every rank and reward worker imports this file."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("megatron_rl.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
