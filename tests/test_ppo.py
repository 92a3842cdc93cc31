"""PPO, VAPO, REINFORCE++ and KL in the reward: on paper, against transformers with autograd, and after a kill."""

import functools
import random
import signal
from statistics import fmean

import numpy as np
import pytest
import torch
from torch.distributed import checkpoint

from megatron_rl.algorithms import PPO, VAPO, ReinforcePlusPlus, Responses
from megatron_rl.algorithms.returns import gae, token_rewards
from megatron_rl.calls import Call, rollout_of
from megatron_rl.device.patching import wrap
from megatron_rl.report.findings import findings
from megatron_rl.report.history import History
from megatron_rl.rollout import Group, Rollout
from megatron_rl.storage.lines import ALL_STEPS
from tests import oracle, ppo_oracle, specification, tiny
from tests.disturb import at, terminate
from tests.launcher import train
from tests.test_forks import random_calls
from tests.test_layouts import CP2, PP2, SP, exported
from tests.test_lora import LORA, adapted, step_folder
from tests.test_methods import saved_tensors
from tests.test_mistakes import refused
from tests.test_resume import assert_bit_equal

CRITIC = "checkpoints/auxiliary/value_model"
CRITICS_RATE = "--rl-value-model-lr 0.1 --rl-value-model-clip-grad 1e9"
TEMPERATURE = "--rl-default-temperature 0.8"


class OnPaper:
    """A runner on one rank, whose models give these numbers for one response."""

    def __init__(self, values=(), log_ratios=()):
        self.values, self.log_ratios, self.targets = [[np.array(values)]], [[np.array(log_ratios)]], None

    def run(self, model, groups):
        return self.values

    def fit(self, model, groups, loss, old):
        self.targets = groups[0].rollouts[0].token_notes["target"].tolist()
        return self.values, {}

    def log_ratios_to_reference(self, groups):
        return self.log_ratios

    def gather(self, values):
        return values


@pytest.mark.parametrize(
    ("settings", "advantages", "targets"),
    [
        ({"gae_lambda": 0.95}, [0.4705, 0.39, 0.2], [0.9705, 0.99, 1]),
        ({}, [0.5, 0.4, 0.2], [1, 1, 1]),
        ({"gae_lambda": 0.95, "value_lambda": 1}, [0.4705, 0.39, 0.2], [1, 1, 1]),
        ({"takes_kl_off_rewards": True, "kl_beta": 0.1}, [0.46, 0.38, 0.17], [0.96, 0.98, 0.97]),
    ],
)
def test_advantages_and_targets_on_paper(settings, advantages, targets):
    rollout, runner = Rollout([1], [4, 5, 2], reward=1.0), OnPaper([0.5, 0.6, 0.8], [0.2, -0.1, 0.3])
    PPO(whitens=False, **settings).prepare([Group(0, [rollout])], runner)
    assert rollout.token_notes["advantage"] == pytest.approx(advantages) and runner.targets == pytest.approx(targets)


@pytest.mark.parametrize(("clip", "loss", "gradient"), [(0.2, 0.045, 0), (0.5, 0.005, -0.1), (0, 0.005, -0.1)])
def test_the_value_loss_on_paper(clip, loss, gradient):
    value = torch.tensor([0.9], requires_grad=True)
    responses = Responses(torch.tensor([0]), torch.tensor([1]), token_notes={"target": torch.ones(1)})
    actual = PPO(value_clip=clip).value_loss(value, torch.tensor([0.5]), responses).loss.sum()
    assert (actual.item(), torch.autograd.grad(actual, value)[0].item()) == pytest.approx((loss, gradient), abs=1e-7)


def test_vapos_lambda_and_reinforces_whitening_on_paper():
    assert [VAPO().lambda_for(tokens) for tokens in (1, 20, 100, 2000)] == pytest.approx([0, 0, 0.8, 0.99])
    assert VAPO(length_alpha=0, gae_lambda=0.95).lambda_for(100) == 0.95
    for baseline in (False, True):
        rollouts = [Rollout([1], [2], reward=reward) for reward in (1.0, 0.0, 0.0, 0.0)]
        ReinforcePlusPlus(subtracts_group_mean=baseline).prepare([Group(0, rollouts)], OnPaper())
        assert [rollout.advantage for rollout in rollouts] == pytest.approx([1.5, -0.5, -0.5, -0.5])


