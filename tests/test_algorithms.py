"""Seeded properties: each loss equals its specification, whatever the order, the packing and the filler bins."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

from megatron_rl.algorithms import GRPO, OREAL, PRIME, Responses, Tokens
from megatron_rl.algorithms.advantages import Baseline
from megatron_rl.algorithms.auxiliary import Optimisation, pair_accuracy
from megatron_rl.algorithms.corrections import ACTIONS, LEVELS
from megatron_rl.algorithms.dppo import TrustRegion
from megatron_rl.algorithms.sapo import SoftGate
from megatron_rl.algorithms.tokens import GROUP_TOKENS, Totals
from megatron_rl.packing.bins import Sharding, build_bin
from megatron_rl.rollout import Group, Rollout
from tests import specification

SEEDS = range(40)


def draw(rng):
    """Groups of (rollout, the same as the specification's dict). Each rollout's `row` finds its dict."""
    groups, responses = [], []
    for index in range(rng.randint(1, 4)):
        groups.append(Group(index, []))
        for _ in range(rng.randint(2, 5)):
            mask = [*(int(rng.random() < 0.8) for _ in range(rng.choice([0, 0, 3, 8]))), 1]

            def near(values, spread):
                return [value + rng.gauss(0, spread) for value in values]

            old = near([-3] * sum(mask), 0.5)
            r = {
                "old": old,
                "ref": near(old, 0.5),
                "gen": near(old, 0.4),
                "correct": rng.random() < 0.5,
                "group": index,
            }
            r |= {
                name: torch.tensor(near(old, 0.7), dtype=torch.float64, requires_grad=True)
                for name in ("now", "entropy", "model")
            }
            sampled = iter(r["gen"])
            logprobs = [next(sampled) if kept else 0.0 for kept in mask]
            rollout = Rollout(
                [1], [2] * len(mask), rng.random(), mask, logprobs, correct=r["correct"], row=len(responses)
            )
            groups[-1].rollouts.append(rollout)
            responses.append(r)
    return groups, responses


def random_bins(rng, rollouts):
    """In a random order, with some bins empty."""
    rollouts = rng.sample(rollouts, len(rollouts))
    cuts = sorted(rng.randint(0, len(rollouts)) for _ in range(rng.randint(0, 5)))
    for start, stop in itertools.pairwise([0, *cuts, len(rollouts)]):
        bin = build_bin([[rollout] for rollout in rollouts[start:stop]], Sharding())
        assert (len(bin.lengths), len(bin.advantages)) == (
            stop - start,
            sum(r.loss_tokens for r in rollouts[start:stop]),
        )
        if stop > start:
            yield rollouts[start:stop], bin, Responses(bin.owners, bin.lengths, bin.notes, bin.token_notes)


def joined(responses, rollouts, name):
    return torch.cat([torch.as_tensor(responses[rollout.row][name]) for rollout in rollouts]).float()


def packed_loss(rng, algorithm, groups, responses):
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    counts = (sum(r.loss_tokens for r in rollouts if r.correct or every) for every in (True, False))
    totals = Totals(len(rollouts), *counts, len(groups))
    for group in groups:
        for rollout in group.rollouts:
            rollout.notes[GROUP_TOKENS] = sum(r.loss_tokens for r in group.rollouts)
    total = torch.zeros(())
    for own, bin, layout in random_bins(rng, [rollout for rollout in rollouts if algorithm.has_gradient(rollout)]):
        now, old, ref, entropy = (joined(responses, own, name) for name in ("now", "old", "ref", "entropy"))
        entropy = entropy if algorithm.needs_entropy else None
        tokens = Tokens(now, old, bin.generator_logprobs, ref, bin.advantages, layout, totals, entropy)
        total = total + algorithm.loss(tokens).loss.sum() / totals.tokens
    return total


def assert_same_with_gradients(actual, expected, responses, *names):
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)
    leaves = [r[name] for r in responses for name in names]
    anchor = 0 * sum(leaf.sum() for leaf in leaves)
    gradients = (
        torch.cat(torch.autograd.grad(loss + anchor, leaves, retain_graph=True)) for loss in (actual, expected)
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


class Runner:
    """One rank, whose reward model gives each response's `model` and never changes."""

    def __init__(self, rng, responses):
        self.rng, self.responses, self.calls = rng, responses, []

    def run(self, model, groups):
        self.calls.append(model)
        name = {"reward_model": "model", "reference": "ref", "policy": "old"}[model]
        return [
            [np.array([specification.sg(v) for v in self.responses[r.row][name]]) for r in g.rollouts] for g in groups
        ]

    def train(self, groups, loss):
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        bins = random_bins(self.rng, rollouts)
        self.loss = sum(loss(joined(self.responses, own, "model"), layout).sum() for own, _, layout in bins) / len(
            rollouts
        )
        outputs = self.run("reward_model", groups)
        self.calls[-1] = "train"
        return outputs, {}

    def gather(self, values):
        return list(values)


@pytest.mark.parametrize("seed", SEEDS)
def test_advantages(seed):
    rng = random.Random(seed)
    rewards = [rng.choice([None, 0, 1, rng.random()]) for _ in range(rng.randint(1, 8))]
    estimators = "grpo", "dr-grpo", "rloo", "maxrl"
    for estimator, (less, std) in itertools.product(estimators, enumerate(("population", "sample"))):
        expected = specification.advantages(rewards, estimator, less, 1e-6)
        assert Baseline(estimator=estimator, std=std, eps=1e-6).advantages(rewards) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(120))
