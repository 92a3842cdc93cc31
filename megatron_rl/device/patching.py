"""Replacing an attribute of torch or Megatron, loudly."""

import pkgutil
from collections.abc import Callable


def wrap(target: str, wrapper: Callable[..., object]) -> None:
    """Replace `package.module:attribute` with `wrapper(original)`."""
    module, _, path = target.partition(":")
    parent, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{parent}")
        original = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(f"megatron_rl adapts {target}, which this installation does not have") from error
    setattr(owner, name, wrapper(original))


def intercept(target: str, function: Callable[..., object]) -> None:
    """Send each call of the target to `function(original, *args, **kwargs)`."""
    wrap(target, lambda original: lambda *args, **kwargs: function(original, *args, **kwargs))


def replace(target: str, value: object) -> None:
    wrap(target, lambda _: value)


def nothing(*args: object, **kwargs: object) -> None:
    """Stands in for a call that has no work to do."""