def test_a_turns_reward_lands_on_the_last_token_that_could_earn_it():
    """The first and third calls carry no loss, and the last one forks from the prompt."""
    calls = [
        Call([1], [4], loss_mask=[0]),
        Call([1, 4, 9], [5, 6, 7], loss_mask=[1, 1, 0]),
        Call([1, 4, 9, 5, 6, 7, 9], [8], loss_mask=[0]),
        Call([1, 3], [5, 2]),
    ]
    rollout = rollout_of(calls)
    rollout.turn_rewards, rollout.reward = [1000, 100, 10, 1], 1111.5
    assert token_rewards(rollout).tolist() == [0, 110, 0, 1.5]


@pytest.mark.parametrize("length", [1, 2, 7, 64, 65, 300])
def test_gae_follows_its_definition(length):
    rewards, values = np.random.default_rng(length).normal(size=(2, length))
    for gamma, lam in ((1, 1), (1, 0), (0.99, 0.95), (0, 1), (0.01, 0.01)):
        assert gae(rewards, values, gamma, lam) == pytest.approx(ppo_oracle.gae(rewards, values, gamma, lam))


def agents_rollouts(seed):
    """Four groups of two. Turns, forks, masks, turn rewards, and a rollout that no bin of 48 tokens holds."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(4, tiny.VOCAB) for _ in range(count)]

    def call(prompt, length):
        return {"prompt_tokens": prompt, "response_tokens": tokens(length), "loss_mask": [1] * length}

    shared, first = tokens(6), call(tokens(3), 4)
    turns = [first, call(first["prompt_tokens"] + first["response_tokens"] + tokens(5), 3)]
    forked = [{**vars(each), "logprobs": None} for each in random_calls(random.Random(5 + seed), tiny.VOCAB)]
    rollouts = [
        {"calls": [call(shared, 1)], "reward": 1.0},
        {"calls": [call(shared, 12)], "reward": 1.0},
        {"calls": turns, "reward": 0.75, "turn_rewards": [0.5, -0.25]},
        {"calls": [call(tokens(4), 5)], "reward": None},
        {"calls": forked, "reward": -0.5, "turn_rewards": [rng.uniform(-1, 1) for _ in forked]},
        {"calls": [call(tokens(2), 6)], "reward": 0.0, "finish_reason": "length"},
        {"calls": [call(shared + tokens(20), 4) for _ in range(3)], "reward": 2.0, "turn_rewards": [0.3, 0.0, 0.4]},
        {"calls": [call(shared, 3) | {"loss_mask": [0, 0, 0]}], "reward": -1.0},
    ]
    return [{"group": number // 2, **rollout} for number, rollout in enumerate(rollouts)]


@pytest.fixture(scope="module")
def common(tmp_path_factory, model):
    """Adam's first moment is then the gradient itself, and its update is `ppo_oracle.step`."""
    files = tiny.record(tmp_path_factory.mktemp("agents"), agents_rollouts(0), agents_rollouts(1))
    adam = "--lr 0.05 --lr-decay-style constant --adam-beta1 0 --adam-beta2 0 --adam-eps 5 --weight-decay 0"
    return "--hf-model", model, "--rl-replay-rollouts", files, adam, "--clip-grad 1e9 --seq-length 48", TEMPERATURE


def last_gradients(folder, step):
    reader, prefix = checkpoint.FileSystemReader(folder / f"iter_{step:07d}"), "optimizer.state.exp_avg."
    entries = reader.read_metadata().state_dict_metadata
    tensors = {name: torch.empty(entry.size) for name, entry in entries.items() if name.startswith(prefix)}
    checkpoint.load(tensors, storage_reader=reader, no_dist=True)
    return {name.removeprefix(prefix): own[: tiny.VOCAB] for name, own in tensors.items()}


def as_in_a_checkpoint(tensors):
    """From transformers' names, for the tiny model's four layers and two key-value heads."""

    def layers(name):
        return torch.stack([tensors[f"model.layers.{layer}.{name}.weight"] for layer in range(4)])

    qkv = torch.cat([layers(f"self_attn.{letter}_proj").unflatten(1, (2, -1)) for letter in "qkv"], dim=2)
    return {
        "embedding.word_embeddings.weight": tensors["model.embed_tokens.weight"],
        "decoder.layers.self_attention.linear_qkv.layer_norm_weight": layers("input_layernorm"),
        "decoder.layers.self_attention.linear_qkv.weight": qkv.flatten(1, 2),
        "decoder.layers.self_attention.linear_proj.weight": layers("self_attn.o_proj"),
        "decoder.layers.mlp.linear_fc1.layer_norm_weight": layers("post_attention_layernorm"),
        "decoder.layers.mlp.linear_fc1.weight": torch.cat([layers("mlp.gate_proj"), layers("mlp.up_proj")], dim=1),
        "decoder.layers.mlp.linear_fc2.weight": layers("mlp.down_proj"),
        "decoder.final_layernorm.weight": tensors["model.norm.weight"],
    } | ({"output_layer.weight": tensors["score"]} if "score" in tensors else {})


