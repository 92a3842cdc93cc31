"""Which of the sampled groups a collection trains on."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from megatron_rl.rollout import Group


class FilterResult(IntEnum):
    PASSES = 0
    RESERVE = 1
    """Used only where too few pass."""
    DROPPED = 2


class Candidate(NamedTuple):
    group: int
    env_id: str
    result: FilterResult


@dataclass(frozen=True, kw_only=True)
class GroupFilter:
    constant: Literal["none", "reward", "accuracy"] = "none"
    """Drop the groups in which this does not vary, and sample more."""
    rounds: int = 10
    oversample: float = 1.0
    accuracy_bounds: Sequence[float] = (0.0, 1.0)
    cut_off: bool = False
    """Hold back the groups with a response at, or one token short of, the limit."""

    @property
    def max_rounds(self) -> int:
        return 1 if self.constant == "none" else self.rounds

    @property
    def is_active(self) -> bool:
        return self.constant != "none" or self.oversample > 1

    def prompts_per_round(self, wanted: int) -> int:
        return math.ceil(round(wanted * self.oversample, 6))

    def apply(self, group: Group, max_new_tokens: int) -> FilterResult:
        rewards = [rollout.reward for rollout in group.rollouts if rollout.reward is not None]
        verdicts = [float(rollout.correct) for rollout in group.rollouts if rollout.correct is not None]
        values = {"reward": rewards, "accuracy": verdicts}.get(self.constant)
        if values is not None and (not values or statistics.pstdev(values) <= 1e-6):
            return FilterResult.DROPPED
        low, high = self.accuracy_bounds
        is_long = any(r.finish_reason == "length" or r.sampled_tokens >= max_new_tokens - 1 for r in group.rollouts)
        if not verdicts or not low <= statistics.mean(verdicts) <= high or (self.cut_off and is_long):
            return FilterResult.RESERVE
        return FilterResult.PASSES

    def choose(self, candidates: Sequence[Candidate], wanted: int) -> set[int]:
        """Passing groups first, in the order sampled. Environments take turns, in proportion to their prompts."""
        if not self.is_active:
            return {candidate.group for candidate in candidates}
        sampled, seen, ranked = Counter(candidate.env_id for candidate in candidates), Counter[tuple[str, int]](), []
        for group, env_id, result in sorted(candidates):
            if result != FilterResult.DROPPED:
                ranked.append((result, (seen[env_id, result] + 0.5) / sampled[env_id], group))
                seen[env_id, result] += 1
        return {group for *_, group in sorted(ranked)[:wanted]}