def test_the_clipped_losses(seed):
    rng = random.Random(seed)
    choices = {
        "clip_low": [0.1, 1],
        "clip_high": [0.28],
        "policy_loss": ["clip", "gspo", "cispo"],
        "dual_clip": [0, 1.5],
        "aggregation": ["token", "sequence", "constant"],
        "kl_beta": [0, 0.3],
        "kl_estimator": ["k1", "k2", "k3"],
        "entropy_weight": [0, 0.2],
        "entropy": ["sampled", "true"],
        "ratio_against": ["old", "generator"],
        "ratio_clamp": [0.8],
        "importance_cap": [None, 1.3],
        "importance_mask": [False, True],
        "max_new_tokens": [12],
    }
    options = {name: rng.choice(values) for name, values in choices.items()}
    # With a weight for each token, GSPO's token form and its sequence form part ways.
    options["importance_sampling"] = options["policy_loss"] != "gspo" and rng.random() < 0.5
    algorithm, (groups, responses) = GRPO(**options), draw(rng)
    for rollout in (rollout for group in groups for rollout in group.rollouts):
        rollout.advantage = rng.choice([0, rng.gauss(0, 1)])
        responses[rollout.row]["adv"] = [rollout.advantage] * rollout.loss_tokens
    expected = specification.clipped_loss(responses, **options)
    assert_same_with_gradients(packed_loss(rng, algorithm, groups, responses), expected, responses, "now", "entropy")


def assert_loss_is_as_specified(rng, algorithm, unrecorded=0.0, **options):
    groups, responses = draw(rng)
    for rollout in (rollout for group in groups for rollout in group.rollouts):
        r, rollout.advantage = responses[rollout.row], rng.choice([0, rng.gauss(0, 1), rng.gauss(0, 1)])
        r["adv"] = [rollout.advantage] * rollout.loss_tokens
        if rng.random() < unrecorded:
            r["gen"] = rollout.logprobs = None
    expected = specification.clipped_loss(responses, **options)
    assert_same_with_gradients(packed_loss(rng, algorithm, groups, responses), expected, responses, "now")


