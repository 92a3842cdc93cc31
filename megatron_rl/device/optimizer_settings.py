"""Continuing an optimizer under other flags.

Megatron finds a saved parameter group by its settings, the peak and least learning rates among them, so with another
`--lr` it finds none. And a group that it does load brings its old betas and epsilon along.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

_RATES, _OTHERS = ("max_lr", "min_lr"), ("betas", "eps", "momentum")
_ROLE = ("wd_mult", "lr_mult", "is_expert_parallel", "default_config")


def with_free_settings(build_optimizer: Callable[..., Any]) -> Callable[..., Any]:
    def build(*args: Any, **kwargs: Any) -> Any:
        optimizer = build_optimizer(*args, **kwargs)
        for part in _parts(optimizer):
            part.settings_from_flags = [_some(group, _RATES + _OTHERS) for group in part.optimizer.param_groups]
            part.load_state_dict = functools.partial(_load_at_any_rate, part, part.load_state_dict)
        return optimizer

    return build


def follow_flags(optimizer: Any, keeps_saved_rates: bool = False) -> None:
    """After a load, put back what the command asked for."""
    for part in _parts(optimizer):
        for group, settings in zip(part.optimizer.param_groups, part.settings_from_flags, strict=True):
            group.update(_some(settings, _OTHERS) if keeps_saved_rates else settings)


def _load_at_any_rate(part: Any, load: Callable[[Any], None], state: dict[str, Any]) -> None:
    for saved in state.get("optimizer", state).get("param_groups", ()):
        for group in part.optimizer.param_groups:
            if _some(group, _ROLE) == _some(saved, _ROLE):
                group.update(_some(saved, _RATES))
    load(state)


def _parts(optimizer: Any) -> Iterator[Any]:
    return (part for part in getattr(optimizer, "chained_optimizers", [optimizer]) if part.optimizer is not None)


def _some(group: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: group[name] for name in names if name in group}
