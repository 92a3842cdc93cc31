"""A group's rewards to advantages."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from megatron_rl.algorithms.flags import NOT_NEGATIVE, RunPlan, flag


@dataclass(frozen=True, kw_only=True)
class Baseline:
    estimator: Literal["grpo", "dr-grpo", "rloo"] = flag(
        "--rl-advantage", "grpo", "(R - mean) / std, R - mean, or leave-one-out"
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
        if len(set(scored)) < 2:
            return [0.0] * len(rewards)
        deviation = statistics.pstdev(scored) if self.std == "population" else statistics.stdev(scored)
        # R − (the mean of the others) is (R − mean)·G/(G − 1).
        scale = {"grpo": 1 / (deviation + self.eps), "dr-grpo": 1.0, "rloo": len(scored) / (len(scored) - 1)}
        mean = statistics.mean(scored)
        return [0.0 if reward is None else (reward - mean) * scale[self.estimator] for reward in rewards]
