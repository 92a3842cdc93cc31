"""The teachers of a distillation: which environments each one serves, and what it leaves on their bins."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from megatron_rl.errors import UserError
from megatron_rl.models.divergence import DivergenceHead, StatesHead
from megatron_rl.models.head import LogProbHead
from megatron_rl.rollout import Rollout
from megatron_rl.rollouts.policy import Policy
from megatron_rl.training.batches import Batch, Reference
from megatron_rl.training.reference import LocalSource, RemoteSource


@dataclass(frozen=True)
class TeacherSources:
    sources: Sequence[LocalSource | RemoteSource]
    by_env: Mapping[str, int]
    """The number of each environment's teacher."""
    default: int | None
    """That of any other, which a replayed rollout may name."""

    def number_for(self, rollout: Rollout) -> int:
        if (number := self.by_env.get(rollout.env_id, self.default)) is None:
            raise UserError(f"the rollouts of {rollout.env_id} have no teacher; pass --rl-teacher-model")
        return number

    def build(self, policy: Policy, cleanup: contextlib.ExitStack) -> list["Teacher"]:
        return [Teacher(self, number, source.build(policy, cleanup)) for number, source in enumerate(self.sources)]


@dataclass(frozen=True)
class Teacher:
    """It is placed and run as the reference is, on bins that hold only its own environments' rollouts."""

    sources: TeacherSources
    number: int
    model: Reference

    @property
    def has_states(self) -> bool:
        """A server gives only the sampled tokens' log-probs."""
        return isinstance(self.sources.sources[self.number], LocalSource)

    def serves(self, rollout: Rollout) -> bool:
        return self.sources.number_for(rollout) == self.number

    def read(self, batches: list[Batch], head: LogProbHead) -> None:
        """Leave on each bin what the policy's `head` and loss need of the teacher. Every rank calls this."""
        if isinstance(head, DivergenceHead):
            states = list[tuple[Tensor, Tensor]]()
            self.model(batches, StatesHead(**vars(head.without_entropy()), keep=states.append))
            for bin, own in zip((bin for batch in batches for bin in batch.bins), states, strict=bool(states)):
                bin.teacher_states = own
            return
        for batch, outputs in zip(batches, self.model(batches, head.without_entropy()), strict=True):
            for bin, logprobs in zip(batch.bins, batch.joined(outputs), strict=False):
                bin.teacher_logprobs = logprobs
