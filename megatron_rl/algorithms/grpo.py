"""Group relative policy optimisation. Dr. GRPO, DAPO, GSPO, CISPO and RLOO are settings of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np

from megatron_rl.algorithms.advantages import Baseline
from megatron_rl.algorithms.auxiliary import ModelRunner
from megatron_rl.algorithms.clipped import Clipped
from megatron_rl.algorithms.flags import NOT_NEGATIVE, POSITIVE, FlagValues, RunPlan, flag
from megatron_rl.calls import spans_of
from megatron_rl.errors import UserError
from megatron_rl.rollout import Group, Rollout


@dataclass(frozen=True, kw_only=True)
class GRPO(Clipped):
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

    def advantages(self, group: Group) -> list[float]:
        return self.baseline.advantages([self.shaped_reward(rollout) for rollout in group.rollouts])

    def prepare(self, groups: list[Group], runner: ModelRunner) -> dict[str, float]:
        if self.turn_credit == "to-go":
            for group in groups:
                self._credit_turns(group.rollouts)
        return {}

    def _credit_turns(self, rollouts: list[Rollout]) -> None:
        """Turn t's advantage compares what each rollout of the group earned from its own turn t on."""
        rewards = [(self.shaped_reward(rollout), rollout.turn_rewards) for rollout in rollouts]
        by_turn = [
            self.baseline.advantages([None if total is None else total - sum(own[:turn]) for total, own in rewards])
            for turn in range(max(len(spans_of(rollout)) for rollout in rollouts))
        ]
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
        given = len(rollout.prompt_tokens) + len(rollout.response_tokens) - rollout.sampled_tokens
        # Branches do not share one sequence's room.
        limit = self.max_new_tokens if rollout.forks else max(1, min(self.max_new_tokens, self.max_length - given))
        buffer = min(self.overlong_buffer or limit / 5, limit)
        excess = (rollout.sampled_tokens - (limit - buffer)) / buffer
        return rollout.reward - self.overlong_penalty * min(max(excess, 0), 1)

    def dependent_defaults(self) -> FlagValues:
        if self.overlong_buffer and not self.overlong_penalty:
            return {**super().dependent_defaults(), "rl_overlong_penalty": 1.0}
        return super().dependent_defaults()

    def check_settings(self, run: RunPlan) -> None:
        super().check_settings(run)
        self.baseline.check_settings(run)
        has_own = type(self).prepare is not GRPO.prepare or type(self).advantages is not GRPO.advantages
        if self.turn_credit == "to-go" and has_own:
            raise UserError(f"--rl-turn-credit would undo {type(self).__name__}'s own prepare or advantages; remove it")
        if (self.overlong_buffer or 0) > self.max_new_tokens:
            raise UserError(f"--rl-overlong-buffer exceeds the limit of {self.max_new_tokens} tokens; lower it")
        if not self.overlong_penalty:
            run.no_effect(["rl_overlong_buffer"], "with --rl-overlong-penalty 0")
