"""Rewards, returns and advantages with a number for each loss token of a rollout.

The tokens form one chain, call after call in the order in which the calls ended, also where the rollout forks: its
reward is earned by all its branches, and a chain that followed the tree would end at leaves that never see it.
"""

import math
from collections.abc import Sequence

import numpy as np

from megatron_rl.algorithms.auxiliary import ModelRunner
from megatron_rl.calls import spans_of
from megatron_rl.rollout import Rollout


def token_rewards(rollout: Rollout) -> np.ndarray:
    """A turn's reward goes to the last loss token up to that turn's end, and the rest to the last of all."""
    assert rollout.reward is not None and rollout.loss_tokens
    rewards = np.zeros(rollout.loss_tokens)
    rewards[-1] = rollout.reward - math.fsum(rollout.turn_rewards)
    if rollout.turn_rewards:
        so_far = np.cumsum([0, *(rollout.loss_mask or [1] * len(rewards))])
        for (_, stop), reward in zip(spans_of(rollout), rollout.turn_rewards, strict=True):
            if so_far[stop]:  # or else nothing that is trained can have earned it
                rewards[so_far[stop] - 1] += reward
    return rewards


def discounted_sums(values: np.ndarray, factor: float) -> np.ndarray:
    """Σ_{s ≥ t} factor^(s − t)·values_s. Each round doubles the terms in a sum, so a long response needs few."""
    sums, reach = values.astype(np.float64), 1
    while reach < len(sums) and factor:
        sums[:-reach] += factor * sums[reach:]
        reach, factor = 2 * reach, factor * factor
    return sums


def gae(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """A_t = r_t + gamma·V_{t+1} − V_t + gamma·lam·A_{t+1}. V after the last token is 0, also when cut off."""
    return discounted_sums(rewards + gamma * np.append(values[1:], 0.0) - values, gamma * lam)


def moments(values: Sequence[np.ndarray], runner: ModelRunner) -> tuple[float, float]:
    """The mean of all ranks' tokens, and their variance with the divisor N − 1. Every rank calls this."""
    parts = runner.gather([(len(own), own.mean(), own.var()) for own in values])
    count = sum(length for length, _, _ in parts)
    mean = math.fsum(length * own for length, own, _ in parts) / max(count, 1)
    return mean, math.fsum(length * (spread + (own - mean) ** 2) for length, own, spread in parts) / max(count - 1, 1)


def whitened(values: Sequence[np.ndarray], runner: ModelRunner) -> list[np.ndarray]:
    """By the mean and variance of all ranks' tokens. Every rank calls this."""
    mean, variance = moments(values, runner)
    return [(own - mean) / math.sqrt(variance + 1e-8) for own in values]


def set_advantages(rollouts: Sequence[Rollout], advantages: Sequence[np.ndarray]) -> None:
    """Earlier notes go, so that they are neither sent to the policy's bins nor stored."""
    for rollout, own in zip(rollouts, advantages, strict=True):
        rollout.notes, rollout.token_notes, rollout.advantage = {}, {"advantage": own}, float(own.mean())
