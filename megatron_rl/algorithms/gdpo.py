"""GDPO's advantage: each reward is compared within the group by itself, so only its weight counts, not its scale."""

import math

from megatron_rl.algorithms.advantages import Baseline
from megatron_rl.errors import UserError
from megatron_rl.rollout import EPISODE, TURN_REWARDS, Rollout


def advantages_per_reward(rollouts: list[Rollout], baseline: Baseline) -> list[float]:
    """The weighted sum of each reward's advantage. A reward that does not apply to a response adds nothing to it."""
    scores, totals = [_scores(rollout) for rollout in rollouts], [0.0] * len(rollouts)
    for name in sorted({name for own in scores for name in own}):
        missing = 0.0 if name in (EPISODE, TURN_REWARDS) else None  # an episode that gave itself nothing earned 0
        values = [own.get(name, missing) if own else None for own in scores]
        for member, advantage in enumerate(baseline.advantages(values)):
            totals[member] += rollouts[member].reward_weights.get(name, 1.0) * advantage
    return totals


def _scores(rollout: Rollout) -> dict[str, float]:
    """By reward. An unscored response has none, also if only one of its rewards failed."""
    if rollout.reward is None:
        return {}
    scores = {name: score for name, score in rollout.rewards.items() if score is not None} or {"": rollout.reward}
    terms = [rollout.reward_weights.get(name, 1.0) * score for name, score in scores.items()]
    if abs(math.fsum(terms) - rollout.reward) > 1e-4 * math.fsum(map(abs, terms)):  # a file may have rounded them
        raise UserError(
            f"a rollout's rewards {rollout.rewards} do not add up to its reward of {rollout.reward:g}, so their "
            "weights are unknown; give its line reward_weights, by name"
        )
    return scores
