"""The rollout bank: each finished group is on disk at once, until a checkpoint makes it needless."""

import contextlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.errors import UserError
from megatron_rl.rollout import Group
from megatron_rl.rollout_json import decode_group, encode_group
from megatron_rl.storage.checkpoints import iteration_name, step_of
from megatron_rl.storage.files import FORMAT, check_format, sync

type Contents = dict[tuple[int, int], tuple[str, int]]
"""(Steps done when it was sampled, its index) → (file, offset)."""


@dataclass(frozen=True)
class BankSettings:
    folder: Path
    """The bank's folder for this run alone."""
    digest: str
    """A digest of everything that decides what the run samples, and the weights that it samples from."""
    max_bytes: int
    repeats_steps: bool = True
    """False if the run continues without its optimizer, and so will not reach the killed attempt's weights again."""


class Bank:
    """Each process appends to files of its own, one for each rollout batch. So only a file's end can be torn."""

    def __init__(self, settings: BankSettings, warn: Callable[[str], None]) -> None:
        self._settings, self._folder, self._warn = settings, settings.folder, warn
        self._writer = os.urandom(4).hex()
        self._was_over = False
        self.contents: Contents = {}
        """What earlier attempts left. One rank scans for it, and tells the others."""

    def scan(self, start: int) -> Contents:
        """The groups that a run continuing after `start` steps can use."""
        contents: Contents = {}
        foreign = 0
        for sampled_at, path in self._files():
            if sampled_at > start and not self._settings.repeats_steps:
                path.unlink()
            elif sampled_at >= start and self._is_ours(path):
                contents |= {(sampled_at, index): (path.name, offset) for index, offset in self._records(path)}
            elif sampled_at >= start:
                foreign += 1
        if foreign:
            self._warn(f"{foreign} files in {self._folder} were sampled under other settings, and are not used")
        return contents

    def take(self, iteration: int, index: int) -> Group | None:
        if (place := self.contents.pop((iteration, index), None)) is None:
            return None
        with (self._folder / place[0]).open("rb") as file:
            file.seek(place[1])
            return decode_group(file.readline())

    def add(self, iteration: int, group: Group) -> None:
        path = self._folder / f"{iteration_name(iteration + 1)}.{self._settings.digest}.{self._writer}.jsonl"
        if is_new := not path.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="ascii") as file:
            header = json.dumps({"format": FORMAT}) + "\n" if is_new else ""
            file.write(header + encode_group(group))
            file.flush()
            os.fsync(file.fileno())
        if is_new:
            sync(self._folder)

    def compact(self, checkpoint: int) -> None:
        """A rollout batch that began before the checkpoint is trained on, or in it."""
        for sampled_at, path in self._files():
            if sampled_at < checkpoint or not self._is_ours(path):
                path.unlink(missing_ok=True)

    def check_size(self) -> None:
        size, limit = 0, self._settings.max_bytes
        if not limit:
            return
        for _, path in self._files():
            with contextlib.suppress(FileNotFoundError):  # a save in the background may be compacting
                size += path.stat().st_size
        if size > limit and not self._was_over:
            self._warn(
                f"the rollout bank holds {size:,} bytes, over --rl-rollout-bank-max-bytes {limit}; "
                "each checkpoint empties it, so lower --save-interval"
            )
        self._was_over = size > limit

    def _files(self) -> list[tuple[int, Path]]:
        return sorted((step - 1, path) for path in self._folder.glob("iter_*.jsonl") if (step := step_of(path)))

    def _is_ours(self, path: Path) -> bool:
        return path.name.split(".")[1] == self._settings.digest

    def _records(self, path: Path) -> list[tuple[int, int]]:
        """(Group index, offset). A torn end is cut off, so that it is reported once."""
        records, offset = [], 0
        with path.open("r+b") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    self._warn(f"{path} ends in a torn record, which is dropped; its group is generated again")
                    file.truncate(offset)
                    break
                try:
                    if number == 1:
                        check_format(dict(json.loads(line)), path)
                    else:
                        records.append((decode_group(line).index, offset))
                except UserError:
                    raise
                except (ValueError, TypeError, RecursionError):
                    self._warn(f"{path} line {number} is damaged, and is dropped")
                offset += len(line)
        return records
