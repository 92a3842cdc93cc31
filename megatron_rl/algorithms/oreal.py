"""OREAL: clone the right answers, push down the wrong ones, and let a reward model say which tokens mattered."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.algorithms.advantages import Baseline
from megatron_rl.algorithms.auxiliary import ModelRunner, Optimisation, RewardModel
from megatron_rl.algorithms.base import Algorithm
from megatron_rl.algorithms.tokens import KLEstimator, Responses, TokenLoss, Tokens
from megatron_rl.rollout import Group, Rollout


@dataclass(frozen=True, kw_only=True)
class OREAL(Algorithm):
    needs_old_logprobs, is_on_policy, warms_up_ahead = False, True, True

    baseline: Baseline = field(default_factory=lambda: Baseline(estimator="rloo"))
    trajectories: Literal["pair", "mixed", "all"] = "pair"
    """Of each group with right and wrong answers, one of each or all; or every group's."""
    positive_weight: float = 1.0
    negative_weight: float = 0.5
    scales_positives: bool = True
    """Whether a right answer's cloning is multiplied by its advantage."""
    kl_beta: float = 0.0
    kl_estimator: KLEstimator = "k3"
    uses_reward_model: bool = True
    optimisation: Optimisation = field(default_factory=Optimisation)
    token_weights: Literal["threshold", "top-k"] = "threshold"
    positive_level: float = 0.5
    """The threshold, or the share of tokens, for right answers."""
    negative_level: float = 0.5
    freeze_steps: int = 0

    @property
    def needs_reference(self) -> bool:
        return self.kl_beta != 0

    @property
    def reward_model(self) -> RewardModel | None:
        return RewardModel(output="scores", optimisation=self.optimisation) if self.uses_reward_model else None

    def advantages(self, group: Group) -> list[float]:
        return self.baseline.advantages([None if r.correct is None else 2.0 * r.correct - 1 for r in group.rollouts])

    def keep(self, group: Group, rng: np.random.Generator) -> list[Rollout]:
        judged = [rollout for rollout in group.rollouts if rollout.correct is not None and rollout.loss_tokens]
        sides = [[rollout for rollout in judged if rollout.correct == sign] for sign in (True, False)]
        if self.trajectories != "all" and not all(sides):
            return []
        return [side[rng.integers(len(side))] for side in sides] if self.trajectories == "pair" else judged

    def prepare(self, groups: list[Group], runner: ModelRunner) -> dict[str, float]:
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        for rollout in rollouts:
            rollout.notes["correct"] = float(bool(rollout.correct))
        advantages = runner.gather([rollout.advantage for rollout in rollouts])
        metrics = {"oreal/advantage_mean": fmean(advantages)} if advantages else {}
        if self.uses_reward_model:
            scores, report = runner.train(groups, self.reward_model_loss)
            metrics |= {f"reward_model/{name}": value for name, value in report.items()}
            for rollout, own in zip(rollouts, (own for group in scores for own in group), strict=True):
                rollout.token_notes["weight"] = self.weights(own, bool(rollout.correct))
        return metrics

    def reward_model_loss(self, scores: Tensor, responses: Responses) -> Tensor:
        return F.binary_cross_entropy_with_logits(responses.mean(scores), responses.notes["correct"], reduction="none")

    def weights(self, scores: np.ndarray, correct: bool) -> np.ndarray:
        """ω: how sure the reward model is, from the response so far, of the outcome that it did have."""
        running_mean = scores.cumsum() / np.arange(1, len(scores) + 1)
        confidence = torch.from_numpy(running_mean if correct else -running_mean).sigmoid().numpy()
        level = self.positive_level if correct else self.negative_level
        if self.token_weights == "threshold":
            return ((confidence - level) / (1 - level)).clip(0, 1)
        top = np.argsort(-confidence, kind="stable")[: max(1, int(round(level * len(scores), 9)))]
        weights, spread = np.zeros(len(scores)), np.ptp(confidence[top])
        weights[top] = (confidence[top] - confidence[top].min()) / spread if spread else 1.0
        return weights

    def trains_policy(self, step: int) -> bool:
        return step >= self.freeze_steps

    def has_gradient(self, rollout: Rollout) -> bool:
        counts = rollout.advantage != 0 or (bool(rollout.correct) and not self.scales_positives)
        return self.kl_beta != 0 or (counts and any(rollout.token_notes.get("weight", [1])))

    def loss(self, tokens: Tokens) -> TokenLoss:
        logprobs, responses, totals = tokens.logprobs, tokens.responses, tokens.totals
        is_correct = responses.notes["correct"][responses.owners] > 0
        weights = responses.token_notes.get("weight", 1.0)
        cloning = -weights * logprobs * (tokens.advantages if self.scales_positives else 1.0)
        pushing = -weights * tokens.advantages * (logprobs - logprobs.detach()).exp()
        wrong_tokens, kl = totals.tokens - totals.correct_tokens, tokens.kl(self.kl_estimator)
        parts = {
            "oreal/positive_loss": torch.where(is_correct, cloning, 0)
            * self.positive_weight
            / max(totals.correct_tokens, 1),
            "oreal/negative_loss": torch.where(is_correct, 0, pushing) * self.negative_weight / max(wrong_tokens, 1),
            "oreal/kl_loss": kl * self.kl_beta / totals.tokens,
        }
        means = {"rl/kl_term": tokens.kl("k3"), "oreal/avg_gen_entropy": -logprobs, "oreal/avg_ref_kl": tokens.kl("k1")}
        loss = torch.stack(list(parts.values())).sum(dim=0) * totals.tokens
        return TokenLoss(loss, {name: part.sum() for name, part in parts.items()} | means)

    def rate(self, groups: list[Group], runner: ModelRunner) -> list[list[float]]:
        return [[scores.mean() for scores in group] for group in runner.run("reward_model", groups)]