@pytest.mark.parametrize(("level", "action"), [*itertools.product(LEVELS, ACTIONS)])
@pytest.mark.parametrize("seed", range(4))
def test_each_cell_of_the_corrections_alone_and_with_others(level, action, seed):
    rng = random.Random(f"{level} {action} {seed}")
    options = {
        "corrections": (f"{level}:{action}:0.8:1.3", *["token:veto:0.4:inf"] * (seed == 1)),
        "off_policy_threshold": 0.1 if seed >= 2 else None,
        "ratio_against": "generator" if seed == 3 else "old",
        "aggregation": rng.choice(["token", "sequence", "prompt"]),
        "kl_beta": 0.3,
    }
    assert_loss_is_as_specified(rng, GRPO(**options), unrecorded=0.2 * (seed != 3), **options)


@pytest.mark.parametrize("seed", SEEDS)
def test_dppo_and_sapo(seed):
    rng = random.Random(seed)
    options = {
        "policy_loss": ("dppo", "dppo", "sapo")[seed % 3],
        "ratio_against": rng.choice(["old", "generator"]),
        "dual_clip": rng.choice([0, 1.5]),
        "aggregation": rng.choice(["token", "sequence", "prompt"]),
    }
    divergence, delta = dppo = rng.choice([("tv", 0.02), ("kl", 0.005)])
    parts = {"dppo_region": TrustRegion(divergence=divergence, delta=delta), "sapo_gate": SoftGate(negative=3)}
    assert_loss_is_as_specified(rng, GRPO(**options, **parts), **options, dppo=dppo, sapo=(1, 3))


@pytest.mark.parametrize("seed", SEEDS)
def test_advantages_for_each_reward_and_batch_scaling(seed):
    rng = random.Random(seed)
    scaling, weights, less = rng.choice(["rewards", "advantages"]), {"right": 2, "long": -0.5}, rng.randint(0, 1)
    options = {"estimator": "dr-grpo" if scaling == "rewards" else "grpo", "eps": 0.01}
    baseline = Baseline(**options, std=("population", "sample")[less])
    algorithm = GRPO(baseline=baseline, advantage_per_reward=True, divides_by_batch_std_of=scaling, max_new_tokens=99)
    groups, expected = draw(rng)[0], []
    for group in groups:
        for member, r in enumerate(group.rollouts):
            r.rewards = {"right": rng.randint(0, 1), "format": rng.choice([None, 0, 0.1]), "long": rng.random()}
            r.reward = sum(weights.get(name, 1) * (score or 0) for name, score in r.rewards.items())
            r.reward, r.reward_weights = None if member == 3 else r.reward, weights
        scores = [[None if r.reward is None else r.rewards[name] for r in group.rollouts] for name in r.rewards]
        expected += specification.advantages_per_reward(scores, (2, 1, -0.5), divisor_less=less, **options)
        for r, advantage in zip(group.rollouts, algorithm.advantages(group), strict=True):
            r.advantage = advantage
    algorithm.prepare(groups, Runner(rng, []))
    everyone = [r for group in groups for r in group.rollouts]
    values = [r.reward if scaling == "rewards" else expected[r.row] for r in everyone if r.reward is not None]
    std = specification.batch_std(values, less)
    assert [r.advantage for r in everyone] == pytest.approx([own / (std + 0.01) for own in expected])


@pytest.mark.parametrize("seed", SEEDS)
def test_oreal(seed):
    rng = random.Random(seed)
    options = {
        "positive_weight": 0.7,
        "negative_weight": 0.4,
        "scales_positives": seed % 2,
        "kl_beta": rng.choice([0, 0.3]),
    }
    mode, levels, has_model = rng.choice(["threshold", "top-k"]), {True: 0.25, False: 0.5}, seed % 5 > 0
    algorithm = OREAL(**options, token_weights=mode, positive_level=0.25, uses_reward_model=has_model)
    groups, responses = draw(rng)
    for group in groups:
        right, size = sum(rollout.correct for rollout in group.rollouts), len(group.rollouts)
        for rollout, advantage in zip(group.rollouts, algorithm.advantages(group), strict=True):
            r, rollout.advantage = responses[rollout.row], advantage
            r["model"] = r["scores"] = (r["model"].detach() + 3).requires_grad_()
            r["adv"] = [2 * (size - right if r["correct"] else -right) / (size - 1)] * rollout.loss_tokens
            r["weight"] = specification.oreal_weights(r["scores"], r["correct"], mode, levels[r["correct"]])
            r["weight"] = r["weight"] if has_model else [1] * rollout.loss_tokens
    algorithm.prepare(groups, runner := Runner(rng, responses))
    if has_model:
        assert_same_with_gradients(runner.loss, specification.oreal_reward_loss(responses), responses, "model")
    expected = sum(specification.oreal_loss(responses, **options))
    assert_same_with_gradients(packed_loss(rng, algorithm, groups, responses), expected, responses, "now")


