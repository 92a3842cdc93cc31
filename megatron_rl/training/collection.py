"""The collection being trained on: its batches, the log-probs from other weights, and its part of a checkpoint."""

from pathlib import Path
from typing import Any

import numpy as np

from megatron_rl.errors import UserError
from megatron_rl.rollout import Group
from megatron_rl.rollout_json import decode_group, encode_group
from megatron_rl.runtime.passes import compute_outputs
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.files import write_atomically
from megatron_rl.training.batches import Batch, make_batches, return_to_groups
from megatron_rl.training.reference import Reference
from megatron_rl.training.settings import Settings


class Collection:
    def __init__(self, groups: list[Group], began_at: int, settings: Settings, ranks: Ranks) -> None:
        """`groups` are those that this rank holds, cut to the rollouts to train on."""
        self._groups, self._began_at, self._settings, self._ranks = groups, began_at, settings, ranks
        count, algorithm = settings.schedule.batches, settings.algorithm
        self._batches = make_batches(
            groups if algorithm.trains_policy(began_at) else [],
            settings,
            ranks,
            lambda rollouts: [rollouts * batch // count for batch in range(count)],
            algorithm.has_gradient,
            algorithm.mask_cut_off,
        )

    def batch(self, iteration: int) -> Batch:
        return self._batches[(iteration - self._began_at) % len(self._batches)]

    def take_logprobs(self, iteration: int, policy: list[Any], reference: Reference | None) -> None:
        """For the steps from `iteration` on, those that their own training pass cannot give."""
        schedule, algorithm, head = self._settings.schedule, self._settings.algorithm, self._settings.head
        head, restored = head.without_entropy(), self._have_old_logprobs()
        end = min(self._began_at + schedule.steps_per_rollout_batch, schedule.iterations, iteration + schedule.batches)
        batches = {later: self.batch(later) for later in range(iteration, end)}
        batches = {later: batch for later, batch in batches.items() if batch.computed_loss_tokens}
        if algorithm.needs_reference and reference is not None and batches:
            for batch, outputs in zip(batches.values(), reference.logprobs([*batches.values()], head), strict=True):
                for bin, logprobs in zip(batch.bins, outputs, strict=False):
                    bin.reference_logprobs = logprobs
        for later, batch in batches.items():
            has_old = restored[(later - self._began_at) % schedule.batches]
            if later > iteration and algorithm.needs_old_logprobs and not has_old:
                for bin, logprobs in zip(batch.bins, compute_outputs(policy, batch.bins, head), strict=False):
                    bin.old_logprobs = logprobs

    def write(self, folder: Path) -> list[int]:
        """By rollout and not by bin, so that any layout can go on from it. Returns each file's number of groups."""
        known = [batch for batch, has_old in zip(self._batches, self._have_old_logprobs(), strict=True) if has_old]
        values = [[bin.old_logprobs for bin in batch.bins] for batch in known]
        old = return_to_groups(known, values, self._ranks)
        for group in self._groups:
            for member, rollout in enumerate(group.rollouts):
                own = old.get((group.index, member))
                rollout.old_logprobs = None if own is None else own.astype(np.float32)
        counts = self._ranks.gather(len(self._groups))
        if self._groups:
            number = sum(map(bool, counts[: self._ranks.rank]))
            write_atomically(_file(folder, number), map(encode_group, self._groups))
        return list(filter(None, counts))

    def _have_old_logprobs(self) -> list[bool]:
        """For each batch, the same on every rank."""
        mine = [
            not self._ranks.reports_loss or all(b.old_logprobs is not None or not len(b.lengths) for b in batch.bins)
            for batch in self._batches
        ]
        return [all(ranks) for ranks in zip(*self._ranks.gather(mine), strict=True)]


def read_groups(folder: Path, counts: list[int], ranks: Ranks) -> list[Group]:
    """This rank's share of what `Collection.write` left, under any layout."""
    groups: list[Group] = []
    for number in range(ranks.rank, len(counts), ranks.size):
        try:
            with _file(folder, number).open("rb") as file:
                groups += (own := list(map(decode_group, file)))
            if len(own) != counts[number]:
                raise ValueError(f"it has {len(own)} groups of {counts[number]}")
        except (OSError, ValueError) as error:
            raise UserError(
                f"cannot read {_file(folder, number)} ({error}); restore it, or remove {folder.parent}"
            ) from None
    return groups


def _file(folder: Path, number: int) -> Path:
    return folder / f"collection_{number}.jsonl"
