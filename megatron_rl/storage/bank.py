"""The rollout bank: each finished group is on disk at once, until a checkpoint makes it needless."""

import contextlib
from collections.abc import Callable

from megatron_rl.rollout import Group
from megatron_rl.rollout_json import decode_group, encode_group
from megatron_rl.storage.call_bank import CallBank
from megatron_rl.storage.journal import BankSettings, GroupKey, Journal, Place

__all__ = ["Bank", "BankSettings", "Contents"]

type Contents = dict[GroupKey, Place]


class Bank:
    def __init__(self, settings: BankSettings, warn: Callable[[str], None]) -> None:
        self._settings, self._warn = settings, warn
        self._groups = Journal(settings, "", "group", warn)
        self._was_over = False
        self.contents: Contents = {}
        """What earlier attempts left. One rank scans for it, and tells the others."""
        self.calls = CallBank(Journal(settings, "calls", "call", warn))
        """The finished model calls of groups that are not yet finished themselves."""

    def scan(self, start: int) -> Contents:
        """The groups that a run continuing after `start` steps can use."""
        contents = dict(self._groups.scan(start, _describe))
        if foreign := self._groups.foreign:
            self._warn(
                f"{foreign} files in {self._settings.folder} were sampled under other settings, and are not used"
            )
        return contents

    def take(self, iteration: int, index: int) -> Group | None:
        place = self.contents.pop((iteration, index), None)
        return None if place is None else decode_group(self._groups.read(place))

    def add(self, iteration: int, group: Group) -> None:
        self._groups.append(iteration, encode_group(group), syncs=True)

    def compact(self, checkpoint: int) -> None:
        self._groups.compact(checkpoint)
        self.calls.journal.compact(checkpoint)

    def check_size(self) -> None:
        size, limit = 0, self._settings.max_bytes
        if not limit:
            return
        for _, path in self._groups.files() + self.calls.journal.files():
            with contextlib.suppress(FileNotFoundError):  # a save in the background may be compacting
                size += path.stat().st_size
        if size > limit and not self._was_over:
            self._warn(
                f"the rollout bank holds {size:,} bytes, over --rl-rollout-bank-max-bytes {limit}; "
                "each checkpoint empties it, so lower --save-interval"
            )
        self._was_over = size > limit


def _describe(line: bytes) -> tuple[int, int]:
    group = decode_group(line)
    return group.index, max((version for each in group.rollouts for _, version in each.policy_versions), default=0)
