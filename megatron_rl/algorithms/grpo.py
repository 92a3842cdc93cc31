"""Group relative policy optimisation. Dr. GRPO, DAPO, GSPO, CISPO and RLOO are settings of it."""

from dataclasses import dataclass, field

from megatron_rl.algorithms.advantages import Baseline
from megatron_rl.algorithms.clipped import Clipped
from megatron_rl.rollout import Group, Rollout


@dataclass(frozen=True, kw_only=True)
class GRPO(Clipped):
    baseline: Baseline = field(default_factory=Baseline)
    overlong_penalty: float = 0.0
    overlong_buffer: int | None = None
    """The penalty grows over this many tokens before the limit. None is a fifth of it, as in DAPO."""

    def advantages(self, group: Group) -> list[float]:
        return self.baseline.advantages([self.shaped_reward(rollout) for rollout in group.rollouts])

    def shaped_reward(self, rollout: Rollout) -> float | None:
        if rollout.reward is None:
            return None
        given = len(rollout.prompt_tokens) + len(rollout.response_tokens) - rollout.sampled_tokens
        limit = max(1, min(self.max_new_tokens, self.max_length - given))
        buffer = min(self.overlong_buffer or limit / 5, limit)
        excess = (rollout.sampled_tokens - (limit - buffer)) / buffer
        return rollout.reward - self.overlong_penalty * min(max(excess, 0), 1)
