"""The bank's files: JSON Lines that grow while a run samples, until a checkpoint makes them needless."""

import itertools
import json
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.errors import UserError
from megatron_rl.storage.checkpoints import iteration_name, step_of
from megatron_rl.storage.files import FORMAT, check_format, sync, write_atomically

type GroupKey = tuple[int, int]
"""(Steps done when a group was sampled, its index)."""
type Place = tuple[str, int]
"""(File, offset)."""
type Describe = Callable[[bytes], tuple[int, int]]
"""A line's group index, and the newest version of the policy that sampled any of it. Raises for a damaged line."""

_HEADER = json.dumps({"format": FORMAT}) + "\n"


@dataclass(frozen=True)
class BankSettings:
    folder: Path
    """The bank's folder for this run alone."""
    digest: str
    """A digest of everything that decides what the run samples, and the weights that it samples from."""
    max_bytes: int
    repeats_steps: bool = True
    """False if the run continues without its optimizer, and so will not reach the killed attempt's weights again."""
    repeats_order: bool = True
    """False if it takes groups as they finish. They then come in another order, which leads to other weights too."""


class Journal:
    """Each process appends to files of its own, one for each rollout batch. So only a file's end can be torn."""

    def __init__(self, settings: BankSettings, prefix: str, record: str, warn: Callable[[str], None]) -> None:
        """`prefix` is the subfolder, if any, and `record` is what a line holds, for messages."""
        self._settings, self._folder, self._record, self._warn = settings, settings.folder / prefix, record, warn
        self._writer, self._writing = os.urandom(4).hex(), threading.Lock()
        self.foreign = 0
        """The files that the last scan passed over, as they were sampled under other settings."""

    def scan(self, start: int, describe: Describe) -> Iterator[tuple[GroupKey, Place]]:
        """The lines that a run continuing after `start` steps can use."""
        self.foreign = 0
        for sampled_at, path in self.files():
            if sampled_at > start and not self._settings.repeats_steps:
                path.unlink()
            elif sampled_at >= start and self._is_ours(path):
                for index, offset in self._usable(path, start, describe):
                    yield (sampled_at, index), (path.name, offset)
            elif sampled_at >= start:
                self.foreign += 1

    def read(self, place: Place) -> bytes:
        with (self._folder / place[0]).open("rb") as file:
            file.seek(place[1])
            return file.readline()

    def append(self, iteration: int, line: str, syncs: bool) -> None:
        """The line outlives the process. If it `syncs`, it outlives the machine too."""
        path = self._folder / f"{iteration_name(iteration + 1)}.{self._settings.digest}.{self._writer}.jsonl"
        with self._writing:
            if is_new := not path.exists():
                self._folder.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="ascii") as file:
                file.write(line if file.tell() else _HEADER + line)
                if syncs:
                    file.flush()
                    os.fsync(file.fileno())
            if is_new and syncs:
                sync(self._folder)

    def compact(self, checkpoint: int) -> None:
        """A rollout batch that began before the checkpoint is trained on, or in it."""
        for sampled_at, path in self.files():
            if sampled_at < checkpoint or not self._is_ours(path):
                path.unlink(missing_ok=True)

    def files(self) -> list[tuple[int, Path]]:
        return sorted((step - 1, path) for path in self._folder.glob("iter_*.jsonl") if (step := step_of(path)))

    def _is_ours(self, path: Path) -> bool:
        return path.name.split(".")[1] == self._settings.digest

    def _usable(self, path: Path, start: int, describe: Describe) -> list[tuple[int, int]]:
        """(Group index, offset). What was sampled by weights that will not come again is removed for good: once the run
        has passed their steps, the same version numbers name other weights."""
        records = self._records(path, describe)
        kept = [record for record in records if self._settings.repeats_order or record[1] <= start]
        if len(kept) < len(records):
            lines = (self.read((path.name, offset)).decode() for *_, offset in kept)
            write_atomically(path, itertools.chain([_HEADER], lines))
            kept = self._records(path, describe)
        return [(index, offset) for index, _, offset in kept]

    def _records(self, path: Path, describe: Describe) -> list[tuple[int, int, int]]:
        """(Group index, newest version, offset). A torn end is cut off, so that it is reported once."""
        records, offset = [], 0
        with path.open("r+b") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    self._warn(f"{path} ends in a torn record, which is dropped; its {self._record} is generated again")
                    file.truncate(offset)
                    break
                try:
                    if number == 1:
                        check_format(dict(json.loads(line)), path)
                    else:
                        records.append((*describe(line), offset))
                except UserError:
                    raise
                except (ValueError, TypeError, KeyError, RecursionError):
                    self._warn(f"{path} line {number} is damaged, and is dropped")
                offset += len(line)
        return records
