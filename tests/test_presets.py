"""The corrections and the newer presets through the whole command, mostly with groups and rollouts cut over ranks."""

import copy
import shutil

import pytest
import torch

from tests import oracle, specification, tiny
from tests.disturb import at, terminate
from tests.launcher import train, untimed
from tests.test_forks import SMALL_BINS, forked_rollouts
from tests.test_gradients import DESCENT
from tests.test_layouts import CP2, INVERTIBLE_ADAM, PP2, gradients
from tests.test_methods import MEGATRON, assert_policy_step, responses_of
from tests.test_mistakes import assert_refused, refused
from tests.test_resume import LIVE

WEIGHTS = {"right": 2.0, "format": 1.0}


@pytest.fixture(scope="module")
def batch(model, tmp_path_factory):
    """The awkward rollouts with two rewards, and generator's log-probs that scatter around the model's own."""
    rollouts, policy, noise = tiny.awkward_rollouts(), oracle.load(model), torch.Generator().manual_seed(0)
    for n, rollout in enumerate(rollouts):
        own = oracle.logprobs(policy, rollout).detach()
        rollout["logprobs"] = (own + 0.3 * torch.randn(len(own), generator=noise)).tolist()
        if rollout["reward"] is not None:
            scores = {"right": abs(rollout["reward"]), "format": 0.1 * (n % 3 == 0 and rollout["group"] != 2)}
            rollout |= {"rewards": scores, "reward_weights": {"right": 2.0}}
            rollout["reward"] = sum(WEIGHTS[name] * score for name, score in scores.items())
    return tiny.record(tmp_path_factory.mktemp("batch"), rollouts, rollouts), rollouts


def plain(**baseline):
    return lambda groups: [specification.advantages([r["reward"] for r in group], **baseline) for group in groups]


def scaled(by_group, values):
    std = specification.batch_std(values, 1)
    return [[advantage / (std + 1e-4) for advantage in group] for group in by_group]


def gdpo(groups):
    scores = [[[r["rewards"][name] if "rewards" in r else None for r in group] for name in WEIGHTS] for group in groups]
    sums = [specification.advantages_per_reward(own, WEIGHTS.values(), divisor_less=1) for own in scores]
    pairs = (pair for own, group in zip(sums, groups, strict=True) for pair in zip(own, group, strict=True))
    return scaled(sums, [advantage for advantage, r in pairs if r["reward"] is not None])


def scalerl(groups):
    rewards = [r["reward"] for group in groups for r in group if r["reward"] is not None]
    return scaled(plain(estimator="dr-grpo")(groups), rewards)


def specified(rollouts, policy, old, reference, advantages):
    responses = responses_of(rollouts, policy, old, reference)
    by_group = advantages([rollouts[first : first + 4] for first in range(0, len(rollouts), 4)])
    for r, advantage in zip(responses, (each for group in by_group for each in group), strict=True):
        r["adv"] = [advantage] * len(r["now"])
    return responses


GENERATOR = {"ratio_against": "generator"}
ON_ONE_RANK = {
    "dppo --dppo-delta 0.002": (plain(), GENERATOR | {"policy_loss": "dppo", "dppo": ("tv", 0.002)}),
    "sapo --sapo-temperature-negative 2": (plain(), {"policy_loss": "sapo", "aggregation": "sequence", "sapo": (1, 2)}),
    "maxrl --rl-correction token:mask:0.8:1.2": (
        plain(estimator="maxrl"),
        MEGATRON | {"corrections": ["token:mask:0.8:1.2"]},
    ),
    "simple-grpo": (plain(), GENERATOR | {"kl_beta": 0.04, "kl_estimator": "k2", "aggregation": "sequence"}),
}


@pytest.mark.parametrize("flags", ON_ONE_RANK)
def test_two_steps_match_the_specification(out, model, batch, flags):
    (folder, rollouts), (advantages, options) = batch, ON_ONE_RANK[flags]
    common = "--train-iters 2 --seq-length 48"
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", folder, common, DESCENT, "--rl-algorithm", flags)
    policy, start = oracle.load(model), oracle.load(model)
    for iteration in (1, 2):
        responses = specified(rollouts, policy, start, start, advantages)
        assert_policy_step(run, iteration, policy, specification.clipped_loss(responses, **options))
    assert run.err == "" and (out / "rollouts" / "iter_0000002.jsonl").exists() == ("simple" in flags)
    assert "dppo" not in flags or 0.05 < run.steps[0]["clip_ratio/region_mean"] < 0.5


