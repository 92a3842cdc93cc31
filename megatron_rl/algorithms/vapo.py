"""VAPO: PPO whose λ grows with the response, whose critic learns whole returns, and which clones right answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from megatron_rl.algorithms.auxiliary import ModelRunner
from megatron_rl.algorithms.flags import NOT_NEGATIVE, FlagValues, RunPlan, flag
from megatron_rl.algorithms.ppo import PPO
from megatron_rl.algorithms.tokens import TokenLoss, Tokens
from megatron_rl.rollout import Group, Rollout


@dataclass(frozen=True, kw_only=True)
class VAPO(PPO):
    presets: ClassVar[Mapping[str, FlagValues]] = {
        "vapo": {
            **PPO.presets["ppo"],
            "grpo_group_size": 16,
            "grpo_clamp_eps_upper": 0.28,
            "ppo_value_lambda": 1.0,
            "ppo_freeze_steps": 50,
        }
    }

    length_alpha: float = flag(
        "--vapo-alpha A", 0.05, "lambda is 1 - 1 / (A * tokens), at least 0; 0 takes --ppo-lambda", NOT_NEGATIVE
    )
    nll_weight: float = flag("--vapo-nll-weight W", 0.1, "of the cross-entropy on right answers", NOT_NEGATIVE)

    def lambda_for(self, tokens: int) -> float:
        return 1 - 1 / max(1, self.length_alpha * tokens) if self.length_alpha else self.gae_lambda

    def prepare(self, groups: list[Group], runner: ModelRunner) -> dict[str, float]:
        metrics = super().prepare(groups, runner)
        for group in groups:
            for rollout in group.rollouts:
                rollout.notes["correct"] = float(bool(rollout.correct))
        return metrics

    @property
    def is_token_wise(self) -> bool:
        return self._is_token_wise_like(VAPO)

    def has_gradient(self, rollout: Rollout) -> bool:
        return super().has_gradient(rollout) or bool(self.nll_weight and rollout.correct)

    def loss(self, tokens: Tokens) -> TokenLoss:
        clipped, responses, totals = super().loss(tokens), tokens.responses, tokens.totals
        # The trainer divides by all the step's tokens, and this is a mean over those of right answers.
        scale = self.nll_weight * totals.tokens / max(totals.correct_tokens, 1)
        nll = -tokens.logprobs * responses.notes["correct"][responses.owners] * scale
        return TokenLoss(clipped.loss + nll, clipped.metrics | {"vapo/nll_loss": nll})

    def check_settings(self, run: RunPlan) -> None:
        super().check_settings(run)
        if self.length_alpha:
            run.no_effect(["ppo_lambda"], "unless --vapo-alpha is 0")
            if self.length_alpha * self.max_new_tokens <= 1 and run.trains:
                run.warn(
                    f"lambda is 0 for responses of up to {self.max_new_tokens} tokens, so only the critic carries a "
                    "reward back from the last; raise --vapo-alpha"
                )
