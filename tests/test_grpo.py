"""Advantages and the loss, against values worked out on paper."""

import math

import pytest
import torch

from megatron_rl.algorithms import GRPO, Responses, Tokens
from megatron_rl.algorithms.advantages import Baseline
from megatron_rl.algorithms.filters import Candidate, FilterResult, GroupFilter
from megatron_rl.algorithms.tokens import Totals
from megatron_rl.rollout import Group, Rollout


def advantages(*rewards, **baseline):
    return GRPO(baseline=Baseline(**baseline)).advantages(Group(0, [Rollout([1], [2], reward) for reward in rewards]))


def tokens_of(ratios, advantages, lengths, generator=math.nan, reference=None, totals=None):
    """Every token had probability 0.25 when it was sampled."""
    logprobs, lengths = (0.25 * torch.tensor(ratios)).log().requires_grad_(), torch.tensor(lengths)
    old, sampled, frozen = (
        None if p is None else torch.full_like(logprobs, p).log() for p in (0.25, generator, reference)
    )
    responses = Responses(torch.arange(len(lengths)).repeat_interleave(lengths), lengths)
    totals = totals or Totals(len(lengths), len(ratios))
    return Tokens(logprobs, old, sampled, frozen, torch.tensor(advantages)[responses.owners], responses, totals)


def step_loss(algorithm, tokens):
    loss = algorithm.loss(tokens).loss.sum() / tokens.totals.tokens
    loss.backward()
    return pytest.approx((loss.item(), *tokens.logprobs.grad.tolist()), abs=1e-6)


def loss_and_gradient(algorithm, ratio, advantage, generator=math.nan, reference=None):
    return step_loss(algorithm, tokens_of([float(ratio)], [advantage], [1], generator, reference))


def test_advantages_use_megatrons_convention():
    assert advantages(1, 0, 0, 0) == pytest.approx([1.7317, -0.5772, -0.5772, -0.5772], abs=1e-4)


@pytest.mark.parametrize("reward", [0.35, 0.1, 1e9 / 3, -7.7])
@pytest.mark.parametrize("size", [3, 7, 8])
def test_a_constant_group_has_exactly_no_advantage(reward, size):
    assert advantages(*[reward] * size) == [0.0] * size


def test_the_other_estimators():
    firsts = [
        advantages(1, 0, 0, 0, **each)[0]
        for each in ({"std": "sample"}, {"estimator": "rloo"}, {"estimator": "dr-grpo"})
    ]
    assert firsts == pytest.approx([1.4997, 1, 0.75], abs=1e-4)
    assert advantages(3, None, 1, 0, estimator="rloo") == pytest.approx([2.5, 0, -0.5, -2])


def test_the_overlong_penalty_grows_over_its_buffer():
    algorithm = GRPO(max_new_tokens=10, overlong_penalty=2, overlong_buffer=4)
    assert [algorithm.shaped_reward(Rollout([1], [2] * n, 1)) for n in (5, 6, 7, 10)] == [1, 1, 0.5, -1]
    crowded = GRPO(max_new_tokens=99, max_length=20, overlong_penalty=1)
    assert [crowded.shaped_reward(Rollout([1] * 10, [2] * n, 0)) for n in (8, 9, 10)] == [0, -0.5, -1]
    assert GRPO(max_new_tokens=20480, overlong_penalty=1).shaped_reward(Rollout([1], [2] * 18432, 0)) == -0.5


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
    assert loss_and_gradient(GRPO(clip_low=0.1, clip_high=0.3), ratio, advantage) == expected


def test_kl_and_entropy_terms():
    # k3 with π_ref/π = 2 is 2 − ln 2 − 1; its derivative in ℓ is 1 − 2.
    assert loss_and_gradient(GRPO(kl_beta=0.5), 1, 0.0, reference=0.5) == (0.5 * (1 - math.log(2)), -0.5)
    # −H = p·ln p; its derivative in ℓ is p·(1 + ln p).
    expected = (0.25 * math.log(0.25), 0.25 * (1 + math.log(0.25)))
    assert loss_and_gradient(GRPO(entropy_weight=1), 1, 0.0) == expected


@pytest.mark.parametrize(
    ("on", "cap", "generator", "weight"),
    [(True, None, 0.05, 5), (True, 2, 0.05, 2), (True, 2, 0.5, 0.5), (True, 0.5, math.nan, 1), (False, 2, 0.05, 1)],
)
def test_importance_weight_scales_only_the_policy_term(on, cap, generator, weight):
    algorithm = GRPO(kl_beta=1, importance_sampling=on, importance_cap=cap)
    assert loss_and_gradient(algorithm, 1, 1.0, generator, reference=0.5) == (1 - math.log(2) - weight, -1 - weight)


@pytest.mark.parametrize(
    ("estimator", "expected"), [("k1", (-math.log(2), 1)), ("k2", (math.log(2) ** 2 / 2, -math.log(2)))]
)
def test_the_other_kl_estimators(estimator, expected):
    assert loss_and_gradient(GRPO(kl_beta=1, kl_estimator=estimator), 1, 0.0, reference=0.5) == expected


