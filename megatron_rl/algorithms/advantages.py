"""A group's rewards to advantages."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Baseline:
    estimator: Literal["grpo", "dr-grpo", "rloo"] = "grpo"
    std: Literal["population", "sample"] = "population"
    eps: float = 1e-4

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
