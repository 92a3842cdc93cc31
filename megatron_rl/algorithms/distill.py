"""On-policy distillation: the policy samples, and moves towards a teacher's distribution on its own tokens."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from megatron_rl.algorithms.flags import NOT_NEGATIVE, POSITIVE, FlagValues, RunPlan, flag
from megatron_rl.algorithms.grpo import GRPO
from megatron_rl.algorithms.tokens import TokenLoss, Tokens
from megatron_rl.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Distill(GRPO):
    """GRPO's loss for any rewards, and the reverse KL to the teacher.

    `sampled` adds c·(ℓ_teacher − ℓ_old) to each token's advantage. `full` adds c·Σ p·(log p − log q) to its loss.
    """

    presets: ClassVar[Mapping[str, FlagValues]] = {
        "distill": {
            "grpo_group_size": 1,
            "grpo_iterations": 1,
            "grpo_kl_beta": 0.0,
            "grpo_clamp_eps_lower": 0.2,
            "grpo_clamp_eps_upper": 0.2,
            "rl_eval_temperature": 1.0,  # the reverse KL is a mean over the policy's own samples
        }
    }
    learns_from = "teacher"

    distill_loss: Literal["sampled", "full"] = flag(
        "--rl-distill-loss", "sampled", "the reverse KL from the sampled token, or over the whole vocabulary"
    )
    distill_weight: float = flag("--rl-distill-weight C", 1.0, "of that KL", POSITIVE)
    reward_weight: float = flag(
        "--rl-distill-reward-weight W", 1.0, "of the rewards' advantage; with 0 they are only reported", NOT_NEGATIVE
    )

    @property
    def needs_teacher_kl(self) -> bool:
        return self.distill_loss == "full"

    @property
    def is_token_wise(self) -> bool:
        return self._is_token_wise_like(Distill)

    def loss(self, tokens: Tokens) -> TokenLoss:
        advantages = self.reward_weight * tokens.advantages
        if (kl := tokens.teacher_kl) is None:
            assert tokens.teacher_logprobs is not None
            kl = tokens.old_logprobs - tokens.teacher_logprobs
            advantages = advantages - self.distill_weight * kl
        result = super().loss(dataclasses.replace(tokens, advantages=advantages))
        loss = result.loss
        if tokens.teacher_kl is not None:  # corrections weight and drop it as they do the sampled form
            loss = loss + self.distill_weight * kl * self._importance(tokens) * self._token_weights(tokens)
        return TokenLoss(loss, result.metrics | {"distill/kl": kl})

    def check_settings(self, run: RunPlan) -> None:
        super().check_settings(run)
        if self.drops_constant_groups:
            raise UserError("a teacher teaches also where rewards are equal; remove --rl-drop-constant-groups")
        if self.penalises_rewards:
            raise UserError("--rl-kl-in-reward would lose the KL penalty wherever rewards give no advantage; remove it")
        if run.group_size == 1:
            run.no_effect(["rl_distill_reward_weight"], "with --grpo-group-size 1, where rewards give no advantage")
