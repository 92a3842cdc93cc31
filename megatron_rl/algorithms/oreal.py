"""OREAL: clone the right answers, push down the wrong ones, and let a reward model say which tokens mattered."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from megatron_rl.algorithms.advantages import Baseline
from megatron_rl.algorithms.auxiliary import AuxiliaryModel, ModelRunner, Optimisation, optimizer_flags
from megatron_rl.algorithms.clipped import KLPenalised
from megatron_rl.algorithms.flags import FRACTION, NOT_NEGATIVE, FlagValues, RunPlan, flag
from megatron_rl.algorithms.tokens import Responses, TokenLoss, Tokens
from megatron_rl.errors import UserError
from megatron_rl.rollout import Group, Rollout

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class OREAL(KLPenalised):
    presets: ClassVar[Mapping[str, FlagValues]] = {
        "oreal": {
            "grpo_iterations": 1,
            "grpo_group_size": 16,
            "grpo_kl_beta": 0.01,
            "lr_decay_style": "cosine",
            "oreal_freeze_steps": 10,
            "rl_reward_model_lr": 2e-6,
            "rl_reward_model_weight_decay": 0.01,
        }
    }
    needs_old_logprobs, is_on_policy, warms_up_ahead = False, True, True
    second_epoch_warning = "OREAL as published ends after one pass over the data"
    frozen_policy_advice = "lower --oreal-freeze-steps"

    baseline: Baseline = field(default_factory=lambda: Baseline(estimator="rloo"))
    trajectories: Literal["pair", "mixed", "all"] = flag(
        "--oreal-trajectories", "pair", "keep a pair or all of each mixed group, or all"
    )
    positive_weight: float = flag("--oreal-positive-weight W", 1.0, "of cloning right answers", NOT_NEGATIVE)
    negative_weight: float = flag("--oreal-negative-weight W", 0.5, "of the gradient on wrong ones", NOT_NEGATIVE)
    scales_positives: bool = flag("--oreal-pos-mult-adv", True, "multiply cloning by the advantage")
    uses_reward_model: bool = flag("--oreal-reward-model", True, "if off, nothing is filtered or frozen by default")
    optimisation: Optimisation = optimizer_flags("reward_model")
    token_weights: Literal["threshold", "top-k"] = flag(
        "--oreal-token-weights", "threshold", "how confidence becomes a token's weight"
    )
    positive_level: float = flag("--oreal-positive-level X", 0.5, "that threshold or share, in right answers", FRACTION)
    negative_level: float = flag("--oreal-negative-level X", 0.5, "that threshold or share, in wrong answers", FRACTION)
    freeze_steps: int = flag("--oreal-freeze-steps N", 0, "steps in which only the reward model trains", NOT_NEGATIVE)

    @property
    def reward_model(self) -> AuxiliaryModel | None:
        return AuxiliaryModel(output="scores", optimisation=self.optimisation) if self.uses_reward_model else None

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
        import torch.nn.functional as F

        return F.binary_cross_entropy_with_logits(responses.mean(scores), responses.notes["correct"], reduction="none")

    def weights(self, scores: np.ndarray, correct: bool) -> np.ndarray:
        """ω: how sure the reward model is, from the response so far, of the outcome that it did have."""
        import torch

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
        import torch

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

    def dependent_defaults(self) -> FlagValues:
        defaults = dict(super().dependent_defaults())
        if not self.uses_reward_model:
            defaults |= {"oreal_trajectories": "all", "oreal_freeze_steps": 0}
        if "rl_reward_model_min_lr" not in self.flag_defaults:
            defaults["rl_reward_model_min_lr"] = self.optimisation.lr / 5  # as published
        return defaults

    def check_settings(self, run: RunPlan) -> None:
        super().check_settings(run)
        self.baseline.check_settings(run)
        if (0 if self.token_weights == "top-k" else 1) in (self.positive_level, self.negative_level):
            raise UserError(
                "a threshold of 1 or a top-k share of 0 leaves no token; change --oreal-positive-level or "
                "-negative-level"
            )
        if self.reward_model is None and self.freeze_steps:
            raise UserError(
                "--oreal-freeze-steps would train nothing under --no-oreal-reward-model; remove one of them"
            )
        for name in ("oreal_token_weights", "oreal_positive_level", "oreal_negative_level"):
            if self.reward_model is None and name in run.given:
                raise UserError(f"{run.given[name]} needs a reward model, and this algorithm has none; remove it")
