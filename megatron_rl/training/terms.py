"""A step's loss as a sum of terms, each with bins of its own: the algorithm's for each teacher, and SFT beside it."""

from dataclasses import dataclass

from megatron_rl.algorithms import SFT, Algorithm
from megatron_rl.models.divergence import DivergenceHead
from megatron_rl.models.head import LogProbHead
from megatron_rl.rollout import Group
from megatron_rl.rollouts.manager import RolloutBatch
from megatron_rl.rollouts.policy import Policy
from megatron_rl.training.batches import Batch, PackedBatch, Reference
from megatron_rl.training.settings import Settings
from megatron_rl.training.step import MicroBatch
from megatron_rl.training.teachers import Teacher


@dataclass(frozen=True)
class _Term:
    algorithm: Algorithm
    head: LogProbHead
    packed: PackedBatch
    teacher: Teacher | None = None


class Terms:
    """Those of one rollout batch. Every rank calls every method."""

    def __init__(
        self,
        rollouts: RolloutBatch,
        beside: list[Group] | None,
        teachers: list[Teacher],
        settings: Settings,
        policy: Policy,
    ) -> None:
        """`beside` is this rank's share of the demonstrations, if a run that samples has any."""
        self._groups, self._settings, self._policy = rollouts.groups, settings, policy
        algorithm, packing = settings.algorithm, (settings.schedule, settings.batching, policy.ranks)
        head = DivergenceHead.like(policy.head) if algorithm.needs_teacher_kl else policy.head
        head = head.plain() if algorithm.learns_from == "demonstrations" else head
        self._own = [
            _Term(algorithm, head, PackedBatch(rollouts, algorithm, *packing, teacher.serves), teacher)
            for teacher in teachers
        ] or [_Term(algorithm, head, PackedBatch(rollouts, algorithm, *packing))]
        self._all = list(self._own)
        if beside is not None and algorithm.trains_policy(rollouts.began_at):
            packed = PackedBatch(RolloutBatch(beside, rollouts.began_at), SFT(), *packing)
            self._all.append(_Term(SFT(), head.plain(), packed))

    def compute_logprobs(self, iteration: int, reference: Reference | None) -> None:
        """For the steps from `iteration` on, all that comes from other weights than their own."""
        for term in self._own:
            term.packed.compute_logprobs(iteration, self._policy.chunks, term.head, reference)
            if term.teacher is not None and (batches := term.packed.still_to_come(iteration)):
                term.teacher.read([*batches.values()], term.head)

    def micro_batches(self, iteration: int) -> tuple[list[MicroBatch], list[Batch]]:
        """The step's bins, and the mini-batches that they come from. Each term is a mean over its own tokens."""
        terms = [(term, term.packed.mini_batch(iteration)) for term in self._all]
        terms = [(term, batch) for term, batch in terms if batch.computed_loss_tokens] or terms[:1]
        ranks, samples, micro_batches = self._policy.ranks, self._settings.schedule.batch_size, []
        for term, batch in terms:
            if not term.algorithm.is_token_wise:
                batch.complete_split_rollouts(self._policy.chunks, term.head)
            micro_batches += [
                MicroBatch(bin, batch, term.head, term.algorithm, ranks, samples, first_batch=terms[0][1])
                for bin in batch.bins
            ]
        return micro_batches, [batch for _, batch in terms]

    def groups_to_store(self) -> list[Group]:
        """This rank's groups, with their old log-probs. Demonstrations beside them are read again."""
        for term in self._own:
            term.packed.note_old_logprobs()
        return self._groups