def assert_gradients(folder, step, expected):
    """Layer by layer, so that a small gradient cannot hide beside a large one."""

    def by_layer(tensors):
        stacks = {name: own if ".layers." in name else [own] for name, own in tensors.items()}
        return {(name, layer): own for name, stack in stacks.items() for layer, own in enumerate(stack)}

    worst = oracle.assert_same_tensors(by_layer(last_gradients(folder, step)), by_layer(as_in_a_checkpoint(expected)))
    print(f"worst relative gradient error in {folder.name} {worst:.1e}")


def kept(rollouts, masks_cut_off):
    scored = [r for r in rollouts if r["reward"] is not None and ppo_oracle.trained_tokens(r)]
    return [r for r in scored if not (masks_cut_off and r.get("finish_reason") == "length")]


# Two rollout batches, each of two passes over two mini-batches. VAPO's policy is frozen for the first.
WITH_A_CRITIC = {
    "ppo": "--ppo-lambda 0.8 --rl-gamma 0.9 --grpo-kl-beta 0.1 --rl-mask-cut-off",
    "vapo": "--vapo-alpha 0.3 --ppo-freeze-steps 4 --grpo-kl-beta 0.1 --no-rl-kl-in-reward",
}


@pytest.fixture(scope="module")
def by_autograd(model, other_model):
    @functools.cache
    def history(method):
        """For each rollout batch: the critic's metrics and last gradients, and the policy's losses and the same."""
        policy, reference, critic = oracle.load(model), oracle.load(other_model), ppo_oracle.Critic(model)
        is_ppo, results = method == "ppo", []
        gamma, options = (0.9, {}) if is_ppo else (1, {"nll_weight": 0.1, "clip_high": 0.28, "kl_beta": 0.1})
        for number in range(2):
            rollouts = kept(agents_rollouts(number), masks_cut_off=is_ppo)
            responses = ppo_oracle.responses_of(rollouts, policy, reference, 0.8, beta=0.1 * is_ppo)
            batches = ppo_oracle.mini_batches(responses, 2, 2)
            of_critic = ppo_oracle.train_critic(critic, responses, batches, 0.1, gamma, 0.8 if is_ppo else 1, 0.05)
            lambdas = [0.8 if is_ppo else 1 - 1 / max(1, 0.3 * len(r["old"])) for r in responses]
            raw = [ppo_oracle.gae(r["rewards"], r["values"], gamma, lambdas[n]) for n, r in enumerate(responses)]
            for r, advantages in zip(responses, ppo_oracle.whiten(raw), strict=True):
                r["adv"] = advantages
            losses, gradients = [0.0] * 4, None
            for step, batch in enumerate(batches if is_ppo or number else ()):
                loss = ppo_oracle.policy_loss(policy, batch, 0.8, **options)
                losses[step], gradients = loss.item(), ppo_oracle.step(policy, loss, 0.05)
            results.append((*of_critic, losses, gradients))
        return results

    return history


@pytest.mark.parametrize(
    ("method", "ranks", "layout"),
    [("ppo", 4, SP), ("ppo", 4, f"{PP2} {CP2}"), ("vapo", 2, PP2), ("vapo", 2, CP2)],
    ids=["ppo DP2 TP2 SP", "ppo PP2 CP2", "vapo PP2", "vapo CP2"],
)
def test_policy_and_critic_match_autograd(out, common, other_model, by_autograd, method, ranks, layout):
    steps = "--train-iters 8 --global-batch-size 4 --grpo-iterations 2 --save-interval 4 --ppo-value-clip 0.05"
    flags = f"--rl-algorithm {method}", WITH_A_CRITIC[method], CRITICS_RATE, "--rl-reference-model", other_model
    room = "--seq-length 32" if CP2 in layout else ""  # a bin is that many tokens for each shard
    run = train(out, *common, *flags, steps, layout, room, ranks=ranks)
    for last, (metrics, of_critic, losses, of_policy) in zip((4, 8), by_autograd(method), strict=True):
        line = run.steps[last - 1]
        assert {name: line[f"value_model/{name}"] for name in metrics} == pytest.approx(metrics, rel=1e-4, abs=1e-6)
        assert 0 < metrics["clipped_share"] < 1
        assert_gradients(out / CRITIC, last, of_critic)
        assert [own["lm loss"] for own in run.steps[last - 4 : last]] == pytest.approx(losses, rel=1e-4, abs=1e-6)
        if of_policy is None:
            assert [(own["grad_norm"], own["rl/computed_tokens"]) for own in run.steps[:4]] == [(0, 0)] * 4
        else:
            assert_gradients(out / "checkpoints", last, of_policy)
    assert run.err == ""


