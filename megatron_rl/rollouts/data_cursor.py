"""Where a run stands in its data, and what a checkpoint must hold to go on from there."""

import dataclasses
import enum
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.envs.mix import Mix
from megatron_rl.errors import UserError
from megatron_rl.rollout import Group
from megatron_rl.rollout_json import decode_group, encode_group
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.bank import BankSettings
from megatron_rl.storage.files import write_atomically
from megatron_rl.storage.state import Backlog, Identity, Position


@dataclass(frozen=True)
class Schedule:
    """A rollout batch is `prompts` groups, cut into mini-batches and trained on `passes` times over."""

    prompts: int
    group_size: int
    batch_size: int
    """Rollouts in one mini-batch, which is one optimizer step."""
    passes: int
    iterations: int
    is_in_samples: bool = False
    """Whether the run's length and its learning-rate schedule were given in samples, and not in steps."""

    @property
    def batches(self) -> int:
        return self.prompts * self.group_size // self.batch_size

    @property
    def steps_per_rollout_batch(self) -> int:
        return self.batches * self.passes


class SeedStream(enum.IntEnum):
    """The second word of a seed, which keeps these three uses of randomness apart."""

    TRAINING = 0
    EVALUATION = 1
    KEEPING = 2


@dataclass(frozen=True)
class Continuation:
    """Where this attempt takes up the run."""

    identity: Identity
    position: Position
    unfinished_batch: tuple[Path, list[int]] | None
    """The folder that holds the checkpoint's rollout batch, and the number of groups in each of its files."""
    bank: BankSettings | None


class DataCursor:
    """Which rollout batch a step belongs to. `position.collection`, a stored name, is that batch's number."""

    def __init__(self, continuation: Continuation, schedule: Schedule, mix: Mix | None) -> None:
        self.position, self.schedule, self._mix = continuation.position, schedule, mix
        self._unfinished_batch = continuation.unfinished_batch

    def at(self, iteration: int) -> Position:
        """The position before this step. Its `began_at` is None if the step needs a new rollout batch."""
        return self.position.at(iteration, self.schedule.steps_per_rollout_batch)

    def unfinished_groups(self, ranks: Ranks) -> list[Group]:
        """This rank's share, under any layout, of the rollout batch that the checkpoint was in the middle of."""
        assert self._unfinished_batch is not None
        folder, counts = self._unfinished_batch
        groups: list[Group] = []
        for number in range(ranks.rank, len(counts), ranks.size):
            path = _file(folder, number)
            try:
                with path.open("rb") as file:
                    own = list(map(decode_group, file))
                if len(own) != counts[number]:
                    raise ValueError(f"it has {len(own)} groups of {counts[number]}")
            except (OSError, ValueError) as error:
                raise UserError(f"cannot read {path} ({error}); restore it, or remove {folder.parent}") from None
            groups += own
        return groups

    def begin_batch(self, iteration: int, metrics: dict[str, float], backlog: Backlog) -> None:
        self.position = dataclasses.replace(
            self.at(iteration), began_at=iteration, metrics=metrics, next_backlog=backlog
        )

    def for_checkpoint(self, iteration: int) -> Position:
        """The position with the prompts taken from each environment, so that a run with other sizes can go on."""
        position = self.at(iteration)
        return dataclasses.replace(position, prompts=self._mix.drawn_before(position.collection) if self._mix else {})


def write_groups(folder: Path, groups: list[Group], ranks: Ranks) -> list[int]:
    """Store an unfinished rollout batch, a file for each rank that holds some. Returns each file's number of groups."""
    counts = ranks.gather(len(groups))
    if groups:
        number = sum(count > 0 for count in counts[: ranks.rank])
        write_atomically(_file(folder, number), map(encode_group, groups))
    return [count for count in counts if count]


def _file(folder: Path, number: int) -> Path:
    return folder / f"collection_{number}.jsonl"
