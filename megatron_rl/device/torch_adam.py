"""Making Adam safe to save and resume: torch's, the fused ones, and Megatron's that is partly in host memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.optimizer import HybridDeviceOptimizer

from megatron_rl.device.machine import has_gpu

_MOMENTS = ("exp_avg", "exp_avg_sq")
_KERNEL_CHOICES = ("fused", "foreach", "capturable")


def with_resumable_state(build_optimizer: Callable[..., Any]) -> Callable[..., Any]:
    """Adam would wait for its first step, but Megatron needs the state to load, and to save before an update."""

    def build(*args: Any, **kwargs: Any) -> Any:
        optimizer = build_optimizer(*args, **kwargs)
        for part in getattr(optimizer, "chained_optimizers", [optimizer]):
            adam = part.optimizer
            if adam is None or "betas" not in adam.defaults or part.config.optimizer != "adam":
                continue
            if isinstance(adam, HybridDeviceOptimizer):
                _create_hybrid_state(adam)
            elif getattr(adam, "master_weights", False):  # made of the weights, which may be yet to load
                for name in ("state_dict", "sharded_state_dict"):
                    setattr(part, name, functools.partial(_with_master_state, adam, getattr(part, name)))
            else:
                _create_state(adam)
            adam.register_load_state_dict_pre_hook(_translate)
        return optimizer

    return build


def _create_state(adam: torch.optim.Optimizer) -> None:
    for group in adam.param_groups:
        for parameter in group["params"]:
            if hasattr(adam, "initialize_state"):  # Transformer Engine's may keep its moments in fewer bits
                adam.initialize_state(parameter, False)
            else:
                adam.state[parameter] = {name: torch.zeros_like(parameter) for name in _MOMENTS}
            if isinstance(adam, torch.optim.Adam):
                adam.state[parameter]["step"] = torch.zeros((), device=parameter.device)
        if isinstance(adam, torch.optim.Adam):
            group["fused"] = True  # one kernel, which needs no temporary copy of the weights


def _create_hybrid_state(adam: Any) -> None:
    """Megatron's own way is a step with random gradients at a rate of 0, which must leave no trace."""
    with torch.random.fork_rng([torch.cuda.current_device()] if has_gpu() else []):
        adam.dummy_step()
    for state in adam.state.values():
        for name in state.keys() & {"step", *_MOMENTS}:
            state[name].zero_()
    for group in adam.param_groups:
        group["step"] = 0


def _with_master_state(adam: Any, describe: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for parameter in (parameter for group in adam.param_groups for parameter in group["params"]):
        if not adam.state.get(parameter):
            adam.initialize_state(parameter, adam.store_param_remainders and parameter.dtype == torch.bfloat16)
    return describe(*args, **kwargs)


def _translate(adam: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Torch counts steps for each parameter and the fused ones for each group, and a run may move between them.

    Megatron also loads one `step` tensor into every state, and torch would advance it once for each parameter.
    """
    states, groups = saved["state"].values(), saved["param_groups"]
    step = int(next((each["step"] for each in (*states, *groups) if "step" in each), 0))
    for state in states:
        if isinstance(adam, torch.optim.Adam) or (isinstance(adam, HybridDeviceOptimizer) and "step" in state):
            state["step"] = torch.tensor(float(step))
        else:
            state.pop("step", None)
    for group, own in zip(groups, adam.param_groups, strict=True):
        group.update({name: value for name, value in own.items() if name not in group or name in _KERNEL_CHOICES})
        if not isinstance(adam, torch.optim.Adam):
            group["step"] = step