@pytest.mark.parametrize(
    ("options", "ratio", "advantage", "generator", "expected"),
    [
        ({"dual_clip": 3}, 3.5, -2.0, 1, (6, 0)),
        ({"dual_clip": 3}, 2.5, -2.0, 1, (5, 5)),
        ({"dual_clip": 3}, 0.5, 2.0, 1, (-1, -1)),
        ({"policy_loss": "cispo"}, 2, 2.0, 1, (2.4 * math.log(2), -2.4)),  # clipped, and still with a gradient
        ({"policy_loss": "cispo", "clip_low": 1}, 0.5, -2.0, 1, (math.log(0.125), 1)),
        ({"ratio_against": "generator"}, 1, -1.0, 0.125, (2, 2)),
        ({"ratio_against": "generator", "ratio_clamp": 0.5}, 1, -1.0, 0.125, (math.exp(0.5), 0)),
        ({"importance_sampling": True, "importance_cap": 2, "importance_mask": True}, 1, 1.0, 0.1, (0, 0)),
        ({"importance_sampling": True, "importance_cap": 2, "importance_mask": True}, 1, 1.0, 0.2, (-1.25, -1.25)),
        ({"importance_sampling": True, "importance_cap": 2, "importance_mask": True}, 1, 1.0, 0, (0, 0)),  # w is ∞
    ],
)
def test_variants_of_one_tokens_loss(options, ratio, advantage, generator, expected):
    assert loss_and_gradient(GRPO(**options), ratio, advantage, generator) == expected


@pytest.mark.parametrize(
    ("aggregation", "weights"),
    [("token", (1 / 8, 1 / 8)), ("sequence", (1 / 3, 1 / 9)), ("constant", (1 / 30, 1 / 30))],
)
def test_aggregation_uses_the_whole_steps_counts(aggregation, weights):
    """The step has a third response of four tokens, in another bin."""
    tokens, (short, long) = tokens_of([1.0] * 4, [1.0, -2.0], [1, 3], totals=Totals(3, 8)), weights
    assert step_loss(GRPO(aggregation=aggregation, max_new_tokens=10), tokens) == (
        6 * long - short,
        -short,
        *[2 * long] * 3,
    )


def test_gspo_clips_whole_responses():
    """The geometric means are 1.1, inside the range although neither token is, and 2."""
    tokens = tokens_of([2.2, 0.55, 4.0, 1.0], [1.0, 1.0], [2, 2])
    assert step_loss(GRPO(policy_loss="gspo", aggregation="sequence"), tokens) == (-1.15, -0.275, -0.275, 0, 0)
    assert GRPO(policy_loss="gspo").ratio(tokens_of([1e9], [1.0], [1])).item() == pytest.approx(math.exp(10))


def test_clip_metrics_with_and_without_the_sign():
    metrics = GRPO().loss(tokens_of([2.0, 2.0, 0.5, 0.5], [1.0, -1.0, 1.0, -1.0], [1] * 4)).metrics
    assert {name: values.tolist() for name, values in metrics.items() if values.dtype == torch.bool} == {
        "rl/truncated_from_above": [1, 1, 0, 0],
        "rl/truncated_from_below": [0, 0, 1, 1],
        "clip_ratio/high_mean": [1, 0, 0, 0],
        "clip_ratio/low_mean": [0, 0, 0, 1],
        "clip_ratio/region_mean": [1, 0, 0, 1],
    }


def filter_result(rewards, longest=1, **options):
    rollouts = [Rollout([1], [2] * longest, r, correct=None if r is None else r >= 1) for r in rewards]
    return GroupFilter(**options).apply(Group(0, rollouts), max_new_tokens=10)


def test_which_groups_pass():
    passes, reserve, dropped = FilterResult
    assert [filter_result(r, constant="reward") for r in ([0, 0.1], [0.35] * 8, [1, None], [None] * 2)] == [
        passes,
        *[dropped] * 3,
    ]
    assert [filter_result(r, constant="accuracy") for r in ([0, 0.1], [1, 0.1])] == [dropped, passes]
    by_accuracy = [filter_result([1] * n + [0] * (5 - n), accuracy_bounds=(0.2, 0.8)) for n in range(6)]
    assert by_accuracy == [reserve, passes, passes, passes, passes, reserve]
    assert [filter_result([0, 1], longest, cut_off=True) for longest in (8, 9)] == [passes, reserve]


def test_passing_groups_come_first_and_environments_keep_their_shares():
    def chosen(results, wanted, envs="a" * 9):
        return GroupFilter(oversample=2).choose([Candidate(n, envs[n], int(s)) for n, s in enumerate(results)], wanted)

    assert chosen("10120", 1) == {1} and chosen("10120", 3) == {0, 1, 4} and chosen("10120", 9) == {0, 1, 2, 4}
    assert chosen("000000000", 3, "aaaaaabbb") == {0, 1, 6}
