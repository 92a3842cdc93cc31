"""A rollout batch as the mini-batches of its steps, with the log-probs that come from other weights."""

import numpy as np
from megatron.core.transformer import MegatronModule

from megatron_rl.algorithms import Algorithm
from megatron_rl.models.head import LogProbHead
from megatron_rl.rollout import Group
from megatron_rl.rollouts.data_cursor import Schedule
from megatron_rl.rollouts.manager import RolloutBatch
from megatron_rl.runtime.passes import compute_outputs
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.training.batches import Batch, Batching, make_batches, return_to_groups
from megatron_rl.training.reference import Reference


class PackedBatch:
    def __init__(
        self, rollouts: RolloutBatch, algorithm: Algorithm, schedule: Schedule, batching: Batching, ranks: Ranks
    ) -> None:
        self._groups, self._began_at = rollouts.groups, rollouts.began_at
        self._algorithm, self._schedule, self._ranks = algorithm, schedule, ranks
        self._batches = make_batches(
            rollouts.groups if algorithm.trains_policy(rollouts.began_at) else [],
            batching,
            ranks,
            lambda count: [count * batch // schedule.batches for batch in range(schedule.batches)],
            algorithm.has_gradient,
            algorithm.mask_cut_off,
        )

    def mini_batch(self, iteration: int) -> Batch:
        return self._batches[(iteration - self._began_at) % len(self._batches)]

    def compute_logprobs(
        self, iteration: int, policy: list[MegatronModule], head: LogProbHead, reference: Reference | None
    ) -> None:
        """For the steps from `iteration` on, the log-probs that their own training pass cannot give."""
        schedule, algorithm = self._schedule, self._algorithm
        head, restored = head.without_entropy(), self._have_old_logprobs()
        end = min(self._began_at + schedule.steps_per_rollout_batch, schedule.iterations, iteration + schedule.batches)
        batches = {later: self.mini_batch(later) for later in range(iteration, end)}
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

    def groups_to_store(self) -> list[Group]:
        """This rank's groups with their old log-probs: by rollout and not by bin, so that any layout can go on."""
        known = [batch for batch, has_old in zip(self._batches, self._have_old_logprobs(), strict=True) if has_old]
        values = [[bin.old_logprobs for bin in batch.bins] for batch in known]
        old = return_to_groups(known, values, self._ranks)
        for group in self._groups:
            for member, rollout in enumerate(group.rollouts):
                own = old.get((group.index, member))
                rollout.old_logprobs = None if own is None else own.astype(np.float32)
        return self._groups

    def _have_old_logprobs(self) -> list[bool]:
        """Whether each mini-batch has its old log-probs on all ranks. Every rank calls this."""
        mine = [
            not self._ranks.reports_loss or all(b.old_logprobs is not None or not len(b.lengths) for b in batch.bins)
            for batch in self._batches
        ]
        return [all(ranks) for ranks in zip(*self._ranks.gather(mine), strict=True)]
