"""The sampling sets of a bin's targets, in blocks. A block needs only the ids that are in any of its sets."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron_rl.rollout import Rollout, SamplingMask

BLOCK = 2048
"""Targets. Fewer would need fewer ids each, and more would launch fewer kernels."""


@dataclass(frozen=True)
class Block:
    """A sparse matrix of [its targets, `ids`], stored by column, so that any range of ids is one run of `members`."""

    targets: np.ndarray
    """Their places among the bin's."""
    ids: np.ndarray
    """The union of their sets, ascending."""
    members: np.ndarray
    """For each id of each set: its place in `ids` × `BLOCK` + the set's place in `targets`. Ascending."""

    def members_between(self, start: int, stop: int) -> np.ndarray:
        """Those of `ids[start:stop]`."""
        first, end = self.members.searchsorted(np.array([start * BLOCK, stop * BLOCK], self.members.dtype))
        return self.members[first:end]


@dataclass(frozen=True)
class SamplingSets:
    mask: SamplingMask
    """With a set, or none, for each target."""

    @property
    def without_set(self) -> np.ndarray:
        return np.flatnonzero(self.mask.sizes == 0)

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """Made on first use, so only where a head reads them. A target that is alone in its set is in no block: its
        log-prob and its entropy are 0, whatever the weights."""
        has_choice = self.mask.sizes > 1
        mask, targets = self.mask.where(has_choice), np.flatnonzero(has_choice)
        starts = range(0, len(targets), BLOCK)
        return [_block(targets[start : start + BLOCK], mask.between(start, start + BLOCK)) for start in starts]


def sets_of(rollouts: Sequence[Rollout], has_loss: np.ndarray, is_target: np.ndarray) -> SamplingSets | None:
    """`has_loss` has a bool for each response token, and `is_target` one for each of those with a loss."""
    if not any(rollout.sampling_mask for rollout in rollouts):
        return None
    chosen = has_loss.copy()
    chosen[has_loss] = is_target
    masks = [rollout.sampling_mask or SamplingMask.absent(len(rollout.response_tokens)) for rollout in rollouts]
    return SamplingSets(SamplingMask.joined(masks).where(chosen))


def _block(targets: np.ndarray, mask: SamplingMask) -> Block:
    is_used = np.zeros(mask.ids.max() + 1, bool)
    is_used[mask.ids] = True
    ids = np.flatnonzero(is_used)
    dtype = np.int32 if len(ids) * BLOCK < 2**31 else np.int64
    columns = np.zeros(len(is_used), dtype)
    columns[ids] = np.arange(len(ids))
    members = columns[mask.ids] * BLOCK + np.arange(len(targets), dtype=dtype).repeat(mask.sizes)
    members.sort()
    return Block(targets, ids, members)
