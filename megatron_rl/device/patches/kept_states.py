"""Which of the prefix cache's recurrent states make room for new ones."""

import torch
from megatron.core.inference.contexts.mamba_slot_allocator import MambaSlotAllocator
from torch import Tensor

from megatron_rl.device.patching import replace


def adapt_megatron() -> None:
    # Megatron gives up no state whose KV block is in use. An episode's earlier turns would fill the cache, and each
    # later turn would read all that came after the last one that fitted.
    replace("megatron.core.inference.contexts.dynamic_context:MambaSlotAllocator", KeptStates)


class KeptStates(MambaSlotAllocator):
    """First those that an episode has moved on from, and then the least recently used."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.is_shared = torch.zeros_like(self.block_to_slot, dtype=torch.bool)
        """For each KV block, whether it belongs to a prompt of several requests."""
        self._used_at, self._clock = torch.zeros_like(self.block_to_slot, dtype=torch.long), 0

    def note_use(self, block: int, moves_on: bool) -> None:
        """A request starts from this block's state. If it `moves_on`, it will leave a later one."""
        self._used_at[block] = -1 if moves_on and not self.is_shared[block] else self._clock

    def allocate_slots_batch(self, block_ids: list[int]) -> list[int]:
        self._clock += 1
        self._used_at[block_ids] = self._clock
        return super().allocate_slots_batch(block_ids)

    def _evictable_block_ids(self) -> Tensor:
        blocks = torch.nonzero((self.block_to_slot >= 0) & (self._used_at < self._clock)).squeeze(1)
        return blocks[self._used_at[blocks].argsort(stable=True)]

    def _evict_lru_slots_batch(self, num_needed: int, candidate_ids: Tensor) -> list[int]:
        return super()._evict_lru_slots_batch(num_needed, candidate_ids[:num_needed])
