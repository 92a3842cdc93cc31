"""Continuing an optimizer under other flags, or with expert parallelism switched on or off.

Megatron finds a saved parameter group by its settings, the peak and least learning rates among them, so with another
`--lr` it finds none. And a group that it does load brings its old betas and epsilon along.
"""

import functools
from collections.abc import Callable, Iterator

from megatron.core.optimizer import ChainedOptimizer, MegatronOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch.optim.optimizer import StateDict

from megatron_rl.device.patching import wrap

_RATES, _OTHERS = ("max_lr", "min_lr"), ("betas", "eps", "momentum")
_ROLE = ("wd_mult", "lr_mult", "is_expert_parallel", "default_config")


def adapt_megatron() -> None:
    wrap("megatron.training.training:get_megatron_optimizer", _with_free_settings)
    wrap("megatron.core.optimizer.optimizer:ChainedOptimizer.load_state_dict", _from_any_number_of_optimizers)


def _with_free_settings(build_optimizer: Callable[..., MegatronOptimizer]) -> Callable[..., MegatronOptimizer]:
    def build(*args: object, **kwargs: object) -> MegatronOptimizer:
        optimizer = build_optimizer(*args, **kwargs)
        for part in parts_of(optimizer):
            part.settings_from_flags = [_some(group, _RATES + _OTHERS) for group in part.optimizer.param_groups]
            part.load_state_dict = functools.partial(_load_at_any_rate, part, part.load_state_dict)
        return optimizer

    return build


def follow_flags(optimizer: MegatronOptimizer, keeps_saved_rates: bool = False) -> None:
    """After a load, put back what the command asked for."""
    for part in parts_of(optimizer):
        for group, settings in zip(part.optimizer.param_groups, part.settings_from_flags, strict=True):
            group.update(_some(settings, _OTHERS) if keeps_saved_rates else settings)


def _load_at_any_rate(part: MegatronOptimizer, load: Callable[[StateDict], None], state: StateDict) -> None:
    for saved in state.get("optimizer", state).get("param_groups", ()):
        for group in part.optimizer.param_groups:
            if _some(group, _ROLE) == _some(saved, _ROLE):
                group.update(_some(saved, _RATES))
    load(state)


def parts_of(optimizer: MegatronOptimizer) -> Iterator[MegatronOptimizer]:
    return (part for part in getattr(optimizer, "chained_optimizers", [optimizer]) if part.optimizer is not None)


def _some(group: dict[str, object], names: tuple[str, ...]) -> dict[str, object]:
    return {name: group[name] for name in names if name in group}


def _from_any_number_of_optimizers(load: Callable[..., None]) -> Callable[..., None]:
    """Experts with a layout of their own get a second optimizer. A checkpoint's tensors are the same either way, but
    Megatron stores the parameter groups and the step once for each optimizer, and fails if their number has changed."""

    def loading(chain: ChainedOptimizer, state: object) -> None:
        parts = chain.chained_optimizers
        if isinstance(state, dict) and all(isinstance(part, DistributedOptimizer) for part in parts):
            state = _regrouped(state, len(parts))
        load(chain, state)

    return loading


def _regrouped(state: dict, count: int) -> dict:
    """One optimizer's entries are at the top of `state`, and several optimizers' are under their numbers.

    The settings lie as the saving run had them, and the tensors (`param_state`) as this run asked for them.
    """
    saved = [each for each in (state, state.get(0, {}), state.get(1, {})) if "param_state_sharding_type" in each]
    if len(saved) in (0, count) or count > 2 or saved[0]["param_state_sharding_type"] != "fully_reshardable":
        return state
    groups = [group for each in saved for group in each["optimizer"]["param_groups"]]

    def with_settings(own: StateDict) -> StateDict:
        for_either = [group | {"is_expert_parallel": is_expert} for group in groups for is_expert in (False, True)]
        settings = {name: saved[0][name] for name in ("param_state_sharding_type", "grad_scaler") if name in saved[0]}
        return settings | {"optimizer": {"param_groups": for_either}, "param_state": own.get("param_state", {})}

    if count == 1:
        return with_settings(state)
    return {index: with_settings(state.get(index, {})) for index in range(count)}
