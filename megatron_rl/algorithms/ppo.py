"""PPO: a critic gives each token a value, and GAE an advantage. The policy's loss is in `clipped.py`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from megatron_rl.algorithms.auxiliary import AuxiliaryModel, ModelRunner, Optimisation, optimizer_flags
from megatron_rl.algorithms.flags import FRACTION, NOT_NEGATIVE, POSITIVE, FlagValues, RunPlan, flag
from megatron_rl.algorithms.returns import discounted_sums, gae, moments, set_advantages, token_rewards, whitened
from megatron_rl.algorithms.reward_kl import RewardKL
from megatron_rl.algorithms.tokens import Responses, TokenLoss
from megatron_rl.rollout import Group, Rollout

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class PPO(RewardKL):
    presets: ClassVar[Mapping[str, FlagValues]] = {
        "ppo": {
            "grpo_iterations": 1,
            "grpo_group_size": 1,
            "grpo_clamp_eps_lower": 0.2,
            "grpo_clamp_eps_upper": 0.2,
            "grpo_kl_beta": 0.0,
            "rl_kl_in_reward": True,
            "rl_value_model_lr": 1e-5,
        }
    }
    frozen_policy_advice = "lower --ppo-freeze-steps"

    gamma: float = flag("--rl-gamma G", 1.0, "the discount from one sampled token to the next", FRACTION)
    gae_lambda: float = flag("--ppo-lambda L", 1.0, "GAE's lambda", FRACTION)
    value_lambda: float | None = flag(
        "--ppo-value-lambda L", None, "another for the critic's targets (default: the same)", FRACTION
    )
    whitens: bool = flag("--ppo-whiten", True, "give a rollout batch's advantages mean 0 and variance 1")
    value_clip: float = flag(
        "--ppo-value-clip C", 0.5, "the clip range of values around their old ones; 0 is off", NOT_NEGATIVE
    )
    value_batch_size: int | None = flag(
        "--ppo-value-batch-size N", None, "responses in one of the critic's steps (default: the policy's)", POSITIVE
    )
    value_passes: int | None = flag(
        "--ppo-value-passes N", None, "the critic's passes over a rollout batch (default: the policy's)", POSITIVE
    )
    critic_only_steps: int = flag("--ppo-freeze-steps N", 0, "steps in which only the critic trains", NOT_NEGATIVE)
    value_optimisation: Optimisation = optimizer_flags("value_model")

    @property
    def needs_groups(self) -> bool:
        return False

    @property
    def auxiliary_models(self) -> Mapping[str, AuxiliaryModel | None]:
        critic = AuxiliaryModel(
            output="scores",
            optimisation=self.value_optimisation,
            batch_size=self.value_batch_size,
            passes=self.value_passes,
        )
        return {"value_model": critic}

    def advantages(self, group: Group) -> list[float]:
        """`prepare` gives each token its own."""
        return [0.0] * len(group.rollouts)

    def keep(self, group: Group, rng: np.random.Generator) -> list[Rollout]:
        """The others are in neither model's loss, nor in the whitening."""
        scored = (rollout for rollout in group.rollouts if rollout.reward is not None and rollout.loss_tokens)
        return [rollout for rollout in scored if not (self.mask_cut_off and rollout.finish_reason == "length")]

    def prepare(self, groups: list[Group], runner: ModelRunner) -> dict[str, float]:
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        penalties, metrics = self.kl_penalties(groups, runner)
        rewards = [token_rewards(rollout) - own for rollout, own in zip(rollouts, chain(*penalties), strict=True)]

        lam = self.gae_lambda if self.value_lambda is None else self.value_lambda
        if lam == 1:  # the values cancel, so the critic's first training pass can give its old ones
            old, targets = None, [discounted_sums(own, self.gamma) for own in rewards]
        else:
            old = runner.run("value_model", groups)
            targets = [gae(r, v, self.gamma, lam) + v for r, v in zip(rewards, chain(*old), strict=True)]
        for rollout, own in zip(rollouts, targets, strict=True):
            rollout.token_notes["target"] = own
        old, report = runner.fit("value_model", groups, self.value_loss, old)

        values = list(chain(*old))
        advantages = [gae(r, v, self.gamma, self.lambda_for(len(r))) for r, v in zip(rewards, values, strict=True)]
        set_advantages(rollouts, whitened(advantages, runner) if self.whitens else advantages)
        if report:
            report |= _value_metrics(values, targets, runner)
        return metrics | {f"value_model/{name}": value for name, value in report.items()}

    def lambda_for(self, tokens: int) -> float:
        """λ for the advantages of a response of this length."""
        return self.gae_lambda

    def value_loss(self, values: Tensor, old: Tensor, responses: Responses) -> TokenLoss:
        """½·max((V − target)², (clip(V, V_old − c, V_old + c) − target)²)."""
        targets = responses.token_notes["target"]
        error = (values - targets).square()
        if not self.value_clip:
            return TokenLoss(error / 2)
        clipped = (values.clamp(old - self.value_clip, old + self.value_clip) - targets).square()
        return TokenLoss(error.maximum(clipped) / 2, {"clipped_share": clipped > error})

    def trains_policy(self, step: int) -> bool:
        return step >= self.critic_only_steps

    def check_settings(self, run: RunPlan) -> None:
        super().check_settings(run)
        frozen, each = self.critic_only_steps, run.steps_per_rollout_batch
        whole = -(-frozen // each) * each
        if frozen < min(whole, run.steps) and ("ppo_freeze_steps" in run.given or whole >= run.steps):
            run.warn(f"--ppo-freeze-steps {frozen} acts as {whole}, since a rollout batch has {each} steps")
        if each == 1 and self.value_passes in (None, 1) and self.value_batch_size is None:
            run.no_effect(["ppo_value_clip"], "while the critic takes one step a rollout batch")


def _value_metrics(values: list[np.ndarray], targets: list[np.ndarray], runner: ModelRunner) -> dict[str, float]:
    """Of the values from before this rollout batch's updates, so on responses that the critic has not seen."""
    mean, variance = moments(targets, runner)
    bias, unexplained = moments([own - value for own, value in zip(targets, values, strict=True)], runner)
    metrics = {"value_mean": mean - bias, "target_mean": mean}
    return metrics | ({"explained_variance": 1 - unexplained / variance} if variance > 1e-12 else {})
