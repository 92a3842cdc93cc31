"""Making the optimizer safe to save and resume, also under other flags or with expert parallelism switched on or off.

Adam may be torch's, a fused one, or Megatron's that is partly in host memory.
"""

import functools
from collections.abc import Callable, Iterator

import torch
from megatron.core.optimizer import Adam, ChainedOptimizer, HybridDeviceOptimizer, MegatronOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch.optim.optimizer import StateDict

from megatron_rl.device.machine import has_gpu
from megatron_rl.device.patching import intercept, wrap

_MOMENTS = ("exp_avg", "exp_avg_sq")
_KERNEL_CHOICES = ("fused", "foreach", "capturable")
_RATES, _OTHERS = ("max_lr", "min_lr"), ("betas", "eps", "momentum")
_ROLE = ("wd_mult", "lr_mult", "is_expert_parallel", "default_config")


def adapt_megatron() -> None:
    intercept("megatron.training.training:get_megatron_optimizer", _build_resumable)
    intercept("megatron.core.optimizer.optimizer:ChainedOptimizer.load_state_dict", _load_any_number_of_optimizers)
    # The fused Adam of torch counts on the GPU, and the ranks compare what they all save.
    wrap("megatron.core.optimizer.optimizer:MegatronOptimizer._extract_common_per_param_step", _step_on_the_host)


def follow_flags(optimizer: MegatronOptimizer, keeps_saved_rates: bool = False) -> None:
    """After a load, put back what the command asked for: a loaded group brings its old betas and epsilon along."""
    for part in _parts_of(optimizer):
        for group, settings in zip(part.optimizer.param_groups, part.settings_from_flags, strict=True):
            group.update(_some(settings, _OTHERS) if keeps_saved_rates else settings)


def skip_next_update(optimizer: MegatronOptimizer) -> None:
    """With no gradient, Adam's momentum and weight decay would still move the weights."""

    def step() -> tuple[bool, float, int]:
        del optimizer.step
        return True, 0.0, 0

    optimizer.step = step


def _step_on_the_host(extract: Callable[[object], object]) -> object:
    return staticmethod(lambda state: step.cpu() if torch.is_tensor(step := extract(state)) else step)


def _build_resumable(build: Callable[..., MegatronOptimizer], *args: object, **kwargs: object) -> MegatronOptimizer:
    optimizer = build(*args, **kwargs)
    # With adapters on experts alone, the other weights' optimizer is empty on every rank. Megatron could not save it.
    parts = list(_parts_of(optimizer))
    if type(optimizer) is ChainedOptimizer and 0 < len(parts) < len(optimizer.chained_optimizers):
        optimizer = ChainedOptimizer(parts)
    for part in _parts_of(optimizer):
        if "betas" in part.optimizer.defaults and part.config.optimizer == "adam":
            _prepare_adam(part)
        part.settings_from_flags = [_some(group, _RATES + _OTHERS) for group in part.optimizer.param_groups]
        part.load_state_dict = functools.partial(_load_at_any_rate, part, part.load_state_dict)
    return optimizer


def _prepare_adam(part: MegatronOptimizer) -> None:
    """Adam would wait for its first step, but Megatron needs the state to load, and to save before an update."""
    adam = part.optimizer
    if isinstance(adam, HybridDeviceOptimizer):
        _create_hybrid_state(adam)
    elif getattr(adam, "master_weights", False):  # made of the weights, which may be yet to load
        for name in ("state_dict", "sharded_state_dict"):
            setattr(part, name, functools.partial(_with_master_state, adam, getattr(part, name)))
    else:
        _create_state(adam)
    adam.register_load_state_dict_pre_hook(_translate)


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


def _load_at_any_rate(part: MegatronOptimizer, load: Callable[[StateDict], None], state: StateDict) -> None:
    """Megatron finds a saved group by its peak and least learning rates too, so with another `--lr` it finds none."""
    for saved in state.get("optimizer", state).get("param_groups", ()):
        for group in part.optimizer.param_groups:
            if _some(group, _ROLE) == _some(saved, _ROLE):
                group.update(_some(saved, _RATES))
    load(state)


def _parts_of(optimizer: MegatronOptimizer) -> Iterator[MegatronOptimizer]:
    return (part for part in getattr(optimizer, "chained_optimizers", [optimizer]) if part.optimizer is not None)


def _some(group: dict[str, object], names: tuple[str, ...]) -> dict[str, object]:
    return {name: group[name] for name in names if name in group}


def _load_any_number_of_optimizers(load: Callable[..., None], chain: ChainedOptimizer, state: object) -> None:
    """Experts with a layout of their own get a second optimizer. A checkpoint's tensors are the same either way, but
    Megatron stores the parameter groups and the step once for each optimizer, and fails if their number has changed."""
    parts = chain.chained_optimizers
    if isinstance(state, dict) and all(isinstance(part, DistributedOptimizer) for part in parts):
        state = _regrouped(state, [_is_for_experts(part.optimizer.param_groups) for part in parts])
    load(chain, state)


def _is_for_experts(groups: list[dict[str, object]]) -> bool:
    return any(group.get("is_expert_parallel") for group in groups)


def _regrouped(state: dict, are_for_experts: list[bool]) -> dict:
    """One optimizer's entries are at the top of `state`, and several optimizers' are under their numbers.

    The settings lie as the saving run had them, and the tensors (`param_state`) as this run asked for them.
    """
    saved = [each for each in (state, state.get(0, {}), state.get(1, {})) if "param_state_sharding_type" in each]
    count = len(are_for_experts)
    if not saved or count > 2 or saved[0]["param_state_sharding_type"] != "fully_reshardable":
        return state
    if [_is_for_experts(each["optimizer"]["param_groups"]) for each in saved] == are_for_experts:
        return state
    groups = [group for each in saved for group in each["optimizer"]["param_groups"]]

    def with_settings(own: StateDict) -> StateDict:
        for_either = [group | {"is_expert_parallel": is_expert} for group in groups for is_expert in (False, True)]
        settings = {name: saved[0][name] for name in ("param_state_sharding_type", "grad_scaler") if name in saved[0]}
        return settings | {"optimizer": {"param_groups": for_either}, "param_state": own.get("param_state", {})}

    if count == 1:
        return with_settings(state)
    return {index: with_settings(state.get(index, {})) for index in range(count)}
