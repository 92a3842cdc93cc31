"""Continuing the distributed optimizer with expert parallelism switched on or off.

Experts with a layout of their own get a second optimizer. A checkpoint's tensors are the same either way, but
Megatron stores the parameter groups and the step once for each optimizer, and fails if their number has changed.
"""

from collections.abc import Callable
from typing import Any

from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

State = dict[Any, Any]


def from_any_number_of_optimizers(load: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def loading(chain: Any, state: Any) -> None:
        parts = chain.chained_optimizers
        if isinstance(state, dict) and all(isinstance(part, DistributedOptimizer) for part in parts):
            state = _regrouped(state, len(parts))
        load(chain, state)

    return loading


def _regrouped(state: State, count: int) -> State:
    """One optimizer's entries are at the top of `state`, and several optimizers' are under their numbers.

    The settings lie as the saving run had them, and the tensors (`param_state`) as this run asked for them.
    """
    saved = [each for each in (state, state.get(0, {}), state.get(1, {})) if "param_state_sharding_type" in each]
    if len(saved) in (0, count) or count > 2 or saved[0]["param_state_sharding_type"] != "fully_reshardable":
        return state
    groups = [group for each in saved for group in each["optimizer"]["param_groups"]]

    def with_settings(own: State) -> State:
        for_either = [group | {"is_expert_parallel": is_expert} for group in groups for is_expert in (False, True)]
        settings = {name: saved[0][name] for name in ("param_state_sharding_type", "grad_scaler") if name in saved[0]}
        return settings | {"optimizer": {"param_groups": for_either}, "param_state": own.get("param_state", {})}

    if count == 1:
        return with_settings(state)
    return {index: with_settings(state.get(index, {})) for index in range(count)}
