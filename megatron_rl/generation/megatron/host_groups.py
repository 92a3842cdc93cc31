"""What the engine's ranks tell one another through host memory. On NCCL each message would be a wait for the GPU."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

_PATIENCE = timedelta(days=7)  # the watchdog tells a slow replica from a hang
_STEPS_BETWEEN_MEETINGS = 16
_LEAVING, _RESTING, _BUSY = range(3)


def on_host(group: Any) -> Any:
    """A gloo group of the same ranks, or None for one rank. Every rank calls this, each with its own group."""
    if group.size() == 1:
        return None
    groups: list[tuple[int, ...]] = [()] * dist.get_world_size()
    dist.all_gather_object(groups, tuple(dist.get_process_group_ranks(group)))
    members = [list(ranks) for ranks in sorted(set(groups))]
    return dist.new_subgroups_by_enumeration(members, timeout=_PATIENCE, backend="gloo")[0]


def _largest(group: dist.ProcessGroup | None, *values: int) -> list[int]:
    largest = torch.tensor(values, device="cpu")
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
    return largest.tolist()


class Lockstep:
    """Replicas that share experts must enter every layer together, even with nothing to do. They count their steps,
    and meet only once in many to ask whether any is still busy."""

    def __init__(self, groups: ProcessGroupCollection, has_experts: bool) -> None:
        self._group, self._steps = None, 0
        if has_experts and groups.tp.size() % groups.tp_ep.size():
            self._group = on_host(dist.group.WORLD if groups.tp_ep.size() % groups.tp.size() else groups.tp_ep)

    @property
    def has_partners(self) -> bool:
        return self._group is not None

    def goes_on(self, is_busy: bool) -> bool:
        """Call this before each forward pass. Once it is false, it is so on all of these ranks."""
        while (busiest := self._meet(_BUSY if is_busy else _LEAVING)) == _RESTING:
            pass
        return busiest == _BUSY

    def is_needed(self) -> bool:
        """The same for a replica that has nothing to do now, but is waiting for more."""
        return self._meet(_RESTING) == _BUSY

    def _meet(self, state: int) -> int:
        if self._group is None:
            return state
        busiest = _BUSY if self._steps % _STEPS_BETWEEN_MEETINGS else _largest(self._group, state)[0]
        self._steps += busiest == _BUSY
        return busiest


class StepSizes:
    """Ranks that share experts must replay graphs of one size. This takes the place of Megatron's ZeroMQ channel."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group

    def sync_all_reduce_max(self, *values: int) -> list[int]:
        return _largest(self._group, *values)
