"""DPPO's trust region: a bound on how far a token's probability has moved, where PPO bounds its ratio."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from megatron_rl.algorithms.flags import POSITIVE, flag

if TYPE_CHECKING:
    from torch import Tensor

_USUAL_DELTA = {"tv": 0.2, "kl": 0.05}
_LEAST_REST = 1e-8  # in float32 a likely token's probability rounds to 1


@dataclass(frozen=True, kw_only=True)
class TrustRegion:
    divergence: Literal["tv", "kl"] = flag(
        "--dppo-divergence", "tv", "the change in a token's probability, or the KL of that token against the rest"
    )
    delta: float | None = flag("--dppo-delta D", None, "its bound (default: 0.2 for tv, 0.05 for kl)", POSITIVE)

    def outside(self, logprobs: Tensor, sampled: Tensor) -> tuple[Tensor, Tensor]:
        """(The tokens that have risen too far from their `sampled` log-probs, those that have fallen too far)."""
        now = logprobs.detach()
        if self.divergence == "tv":
            distance = (now.exp() - sampled.exp()).abs()
        else:  # μ·log(μ/p) + (1 − μ)·log((1 − μ)/(1 − p))
            rest_now, rest_sampled = ((-each.expm1()).clamp(min=_LEAST_REST) for each in (now, sampled))
            distance = sampled.exp() * (sampled - now) + rest_sampled * (rest_sampled / rest_now).log()
        is_far = distance > (self.delta or _USUAL_DELTA[self.divergence])
        return is_far & (now > sampled), is_far & (now < sampled)
