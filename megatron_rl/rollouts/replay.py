"""Rollouts from recorded files, one rollout batch a file."""

from dataclasses import dataclass
from pathlib import Path

from megatron_rl.rollout import Group
from megatron_rl.rollouts.rollout_files import RolloutReader
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.state import Backlog


@dataclass(frozen=True)
class Replay:
    files: list[Path]
    reader: RolloutReader


class ReplaySource:
    """Each replica's first rank reads its share of a file's groups."""

    is_live = False

    def __init__(self, replay: Replay, ranks: Ranks) -> None:
        self._replay, self._ranks = replay, ranks

    def sample(self, number: int, round: int, iteration: int, backlog: Backlog) -> tuple[list[Group], Backlog]:
        ranks, path = self._ranks, self._replay.files[number]
        if not ranks.leads_replica:
            return [], backlog
        return self._replay.reader.groups(path, lambda index: index % ranks.replicas == ranks.replica), backlog

    def take_metrics(self) -> dict[str, float]:
        return {}
