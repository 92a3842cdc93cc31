"""A group's rewards to advantages."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from megatron_rl.algorithms.flags import NOT_NEGATIVE, RunPlan, flag
from megatron_rl.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Baseline:
    estimator: Literal["grpo", "dr-grpo", "rloo", "maxrl"] = flag(
        "--rl-advantage", "grpo", "(R - mean) / std, R - mean, leave-one-out, or (R - mean) / mean"
    )
    std: Literal["population", "sample"] = flag(
        "--rl-advantage-std", "population", "the variance's divisor: G or G - 1"
    )
    eps: float = flag("--rl-advantage-eps E", 1e-4, "added to the std", NOT_NEGATIVE)

    def check_settings(self, run: RunPlan) -> None:
        if self.estimator != "grpo":
            run.no_effect(["rl_advantage_std", "rl_advantage_eps"], f"with the {self.estimator} advantage")

    def advantages(self, rewards: Sequence[float | None]) -> list[float]:
        """None stays out of the statistics, and gets 0."""
        scored = [reward for reward in rewards if reward is not None]
        if self.estimator == "maxrl" and min(scored, default=0) < 0:
            raise UserError(
                f"a reward is {min(scored):g}, and the maxrl advantage divides by the mean reward; "
                "give rewards of 0 or more, or another --rl-advantage"
            )
        if len(set(scored)) < 2:
            return [0.0] * len(rewards)
        mean = statistics.mean(scored)
        if self.estimator == "grpo":
            scale = self.inverse_std(scored)
        elif self.estimator == "maxrl":
            scale = len(scored) / math.fsum(scored)
        else:  # R − (the mean of the others) is (R − mean)·G/(G − 1)
            scale = len(scored) / (len(scored) - 1) if self.estimator == "rloo" else 1.0
        return [0.0 if reward is None else (reward - mean) * scale for reward in rewards]

    def inverse_std(self, values: Sequence[float]) -> float:
        """1 / (std + ε), of values that are not all equal. The result does not depend on their order."""
        return 1 / ((statistics.pstdev(values) if self.std == "population" else statistics.stdev(values)) + self.eps)
