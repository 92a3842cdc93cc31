"""The clipped policy loss and its relatives, with Megatron-LM's metric names."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from megatron_rl.algorithms.base import Algorithm
from megatron_rl.algorithms.flags import NOT_NEGATIVE, POSITIVE, Range, RunPlan, flag, megatron_flag
from megatron_rl.algorithms.tokens import KLEstimator, TokenLoss, Tokens
from megatron_rl.errors import UserError
from megatron_rl.rollout import Rollout

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST_SEQUENCE_LOG_RATIO = 10
_ABOVE_ONE_OR_OFF = Range("above 1, or 0 for off", lambda value: value == 0 or 1 < value < math.inf)
_FINITE = Range("finite", math.isfinite)


@dataclass(frozen=True, kw_only=True)
class KLPenalised(Algorithm):
    """The settings of a loss that has the term kl_beta·KL."""

    kl_beta: float = megatron_flag("--grpo-kl-beta", 0.0, NOT_NEGATIVE)
    kl_estimator: KLEstimator = flag("--rl-kl-estimator", "k3", "how the KL term is estimated")

    def check_settings(self, run: RunPlan) -> None:
        super().check_settings(run)
        if self.kl_beta == 0:
            run.no_effect(["rl_kl_estimator"], "with --grpo-kl-beta 0")

    @property
    def needs_reference(self) -> bool:
        return self.kl_beta != 0


@dataclass(frozen=True, kw_only=True)
class Clipped(KLPenalised):
    """L = −w·min(ρA, clip(ρ, 1 − clip_low, 1 + clip_high)·A) + kl_beta·KL − entropy_weight·H."""

    clip_low: float = megatron_flag("--grpo-clamp-eps-lower", 0.2, NOT_NEGATIVE)
    clip_high: float = megatron_flag("--grpo-clamp-eps-upper", 0.2, NOT_NEGATIVE)
    policy_loss: Literal["clip", "gspo", "cispo"] = flag(
        "--rl-policy-loss", "clip", "clip each token's ratio, the response's, or the weight"
    )
    dual_clip: float = flag(
        "--rl-dual-clip C", 0.0, "bound the ratio at C where the advantage is negative; 0 is off", _ABOVE_ONE_OR_OFF
    )
    aggregation: Literal["token", "sequence", "constant"] = flag(
        "--rl-loss-aggregation", "token", "the loss's denominator"
    )
    entropy_weight: float = megatron_flag("--grpo-entropy-term-weight", 0.0, _FINITE)
    entropy: Literal["sampled", "true"] = flag("--rl-entropy", "sampled", "the sampled token's summand, or all of it")
    ratio_against: Literal["old", "generator"] = flag("--rl-ratio-against", "old", "whose log-probs divide the ratio")
    ratio_clamp: float = flag("--rl-ratio-clamp L", 10.0, "bound on the log-ratio against the generator", POSITIVE)
    importance_sampling: bool = megatron_flag("--rl-inference-logprobs-is-correction", False)
    """Set w = exp(ℓ_old − ℓ_gen), which corrects for the generator's own numerics."""
    importance_cap: float | None = megatron_flag("--rl-importance-sampling-truncation-coef", None, POSITIVE)
    importance_mask: bool = flag("--rl-importance-sampling-mask", False, "drop tokens above the truncation coefficient")

    def check_settings(self, run: RunPlan) -> None:
        super().check_settings(run)
        if self.ratio_against != "generator":
            run.no_effect(["rl_ratio_clamp"], "without --rl-ratio-against generator")
        elif self.importance_sampling:
            raise UserError(
                "--rl-ratio-against generator is a correction itself; remove --rl-inference-logprobs-is-correction"
            )
        if self.importance_mask and not (self.importance_sampling and self.importance_cap):
            raise UserError(
                "--rl-importance-sampling-mask has no weights to mask; add --rl-inference-logprobs-is-correction and "
                "--rl-importance-sampling-truncation-coef"
            )
        if self.policy_loss == "cispo" and self.dual_clip and "rl_dual_clip" in run.given:
            raise UserError("--rl-dual-clip does not go with the cispo loss, which clips only a weight; remove it")

    @property
    def needs_old_logprobs(self) -> bool:  # type: ignore[override]
        return self.ratio_against == "old"

    @property
    def needs_entropy(self) -> bool:
        return self.entropy == "true"

    @property
    def is_token_wise(self) -> bool:
        methods = "loss", "ratio", "gain", "_token_weights", "_importance"
        is_unchanged = all(getattr(type(self), name) is getattr(Clipped, name) for name in methods)
        return is_unchanged and self.policy_loss != "gspo"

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
        gain = (ratio * advantages).minimum(clipped * advantages)
        return gain.maximum(self.dual_clip * advantages).where(advantages < 0, gain) if self.dual_clip else gain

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
            weight = weight.masked_fill(
                weight > self.importance_cap, 0.0 if self.importance_mask else self.importance_cap
            )
        return weight.masked_fill(tokens.generator_logprobs.isnan(), 1.0)
