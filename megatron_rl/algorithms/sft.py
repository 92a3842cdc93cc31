"""Supervised fine-tuning: the cross-entropy of conversations that are read, and not sampled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from megatron_rl.algorithms.base import Algorithm
from megatron_rl.algorithms.flags import FlagValues, RunPlan
from megatron_rl.algorithms.tokens import TokenLoss, Tokens
from megatron_rl.errors import UserError
from megatron_rl.rollout import Group


@dataclass(frozen=True, kw_only=True)
class SFT(Algorithm):
    """L = −A·ℓ, where A is the environment's `loss_weight`."""

    presets: ClassVar[Mapping[str, FlagValues]] = {
        "sft": {"grpo_group_size": 1, "grpo_iterations": 1, "rl_prompts_per_eval": -1}
    }
    learns_from, needs_old_logprobs = "demonstrations", False

    def advantages(self, group: Group) -> list[float]:
        """A demonstration brings its weight. A replayed rollout has none, and counts once whatever its reward."""
        return [rollout.advantage or 1.0 for rollout in group.rollouts]

    @property
    def is_token_wise(self) -> bool:
        return type(self).loss is SFT.loss

    def loss(self, tokens: Tokens) -> TokenLoss:
        return TokenLoss(-tokens.advantages * tokens.logprobs, {"sft/loss": -tokens.logprobs})

    def check_settings(self, run: RunPlan) -> None:
        if self.filter.is_active:
            raise UserError(
                f"--rl-algorithm {run.algorithm_name} has no rewards to filter groups by; remove the filter"
            )
        super().check_settings(run)
