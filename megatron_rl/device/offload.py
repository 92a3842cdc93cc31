"""Moving tensors to host memory and back, without replacing them. Not yet run on a GPU."""

import contextlib
from collections.abc import Iterable

import torch
from megatron.core.inference import unified_memory
from torch import Tensor, UntypedStorage

from megatron_rl.device.machine import current_device, has_gpu, synchronise
from megatron_rl.errors import UserError


def storages_of(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    """Those on the device, by address. A quantised tensor is a wrapper, with its data in attributes."""
    found: dict[int, UntypedStorage] = {}
    for tensor in tensors:
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            found |= storages_of(each for each in vars(tensor).values() if isinstance(each, Tensor))
        elif tensor.ndim and tensor.device == current_device() and (storage := tensor.untyped_storage()).resizable():
            found[storage.data_ptr()] = storage
    return found


class HostCopies:
    """Empties storages in place, so views and references stay valid. Their addresses change."""

    def __init__(self) -> None:
        self._away: list[tuple[UntypedStorage, Tensor]] = []

    @property
    def bytes(self) -> int:
        return sum(len(host) for _, host in self._away)

    def take(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            host = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.device.type == "cuda")
            host.untyped_storage().copy_(storage, non_blocking=True)
            self._away.append((storage, host))
        synchronise()  # a storage may have been made on another stream, which could reuse it at once
        for storage, _ in self._away:
            storage.resize_(0)

    def give_back(self) -> None:
        for storage, host in self._away:
            storage.resize_(len(host))
            storage.copy_(host.untyped_storage(), non_blocking=True)
        synchronise()
        self._away.clear()


def release_pinned_memory() -> None:
    """torch keeps the host copies' memory for the next phase. A save or an export needs that room more."""
    if has_gpu():
        torch._C._host_emptyCache()


class MovingWeights:
    """Needs no other package, but a CUDA graph would keep the old addresses."""

    def __init__(self) -> None:
        self._copies = HostCopies()

    def allocating(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def leave(self, model: torch.nn.Module) -> None:
        self._copies.take(storages_of(model.parameters()).values())

    def come_back(self, model: torch.nn.Module) -> None:
        self._copies.give_back()


class PausedWeights:
    """torch_memory_saver unmaps the pages and keeps the addresses."""

    _TAG = "inference_model"

    def __init__(self) -> None:
        from torch_memory_saver import torch_memory_saver

        self._saver = torch_memory_saver

    def allocating(self) -> contextlib.AbstractContextManager[object]:
        return self._saver.region(tag=self._TAG, enable_cpu_backup=True)

    def leave(self, model: torch.nn.Module) -> None:
        synchronise()
        self._saver.pause(self._TAG)

    def come_back(self, model: torch.nn.Module) -> None:
        self._saver.resume(self._TAG)


class UnifiedWeights:
    """CUDA's unified memory, whose pages move while the addresses stay."""

    def __init__(self) -> None:
        self._pool = unified_pool()

    def allocating(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.use_mem_pool(self._pool)

    def leave(self, model: torch.nn.Module) -> None:
        self._move(model, device=-1)

    def come_back(self, model: torch.nn.Module) -> None:
        self._move(model, device=torch.cuda.current_device())

    def _move(self, model: torch.nn.Module, device: int) -> None:
        unified_memory.advise_managed_module_parameters_preferred_location(model, device=device)
        unified_memory.prefetch_managed_module_parameters(model, device=device)
        synchronise()


type WeightStore = MovingWeights | PausedWeights | UnifiedWeights
"""Where a model's weights live. Build the model inside the store's `allocating`."""


def unified_pool() -> torch.cuda.MemPool:
    """Megatron's engine would go on without it, with only a line in its log."""
    try:
        return unified_memory.create_unified_mempool()
    except unified_memory.UnifiedMemoryUnsupportedError as error:
        raise UserError(f"unified memory cannot be used here ({error}); remove its flags") from error
