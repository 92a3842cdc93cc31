"""What FP8 layers need."""

from typing import Any


def prepare_for_generation(model: Any) -> None:
    """Called once, before the engine is built on `model`."""
