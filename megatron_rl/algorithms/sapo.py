"""SAPO's gate: a sigmoid of the ratio in place of the clip, so that a token's gradient fades and is never cut."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatron_rl.algorithms.flags import POSITIVE, flag

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class SoftGate:
    positive: float = flag("--sapo-temperature-positive T", 1.0, "the gate's steepness where A > 0", POSITIVE)
    negative: float = flag("--sapo-temperature-negative T", 1.05, "the gate's steepness where A < 0", POSITIVE)

    def gain(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        """(4/τ)·σ(τ·(ρ − 1))·A, whose slope at ρ = 1 is A."""
        temperature = ratio.new_full((), self.positive).where(advantages > 0, self.negative)
        return 4 / temperature * (temperature * (ratio - 1)).sigmoid() * advantages
