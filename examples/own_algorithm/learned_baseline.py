"""An algorithm with its own flag and models: a learned value is the baseline, and a frozen teacher adds a bonus.

    A_t = R − V_t + W·(ℓ_teacher − ℓ_policy)

Select it with --rl-algorithm examples/own_algorithm/learned_baseline.py:LearnedBaseline
"""

from dataclasses import dataclass
from itertools import chain

from megatron_rl.algorithms import AuxiliaryModel, Clipped, Optimisation, flag, optimizer_flags
from megatron_rl.algorithms.flags import NOT_NEGATIVE


@dataclass(frozen=True, kw_only=True)
class LearnedBaseline(Clipped):
    flag_defaults = {"grpo_iterations": 1, "grpo_kl_beta": 0.0}  # noqa: RUF012

    teacher_weight: float = flag("--teacher-weight W", 0.0, "of the bonus; 0 needs no teacher", NOT_NEGATIVE)
    value_optimizer: Optimisation = optimizer_flags("value_model", Optimisation(lr=1e-5))

    @property
    def auxiliary_models(self):
        return {
            "value_model": AuxiliaryModel(output="scores", optimisation=self.value_optimizer),
            "teacher_model": AuxiliaryModel(output="logprobs") if self.teacher_weight else None,
        }

    def advantages(self, group):
        """`prepare` gives each token its own."""
        return [0.0] * len(group.rollouts)

    def keep(self, group, rng):
        return [rollout for rollout in group.rollouts if rollout.reward is not None and rollout.loss_tokens]

    def prepare(self, groups, runner):
        """The runner gives an array for each rollout of each group, with a number for each token."""
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        for rollout in rollouts:
            rollout.notes["reward"] = rollout.reward
        values, report = runner.train(groups, self.value_loss, model="value_model")
        for rollout, value in zip(rollouts, chain(*values), strict=True):
            rollout.token_notes["advantage"] = rollout.reward - value
        if self.teacher_weight:
            teacher, policy = runner.run("teacher_model", groups), runner.run("policy", groups)
            for rollout, wanted, own in zip(rollouts, chain(*teacher), chain(*policy), strict=True):
                rollout.token_notes["advantage"] += self.teacher_weight * (wanted - own)
        return {f"value_model/{name}": number for name, number in report.items()}

    def value_loss(self, values, responses):
        """One number for each response: the mean over its tokens of (V − R)²."""
        return responses.mean((values - responses.notes["reward"][responses.owners]).square())
