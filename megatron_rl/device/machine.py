"""Which device runs the model, and how much memory it has."""

import contextlib
import functools
import os
import resource
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from megatron_rl.device.gpu.datasheets import Gpu

NO_GPU = "needs a GPU, and this machine has none"


class Node(NamedTuple):
    """A cluster's machine, with Transformer Engine, flash-attn and the recurrent layers' kernels installed."""

    gpu: Gpu
    gpus: int = 8
    host_gb: float = 1000.0


assumed: Node | None = None
"""While a job is planned, what the flags' checks and defaults take this machine to be."""


@contextlib.contextmanager
def assuming(node: Node) -> Iterator[None]:
    global assumed
    before, assumed = assumed, node
    try:
        yield
    finally:
        assumed = before


def has_gpu() -> bool:
    return assumed is not None or torch.cuda.is_available()


def capability() -> tuple[int, int]:
    """The GPU's generation, such as (9, 0) for an H100; (0, 0) without one."""
    return assumed.gpu.capability if assumed else _own_capability()


@functools.cache
def _own_capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability() if has_gpu() else (0, 0)


def gpu_lack() -> str | None:
    return None if has_gpu() else f"{NO_GPU}; remove it"


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu() else torch.device("cpu")


def upload(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the device, for which the host does not wait. torch keeps the pinned memory until it is done."""
    return tensor.pin_memory().to(current_device(), non_blocking=True)


def synchronise() -> None:
    if has_gpu():
        torch.cuda.synchronize()


def describe() -> str:
    return torch.cuda.get_device_name() if has_gpu() else f"CPU, {torch.get_num_threads()} threads"


def gpu_memory_bytes() -> int | None:
    """Of the first GPU, so that all ranks get one answer, and before any has chosen its own."""
    if assumed:
        return round(assumed.gpu.memory_gb * 1e9)
    return torch.cuda.get_device_properties(0).total_memory if has_gpu() else None


def host_memory_bytes() -> int:
    """All of the machine's, or what SLURM grants of it."""
    if assumed:
        return round(assumed.host_gb * 1e9)
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(whole, int(os.environ.get("SLURM_MEM_PER_NODE", 0)) * 2**20 or whole)


def local_ranks(world_size: int) -> int:
    """At most: a rank may see only its own GPU of the eight that a node can have."""
    return min(world_size, assumed.gpus if assumed else max(8, torch.cuda.device_count()))


def free_memory_bytes() -> int:
    """What tensors could still take. On a CPU, half of all memory: a figure that a restart finds again."""
    if has_gpu():
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2


def peak_memory_bytes() -> int:
    """The most this process has held: GPU tensors, or on a CPU its resident set."""
    if has_gpu():
        return torch.cuda.max_memory_allocated()
    return _peak_resident_bytes()


def resident_bytes() -> int:
    """The host memory that this process holds now. Where there is no /proc, the most that it has held."""
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return _peak_resident_bytes()


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
