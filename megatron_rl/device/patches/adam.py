"""Making Adam safe to save and resume: torch's, the fused ones, and Megatron's that is partly in host memory."""

import functools
from collections.abc import Callable

import torch
from megatron.core.optimizer import Adam, HybridDeviceOptimizer, MegatronOptimizer
from torch.optim.optimizer import StateDict

from megatron_rl.device.machine import has_gpu
from megatron_rl.device.patches.optimizer_settings import parts_of
from megatron_rl.device.patching import wrap

_MOMENTS = ("exp_avg", "exp_avg_sq")
_KERNEL_CHOICES = ("fused", "foreach", "capturable")


def adapt_megatron() -> None:
    wrap("megatron.training.training:get_megatron_optimizer", _with_resumable_state)
    # The fused Adam of torch counts on the GPU, and the ranks compare what they all save.
    wrap("megatron.core.optimizer.optimizer:MegatronOptimizer._extract_common_per_param_step", _step_on_the_host)


def skip_next_update(optimizer: MegatronOptimizer) -> None:
    """With no gradient, Adam's momentum and weight decay would still move the weights."""

    def step() -> tuple[bool, float, int]:
        del optimizer.step
        return True, 0.0, 0

    optimizer.step = step


def _step_on_the_host(extract: Callable[[object], object]) -> object:
    return staticmethod(lambda state: step.cpu() if torch.is_tensor(step := extract(state)) else step)


def _with_resumable_state(build_optimizer: Callable[..., MegatronOptimizer]) -> Callable[..., MegatronOptimizer]:
    """Adam would wait for its first step, but Megatron needs the state to load, and to save before an update."""

    def build(*args: object, **kwargs: object) -> MegatronOptimizer:
        optimizer = build_optimizer(*args, **kwargs)
        for part in parts_of(optimizer):
            adam = part.optimizer
            if "betas" not in adam.defaults or part.config.optimizer != "adam":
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


def _create_hybrid_state(adam: HybridDeviceOptimizer) -> None:
    """Megatron's own way is a step with random gradients at a rate of 0, which must leave no trace."""
    with torch.random.fork_rng([torch.cuda.current_device()] if has_gpu() else []):
        adam.dummy_step()
    for state in adam.state.values():
        for name in state.keys() & {"step", *_MOMENTS}:
            state[name].zero_()
    for group in adam.param_groups:
        group["step"] = 0


def _with_master_state(adam: Adam, describe: Callable[..., object], *args: object, **kwargs: object) -> object:
    for parameter in (parameter for group in adam.param_groups for parameter in group["params"]):
        if not adam.state.get(parameter):
            adam.initialize_state(parameter, adam.store_param_remainders and parameter.dtype == torch.bfloat16)
    return describe(*args, **kwargs)


def _translate(adam: torch.optim.Optimizer, saved: StateDict) -> None:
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
