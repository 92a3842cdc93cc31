"""Group relative policy optimisation, with Megatron-LM's conventions and metric names."""

import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_rl.algorithms.protocol import TokenLoss, Tokens
from megatron_rl.rollout import Group


@dataclass(frozen=True)
class GRPO:
    """L = −w·min(ρA, clip(ρ, 1 − clip_low, 1 + clip_high)·A) + kl_beta·KL − entropy_weight·H."""

    clip_low: float
    clip_high: float
    kl_beta: float = 0.0
    entropy_weight: float = 0.0
    importance_sampling: bool = False
    """Set w = exp(ℓ_old − ℓ_gen), which corrects for the generator's own numerics."""
    importance_cap: float | None = None

    @property
    def needs_reference(self) -> bool:
        return self.kl_beta != 0

    def advantages(self, group: Group) -> list[float]:
        rewards = [rollout.reward for rollout in group.rollouts]
        scored = [reward for reward in rewards if reward is not None]
        if len(scored) < 2:
            return [0.0] * len(rewards)
        # statistics.mean is exact, so equal rewards give advantages of exactly 0.
        mean, spread = statistics.mean(scored), statistics.pstdev(scored) + 1e-4
        return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]

    def has_gradient(self, advantage: float) -> bool:
        return advantage != 0 or self.kl_beta != 0 or self.entropy_weight != 0

    def loss(self, tokens: Tokens) -> TokenLoss:
        ratio = (tokens.logprobs - tokens.old_logprobs).exp()
        low, high = 1 - self.clip_low, 1 + self.clip_high
        gain = torch.minimum(ratio * tokens.advantages, ratio.clamp(low, high) * tokens.advantages)
        kl = torch.zeros_like(ratio)
        if tokens.reference_logprobs is not None:
            gap = tokens.reference_logprobs - tokens.logprobs
            kl = gap.expm1() - gap  # k3
        entropy = -tokens.logprobs.exp() * tokens.logprobs  # the sampled token's summand alone
        return TokenLoss(
            loss=-self._importance(tokens) * gain + self.kl_beta * kl - self.entropy_weight * entropy,
            metrics={
                "rl/kl_term": kl,
                "rl/pi_over_pi_old": ratio,
                "rl/entropy_term": entropy,
                "rl/truncated_from_above": ratio > high,
                "rl/truncated_from_below": ratio < low,
            },
        )

    def _importance(self, tokens: Tokens) -> Tensor | float:
        if not self.importance_sampling:
            return 1.0
        weight = (tokens.old_logprobs - tokens.generator_logprobs).exp()
        if self.importance_cap is not None:
            weight = weight.clamp(max=self.importance_cap)
        return torch.where(tokens.generator_logprobs.isnan(), 1.0, weight)