@pytest.mark.parametrize("seed", range(80))
def test_prime(seed):
    rng = random.Random(seed)
    choices = {"discount": [0, 0.6], "uses_ground_truth": [False, True], "granularity": ["token", "token", "whole"]}
    choices |= {"norm": ["batch_norm", "none"], "beta": [0.3], "outcome_weight": [2], "process_weight": [3]}
    options = {name: rng.choice(values) for name, values in choices.items()}
    kind, reference = ("ce", "dpo", "bon_acc", "bon_rm")[seed % 4], rng.choice(["frozen", "old"])
    algorithm, (groups, responses) = PRIME(**options, reward_loss=kind, reference=reference), draw(rng)
    by_group = [[r for r in responses if r["group"] == group.index] for group in groups]
    for r in responses:
        r["q"] = [
            own - base for own, base in zip(r["model"], r["ref" if reference == "frozen" else "old"], strict=True)
        ]
        r["q_before"] = specification.sg(sum(r["q"]))
    algorithm.prepare(rng.sample(groups, len(groups)), runner := Runner(rng, responses))
    losses = [specification.prime_reward_loss(r, by_group[r["group"]], kind, 0.3) for r in responses]
    assert_same_with_gradients(runner.loss, sum(losses) / len(losses), responses, "model")
    specification.prime_advantages(by_group, **options)
    for rollout in (rollout for group in groups for rollout in group.rollouts):
        assert rollout.token_notes["advantage"] == pytest.approx(responses[rollout.row]["adv"], abs=1e-6)
    expected = specification.clipped_loss(responses)
    assert_same_with_gradients(packed_loss(rng, algorithm, groups, responses), expected, responses, "now")


@pytest.mark.parametrize(
    ("update", "loss", "passes"),
    [
        ("none", "dpo", ["reward_model"]),
        ("before", "ce", ["train", "reward_model"]),
        ("before", "dpo", ["reward_model", "train", "reward_model"]),
        ("after", "ce", ["train"]),
        ("reverse", "bon_rm", ["reward_model", "train"]),
    ],
)
def test_prime_runs_only_the_passes_that_it_needs(update, loss, passes):
    groups, responses = draw(rng := random.Random(0))
    PRIME(update=update, reward_loss=loss).prepare(groups, runner := Runner(rng, responses))
    assert runner.calls == ["reference", *passes]


def test_oreal_on_paper():
    group = Group(0, [Rollout([1], [2], 5, correct=c) for c in (True, False, False, False, None)])
    assert OREAL().advantages(group) == pytest.approx([2, -2 / 3, -2 / 3, -2 / 3, 0])
    scores = np.array([math.log(3), -math.log(3), -math.log(64), 0])  # c is 3/4, 1/2, 1/5 and 1/(1 + √8)
    assert OREAL().weights(scores, True) == pytest.approx([0.5, 0, 0, 0])
    assert OREAL().weights(scores, False) == pytest.approx([0, 0, 0.6, 0.47759], abs=1e-5)
    top = OREAL(token_weights="top-k", positive_level=0.75, negative_level=0.1)
    assert top.weights(scores, True) == pytest.approx([1, 0.48854, 0, 0], abs=1e-5)
    assert top.weights(scores, False).tolist() == [0, 0, 1, 0] and top.weights(np.zeros(1), False).tolist() == [1]

    responses = Responses(torch.tensor([0, 1, 1]), torch.tensor([1, 2]), {"correct": torch.tensor([1.0, 0])})
    logprobs = torch.tensor([-1.0, -2, -3], requires_grad=True)
    tokens = Tokens(logprobs, logprobs, logprobs, None, torch.tensor([2.0, -4, -4]), responses, Totals(3, 7, 5))
    (OREAL().loss(tokens).loss.sum() / 7).backward()
    assert logprobs.grad.tolist() == pytest.approx([-2 / 5, 0.5 * 4 / 2, 0.5 * 4 / 2])
    losses = OREAL().reward_model_loss(torch.tensor([0, 0, 2 * math.log(3)]), responses)
    assert losses.tolist() == pytest.approx([math.log(2), math.log(4)])


