"""The KL penalty as a part of the reward, and not of the loss: r_t loses β·k_t, with k = ℓ_old − ℓ_ref."""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from megatron_rl.algorithms.auxiliary import ModelRunner, Outputs
from megatron_rl.algorithms.clipped import Clipped
from megatron_rl.algorithms.flags import RunPlan, flag
from megatron_rl.rollout import Group, Rollout


@dataclass(frozen=True, kw_only=True)
class RewardKL(Clipped):
    """For a method whose `prepare` takes `kl_penalties` off its rewards."""

    takes_kl_off_rewards: bool = flag(
        "--rl-kl-in-reward", False, "take the KL penalty off the reward, and out of the loss"
    )

    @property
    def needs_reference(self) -> bool:
        """Without the reference's log-probs, the loss's KL term is 0."""
        return super().needs_reference and not self.takes_kl_off_rewards

    @property
    def penalises_rewards(self) -> bool:
        return self.takes_kl_off_rewards and self.kl_beta != 0

    def kl_penalties(self, groups: list[Group], runner: ModelRunner) -> tuple[Outputs, dict[str, float]]:
        """β·k for each loss token, which is 0 unless `penalises_rewards`, and metrics. Every rank calls this."""
        if not self.penalises_rewards:
            return [[np.zeros(rollout.loss_tokens) for rollout in group.rollouts] for group in groups], {}
        gaps = runner.log_ratios_to_reference(groups)
        sums = runner.gather([(own.sum(), len(own)) for group in gaps for own in group])
        total, tokens = math.fsum(own for own, _ in sums), sum(length for _, length in sums)
        metrics = {"rl/reward_kl": total / tokens, "rl/kl_penalty": self.kl_beta * total / len(sums)} if tokens else {}
        return [[self.kl_beta * own for own in group] for group in gaps], metrics

    def penalise_groups(self, groups: list[Group], runner: ModelRunner) -> dict[str, float]:
        """For a group advantage: ask `advantages` again, now that the penalty is known. Every rank calls this."""
        if not self.penalises_rewards:
            return {}
        penalties, metrics = self.kl_penalties(groups, runner)
        for group, of_group in zip(groups, penalties, strict=True):
            for rollout, own in zip(group.rollouts, of_group, strict=True):
                rollout.notes["kl_penalty"] = float(own.sum())
            for rollout, advantage in zip(group.rollouts, self.advantages(group), strict=True):
                rollout.advantage = float(advantage)
        return metrics

    def _kl_penalty(self, rollout: Rollout) -> float:
        """β·Σk once `penalise_groups` has run, and 0 before."""
        return cast(float, rollout.notes.get("kl_penalty", 0.0)) if self.penalises_rewards else 0.0

    def check_settings(self, run: RunPlan) -> None:
        super().check_settings(run)
        if self.kl_beta == 0:
            run.no_effect(["rl_kl_in_reward"], "with --grpo-kl-beta 0")
        elif self.takes_kl_off_rewards:
            run.no_effect(["rl_kl_estimator"], "with --rl-kl-in-reward, which uses k1")