def count_passes(path):
    def counting(schedule):
        def counted(model, bins, head, finish, trains):
            with path.open("a") as file:
                print(f"{type(head).__name__}:{trains}", file=file)
            return schedule(model, bins, head, finish, trains)

        return counted

    wrap("megatron_rl.runtime.passes:_schedule", counting)


def test_with_lora_and_the_critics_own_steps_and_no_needless_pass(out, tmp_path, common, model):
    """The critic trains whole weights. In the second step, adapters have moved away from the reference."""
    flags = "--rl-algorithm ppo --train-iters 2 --grpo-kl-beta 0.5 --ppo-value-batch-size 4 --ppo-value-passes 3"
    flags += f" {CRITICS_RATE} {LORA} --rl-lora-alpha 30 --lr 1 --rl-export-hf-interval 1"
    run = train(out, *common, flags, before=functools.partial(count_passes, tmp_path / "passes"))
    # The policy's old log-probs and the reference's; then old values, for all but the critic's first mini-batch.
    each = ["LogProbHead:False"] * 2 + ["ScoreHead:False"] + ["ScoreHead:True"] * 6
    assert (tmp_path / "passes").read_text().split() == each * 2

    start, critic = oracle.load(model), ppo_oracle.Critic(model)
    policy = adapted(model, step_folder(run, 1), is_trainable=True)
    for number, old in enumerate((start, policy)):
        responses = ppo_oracle.responses_of(kept(agents_rollouts(number), False), old, start, 0.8, beta=0.5)
        _, of_critic = ppo_oracle.train_critic(critic, responses, [responses[:4], responses[4:]] * 3, 0.1, 1, 1, 0.5)
    assert_gradients(out / CRITIC, 2, of_critic)
    raw = [ppo_oracle.gae(r["rewards"], r["values"], 1, 1) for r in responses]
    for r, advantages in zip(responses, ppo_oracle.whiten(raw), strict=True):
        r["adv"] = advantages
    ppo_oracle.policy_loss(policy, responses, 0.8).backward()
    expected = {name.replace(".default", ""): own.grad for name, own in policy.named_parameters() if own.requires_grad}
    before, after = exported(run, 1), exported(run, 2)
    actual = {name: 5 * (update := before[name] - after[name]) / (1 - update.abs()) for name in before}
    oracle.assert_same_tensors(actual, expected)


