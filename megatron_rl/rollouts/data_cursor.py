"""Where the run stands in its data: the collection at hand, and what a checkpoint must hold to go on from there."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from megatron_rl.rollout import Group
from megatron_rl.rollouts.sources import LiveRollouts
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.checkpoints import EXPORT_FILES
from megatron_rl.storage.files import write_atomically
from megatron_rl.storage.state import Backlog, RunState
from megatron_rl.training.collection import Collection, read_groups
from megatron_rl.training.settings import Continuation, Settings


class Course:
    def __init__(
        self,
        continuation: Continuation,
        settings: Settings,
        ranks: Ranks,
        live: LiveRollouts | None,
        has_optimizer: bool,
    ) -> None:
        self._continuation, self._settings, self._ranks, self._live = continuation, settings, ranks, live
        self._has_optimizer = has_optimizer
        self.position = position = continuation.position
        self.collection: Collection | None = None
        if live is not None:
            live.backlog = position.backlog if position.began_at is None else position.next_backlog

    def new_groups(
        self, iteration: int, collect: Callable[[int], tuple[list[Group], dict[str, float]]]
    ) -> list[Group] | None:
        """This rank's part of a collection that is new to this process: sampled now, or from the checkpoint."""
        self.position = self.position.at(iteration, self._settings.schedule.steps_per_rollout_batch)
        if self.position.began_at is None:
            self.collection = None
            groups, metrics = collect(self.position.collection)
            backlog = self._live.backlog if self._live else Backlog()
            self.position = dataclasses.replace(
                self.position, began_at=iteration, metrics=metrics, next_backlog=backlog
            )
            return groups
        if self.collection is None and self._continuation.collection is not None:
            return read_groups(*self._continuation.collection, self._ranks)
        return None

    def pack(self, groups: list[Group]) -> Collection:
        assert self.position.began_at is not None
        self.collection = Collection(groups, self.position.began_at, self._settings, self._ranks)
        return self.collection

    def write(self, folder: Path, iteration: int) -> None:
        position, files = self.position.at(iteration, self._settings.schedule.steps_per_rollout_batch), []
        if position.began_at is not None and self.collection is not None:
            files = self.collection.write(folder)
        if self._ranks.rank == 0:
            drawn = self._live.mix.drawn_before(position.collection) if self._live else {}
            position = dataclasses.replace(position, prompts=drawn)
            RunState(iteration, self._has_optimizer, position, files, self._continuation.identity).write(folder)
            for name, content in self._settings.export_files.items():
                write_atomically(folder / EXPORT_FILES / name, content)
        self._ranks.gather(None)  # the folder marks the checkpoint as incomplete, before any of it exists
