"""Two things that RL asks of a Megatron optimizer."""

from typing import Any


def skip_next_update(optimizer: Any) -> None:
    """With no gradient, Adam's momentum and weight decay would still move the weights."""

    def step() -> tuple[bool, float, int]:
        del optimizer.step
        return True, 0.0, 0

    optimizer.step = step


def follow_flags(optimizer: Any) -> None:
    """Loading a checkpoint brings back its betas and epsilon, over those that the command gives."""
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        for group in part.optimizer.param_groups if part.optimizer else ():
            for name in {"betas", "eps", "momentum"} & group.keys() & part.optimizer.defaults.keys():
                group[name] = part.optimizer.defaults[name]
