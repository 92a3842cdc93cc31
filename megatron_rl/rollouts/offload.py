"""Offloading: what training frees on the device for a generation phase, and the reverse."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.transformer import MegatronModule

from megatron_rl.device.machine import free_memory_bytes
from megatron_rl.device.offload import HostCopies, WeightStore, storages_of

STAYING_CACHE_SHARE = 0.5
"""Of what is free. The rest is for training's activations."""
# A cache that goes leaves only this much, for the engine's own tensors and for what libraries allocate later.
_SPARE_SHARE, _MOST_SPARE_BYTES = 0.2, 8 * 2**30


@dataclass(frozen=True)
class Memory:
    offloads_optimizer: bool = False
    frees_gradients: bool = False
    weight_store: type[WeightStore] | None = None
    """For the separate inference model."""
    offloads_weights: bool = False
    moves_cache: bool = False
    most_cache_bytes: float = math.inf
    """What a bin's activations leave to a cache that stays."""
    engine_bytes: float = 0
    """What the engine will allocate beside its cache."""

    def room_for_cache(self, free: float, stays: bool) -> float:
        """Of the `free` bytes."""
        if stays:
            return min(free * STAYING_CACHE_SHARE, self.most_cache_bytes)
        return free - min(free * _SPARE_SHARE, _MOST_SPARE_BYTES)


class Offloader:
    def __init__(self, memory: Memory, policy: list[MegatronModule], optimizer: MegatronOptimizer | None) -> None:
        self._memory, self._policy, self._copies = memory, policy, HostCopies()
        parts = getattr(optimizer, "chained_optimizers", [optimizer])
        self._optimizers = [part.optimizer for part in parts if getattr(part, "optimizer", None) is not None]
        self._store = memory.weight_store() if memory.weight_store else None
        self._offloaded_bytes = 0
        self.inference_model: MegatronModule | None = None

    def allocating_weights(self) -> contextlib.AbstractContextManager[object]:
        return self._store.allocating() if self._store else contextlib.nullcontext()

    @contextlib.contextmanager
    def generating(self, refit: Callable[[], None] | None = None) -> Iterator[None]:
        """Also ends in order on an error, after which the run may still save."""
        store = self._store if self._memory.offloads_weights else None
        if store and self.inference_model is not None:
            self._release()
            store.come_back(self.inference_model)
        if refit is not None:
            refit()  # FP8 parameters come from their master weights, which are about to leave
        self._offload()
        self._release()
        try:
            yield
        finally:
            if store and self.inference_model is not None:
                store.leave(self.inference_model)
            self._release()
            self._onload()

    def room_for_cache_gb(self, stays: bool) -> float:
        """What the KV cache may take, if it `stays` during training or not. Ask during a generation phase."""
        free = free_memory_bytes() - (self._offloaded_bytes if stays else 0) - self._memory.engine_bytes
        if stays or not self._memory.offloads_optimizer:  # fused optimizers make their moments at the first step
            free -= sum(8 * tensor.numel() for own, tensor in self._masters() if not own.state.get(tensor))
        return self._memory.room_for_cache(free, stays) / 2**30

    def _release(self) -> None:
        """Empty torch's allocator. torch_memory_saver cannot take what it holds, and a small tensor that training
        leaves inside the cache's old segment would keep that segment from ever fitting the cache again."""
        if self._memory.moves_cache or self._memory.offloads_optimizer or self._memory.offloads_weights:
            torch.cuda.empty_cache()

    def _offload(self) -> None:
        """Megatron's `offload_to_cpu` would take float32 weights from the model too, and bring host state back."""
        if self._memory.offloads_optimizer:
            states = (value for own in self._optimizers for state in own.state.values() for value in state.values())
            masters = (tensor for _, tensor in self._masters())
            owned = storages_of([*filter(lambda value: hasattr(value, "device"), states), *masters])
            in_use = storages_of(parameter for chunk in self._policy for parameter in chunk.parameters())
            self._copies.take(storage for address, storage in owned.items() if address not in in_use)
        self._offloaded_bytes = self._copies.bytes
        if self._memory.frees_gradients:
            for chunk in self._policy:
                self._offloaded_bytes += sum(
                    each.grad_data.nbytes for each in chunk.buffers + chunk.expert_parallel_buffers
                )
                chunk.offload_grad_buffers(empty_cache=False)

    def _onload(self) -> None:
        if self._memory.offloads_optimizer:
            self._copies.give_back()
        if self._memory.frees_gradients:
            for chunk in self._policy:
                chunk.restore_grad_buffers()

    def _masters(self) -> Iterator[tuple[torch.optim.Optimizer, torch.Tensor]]:
        return ((own, tensor) for own in self._optimizers for group in own.param_groups for tensor in group["params"])
