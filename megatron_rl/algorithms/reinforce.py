"""REINFORCE++ as verl has it: each token's return, whitened over the rollout batch's tokens, under PPO's clip."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import mean
from typing import ClassVar

import numpy as np

from megatron_rl.algorithms.auxiliary import ModelRunner
from megatron_rl.algorithms.flags import FRACTION, FlagValues, RunPlan, flag
from megatron_rl.algorithms.returns import discounted_sums, set_advantages, token_rewards, whitened
from megatron_rl.algorithms.reward_kl import RewardKL
from megatron_rl.errors import UserError
from megatron_rl.rollout import Group, Rollout

_PLAIN = {
    "grpo_iterations": 1,
    "grpo_group_size": 1,
    "grpo_clamp_eps_lower": 0.2,
    "grpo_clamp_eps_upper": 0.2,
    "rl_kl_in_reward": True,
}


@dataclass(frozen=True, kw_only=True)
class ReinforcePlusPlus(RewardKL):
    presets: ClassVar[Mapping[str, FlagValues]] = {
        "reinforce++": _PLAIN,
        "reinforce++-baseline": _PLAIN | {"reinforce_baseline": True, "grpo_group_size": 4},
    }

    gamma: float = flag("--rl-gamma G", 1.0, "the discount from one sampled token to the next", FRACTION)
    subtracts_group_mean: bool = flag(
        "--reinforce-baseline", False, "give every token the response's reward less its group's mean"
    )

    @property
    def needs_groups(self) -> bool:
        return self.subtracts_group_mean

    def advantages(self, group: Group) -> list[float]:
        """`prepare` gives each token its own."""
        return [0.0] * len(group.rollouts)

    def keep(self, group: Group, rng: np.random.Generator) -> list[Rollout]:
        """One that carries no loss still counts in its group's mean."""
        scored = [rollout for rollout in group.rollouts if rollout.reward is not None]
        return scored if self.subtracts_group_mean else list(filter(self._carries_loss, scored))

    def prepare(self, groups: list[Group], runner: ModelRunner) -> dict[str, float]:
        penalties, metrics = self.kl_penalties(groups, runner)
        rollouts, returns = list[Rollout](), list[np.ndarray]()
        for group, of_group in zip(groups, penalties, strict=True):
            pairs = list(zip(group.rollouts, of_group, strict=True))
            totals = [(rollout.reward or 0.0) - float(penalty.sum()) for rollout, penalty in pairs]
            baseline = mean(totals)
            for (rollout, penalty), total in zip(pairs, totals, strict=True):
                if not self._carries_loss(rollout):
                    continue
                rollouts.append(rollout)
                if self.subtracts_group_mean:
                    returns.append(np.full(rollout.loss_tokens, total - baseline))
                else:
                    returns.append(discounted_sums(token_rewards(rollout) - penalty, self.gamma))
        set_advantages(rollouts, whitened(returns, runner))
        return metrics

    def check_settings(self, run: RunPlan) -> None:
        if self.subtracts_group_mean:
            if run.group_size == 1 and run.trains:
                raise UserError("--reinforce-baseline leaves a group of one no advantage; raise --grpo-group-size")
            run.no_effect(["rl_gamma"], "with --reinforce-baseline")
        super().check_settings(run)

    def _carries_loss(self, rollout: Rollout) -> bool:
        return rollout.loss_tokens > 0 and not (self.mask_cut_off and rollout.finish_reason == "length")