def assert_first_step(run, model, policy, loss):
    loss.backward()
    expected = {name: parameter.grad for name, parameter in policy.named_parameters()}
    assert run.steps[0]["lm loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    print(f"worst relative error {oracle.assert_same_tensors(gradients(run, model, 1), expected):.1e}")


@pytest.mark.parametrize("preset", ["scalerl", "gdpo"])
def test_statistics_of_the_batch_and_of_a_group_span_bins_and_ranks(out, model, batch, preset):
    """The last group takes several bins of 48 tokens, and each rank holds two groups."""
    folder, rollouts = batch
    flags = f"--rl-algorithm {preset} --grpo-group-size 4 --train-iters 1 --seq-length 48", INVERTIBLE_ADAM
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", folder, *flags, ranks=2)
    policy, options = oracle.load(model), MEGATRON
    if preset == "scalerl":
        assert [r["kept"] for r in run.rollouts(1)] == [r["group"] != 2 for r in rollouts]
        rollouts = [r for r in rollouts if r["group"] != 2]
        options = {"policy_loss": "cispo", "clip_low": 1, "clip_high": 4, "aggregation": "prompt"}
    responses = specified(rollouts, policy, policy, policy, {"scalerl": scalerl, "gdpo": gdpo}[preset])
    assert_first_step(run, model, policy, specification.clipped_loss(responses, **options))
    assert run.err == ""


def test_prompt_aggregation_counts_a_groups_tokens_in_this_step(out, model, batch):
    """A step has six responses, so it cuts the second group. A response that is cut off has no tokens to count."""
    rollouts = copy.deepcopy([*batch[1][:4], *batch[1][12:], *batch[1][4:8]])
    rollouts[2]["finish_reason"] = "length"
    flags = "--rl-loss-aggregation prompt --rl-mask-cut-off --global-batch-size 6 --train-iters 1 --seq-length 48"
    folder = tiny.record(out.with_name("files"), rollouts)
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", folder, flags, INVERTIBLE_ADAM, PP2, ranks=2)
    policy, rollouts[2]["loss_mask"] = oracle.load(model), [0] * 4
    responses = specified(rollouts, policy, policy, policy, plain())[:6]
    assert_first_step(run, model, policy, specification.clipped_loss(responses, **MEGATRON, aggregation="prompt"))


@pytest.mark.parametrize(
    ("rules", "threshold", "layout"),
    [
        ("sequence:truncate:0.5:2 token:veto:0.5:inf", None, SMALL_BINS),
        ("geometric:reject:0.9:1.1 token:mask:0.7:2", 0.0, f"{CP2} {SMALL_BINS}"),
        ("token:mask:0.7:2", None, SMALL_BINS),  # which needs no pass for the other pieces
    ],
)
def test_a_correction_reads_a_rollout_whole_that_lies_in_several_bins(out, model, rules, threshold, layout):
    rollouts, policy, responses, noise = forked_rollouts(), oracle.load(model), [], torch.Generator().manual_seed(0)
    for rollout, advantage in zip(rollouts, oracle.advantages(rollouts), strict=True):
        now, sampled = [], []
        for call in rollout["calls"]:
            counts = torch.tensor(call.get("loss_mask") or [1] * len(call["response_tokens"])).bool()
            own = oracle.logprobs(policy, call)
            call["logprobs"] = (own.detach() + 0.3 * torch.randn(len(own), generator=noise)).tolist()
            now.append(own[counts])
            sampled += torch.tensor(call["logprobs"])[counts].tolist()
        now = torch.cat(now)
        responses.append({"now": now, "old": now.tolist(), "gen": sampled, "adv": [advantage] * len(now)})
        responses[-1]["group"] = rollout["group"]
    flags = f"--train-iters 1 --grpo-kl-beta 0 --rl-loss-aggregation prompt {INVERTIBLE_ADAM} --rl-correction {rules}"
    flags += "" if threshold is None else f" --rl-off-policy-mask {threshold}"
    folder = tiny.record(out.with_name("files"), rollouts)
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", folder, flags, layout, ranks=2)
    options = {"corrections": rules.split(), "off_policy_threshold": threshold, "aggregation": "prompt"}
    assert_first_step(run, model, policy, specification.clipped_loss(responses, **options))
    share = sum(r["dropped"] for r in responses) / sum(len(r["now"]) for r in responses)
    assert run.steps[0]["rl/dropped_share"] == pytest.approx(share) and 0.05 < share < 0.8


def test_gdpo_gets_the_environments_weights_live_after_a_stop_and_in_a_replay(tmp_path, model, env):
    """With a lag, LoRA and a correction, and a checkpoint between a rollout batch's two passes."""
    folder = shutil.copytree(env.parent, tmp_path / "env")
    (folder / "odd.py").write_text("def odd(completion_ids):\n    return [ids[0] % 2 for ids in completion_ids]\n")
    two = "rewards: [reward.py:digits, odd.py:odd], reward_weights: [1, -3]"
    (folder / env.name).write_text(env.read_text().replace("rewards: [reward.py:digits]", two))
    method = "--hf-model", model, "--rl-algorithm gdpo --rl-correction icepop veto --rl-lora-rank 2 --train-iters 2"
    live = *method, "--langrl-env-config", folder / env.name, LIVE, "--eval-iters 0"
    live += ("--rl-partial-rollouts --rl-generation-lag 1 --rl-loss-aggregation prompt",)
    whole = train(tmp_path / "whole", *live)
    rollouts, sums = whole.rollouts(1), []
    for first in range(0, len(rollouts), 4):
        scores = [[r["rewards"][name] for r in rollouts[first : first + 4]] for name in ("digits", "odd")]
        sums += specification.advantages_per_reward(scores, (1, -3), divisor_less=1)
    assert [r["advantage"] for r in rollouts] == pytest.approx(scaled([sums], sums)[0]) and "older" not in whole.err
    train(tmp_path / "parts", *live, before=at("end of a step", 1, terminate))
    parts = train(tmp_path / "parts", *live)
    assert untimed(parts) == untimed(whole) and "checkpoint of step 1" in parts.out
    replayed = train(tmp_path / "replayed", *method, "--lr 1e-3 --rl-replay-rollouts", whole.folder)
    assert [r["advantage"] for r in replayed.rollouts(1)] == [r["advantage"] for r in rollouts]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rl-correction icepap", "did you mean icepop"),
        ("--rl-correction seqence:mask:0:2", "did you mean sequence"),
        ("--rl-correction token:drop:0:2", "unknown action 'drop'"),
        ("--rl-correction token:mask:2:5", "lower bound from 0 to 1"),
        ("--rl-correction token:mask::5", "lower bound from 0 to 1"),
        ("--rl-correction icepop --rl-inference-logprobs-is-correction", "would each weight"),
        ("--rl-algorithm dppo --rl-correction icepop", "weights the tokens already"),
        ("--rl-algorithm sapo --rl-dual-clip 3", "clips nothing"),
        ("--rl-algorithm dapo --rl-advantage maxrl", "pass --rl-overlong-penalty 0"),
        ("--rl-algorithm scalerl --rl-advantage grpo", "free of the rewards' scale"),
        ("--rl-algorithm scalerl --grpo-group-size 1", "would be dropped"),
        ("--rl-algorithm gdpo --rl-turn-credit to-go", "compares totals"),
    ],
)
def test_flags_that_clash(out, model, env, flags, words):
    refused(out, "--hf-model", model, "--langrl-env-config", env, LIVE, "--train-iters 2", flags, words=[words])


def test_flags_without_an_effect_and_rollouts_that_do_not_fit(out, model, recorded):
    flags = "--hf-model", model, "--train-iters 1 --lr 1 --rl-replay-rollouts"
    idle = "--rl-dry-run 1 --rl-algorithm sapo --grpo-clamp-eps-upper 0.2 --dppo-delta 0.1"
    warnings = train(out, *flags, recorded, idle, "--rl-batch-scaling rewards --rl-advantage-eps 0.1").err.splitlines()
    assert [line.split()[1] for line in warnings] == ["--grpo-clamp-eps-upper", "--dppo-delta"]
    bare = tiny.record(out.with_name("bare"), [r | {"logprobs": None} for r in tiny.awkward_rollouts()])
    refused(out, *flags, bare, "--rl-correction icepop", words=["needs logprobs"])
    assert "sees only the drift" in train(out, *flags, bare, "--rl-off-policy-mask 0.1 --rl-dry-run 1").err
    assert_refused(train(out, *flags, recorded, "--rl-algorithm maxrl", check=False), "a reward is -1")
