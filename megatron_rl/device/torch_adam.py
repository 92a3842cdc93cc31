"""Making torch's Adam, which Megatron falls back on without Transformer Engine or Apex, safe to resume."""

from collections.abc import Callable
from typing import Any

import torch


def with_resumable_state(build_optimizer: Callable[..., Any]) -> Callable[..., Any]:
    def build(*args: Any, **kwargs: Any) -> Any:
        optimizer = build_optimizer(*args, **kwargs)
        for part in getattr(optimizer, "chained_optimizers", [optimizer]):
            if isinstance(part.optimizer, torch.optim.Adam):
                _create_state(part.optimizer)
                part.optimizer.register_load_state_dict_post_hook(_separate_steps)
        return optimizer

    return build


def _create_state(adam: torch.optim.Optimizer) -> None:
    """Adam would wait for its first step, but Megatron needs the state to load, and to save before an update."""
    for parameter in (parameter for group in adam.param_groups for parameter in group["params"]):
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        adam.state[parameter] = {"step": torch.tensor(0.0), **moments}


def _separate_steps(adam: torch.optim.Optimizer) -> None:
    """Megatron loads one `step` tensor into every state, and Adam would advance it once for each parameter."""
    for state in adam.state.values():
        state["step"] = state["step"].clone()