@pytest.mark.parametrize("method", ["reinforce++ --rl-gamma 0.9", "reinforce++-baseline", "grpo --rl-kl-in-reward"])
def test_kl_in_the_reward_without_a_critic(out, common, model, other_model, method):
    flags = "--train-iters 2 --grpo-iterations 2 --grpo-kl-beta 0.1 --rl-mask-cut-off --grpo-clamp-eps-lower 0.2"
    flags += " --grpo-clamp-eps-upper 0.2 --rl-reference-model"
    run = train(out, *common, "--rl-algorithm", method, flags, other_model)
    policy, rollouts = oracle.load(model), agents_rollouts(0)
    responses = ppo_oracle.responses_of(rollouts, policy, oracle.load(other_model), 0.8, beta=0.1)
    totals = [None if (own := r["rollout"]["reward"]) is None else own - sum(r["penalties"]) for r in responses]
    for number, r in enumerate(responses):
        group = totals[number // 2 * 2 :][:2]
        advantage = specification.advantages(group, "grpo" if "grpo" in method else "dr-grpo")[number % 2]
        r["adv"] = [advantage] * len(r["old"])
    trained = [r for r in responses if r["rollout"] in kept(rollouts, masks_cut_off=True)]
    if "grpo" in method:
        penalties = [sum(r["penalties"]) for r in responses]
        assert run.steps[0]["rl/kl_penalty"] == pytest.approx(fmean(penalties), rel=1e-4)
        assert run.steps[0]["rl/reward_kl"] == pytest.approx(fmean(k / 0.1 for r in responses for k in r["penalties"]))
        trained.append(responses[3])  # unscored: it has no advantage, and its tokens count
    else:
        returns = [ppo_oracle.gae(r["rewards"], [0] * len(r["old"]), 0.9, 1) for r in trained]
        raw = [r["adv"] for r in trained] if "baseline" in method else returns
        for r, advantages in zip(trained, ppo_oracle.whiten(raw), strict=True):
            r["adv"] = advantages
    for line in run.steps:
        loss = ppo_oracle.policy_loss(policy, trained, 0.8)
        assert line["lm loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
        gradients = ppo_oracle.step(policy, loss, 0.05)
    assert_gradients(out / "checkpoints", 2, gradients)


LIVE = "--grpo-prompts-per-step 12 --rl-max-new-tokens 5 --lr 1e-3 --rl-prompts-per-eval 2 --rl-reward-workers 1"


def test_a_killed_run_of_one_response_a_prompt_continues_bit_for_bit(tmp_path, model, coin_env):
    """A signal saves inside a rollout batch, and the kill comes between the critic's two steps on the next."""
    flags = "--hf-model", model, "--langrl-env-config", coin_env, LIVE, "--rl-algorithm ppo --rl-value-model-lr 1e-2"
    flags += ("--grpo-kl-beta 0.1 --ppo-lambda 0.9 --global-batch-size 6 --train-iters 8 --save-interval 2",)
    flags += ("--ppo-freeze-steps 2",)
    whole, folder = train(tmp_path / "whole", *flags), tmp_path / "parts"
    train(folder, *flags, before=at("update", 3, terminate))
    killed = train(folder, *flags, check=False, before=at("reward model's step", 2))
    run = train(folder, *flags)
    assert (
        killed.statuses == [-signal.SIGKILL]
        and "checkpoint of step 3" in killed.out
        and "checkpoint of step 4" in run.out
    )
    assert_bit_equal(run, whole)
    own, expected = (saved_tensors(each.folder / CRITIC, 8) for each in (run, whole))
    assert all(torch.equal(own[name], expected[name]) for name in expected) and own["output_layer.weight"].any()
    assert [line["grad_norm"] > 0 for line in whole.steps] == [False] * 2 + [True] * 6
    assert whole.err == "" and "done; results" in whole.out and len(whole.rollouts(1)) == 12
    history = History(whole.folder / "metrics.jsonl", ALL_STEPS, 100, print)
    assert "Constant groups" not in [finding.title for finding in findings(history)]


def test_a_rollout_batch_without_rewards_moves_neither_model(out, tmp_path, model):
    """And in the last one, one of the two mini-batches is empty."""
    first = agents_rollouts(0)
    unscored = [{"group": r["group"], "calls": r["calls"], "reward": None} for r in first]
    files = tiny.record(tmp_path / "files", first, unscored, [*unscored[:1], first[1], *unscored[2:]])
    flags = "--rl-algorithm ppo --grpo-kl-beta 0.1 --global-batch-size 4 --train-iters 6 --lr 0.01 --save-interval 2"
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", files, flags, "--seq-length 48")
    for folder in ("checkpoints", CRITIC):
        before, after, last = (saved_tensors(out / folder, step) for step in (2, 4, 6))
        assert all(torch.equal(before[name], after[name]) and not torch.equal(after[name], last[name]) for name in last)
    assert not any(None in line.values() for line in run.steps)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rl-algorithm reinforce++ --reinforce-baseline", "raise --grpo-group-size"),
        ("--rl-algorithm reinforce++ --ppo-lambda 0.9", "does not go with --rl-algorithm reinforce++"),
        ("--rl-algorithm prime --rl-kl-in-reward", "does not go with --rl-algorithm prime"),
        ("--rl-algorithm ppo --rl-gamma 1.5", "between 0 and 1"),
        ("--rl-algorithm ppo --rl-filter-groups reward", "every group is constant"),
    ],
)
def test_flags_that_clash(out, model, env, flags, words):
    refused(out, "--hf-model", model, "--langrl-env-config", env, LIVE, "--train-iters 2", flags, words=[words])


@pytest.mark.parametrize(
    ("flags", "warnings"),
    [
        ("reinforce++", []),
        ("ppo --ppo-value-clip 0.2 --rl-kl-in-reward", ["--rl-kl-in-reward has no", "--ppo-value-clip has no"]),
        (
            "ppo --grpo-iterations 2 --ppo-freeze-steps 1 --grpo-kl-beta 1 --rl-kl-estimator k2",
            ["uses k1", "acts as 2"],
        ),
        ("vapo --ppo-lambda 0.9", ["frozen in all 4 steps", "--ppo-lambda has no", "lambda is 0"]),
    ],
)
def test_warnings(out, model, env, flags, warnings):
    common = "--hf-model", model, "--langrl-env-config", env, LIVE, "--train-iters 4 --rl-dry-run 1 --rl-algorithm"
    lines = train(out, *common, flags).err.splitlines()
    assert len(lines) == len(warnings) and all(words in line for words, line in zip(warnings, lines, strict=True))
