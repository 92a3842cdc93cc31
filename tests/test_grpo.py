"""Advantages and the loss, against values worked out on paper."""

import math

import pytest
import torch

from megatron_rl.algorithms.grpo import GRPO
from megatron_rl.algorithms.protocol import Tokens
from megatron_rl.rollout import Group, Rollout


def advantages(*rewards):
    return GRPO(0.2, 0.2).advantages(Group(0, [Rollout([1], [2], reward) for reward in rewards]))


def loss_and_gradient(algorithm, ratio, advantage, generator=math.nan, reference=None):
    """For one token that had probability 0.25 at collection time."""
    logprob = torch.tensor([math.log(0.25 * ratio)], requires_grad=True)
    frozen = None if reference is None else torch.tensor([reference]).log()
    tokens = Tokens(
        logprob, torch.tensor([0.25]).log(), torch.tensor([generator]).log(), frozen, torch.tensor([advantage])
    )
    loss = algorithm.loss(tokens).loss.sum()
    loss.backward()
    return pytest.approx((loss.item(), logprob.grad.item()), abs=1e-6)


def test_advantages_use_megatrons_convention():
    assert advantages(1, 0, 0, 0) == pytest.approx([1.7317, -0.5772, -0.5772, -0.5772], abs=1e-4)


@pytest.mark.parametrize("reward", [0.35, 0.1, 1e9 / 3, -7.7])
@pytest.mark.parametrize("size", [3, 7, 8])
def test_a_constant_group_has_exactly_no_advantage(reward, size):
    assert advantages(*[reward] * size) == [0.0] * size


def test_unscored_rollouts_stay_out_of_the_statistics():
    assert advantages(1, None, 0) == pytest.approx([0.5 / 0.5001, 0, -0.5 / 0.5001])
    assert advantages(1, None) == advantages(None, None) == [0, 0]


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected"),
    [
        (1.0, 2.0, (-2.0, -2.0)),
        (1.25, 2.0, (-2.5, -2.5)),  # inside the wider upper bound
        (1.5, 2.0, (-2.6, 0.0)),
        (1.5, -2.0, (3.0, 3.0)),  # a move the wrong way is never clipped
        (0.75, -2.0, (1.8, 0.0)),
        (0.75, 2.0, (-1.5, -1.5)),
    ],
)
def test_asymmetric_clip(ratio, advantage, expected):
    assert loss_and_gradient(GRPO(0.1, 0.3), ratio, advantage) == expected


def test_kl_and_entropy_terms():
    # k3 with π_ref/π = 2 is 2 − ln 2 − 1; its derivative in ℓ is 1 − 2.
    assert loss_and_gradient(GRPO(0.2, 0.2, kl_beta=0.5), 1, 0.0, reference=0.5) == (0.5 * (1 - math.log(2)), -0.5)
    # −H = p·ln p; its derivative in ℓ is p·(1 + ln p).
    expected = (0.25 * math.log(0.25), 0.25 * (1 + math.log(0.25)))
    assert loss_and_gradient(GRPO(0.2, 0.2, entropy_weight=1), 1, 0.0) == expected


@pytest.mark.parametrize(
    ("on", "cap", "generator", "weight"),
    [(True, None, 0.05, 5), (True, 2, 0.05, 2), (True, 2, 0.5, 0.5), (True, 0.5, math.nan, 1), (False, 2, 0.05, 1)],
)
def test_importance_weight_scales_only_the_policy_term(on, cap, generator, weight):
    algorithm = GRPO(0.2, 0.2, kl_beta=1, importance_sampling=on, importance_cap=cap)
    assert loss_and_gradient(algorithm, 1, 1.0, generator, reference=0.5) == (1 - math.log(2) - weight, -1 - weight)
