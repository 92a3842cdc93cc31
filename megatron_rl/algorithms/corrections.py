"""Corrections for rollouts that other numerics or older weights sampled: a grid of level, action and bounds.

With w = exp(ℓ_old − ℓ_gen) for each token, a rule gives a factor of the token's policy loss, with no gradient.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatron_rl.algorithms.tokens import Responses, Tokens
from megatron_rl.errors import UserError, suggestion

if TYPE_CHECKING:
    from torch import Tensor

LEVELS = ("token", "sequence", "geometric")
ACTIONS = ("truncate", "mask", "reject", "veto")
NAMED = {
    "icepop": "token:mask:0.5:5",
    "sequence-mask": "sequence:mask:0:3",
    "geometric-mask": "geometric:reject:0.99:1.01",
    "veto": "token:veto:1e-4:100",
}
_LARGEST_LOG_WEIGHT = 20  # a product over a long response would overflow


@dataclass(frozen=True)
class Rule:
    level: str
    """What is held against the bounds: a token's w, the product over its response, or their geometric mean."""
    action: str
    """`truncate` clips that value, and `mask` makes it 0 outside the bounds. `reject` gives 1 inside and 0 outside,
    and `veto` gives 0 to all of a response that has a token outside."""
    low: float = 0.0
    high: float = math.inf

    @classmethod
    def parse(cls, text: str) -> Rule:
        """From LEVEL:ACTION:LOW:HIGH, or a name."""
        parts, problem = NAMED.get(text, text).split(":"), f"--rl-correction {text}"
        if len(parts) != 4:
            raise UserError(f"{problem} is neither LEVEL:ACTION:LOW:HIGH nor a name; {suggestion(text, NAMED)}")
        for kind, word, known in (("level", parts[0], LEVELS), ("action", parts[1], ACTIONS)):
            if word not in known:
                raise UserError(f"{problem} has the unknown {kind} {word!r}; {suggestion(word, known)}")
        try:
            low, high = map(float, parts[2:])
        except ValueError:
            low = high = math.nan
        if not (0 <= low <= 1 <= high and low < high):  # or it would act where trainer and generator agree
            raise UserError(f"{problem} needs a lower bound from 0 to 1 and a higher one from 1 to inf, as in 0.5:5")
        return cls(parts[0], parts[1], low, high)

    @property
    def weights(self) -> bool:
        return self.action in ("truncate", "mask")

    @property
    def drops(self) -> bool:
        return self.action != "truncate"

    @property
    def is_token_wise(self) -> bool:
        return self.level == "token" and self.action != "veto"

    def factor(self, log_weights: Tensor, responses: Responses) -> Tensor:
        """`log_weights` are NaN where the generator recorded nothing. Such a token counts as w = 1."""
        logs = log_weights
        if self.level != "token":
            known = logs.masked_fill(logs.isnan(), 0.0)
            totals = responses.sum(known) if self.level == "sequence" else responses.mean(known)
            logs = totals.clamp(max=_LARGEST_LOG_WEIGHT)[responses.owners]
        value = logs.exp()
        if self.action == "truncate":
            return value.clamp(self.low, self.high).masked_fill(logs.isnan(), 1.0)
        outside = (value < self.low) | (value > self.high)
        if self.action == "mask":
            return value.masked_fill(outside, 0.0).masked_fill(logs.isnan(), 1.0)
        if self.action == "veto":
            outside = (responses.sum(outside.float()) > 0)[responses.owners]
        return (~outside).float()


def off_policy_mask(tokens: Tokens, threshold: float) -> Tensor:
    """DeepSeek-V3.2's: 0 where A < 0 and the response's mean of ℓ_gen − ℓ is above the threshold, and else 1."""
    sampled = tokens.old_logprobs.where(tokens.generator_logprobs.isnan(), tokens.generator_logprobs)
    drift = tokens.responses.mean(sampled - tokens.logprobs.detach())[tokens.responses.owners]
    return ((tokens.advantages >= 0) | (drift <= threshold)).float()
