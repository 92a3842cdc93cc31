"""Which of the sampled groups a rollout batch trains on."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal, NamedTuple

from megatron_rl.algorithms.flags import FRACTION, POSITIVE, Range, RunPlan, flag, megatron_flag
from megatron_rl.errors import UserError
from megatron_rl.rollout import Group

_AT_LEAST_ONE = Range("1 or more", lambda value: 1 <= value < math.inf)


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
    constant: Literal["none", "reward", "accuracy"] = flag(
        "--rl-filter-groups", "none", "replace groups where this is constant"
    )
    same_reward: bool = megatron_flag("--grpo-filter-groups-with-same-reward", False)
    rounds: int = flag("--rl-filter-rounds N", 10, "rounds of sampling to replace them in", POSITIVE)
    oversample: float = flag(
        "--rl-oversample-factor F", 1.0, "sample F times the prompts, and keep the best groups", _AT_LEAST_ONE
    )
    accuracy_bounds: tuple[float, float] = flag(
        "--rl-accuracy-bounds A", (0.0, 1.0), "the best groups' accuracy lies in these"
    )
    cut_off: bool = flag("--rl-filter-cut-off", False, "the best groups have no response near the limit")
    retire_at: float = flag(
        "--rl-retire-at P", 0.0, "stop drawing a prompt once its pass rate reaches P; 0 is never", FRACTION
    )

    def check_settings(self, run: RunPlan) -> None:
        low, high = self.accuracy_bounds
        if not 0 <= low <= high <= 1:
            raise UserError("--rl-accuracy-bounds must be two numbers from 0 to 1, the lower first")
        if self.same_reward and self.constant != "reward":
            raise UserError("--grpo-filter-groups-with-same-reward contradicts --rl-filter-groups; remove one of them")
        if self.constant == "none":
            run.no_effect(["rl_filter_rounds"], "when constant groups are kept")
        if not self.is_active:
            run.no_effect(["rl_accuracy_bounds", "rl_filter_cut_off"], "without --rl-oversample-factor above 1")
        if self.oversample > 1 and replace(self, retire_at=0.0) == type(self)(oversample=self.oversample):
            run.warn("--rl-oversample-factor has no filter to choose by; add --rl-accuracy-bounds")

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
