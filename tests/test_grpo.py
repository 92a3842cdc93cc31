"""Advantages and the loss, against values worked out on paper."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from megatron_rl.algorithms import GRPO, Responses, Tokens
from megatron_rl.algorithms.advantages import Baseline
from megatron_rl.algorithms.dppo import TrustRegion
from megatron_rl.algorithms.filters import Candidate, FilterResult, GroupFilter
from megatron_rl.algorithms.tokens import Totals
from megatron_rl.calls import Call, rollout_of
from megatron_rl.errors import UserError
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


def corrected(weights, advantage=1.0, **options):
    """(Each token's factor, the share dropped), for one response with these w and ρ = 1."""
    tokens = tokens_of([1.0] * len(weights), [advantage], [len(weights)])
    tokens = replace(tokens, generator_logprobs=tokens.old_logprobs - torch.tensor(weights).log())
    result = GRPO(**options).loss(tokens)
    dropped = result.metrics.get("rl/dropped_share")
    return (-result.loss / advantage).tolist(), None if dropped is None else dropped.float().mean().item()


@pytest.mark.parametrize(
    ("rules", "factors", "dropped"),
    [
        ("token:truncate:0:2", [1.2, 0.4, 2], None),
        ("token:truncate:0.5:2", [1.2, 0.5, 2], None),
        ("icepop", [1.2, 0, 3], 1 / 3),
        ("sequence:truncate:0:2", [1.44] * 3, None),
        ("sequence:truncate:0:1.3", [1.3] * 3, None),
        ("sequence-mask", [1.44] * 3, 0),
        ("sequence:mask:0:1.3", [0] * 3, 1),
        ("geometric:truncate:0:2", [1.1292] * 3, None),
        ("geometric-mask", [0] * 3, 1),
        ("geometric:reject:0.9:1.13 token:truncate:0:inf", [1.2, 0.4, 3], 0),
        ("token:reject:0.5:2", [1, 0, 0], 2 / 3),
        ("veto", [1] * 3, 0),
        ("token:veto:0.5:100", [0] * 3, 1),
    ],
)
def test_the_corrections_on_paper(rules, factors, dropped):
    assert corrected([1.2, 0.4, 3], corrections=tuple(rules.split())) == (
        pytest.approx(factors, abs=1e-4),
        pytest.approx(dropped),
    )


def test_deepseeks_mask_drops_only_what_is_both_bad_and_less_likely_now():
    """The mean of ℓ_gen − ℓ is −0.1215 for the first weights, and 0.1215 for the second."""
    assert corrected([1.2, 0.4, 3], -1.0, off_policy_threshold=0) == ([1] * 3, 0)
    inverse = [1 / 1.2, 2.5, 1 / 3]
    shares = [corrected(inverse, a, off_policy_threshold=d)[1] for a, d in ((-1.0, 0.12), (-1.0, 0.13), (1.0, 0.12))]
    assert shares == [1, 0, 0]


def test_a_product_over_a_long_response_stays_finite_and_an_unrecorded_token_counts_as_1():
    for rule, factor in (("sequence:truncate:0:inf", math.exp(20)), ("sequence:truncate:0:2", 2), ("sequence-mask", 0)):
        assert corrected([3.0] * 999, corrections=(rule,))[0] == pytest.approx([factor] * 999)
    assert corrected([math.nan, 4, 0.1], corrections=("icepop",))[0] == pytest.approx([1, 4, 0])
    assert corrected([math.nan, 4], corrections=("geometric:mask:0:3",))[0] == pytest.approx([2, 2])
    assert corrected([math.nan] * 2, corrections=("geometric-mask", "veto", "sequence-mask")) == ([1, 1], 0)


def test_which_settings_read_across_a_responses_tokens():
    rules = "icepop", "token:reject:0:2", "veto", "sequence-mask", "geometric-mask"
    assert [GRPO(corrections=(rule,)).is_token_wise for rule in rules] == [True, True, False, False, False]
    assert GRPO(policy_loss="dppo", aggregation="prompt").is_token_wise
    assert not GRPO(off_policy_threshold=0).is_token_wise


@pytest.mark.parametrize(
    ("divergence", "sampled", "now", "advantage", "ratio"),
    [
        ("tv", 0.001, 0.01, 1.0, 10),
        ("tv", 0.9, 0.65, -1.0, 0),
        ("tv", 0.9, 0.65, 1.0, 0.65 / 0.9),  # the update would move it back
        ("tv", 0.65, 0.9, 1.0, 0),
        ("tv", 0.99, 0.9, -1.0, 0.9 / 0.99),
        ("kl", 0.99, 0.9, -1.0, 0),  # 0.0713
        ("kl", 0.5, 0.65, 1.0, 1.3),  # 0.0472
        ("kl", 0.5, 0.66, 1.0, 0),  # 0.0540
        ("kl", 1, 0.9, -1.0, 0),
        ("kl", 0.9999, 1, 1.0, 1.0001),
    ],
)
def test_dppo_on_paper(divergence, sampled, now, advantage, ratio):
    algorithm = GRPO(policy_loss="dppo", ratio_against="generator", dppo_region=TrustRegion(divergence=divergence))
    tokens = tokens_of([now / 0.25], [advantage], [1], sampled)
    result = algorithm.loss(tokens)
    (gradient,) = torch.autograd.grad(result.loss.sum(), tokens.logprobs)
    assert [result.loss.item(), gradient.item()] == pytest.approx([-ratio * advantage] * 2, rel=1e-5)
    assert result.metrics["clip_ratio/region_mean"].item() == (ratio == 0) and not algorithm.needs_old_logprobs


def test_sapo_on_paper():
    tokens = tokens_of([1.0, 1.0, 1.5, 1.5], [1.0, -1.0, 1.0, -1.0], [1] * 4)
    result = GRPO(policy_loss="sapo").loss(tokens)
    (gradient,) = torch.autograd.grad(result.loss.sum(), tokens.logprobs)
    assert gradient.tolist() == pytest.approx([-1, 1, -1.41, 1.4012], abs=1e-4)
    assert result.loss[:2].tolist() == pytest.approx([-2, 2 / 1.05])
    assert not result.metrics["clip_ratio/region_mean"].any()


def test_maxrl_on_paper():
    assert advantages(1, 0, 0, 0, estimator="maxrl") == pytest.approx([3, -1, -1, -1])
    assert advantages(1, 1, 1, 0, estimator="maxrl") == pytest.approx([1 / 3, 1 / 3, 1 / 3, -1])
    assert advantages(0, 0, None, estimator="maxrl") == [0, 0, 0]
    with pytest.raises(UserError, match="a reward is -1,"):
        advantages(-1, -1, estimator="maxrl")


ONE_RANK = SimpleNamespace(gather=list)


def final_advantages(algorithm, rollouts):
    group = Group(0, rollouts)
    for rollout, advantage in zip(rollouts, algorithm.advantages(group), strict=True):
        rollout.advantage = advantage
    algorithm.prepare([Group(0, algorithm.keep(group, None))], ONE_RANK)
    return [rollout.advantage for rollout in rollouts]


def test_gdpo_on_paper():
    def of(scale=0.1, lengths=(1,) * 4, **options):
        scores = [{"right": right, "format": scale * form} for right, form in ((1, 1), (1, 0), (0, 1), (0, 0))]
        rollouts = [Rollout([1], [2] * n, sum(s.values()), rewards=s) for s, n in zip(scores, lengths, strict=True)]
        algorithm = GRPO(baseline=Baseline(std="sample", eps=0), max_new_tokens=10, **options)
        return pytest.approx(final_advantages(algorithm, rollouts), abs=1e-4)

    assert of() == [0.9479, 0.7756, -0.7756, -0.9479]
    assert of(advantage_per_reward=True) == [1.7321, 0, 0, -1.7321]
    for scale in (0.1, 70):
        assert of(scale, advantage_per_reward=True, divides_by_batch_std_of="advantages") == [1.2247, 0, 0, -1.2247]
    # The penalty's own advantages are (−1.5, 0.5, 0.5, 0.5).
    assert of(lengths=(9, 1, 1, 1), advantage_per_reward=True, overlong_penalty=2) == [-1.2679, 1, 1, -0.7321]


@pytest.mark.parametrize("name", ["turn_rewards", "episode"])
def test_gdpo_counts_what_an_episode_did_not_give_itself_as_0(name):
    scores = [{"format": 1.0, name: 2.0}, {"format": 1.0, name: 1.0}, {"format": 1.0}, {"format": 1.0, name: None}]
    rollouts = [Rollout([1], [2], sum(filter(None, s.values())), rewards=s) for s in scores] + [Rollout([1], [2], None)]
    algorithm = GRPO(advantage_per_reward=True, max_new_tokens=10)
    assert final_advantages(algorithm, rollouts) == pytest.approx(advantages(2, 1, 0, 0, None))


def test_gdpo_takes_a_bare_reward_as_one_and_refuses_weights_that_it_was_not_told():
    algorithm = GRPO(advantage_per_reward=True, max_new_tokens=10)
    assert final_advantages(algorithm, [Rollout([1], [2], reward) for reward in (1, 0, None)]) == advantages(1, 0, None)
    with pytest.raises(UserError, match="reward_weights"):
        algorithm.advantages(Group(0, [Rollout([1], [2], 2.0, rewards={"right": 1.0})]))


def test_equal_totals_are_no_constant_group_if_their_turns_differ_and_the_batch_scales_each_turn():
    def rollouts(*turn_rewards):
        made = [rollout_of([Call([1], [2]), Call([1, 2, 3], [4])]) for _ in turn_rewards]
        return [replace(r, reward=sum(own), turn_rewards=own) for r, own in zip(made, turn_rewards, strict=True)]

    options = {"baseline": Baseline(estimator="dr-grpo", eps=0), "turn_credit": "to-go", "max_new_tokens": 99}
    algorithm = GRPO(**options, drops_constant_groups=True, divides_by_batch_std_of="advantages")
    assert algorithm.keep(Group(0, rollouts([1, 0], [1, 0])), None) == []
    final_advantages(algorithm, group := rollouts([1, 0], [0, 1]))  # (0, ∓0.5) by turn, so the means' std is 0.25
    assert [r.token_notes["advantage"].tolist() for r in group] == [[0, -2], [0, 2]]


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
