"""Partial rollouts: responses that outlast weight updates, against transformers at each token's own weights."""

import functools
import json
import signal
import time
from collections import Counter

import numpy as np
import pytest
import torch

from megatron_rl.device.patching import wrap
from megatron_rl.rollout_json import decode_group
from tests import oracle, tiny
from tests.disturb import at, terminate
from tests.launcher import read_lines, train, untimed, write_lines
from tests.test_layouts import CP2, EP2, PP2, TP2

STEPS, PROMPTS = 6, 4
LIVE = (
    f"--grpo-prompts-per-step {PROMPTS} --grpo-group-size 2 --grpo-iterations 1 --rl-max-new-tokens 30 --lr 1e-2 "
    f"--grpo-kl-beta 0 --train-iters {STEPS} --rl-export-hf-interval 1 --eval-iters 0"
)
PARTIAL = "--rl-partial-rollouts --rl-inference-logprobs-is-correction"
AS_THEY_FINISH = "--rl-submission-granularity G --rl-consumption-granularity G"
ASYNC = "--inference-dynamic-batching-async-sched-mode async"
RECOMPUTE = "--rl-kv-cache-management-mode recompute"


def with_many_stops(folder, *args, **options):
    """One token in twelve ends a response, so lengths have a long tail."""
    tiny.make_model(folder, *args, num_hidden_layers=2, **options)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 3, 50, 51, 52, 53, 54, 55]}')
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_many_stops(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """A run is exactly one epoch."""
    env = tiny.make_coin_environment(tmp_path_factory.mktemp("env"))
    write_lines(env.parent / "train.jsonl", [{"prompt": f"What is {n}?"} for n in range(STEPS * PROMPTS)])
    return env


@pytest.fixture
def flags(model, env):
    return "--hf-model", model, "--langrl-env-config", env, LIVE


def rollout_batches(run):
    return {int(path.stem[5:]): run.rollouts(int(path.stem[5:])) for path in sorted(run.folder.glob("rollouts/*"))}


def versions(rollout):
    runs = dict(rollout["policy_versions"])
    return [runs[max(first for first in runs if first <= at)] for at in range(len(rollout["response_tokens"]))]


def assert_each_prompt_once_and_fresh(run, bound):
    rows = Counter(r["row"] for rollouts in rollout_batches(run).values() for r in rollouts)
    assert rows == dict.fromkeys(range(STEPS * PROMPTS), 2)
    for step, rollouts in rollout_batches(run).items():
        assert sorted(Counter(r["group"] for r in rollouts).values()) == [2] * (len(rollouts) // 2)
        ages, line = [step - 1 - version for r in rollouts for version in versions(r)], run.steps[step - 1]
        assert min(ages) >= 0 and max(ages) == line["rl/staleness_max"] <= bound
        assert line["rl/staleness_mean"] == pytest.approx(sum(ages) / len(ages))


def assert_sampled_by_the_named_weights(run, model, has_fresh_caches, spans_updates=True):
    """With a kept cache, a later version reads keys that an earlier one wrote, which transformers cannot repeat."""
    load = functools.cache(lambda v: oracle.load(run.folder / "hf" / f"iter_{v:07d}" if v else model))
    spanning = 0
    for rollout in (r for rollouts in rollout_batches(run).values() for r in rollouts):
        own = versions(rollout)
        spanning += own[0] != own[-1]
        for version in set(own) if has_fresh_caches else own[:1]:
            expected = oracle.logprobs(load(version), rollout).tolist()
            pairs = [(a, b) for a, b, each in zip(rollout["logprobs"], expected, own, strict=True) if each == version]
            assert [a for a, _ in pairs] == pytest.approx([b for _, b in pairs], abs=1e-4)
    assert bool(spanning) == spans_updates


@pytest.mark.parametrize(
    ("more", "ranks", "replicas", "bound"),
    [
        (f"--rl-generation-lag 1 {RECOMPUTE}", 1, 1, 1),
        (f"--rl-generation-lag 2 {ASYNC}", 1, 1, 2),
        (f"--rl-generation-lag 1 {ASYNC} {RECOMPUTE}", 1, 1, 1),
        (f"--rl-max-inflight-requests 12 --rl-submission-granularity R {RECOMPUTE}", 1, 1, 1),
        (f"--rl-generation-lag 1 {AS_THEY_FINISH} {RECOMPUTE} --eval-iters 1 --eval-interval 2", 2, 2, 2),
        (f"--rl-generation-lag 2 {TP2} {RECOMPUTE}", 2, 1, 2),
        (f"{PP2} --inference-max-requests 12", 2, 1, 2),
        (f"--rl-generation-lag 1 {CP2} --rl-verify-model-weights-swap", 2, 2, 1),
        (f"--rl-generation-lag 2 {CP2} --rl-inference-tensor-model-parallel-size 2", 2, 1, 2),
    ],
)
def test_each_token_has_the_version_and_log_prob_that_sampled_it(out, flags, model, more, ranks, replicas, bound):
    run = train(out, *flags, PARTIAL, more, ranks=ranks)
    assert f"at most {bound} steps old" in run.out
    # How far a replica runs ahead while it waits for another is a race. Only the first step is sure to leave work.
    stale = run.steps if replicas > 1 else run.steps[-1:]
    assert max(line["rl/staleness_max"] for line in stale) > 0
    assert_each_prompt_once_and_fresh(run, bound)
    assert_sampled_by_the_named_weights(run, model, RECOMPUTE in more)


def note_each_pass(path):
    """Writes each response's tokens with the versions whose forward passes gave their logits."""
    passes, sampled = {}, {}

    def forward(run):
        def running(controller, *inputs):
            context = controller._context
            passes.update(dict.fromkeys(context.request_ids[: context.total_request_count].tolist(), passes["now"]))
            run(controller, *inputs)

        return running

    def entering(note):
        def noting(generator, version):
            passes["now"] = version
            if generator._context.chunked_prefill_request_id != -1:
                path.with_name("half-read").touch()
            note(generator, version)

        return noting

    def sampling(draw):
        def drawing(controller, *args, **kwargs):
            context = controller._context
            for each in set(context.request_ids[: context.total_request_count].tolist()):
                if each != context.chunked_prefill_request_id:
                    sampled.setdefault(each, []).append(passes[each])
            draw(controller, *args, **kwargs)

        return drawing

    def ending(complete):
        def completing(controller, request_id, *args):
            completion = complete(controller, request_id, *args)
            with path.open("a") as file:
                print(json.dumps([completion.tokens, completion.logprobs, sampled[request_id]]), file=file)
            return completion

        return completing

    wrap("megatron_rl.generation.megatron.controller:Controller._run_async_sched_forward", forward)
    wrap("megatron_rl.generation.megatron.controller:Controller._dynamic_step_sample_logits", sampling)
    wrap("megatron_rl.generation.megatron.generator:EngineGenerator._note_version", entering)
    wrap("megatron_rl.generation.megatron.controller:Controller.complete", ending)


def test_a_prompt_that_is_half_read_at_an_update_samples_from_the_new_weights(out, tmp_path, flags):
    more = f"--rl-generation-lag 2 {ASYNC} --enable-chunked-prefill --inference-dynamic-batching-max-tokens 6"
    before = functools.partial(note_each_pass, tmp_path / "passes")
    run = train(out, *flags, PARTIAL, AS_THEY_FINISH, more, "--inference-max-requests 4", before=before)
    noted = {(tuple(tokens), tuple(logprobs)): own for tokens, logprobs, own in read_lines(tmp_path / "passes")}
    assert (tmp_path / "half-read").exists()
    for rollout in (r for rollouts in rollout_batches(run).values() for r in rollouts):
        assert versions(rollout) == noted[tuple(rollout["response_tokens"]), tuple(rollout["logprobs"])]


@pytest.mark.parametrize("scheduling", ["", ASYNC])
def test_replicas_that_share_experts(out, tmp_path, flags, scheduling):
    experts = with_many_stops(tmp_path / "model", "qwen3_moe", **tiny.EXPERTS)
    more = f"--rl-generation-lag 1 {EP2} --moe-enable-routing-replay --lr 1e-5 {scheduling}"
    run = train(out, *flags, PARTIAL, more, "--hf-model", experts, ranks=2)
    assert_each_prompt_once_and_fresh(run, 1)
    assert_sampled_by_the_named_weights(run, experts, False)
    assert max(line["rl/logprob_mismatch_max"] for line in run.steps if line["grad_norm"]) < 0.1


def test_routes_stay_those_that_sampled_when_the_cache_is_read_again(out, tmp_path, flags):
    experts = with_many_stops(tmp_path / "model", "qwen3_moe", **tiny.EXPERTS)
    more = f"--rl-generation-lag 2 {RECOMPUTE} --moe-enable-routing-replay --rl-durable-rollout-bank"
    run = train(out, *flags, PARTIAL, more, "--hf-model", experts, check=False, before=at("update", STEPS))
    ledgers = out.glob("checkpoints/rollout_bank/*/*.jsonl")
    lines = [line for path in ledgers for line in path.read_text().splitlines()[1:]]
    spanning = [r for line in lines for r in decode_group(line).rollouts if len(r.policy_versions) > 1]
    for rollout in spanning:
        (_, version), (count, _), *_ = rollout.policy_versions
        policy = oracle.load(run.folder / "hf" / f"iter_{version:07d}" if version else experts)
        tokens = torch.tensor([rollout.prompt_tokens + rollout.response_tokens[: count - 1]])
        chosen = torch.stack(policy(tokens, output_router_logits=True).router_logits, 1).topk(2).indices
        assert chosen.sort().values.tolist() == np.sort(rollout.routes[: tokens.shape[1]]).tolist()
    assert spanning


def test_a_late_sibling_does_not_copy_the_cache_of_older_weights(out, flags, model):
    more = "--rl-generation-lag 2 --grpo-group-size 4 --inference-max-requests 18"
    assert_sampled_by_the_named_weights(train(out, *flags, PARTIAL, AS_THEY_FINISH, more), model, False)


def test_with_weights_that_stand_still_the_samples_are_the_synchronous_ones(tmp_path, flags):
    def samples(run):
        return {step: [(r["row"], r["response_tokens"]) for r in own] for step, own in rollout_batches(run).items()}

    flags += ("--lr 0 --rl-algorithm dapo --rl-filter-rounds 2",)  # with second rounds
    synchronous = train(tmp_path / "0", *flags)
    assert max(line["rl/sampled_groups"] for line in synchronous.steps) > PROMPTS
    for name, more in (("1", "--rl-generation-lag 2"), ("2", "--rl-generation-lag -1 --rl-submission-granularity R")):
        run = train(tmp_path / name, *flags, PARTIAL, more)
        assert samples(run) == samples(synchronous)
    assert all(line["throughput/engine_utilisation"] <= 1 / 8 for line in run.steps)  # one request at a time
    full = (sum(line["throughput/engine_utilisation"] for line in each.steps) for each in (run, synchronous))
    assert next(full) < next(full)


def test_the_gradient_weights_each_token_by_its_own_sampler(out, flags, model):
    more = "--rl-generation-lag 2 --optimizer sgd --sgd-momentum 0 --lr 0.3 --clip-grad 1e9 --weight-decay 0"
    run = train(out, *flags, PARTIAL, more, "--rl-importance-sampling-truncation-coef 1e9")
    line = next(line for line in run.steps if line["rl/staleness_max"] == 2 and line["grad_norm"] > 0)
    rollouts, policy = run.rollouts(line["iteration"]), run.folder / "hf" / f"iter_{line['iteration'] - 1:07d}"
    policy = oracle.load(policy)
    batch = list(zip(rollouts, oracle.advantages(rollouts), strict=True))
    oracle.grpo(policy, policy, policy, batch, cap=1e9)["lm loss"].backward()
    norm = sum(parameter.grad.square().sum() for parameter in policy.parameters()).sqrt().item()
    assert line["rl/logprob_mismatch_max"] > 0.05 and line["grad_norm"] == pytest.approx(norm, rel=1e-4)


def test_groups_taken_as_they_finish_leave_their_order_and_repeat_exactly(tmp_path, flags):
    first, second = (train(tmp_path / name, *flags, PARTIAL, "--rl-generation-lag 2", AS_THEY_FINISH) for name in "ab")
    in_order = train(tmp_path / "c", *flags, "--rl-partial-rollouts --rl-generation-lag 2")
    assert untimed(first) == untimed(second) and "does not correct" in in_order.err
    assert {r["row"] for r in first.rollouts(1)} != {r["row"] for r in in_order.rollouts(1)}


@pytest.mark.parametrize(
    ("more", "bound"),
    [
        ("--rl-generation-lag 1", 1),
        ("--rl-generation-lag 2 --rl-durable-rollout-bank", 2),
        (f"--rl-generation-lag 2 {AS_THEY_FINISH} --rl-durable-rollout-bank", 4),
    ],
)
def test_a_killed_run_skips_no_prompt(out, flags, model, more, bound):
    flags += (PARTIAL, more, "--save-interval 2")
    assert train(out, *flags, check=False, before=at("update", 4)).statuses == [-signal.SIGKILL]
    train(out, *flags, before=at("update", 1, terminate))
    run = train(out, *flags, ranks=2)
    assert_each_prompt_once_and_fresh(run, bound)
    assert "bank" not in more or sum(line["bank/restored_groups"] for line in run.steps) > 0
    assert all(len(rollouts) == 2 * PROMPTS for rollouts in rollout_batches(run).values())
    assert_sampled_by_the_named_weights(run, model, has_fresh_caches=False)


def test_the_bank_forgets_what_was_sampled_by_weights_that_a_restart_abandons(out, flags, model):
    """Taken as they finish, groups lead to other weights after a kill. A second restart lies beyond those steps."""
    flags += (PARTIAL, AS_THEY_FINISH, RECOMPUTE, "--rl-generation-lag 2 --rl-durable-rollout-bank --train-iters 10")
    train(out, *flags, "--save-interval 4", check=False, before=at("end of a step", 8))
    train(out, *flags, "--save-interval 4 --exit-interval 6")
    assert_sampled_by_the_named_weights(train(out, *flags), model, has_fresh_caches=True)


def test_a_synchronous_run_pays_what_an_asynchronous_one_owes(out, flags):
    flags += ("--grpo-iterations 2 --train-iters 12",)
    train(out, *flags, PARTIAL, "--rl-generation-lag 2", AS_THEY_FINISH, before=at("update", 3, terminate))
    state = json.loads((out / "checkpoints/iter_0000003/megatron_rl/state.json").read_text())
    assert state["position"]["backlog"]["owed"]
    run = train(out, *flags, "--train-iters 13 --override-opt-param-scheduler")
    resampled = [r["row"] for step, own in rollout_batches(run).items() if step != 3 for r in own]
    assert Counter(resampled) == dict.fromkeys(range(STEPS * PROMPTS), 2)


def test_an_episode_keeps_its_turns_and_its_time_across_updates(out, tmp_path, flags, env):
    (tmp_path / "agent.py").write_text(
        "import asyncio\n"
        "from megatron_rl.envs import DatasetAgent\n"
        "class Talk(DatasetAgent):\n"
        "    async def episode(self, episode):\n"
        "        while True:\n"
        "            await episode.generate(max_new_tokens=5)\n"
        "            await asyncio.sleep(0.05)\n"
        "            episode.reply('go')\n"
    )
    arguments = f"dataset: {env.parent / 'train.jsonl'}, rewards: ['{env.parent}/reward.py:digits']"
    (tmp_path / "env.yaml").write_text(
        f"- {{agent_type: 'agent.py:Talk', agent_args: {{{arguments}, max_turns: 3, episode_timeout: 3}}}}"
    )
    more = "--rl-generation-lag 1 --inference-max-requests 6 --train-iters 3 --langrl-env-config", tmp_path / "env.yaml"
    run = train(out, *flags, PARTIAL, *more, before=at("update", None, functools.partial(time.sleep, 3.2)))
    assert all(line["rl/turns_mean"] == 3 and line["rl/failed_share"] == 0 for line in run.steps)
    assert any(len(set(versions(r))) > 1 for rollouts in rollout_batches(run).values() for r in rollouts)
