"""Whether ranks can use Megatron's collectives over NVLink's switch (NVLS). Not yet run on a GPU."""

import socket

import torch.distributed as dist
from megatron.core.inference.symmetric_memory import SymmetricMemoryBuffer

from megatron_rl.device import machine


def reaches(group: dist.ProcessGroup) -> bool:
    """Every rank calls this with its own group, and all get one answer. Megatron asks only for an H100, and its
    kernels would write to address 0 where the GPUs have no switch, as over PCIe."""
    if group.size() == 1 or machine.capability() < (9, 0):
        return False
    hosts = _gather(socket.gethostname())
    if not all(_gather(len({hosts[rank] for rank in dist.get_process_group_ranks(group)}) == 1)):
        return False
    handle = SymmetricMemoryBuffer(size_in_mb=1, process_group=group).symm_mem_hdl
    return all(_gather(handle is not None and bool(handle.multicast_ptr)))


def _gather[T](value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
