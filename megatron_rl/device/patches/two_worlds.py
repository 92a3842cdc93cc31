"""Training ranks and generator ranks each have a default process group of their own. This is what joins the two."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.resharding.utils import named_persistent_buffers
from torch.distributed import distributed_c10d

from megatron_rl.device.machine import current_device
from megatron_rl.device.patching import intercept

_PATIENCE = timedelta(days=7)  # the watchdog tells a slow side from a hang


def group_of_both(store: dist.Store, rank: int, size: int, backend: str) -> dist.ProcessGroup:
    """torch's public calls make only subgroups of the default group."""
    name: Any = "trainers_and_generators"
    # The flight recorder knows a process by one rank, and in this group it has another.
    with mock.patch.dict(os.environ, TORCH_FR_BUFFER_SIZE="0"), _without_splitting():
        group, _ = distributed_c10d._new_process_group_helper(size, rank, [], backend, store, name, timeout=_PATIENCE)
    assert isinstance(group, dist.ProcessGroup)
    distributed_c10d._world.pg_group_ranks[group] = {each: each for each in range(size)}
    _agree_on_dtypes_once()
    return group


@contextlib.contextmanager
def _without_splitting() -> Iterator[None]:
    """Once the default group is bound to a device, torch would split a new communicator off it, within one side."""
    own = distributed_c10d._get_default_group()
    device, own.bound_device_id = own.bound_device_id, None
    try:
        yield
    finally:
        own.bound_device_id = device


def _agree_on_dtypes_once() -> None:
    intercept("megatron.core.resharding.execution:_prepare_refit_dtypes", _only_when_dtypes_change)


def _only_when_dtypes_change(
    prepare: Callable[..., None], plan: Any, source: Any, target: Any, group: Any = None, transform: object = None
) -> None:
    """At each refit Megatron gathers every rank's list of transfers on every rank, to agree on dtypes. Only a buffer's
    can change, as a router's bias does when it is first used."""
    dtypes = [buffer.dtype for *_, buffer in named_persistent_buffers(target if source is None else source)]
    device = current_device() if dist.get_backend(group) == "nccl" else "cpu"
    changes = torch.tensor([int(dtypes != getattr(plan, "agreed_dtypes", None))], device=device)
    dist.all_reduce(changes, group=group)
    if changes.item():
        prepare(plan, source, target, group=group, transform=transform)
    plan.agreed_dtypes = dtypes
