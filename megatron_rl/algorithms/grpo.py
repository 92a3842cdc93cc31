"""Group relative policy optimisation. Dr. GRPO, DAPO, GSPO, ScaleRL and the other presets are settings of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np

from megatron_rl.algorithms.advantages import Baseline
from megatron_rl.algorithms.auxiliary import ModelRunner
from megatron_rl.algorithms.flags import NOT_NEGATIVE, POSITIVE, FlagValues, RunPlan, flag
from megatron_rl.algorithms.gdpo import advantages_per_reward
from megatron_rl.algorithms.reward_kl import RewardKL
from megatron_rl.calls import spans_of
from megatron_rl.errors import UserError
from megatron_rl.rollout import Group, Rollout


@dataclass(frozen=True, kw_only=True)
class GRPO(RewardKL):
    """A response's advantage is its reward against its group's. The loss is in `clipped.py`."""

    presets: ClassVar[Mapping[str, FlagValues]] = {
        "grpo": {},  # what a preset leaves out has Megatron's default
        "rloo": {"rl_advantage": "rloo"},
        "dr-grpo": {"rl_advantage": "dr-grpo", "rl_loss_aggregation": "constant", "grpo_kl_beta": 0.0},
        "dapo": {
            "grpo_clamp_eps_lower": 0.2,
            "grpo_clamp_eps_upper": 0.28,
            "grpo_kl_beta": 0.0,
            "rl_filter_groups": "accuracy",
            "rl_overlong_penalty": 1.0,
        },
        "gspo": {
            "rl_policy_loss": "gspo",
            "rl_loss_aggregation": "sequence",
            "grpo_clamp_eps_lower": 3e-4,
            "grpo_clamp_eps_upper": 4e-4,
        },
        "cispo": {"rl_policy_loss": "cispo", "grpo_clamp_eps_lower": 1.0, "grpo_clamp_eps_upper": 0.2},
        "dppo": {"rl_policy_loss": "dppo", "rl_ratio_against": "generator", "grpo_kl_beta": 0.0},
        "sapo": {"rl_policy_loss": "sapo", "rl_loss_aggregation": "sequence", "grpo_kl_beta": 0.0},
        "gdpo": {"rl_advantage_per_reward": True, "rl_batch_scaling": "advantages", "rl_advantage_std": "sample"},
        "maxrl": {"rl_advantage": "maxrl"},
        "scalerl": {
            "rl_policy_loss": "cispo",
            "grpo_clamp_eps_lower": 1.0,
            "grpo_clamp_eps_upper": 4.0,
            "grpo_kl_beta": 0.0,
            "grpo_group_size": 16,
            "rl_loss_aggregation": "prompt",
            "rl_advantage": "dr-grpo",
            "rl_advantage_std": "sample",
            "rl_batch_scaling": "rewards",
            "rl_drop_constant_groups": True,
            "rl_fp32_logits": True,
            "rl_retire_at": 0.9,
        },
        "simple-grpo": {
            "rl_ratio_against": "generator",
            "rl_kl_estimator": "k2",
            "grpo_kl_beta": 0.04,
            "rl_loss_aggregation": "sequence",
            "grpo_clamp_eps_lower": 0.2,
            "grpo_clamp_eps_upper": 0.2,
            "grpo_iterations": 1,
        },
    }

    baseline: Baseline = field(default_factory=Baseline)
    overlong_penalty: float = flag(
        "--rl-overlong-penalty A", 0.0, "taken off the reward of a response at the limit", NOT_NEGATIVE
    )
    overlong_buffer: int | None = flag(
        "--rl-overlong-buffer N", None, "tokens over which it grows (default: a fifth)", POSITIVE
    )
    turn_credit: Literal["rollout", "to-go"] = flag(
        "--rl-turn-credit",
        "rollout",
        "what a turn is credited with: the whole reward, or all but earlier turns' rewards",
    )
    advantage_per_reward: bool = flag(
        "--rl-advantage-per-reward", False, "give each reward its own advantage, and add those with their weights"
    )
    divides_by_batch_std_of: Literal["none", "rewards", "advantages"] = flag(
        "--rl-batch-scaling", "none", "divide the advantages by the std of these over the rollout batch"
    )
    drops_constant_groups: bool = flag(
        "--rl-drop-constant-groups", False, "leave out groups with no advantage, and sample none in their place"
    )

    def advantages(self, group: Group) -> list[float]:
        if not self.advantage_per_reward:
            return self.baseline.advantages([self.shaped_reward(rollout) for rollout in group.rollouts])
        # The overlong penalty is one more reward, whose weight is the penalty's size.
        brevity = [None if rollout.reward is None else 1 - self._overlong_share(rollout) for rollout in group.rollouts]
        parts = advantages_per_reward(group.rollouts, self.baseline), self.baseline.advantages(brevity)
        return [own + self.overlong_penalty * short for own, short in zip(*parts, strict=True)]

    def keep(self, group: Group, rng: np.random.Generator) -> list[Rollout]:
        if not self.drops_constant_groups or any(rollout.advantage for rollout in group.rollouts):
            return group.rollouts
        turns_differ = self.turn_credit == "to-go" and any(map(any, self._advantages_by_turn(group.rollouts)))
        return group.rollouts if turns_differ else []

    def prepare(self, groups: list[Group], runner: ModelRunner) -> dict[str, float]:
        metrics = self.penalise_groups(groups, runner)
        if self.turn_credit == "to-go":
            for group in groups:
                self._credit_turns(group.rollouts)
        if self.divides_by_batch_std_of != "none":
            self._scale_by_batch([rollout for group in groups for rollout in group.rollouts], runner)
        return metrics

    def _scale_by_batch(self, rollouts: list[Rollout], runner: ModelRunner) -> None:
        """By the scored responses that are kept, on all ranks. Each group's advantages have a mean of 0 already."""
        scored = [(reward, r.advantage) for r in rollouts if (reward := self.shaped_reward(r)) is not None]
        values = runner.gather([reward if self.divides_by_batch_std_of == "rewards" else own for reward, own in scored])
        scale = self.baseline.inverse_std(values) if len(set(values)) > 1 else 1.0
        for rollout in rollouts:
            rollout.advantage *= scale
            if "advantage" in rollout.token_notes:
                rollout.token_notes["advantage"] = rollout.token_notes["advantage"] * scale

    def _advantages_by_turn(self, rollouts: list[Rollout]) -> list[list[float]]:
        """Turn t's advantage compares what each rollout of the group earned from its own turn t on."""
        rewards = [(self.shaped_reward(rollout), rollout.turn_rewards) for rollout in rollouts]
        return [
            self.baseline.advantages([None if total is None else total - sum(own[:turn]) for total, own in rewards])
            for turn in range(max(len(spans_of(rollout)) for rollout in rollouts))
        ]

    def _credit_turns(self, rollouts: list[Rollout]) -> None:
        by_turn = self._advantages_by_turn(rollouts)
        for member, rollout in enumerate(rollouts):
            advantages = np.zeros(len(rollout.response_tokens))
            for turn, (start, _) in enumerate(spans_of(rollout)):
                advantages[start:] = by_turn[turn][member]
            own = advantages[np.flatnonzero(rollout.loss_mask)] if rollout.loss_mask else advantages
            rollout.token_notes["advantage"], rollout.advantage = own, float(own.sum()) / max(len(own), 1)

    def shaped_reward(self, rollout: Rollout) -> float | None:
        """The reward less DAPO's penalty, which grows over the last tokens before the limit."""
        if rollout.reward is None:
            return None
        return rollout.reward - self.overlong_penalty * self._overlong_share(rollout) - self._kl_penalty(rollout)

    def _overlong_share(self, rollout: Rollout) -> float:
        given = len(rollout.prompt_tokens) + len(rollout.response_tokens) - rollout.sampled_tokens
        # Branches do not share one sequence's room.
        limit = self.max_new_tokens if rollout.forks else max(1, min(self.max_new_tokens, self.max_length - given))
        buffer = min(self.overlong_buffer or limit / 5, limit)
        excess = (rollout.sampled_tokens - (limit - buffer)) / buffer
        return min(max(excess, 0), 1)

    def dependent_defaults(self) -> FlagValues:
        defaults = dict(super().dependent_defaults())
        if self.overlong_buffer and not self.overlong_penalty:
            defaults["rl_overlong_penalty"] = 1.0
        if (
            self.divides_by_batch_std_of == "rewards" and self.baseline.estimator == "grpo"
        ):  # in place of the group's std
            defaults["rl_advantage"] = "dr-grpo"
        return defaults

    def check_settings(self, run: RunPlan) -> None:
        super().check_settings(run)
        self._check_advantage(run)
        has_own = type(self).prepare is not GRPO.prepare or type(self).advantages is not GRPO.advantages
        if self.turn_credit == "to-go" and has_own:
            raise UserError(f"--rl-turn-credit would undo {type(self).__name__}'s own prepare or advantages; remove it")
        changes_rewards = type(self).keep is not GRPO.keep or type(self).shaped_reward is not GRPO.shaped_reward
        if self.penalises_rewards and (has_own or changes_rewards):
            raise UserError(f"--rl-kl-in-reward would not reach {type(self).__name__}'s own advantages; remove it")
        if (self.overlong_buffer or 0) > self.max_new_tokens:
            raise UserError(f"--rl-overlong-buffer exceeds the limit of {self.max_new_tokens} tokens; lower it")
        if not self.overlong_penalty:
            run.no_effect(["rl_overlong_buffer"], "with --rl-overlong-penalty 0")

    def _check_advantage(self, run: RunPlan) -> None:
        kind, estimator = type(self), self.baseline.estimator
        if self.divides_by_batch_std_of == "none":
            self.baseline.check_settings(run)
        if self.divides_by_batch_std_of == "rewards" and estimator in ("grpo", "maxrl"):
            raise UserError(
                f"the {estimator} advantage is free of the rewards' scale already, so their std cannot divide it; "
                "pass --rl-advantage dr-grpo, or --rl-batch-scaling advantages"
            )
        if estimator == "maxrl" and (self.overlong_penalty or self.turn_credit == "to-go"):
            cause = "--rl-overlong-penalty 0" if self.overlong_penalty else "--rl-turn-credit rollout"
            raise UserError(f"the maxrl advantage needs rewards that cannot fall below 0; pass {cause}")
        if self.penalises_rewards and (self.advantage_per_reward or estimator == "maxrl"):
            raise UserError("--rl-kl-in-reward does not go with maxrl or --rl-advantage-per-reward; remove one of them")
        if self.advantage_per_reward and self.turn_credit == "to-go":
            raise UserError("--rl-turn-credit to-go compares totals, not each reward by itself; remove it")
        if self.drops_constant_groups and run.group_size == 1 and run.trains:
            raise UserError("with --grpo-group-size 1 every group is constant, and would be dropped; raise it")
        for is_on, name, method in (
            (self.divides_by_batch_std_of != "none", "--rl-batch-scaling", "prepare"),
            (self.advantage_per_reward, "--rl-advantage-per-reward", "shaped_reward"),
        ):
            if is_on and getattr(kind, method) is not getattr(GRPO, method):
                raise UserError(f"{name} does not go with {kind.__name__}'s own {method}; remove it")
