"""The clipped policy loss and its relatives, with Megatron-LM's metric names."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from megatron_rl.algorithms.base import Algorithm
from megatron_rl.algorithms.corrections import ACTIONS, LEVELS, NAMED, Rule, off_policy_mask
from megatron_rl.algorithms.dppo import TrustRegion
from megatron_rl.algorithms.flags import NOT_NEGATIVE, POSITIVE, Range, RunPlan, flag, megatron_flag
from megatron_rl.algorithms.sapo import SoftGate
from megatron_rl.algorithms.tokens import GROUP_TOKENS, KLEstimator, TokenLoss, Tokens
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
    policy_loss: Literal["clip", "gspo", "cispo", "dppo", "sapo"] = flag(
        "--rl-policy-loss",
        "clip",
        "clip each token's ratio, the response's, or the weight; bound the probability's change; or gate softly",
    )
    dppo_region: TrustRegion = field(default_factory=TrustRegion)
    sapo_gate: SoftGate = field(default_factory=SoftGate)
    dual_clip: float = flag(
        "--rl-dual-clip C", 0.0, "bound the ratio at C where the advantage is negative; 0 is off", _ABOVE_ONE_OR_OFF
    )
    aggregation: Literal["token", "sequence", "constant", "prompt"] = flag(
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
    corrections: tuple[str, ...] | None = flag(
        "--rl-correction RULE",
        None,
        f"weight or drop tokens by trainer / generator probability: LEVEL:ACTION:LOW:HIGH, of {', '.join(LEVELS)} "
        f"and {', '.join(ACTIONS)}; or one of {', '.join(NAMED)}",
    )
    off_policy_threshold: float | None = flag(
        "--rl-off-policy-mask D",
        None,
        "where the advantage is negative, drop a response whose mean log-prob is more than D below the generator's",
        NOT_NEGATIVE,
    )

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
        weighting = sum(rule.weights for rule in self._rules)
        if weighting > 1:
            raise UserError(
                "two corrections would each weight the tokens; keep one that truncates or masks, counting "
                "--rl-inference-logprobs-is-correction, and let the others reject or veto"
            )
        if weighting and self.ratio_against == "generator":
            raise UserError(
                "the ratio against the generator weights the tokens already; let --rl-correction reject or veto, or "
                "pass --rl-ratio-against old"
            )
        if self.policy_loss in ("cispo", "sapo") and self.dual_clip and "rl_dual_clip" in run.given:
            clips = "only a weight" if self.policy_loss == "cispo" else "nothing"
            raise UserError(
                f"--rl-dual-clip does not go with the {self.policy_loss} loss, which clips {clips}; remove it"
            )
        if self.policy_loss in ("dppo", "sapo"):
            run.no_effect(["grpo_clamp_eps_lower", "grpo_clamp_eps_upper"], f"with the {self.policy_loss} loss")
        if self.policy_loss != "dppo":
            run.no_effect(["dppo_divergence", "dppo_delta"], "without the dppo loss")
        if self.policy_loss != "sapo":
            run.no_effect(["sapo_temperature_positive", "sapo_temperature_negative"], "without the sapo loss")

    @property
    def needs_old_logprobs(self) -> bool:  # type: ignore[override]
        return self.ratio_against == "old"

    @property
    def needs_entropy(self) -> bool:
        return self.entropy == "true"

    @property
    def is_token_wise(self) -> bool:
        return self._is_token_wise_like(Clipped)

    def _is_token_wise_like(self, known: type[Clipped]) -> bool:
        """Whether these settings are, and the loss is still that of a class which adds nothing across tokens."""
        methods = "loss", "ratio", "gain", "_token_weights", "_importance"
        is_unchanged = all(getattr(type(self), name) is getattr(known, name) for name in methods)
        reads_responses = self.policy_loss == "gspo" or self.off_policy_threshold is not None
        return is_unchanged and not reads_responses and all(rule.is_token_wise for rule in self._rules)

    def has_gradient(self, rollout: Rollout) -> bool:
        advantages = rollout.token_notes.get("advantage", [rollout.advantage])
        return any(advantages) or self.kl_beta != 0 or self.entropy_weight != 0

    def loss(self, tokens: Tokens) -> TokenLoss:
        ratio, advantages = self.ratio(tokens), tokens.advantages
        kl = tokens.kl(self.kl_estimator)
        entropy = -tokens.logprobs.exp() * tokens.logprobs if tokens.entropy is None else tokens.entropy
        weight = self._importance(tokens)
        loss = -weight * self.gain(ratio, tokens) + self.kl_beta * kl - self.entropy_weight * entropy
        above, below = self._outside(ratio, tokens)
        high, low = above & (advantages > 0), below & (advantages < 0)
        metrics = {
            "rl/kl_term": tokens.kl("k3"),
            "rl/pi_over_pi_old": ratio,
            "rl/entropy_term": entropy,
            "rl/truncated_from_above": above,
            "rl/truncated_from_below": below,
            "clip_ratio/high_mean": high,
            "clip_ratio/low_mean": low,
            "clip_ratio/region_mean": high | low,
        }
        may_drop = self.off_policy_threshold is not None or any(rule.drops for rule in self._rules)
        if may_drop and not isinstance(weight, float):
            metrics["rl/dropped_share"] = weight == 0
        return TokenLoss(loss * self._token_weights(tokens), metrics)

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
        advantages = tokens.advantages
        if self.policy_loss == "sapo":
            return self.sapo_gate.gain(ratio, advantages)
        if self.policy_loss == "dppo":
            above, below = self._outside(ratio, tokens)
            gain = (ratio * advantages).masked_fill(above.where(advantages > 0, below), 0.0)
        else:
            clipped = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
            if self.policy_loss == "cispo":
                return clipped.detach() * advantages * tokens.logprobs
            gain = (ratio * advantages).minimum(clipped * advantages)
        return gain.maximum(self.dual_clip * advantages).where(advantages < 0, gain) if self.dual_clip else gain

    def _outside(self, ratio: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """(The tokens above the clip range or DPPO's trust region, those below it). SAPO has neither."""
        if self.policy_loss == "dppo":
            sampled = tokens.old_logprobs if self.ratio_against == "old" else tokens.generator_logprobs
            return self.dppo_region.outside(tokens.logprobs, sampled)
        low, high = (math.inf, math.inf) if self.policy_loss == "sapo" else (self.clip_low, self.clip_high)
        return ratio > 1 + high, ratio < 1 - low

    def _token_weights(self, tokens: Tokens) -> Tensor | float:
        """The trainer divides by the step's tokens, so any other denominator is written as a multiple of that."""
        if self.aggregation == "token":
            return 1.0
        if self.aggregation == "prompt":
            group_tokens = tokens.responses.notes[GROUP_TOKENS][tokens.responses.owners]
            return tokens.totals.tokens / tokens.totals.groups / group_tokens
        own_length = tokens.responses.lengths[tokens.responses.owners]
        length = own_length if self.aggregation == "sequence" else self.max_new_tokens
        return tokens.totals.tokens / tokens.totals.responses / length

    @property
    def _rules(self) -> list[Rule]:
        rules = [Rule.parse(text) for text in self.corrections or ()]
        if self.importance_sampling:
            cap = math.inf if self.importance_cap is None else self.importance_cap
            rules.append(Rule("token", "mask" if self.importance_mask else "truncate", high=cap))
        return rules

    def _importance(self, tokens: Tokens) -> Tensor | float:
        """w, which is 0 for a token that a correction drops. That token still counts in the denominator."""
        # With the ratio against the generator no pass computes ℓ_old, so the rules judge the policy as it is now.
        reads_old = self.ratio_against == "old" or self.importance_sampling
        trainer = tokens.old_logprobs if reads_old else tokens.logprobs.detach()
        factors = [rule.factor(trainer - tokens.generator_logprobs, tokens.responses) for rule in self._rules]
        if self.off_policy_threshold is not None:
            factors.append(off_policy_mask(tokens, self.off_policy_threshold))
        return math.prod(factors[1:], start=factors[0]) if factors else 1.0
