"""The clipped policy loss and its relatives, with Megatron-LM's metric names."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from megatron_rl.algorithms.base import Algorithm
from megatron_rl.algorithms.tokens import KLEstimator, TokenLoss, Tokens
from megatron_rl.rollout import Rollout

_LARGEST_SEQUENCE_LOG_RATIO = 10


@dataclass(frozen=True, kw_only=True)
class Clipped(Algorithm):
    """L = −w·min(ρA, clip(ρ, 1 − clip_low, 1 + clip_high)·A) + kl_beta·KL − entropy_weight·H."""

    clip_low: float = 0.2
    clip_high: float = 0.2
    policy_loss: Literal["clip", "gspo", "cispo"] = "clip"
    dual_clip: float = 0.0
    aggregation: Literal["token", "sequence", "constant"] = "token"
    kl_beta: float = 0.0
    kl_estimator: KLEstimator = "k3"
    entropy_weight: float = 0.0
    entropy: Literal["sampled", "true"] = "sampled"
    ratio_against: Literal["old", "generator"] = "old"
    ratio_clamp: float = 10.0
    importance_sampling: bool = False
    """Set w = exp(ℓ_old − ℓ_gen), which corrects for the generator's own numerics."""
    importance_cap: float | None = None
    importance_mask: bool = False
    """Above the cap, w is 0 and not the cap."""

    @property
    def needs_reference(self) -> bool:
        return self.kl_beta != 0

    @property
    def needs_old_logprobs(self) -> bool:  # type: ignore[override]
        return self.ratio_against == "old"

    @property
    def needs_entropy(self) -> bool:
        return self.entropy == "true"

    def has_gradient(self, rollout: Rollout) -> bool:
        advantages = rollout.token_notes.get("advantage", [rollout.advantage])
        return any(advantages) or self.kl_beta != 0 or self.entropy_weight != 0

    def loss(self, tokens: Tokens) -> TokenLoss:
        ratio, advantages = self.ratio(tokens), tokens.advantages
        kl = tokens.kl(self.kl_estimator)
        entropy = -tokens.logprobs.exp() * tokens.logprobs if tokens.entropy is None else tokens.entropy
        loss = -self._importance(tokens) * self.gain(ratio, tokens) + self.kl_beta * kl - self.entropy_weight * entropy
        above, below = ratio > 1 + self.clip_high, ratio < 1 - self.clip_low
        high, low = above & (advantages > 0), below & (advantages < 0)
        return TokenLoss(
            loss * self._token_weights(tokens),
            {
                "rl/kl_term": tokens.kl("k3"),
                "rl/pi_over_pi_old": ratio,
                "rl/entropy_term": entropy,
                "rl/truncated_from_above": above,
                "rl/truncated_from_below": below,
                "clip_ratio/high_mean": high,
                "clip_ratio/low_mean": low,
                "clip_ratio/region_mean": high | low,
            },
        )

    def ratio(self, tokens: Tokens) -> Tensor:
        logprobs, responses = tokens.logprobs, tokens.responses
        if self.ratio_against == "old":
            log_ratio = logprobs - tokens.old_logprobs
        else:
            log_ratio = (logprobs - tokens.generator_logprobs).clamp(-self.ratio_clamp, self.ratio_clamp)
        if self.policy_loss == "gspo":  # the response's mean in value, and each token's own in gradient
            mean = responses.mean(log_ratio.detach())[responses.owners]
            log_ratio = (mean + (log_ratio - log_ratio.detach())).clamp(max=_LARGEST_SEQUENCE_LOG_RATIO)
        return log_ratio.exp()

    def gain(self, ratio: Tensor, tokens: Tokens) -> Tensor:
        """What each token's update tries to raise."""
        advantages, clipped = tokens.advantages, ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        if self.policy_loss == "cispo":
            return clipped.detach() * advantages * tokens.logprobs
        gain = torch.minimum(ratio * advantages, clipped * advantages)
        return torch.where(advantages < 0, gain.maximum(self.dual_clip * advantages), gain) if self.dual_clip else gain

    def _token_weights(self, tokens: Tokens) -> Tensor | float:
        """The trainer divides by the step's tokens, so any other denominator is written as a multiple of that."""
        if self.aggregation == "token":
            return 1.0
        own_length = tokens.responses.lengths[tokens.responses.owners]
        length = own_length if self.aggregation == "sequence" else self.max_new_tokens
        return tokens.totals.tokens / tokens.totals.responses / length

    def _importance(self, tokens: Tokens) -> Tensor | float:
        if not self.importance_sampling:
            return 1.0
        weight = (tokens.old_logprobs - tokens.generator_logprobs).exp()
        if self.importance_cap is not None:
            weight = torch.where(weight > self.importance_cap, self.importance_cap * (not self.importance_mask), weight)
        return torch.where(tokens.generator_logprobs.isnan(), 1.0, weight)
