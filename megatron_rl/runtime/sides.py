"""A launch that is split in two: the first ranks train, and the rest generate."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.distributed import PrefixStore, Store

from megatron_rl.runtime.launch import put, wait_for

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Sides:
    """Megatron's `pretrain` takes the default process group for its own, so each side has one."""

    store: Store
    rank: int
    """In the launch."""
    trainers: int
    generators: int

    @property
    def generates(self) -> bool:
        return self.rank >= self.trainers

    def part(self, name: str) -> Store:
        return PrefixStore(f"sides/{name}", self.store)

    def narrow_the_world(self) -> None:
        """Megatron reads the size of the world from the environment."""
        os.environ["WORLD_SIZE"] = str(self.generators if self.generates else self.trainers)

    def publish(self, name: str, value: object) -> None:
        put(self.store, f"sides/{name}", value)

    def look_up(self, name: str) -> Any:
        return wait_for(self.store, f"sides/{name}")

    def part_ways(self, stop_using_store: Callable[[], None]) -> None:
        """A training rank calls this once none of them can fail. Rank 0 may host the store, so it leaves last."""
        if self.generates:
            self.look_up("over")
            stop_using_store()
            self.store.add("sides/left", 1)
            return
        if self.rank == 0:
            self.publish("over", True)
            while self.store.add("sides/left", 0) < self.generators:
                time.sleep(_POLL_SECONDS)
        stop_using_store()
