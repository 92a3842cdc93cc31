"""Figures with their limits, and the tolerances behind them. docs/preflight.md has the evidence."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Tolerance:
    gradient: float
    """The worst tensor's error, relative to its norm."""
    gradient_norm: float
    """The whole gradient's norm, relative too. Rounding hardly moves it, and a wrong factor does."""
    logprob_mean: float
    logprob_max: float
    resume: float
    """The difference between two takings of one step, relative to that step."""


TOLERANCES = {
    "fp32": Tolerance(1e-3, 1e-4, 1e-4, 1e-3, 1e-3),
    "bf16": Tolerance(0.2, 0.03, 0.1, 0.75, 0.3),
    "fp8": Tolerance(0.8, 0.15, 0.4, 3.0, 0.5),
}
# Rounding sends some tokens to other experts.
TOLERANCES_WITH_EXPERTS = TOLERANCES | {
    "bf16": Tolerance(0.5, 0.05, 0.1, 2.0, 0.3),
    "fp8": Tolerance(0.9, 0.15, 0.4, 4.0, 0.5),
}


@dataclass(frozen=True)
class Measure:
    name: str
    value: float
    at_least: float = -math.inf
    at_most: float = math.inf

    @property
    def holds(self) -> bool:
        return self.at_least <= self.value <= self.at_most  # which NaN is not

    def __str__(self) -> str:
        limits = {"at least": self.at_least, "at most": self.at_most}
        wanted = ", ".join(f"{words} {limit:.3g}" for words, limit in limits.items() if math.isfinite(limit))
        return f"{self.name}: {self.value:.3g} ({wanted})"