def test_oreals_pair_is_drawn_uniformly_from_the_judged():
    rollouts = [Rollout([1], [2], correct=c, row=n) for n, c in enumerate((True, False, True, None, False, False))]

    def kept(trajectories, members=rollouts, seed=0):
        return [r.row for r in OREAL(trajectories=trajectories).keep(Group(0, members), np.random.default_rng(seed))]

    pairs = [tuple(kept("pair", seed=seed)) for seed in range(600)]
    assert set(pairs) == {*itertools.product((0, 2), (1, 4, 5))} and min(map(pairs.count, set(pairs))) > 70
    assert kept("mixed") == [0, 1, 2, 4, 5] and kept("mixed", rollouts[3:]) == kept("pair", rollouts[3:]) == []
    assert kept("all", rollouts[3:]) == [4, 5]


def test_prime_on_paper():
    q = np.array([2.0, 4, 6])
    assert PRIME(beta=0.5).process_rewards(q, 1).tolist() == [1, 2, 0]
    assert PRIME(beta=0.5, granularity="whole").process_rewards(q, 1).tolist() == [0, 0, 6]
    assert PRIME(beta=0.5, discount=0.5).process_rewards(q, 1).tolist() == [2.75, 3.5, 0]
    assert PRIME(beta=0.5, discount=0.5, uses_ground_truth=True).process_rewards(q, 1).tolist() == [1.5, 1, 0]
    # The means are 1 and 0, so P is (3, −1) and (−1); U is 1 and −1.
    returns = PRIME(outcome_weight=10, process_weight=1).returns([np.array([2.0, 0]), np.zeros(1)], [1, 0])
    assert [each.tolist() for each in returns] == [[12, 9], [-11]]

    group = Group(0, [Rollout([1], [2], correct=c, notes={"accuracy": float(c)}) for c in (True, False, False)])
    for rollout in group.rollouts:
        rollout.token_notes["reference"] = np.zeros(1)
    PRIME().note_rivals(group, [1.0, 3, -1])
    bin = build_bin([group.rollouts], Sharding())
    layout = Responses(bin.owners, bin.lengths, bin.notes, bin.token_notes)
    pairwise = [math.log(2), math.log(1 + math.e**2), math.log(1 + math.e**-2)]
    for kind, expected in {
        "ce": [math.log(1 + 1 / math.e), math.log(1 + math.e**3), math.log(1 + 1 / math.e)],
        "dpo": pairwise,
        "bon_acc": np.multiply(pairwise, [3, 4 / 3, 4 / 3]),
        "bon_rm": np.multiply(pairwise, [4 / 3, 3, 1 / 3]),
    }.items():
        losses = PRIME(beta=1, reward_loss=kind).reward_model_loss(torch.tensor([1.0, 3, -1]) - 1e-6, layout)
        assert losses.tolist() == pytest.approx(list(expected), abs=1e-5)


def test_pair_accuracy_and_the_reward_models_schedule():
    assert pair_accuracy([3, 1, 1, 2], [True, True, False, False]) == 2.5 / 4 and pair_accuracy([1], [True]) is None
    rates = [Optimisation(lr=8, min_lr=2, warmup=2).rate(step, 5) for step in range(5)]
    assert rates == pytest.approx([4, 8, 8, 6.5, 3.5]) and Optimisation(lr=8).rate(3, 5) == 8
