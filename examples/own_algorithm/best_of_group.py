"""An algorithm in one file: fine-tune on each group's best responses.

Select it with --rl-algorithm examples/own_algorithm/best_of_group.py:BestOfGroup
"""

from megatron_rl.algorithms import Algorithm, TokenLoss


class BestOfGroup(Algorithm):
    flag_defaults = {"grpo_iterations": 1}  # noqa: RUF012
    needs_old_logprobs = False

    def advantages(self, group):
        """1 for the best, unless all are equally good."""
        rewards = {rollout.reward for rollout in group.rollouts} - {None}
        return [float(len(rewards) > 1 and rollout.reward == max(rewards)) for rollout in group.rollouts]

    def keep(self, group, rng):
        return [rollout for rollout in group.rollouts if rollout.advantage]

    def loss(self, tokens):
        """One number for each token. The trainer takes the mean over the whole step, under any layout."""
        return TokenLoss(-tokens.logprobs, {"best/response_length": tokens.responses.lengths})
