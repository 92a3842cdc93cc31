"""Live rollouts from Megatron's engine, against the trainer and against transformers."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests import oracle, tiny
from tests.launcher import train

SMALL = "--grpo-prompts-per-step 4 --grpo-group-size 4 --grpo-iterations 1 --rl-max-new-tokens 24 --lr 0.01"


@pytest.fixture
def live(model, env):
    return lambda folder, *flags, **options: train(
        folder, "--hf-model", model, "--langrl-env-config", env, SMALL, *flags, **options
    )


def responses(run, iteration=1):
    return [rollout["response_tokens"] for rollout in run.rollouts(iteration)]


def policy_after(run, iteration, folder):
    policy = oracle.load(folder)
    if iteration:
        policy.load_state_dict(oracle.saved_by_megatron(run, "params", iteration, policy.config), strict=False)
    return policy.requires_grad_(False)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 0), (0.6, 0, 0), (1.0, 0, 0.9), (0.6, 5, 0.8), (0, 0, 0)]
)
def test_sampler_trainer_and_transformers_agree(out, live, model, temperature, top_k, top_p):
    sampling = f"--rl-default-temperature {temperature} --rl-default-top-k {top_k} --rl-default-top-p {top_p}"
    run = live(out, sampling, "--train-iters 3 --save-params-interval 1 --grpo-entropy-term-weight 0.1")
    print("mismatch:", [line["rl/logprob_mismatch_max"] for line in run.steps])
    assert all(line["rl/logprob_mismatch_max"] < 1e-4 and line["grad_norm"] > 0 for line in run.steps)
    for iteration in (1, 2, 3):
        policy = policy_after(run, iteration - 1, model)
        for rollout in run.rollouts(iteration):
            expected = oracle.logprobs(policy, rollout, temperature or 1.0)
            assert rollout["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
            scores = oracle.logits(policy, rollout) / (temperature or 1.0)
            if top_k or not temperature:
                scores = transformers.TopKLogitsWarper(top_k or 1)(None, scores)
            if top_p:
                scores = transformers.TopPLogitsWarper(top_p)(None, scores)
            assert scores[range(len(scores)), rollout["response_tokens"]].isfinite().all()


def test_responses_end_at_any_stop_token_and_keep_it(out, live):
    run = live(out, "--train-iters 1 --grpo-prompts-per-step 16")
    stops, tokenizer = {tiny.STOP, tiny.SECOND_STOP}, tiny.make_tokenizer()
    rollouts = run.rollouts(1)
    for rollout in rollouts:
        *body, last = tokens = rollout["response_tokens"]
        assert not stops & set(body) and max(tokens) < tiny.VOCAB
        assert rollout["finish_reason"] == ("stop" if last in stops else "length")
        assert last in stops or len(tokens) == 24
        assert rollout["loss_mask"] == [1] * len(tokens) and "#" not in rollout["response"]
        chat = [{"role": "user", "content": rollout["prompt"]}]
        assert rollout["prompt_tokens"] == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert stops < {tokens[-1] for tokens in responses(run)}


def test_the_sampled_ids_are_trained_on(out, live, model):
    run = live(out, "--train-iters 1 --grpo-prompts-per-step 8 --save-wgrads-interval 1 --grpo-kl-beta 0")
    tokenizer, rollouts = tiny.make_tokenizer(), run.rollouts(1)
    assert any(tokenizer.encode(tokenizer.decode(tokens)) != tokens for tokens in responses(run))
    advantages = oracle.advantages(rollouts)
    assert [rollout["advantage"] for rollout in rollouts] == pytest.approx(advantages)
    ((_, gradients, _),) = oracle.descend(model, model, [list(zip(rollouts, advantages, strict=True))], lr=0)
    config = transformers.AutoConfig.from_pretrained(model)
    oracle.assert_same_tensors(oracle.saved_by_megatron(run, "wgrads", 1, config), gradients)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, model, env):
    folder = tmp_path_factory.mktemp("baseline") / "run"
    return train(folder, "--hf-model", model, "--langrl-env-config", env, SMALL, "--train-iters 2 --seq-length 64")


def test_a_seed_repeats_exactly_and_another_differs(tmp_path, live, baseline):
    again = live(tmp_path / "again", "--train-iters 2 --seq-length 64")
    assert again.rollouts(2) == baseline.rollouts(2)
    assert len(set(map(tuple, responses(baseline)))) > 12
    assert responses(live(tmp_path / "other", "--train-iters 1 --seq-length 64 --seed 7")) != responses(baseline)


@pytest.mark.parametrize(
    "engine",
    [
        "--inference-max-requests 3",
        "--inference-dynamic-batching-block-size 64",
        "--inference-dynamic-batching-block-size 4 --inference-dynamic-batching-buffer-size-gb 0.00005",
        "--enable-chunked-prefill --inference-dynamic-batching-max-tokens 20",
        "--inference-dynamic-batching-prefix-caching-eviction-policy lru",
        "--no-inference-dynamic-batching-prefix-caching",
        "--inference-dynamic-batching-async-sched-mode async",
        "--inference-dynamic-batching-async-sched-mode async --inference-max-requests 3 --enable-chunked-prefill "
        "--inference-dynamic-batching-max-tokens 20 --inference-dynamic-batching-buffer-size-gb 0.00005",
        "--rl-kv-cache-management-mode recompute --inference-dynamic-batching-prefix-caching-eviction-policy lru",
    ],
)
def test_samples_do_not_depend_on_how_the_engine_batches(out, live, baseline, engine):
    run = live(out, "--train-iters 2 --seq-length 64", engine)
    assert [responses(run, step) for step in (1, 2)] == [responses(baseline, step) for step in (1, 2)]
    assert all(line["rl/logprob_mismatch_max"] < 1e-4 for line in run.steps)


def test_a_kept_prefix_cache_does_not_outlive_the_weights(out, live):
    flags = "--train-iters 3 --grpo-prompts-per-step 20 --inference-dynamic-batching-prefix-caching-eviction-policy lru"
    run = live(out, flags)
    assert {r["prompt"] for r in run.rollouts(1)} == {r["prompt"] for r in run.rollouts(2)}
    assert all(line["rl/logprob_mismatch_max"] < 1e-4 for line in run.steps)


def count_engine_work(path):
    from megatron_rl.generation.megatron.group_context import GroupContext

    original = GroupContext.current_input_and_position_ids

    def counting(context, *args, **kwargs):
        with Path(path).open("a") as file:
            print(context.active_token_count, context.num_prefill_requests, context.num_decode_requests, file=file)
        return original(context, *args, **kwargs)

    GroupContext.current_input_and_position_ids = counting


def test_one_prefill_per_group_and_continuous_batching(out, tmp_path, live):
    watch = functools.partial(count_engine_work, tmp_path / "steps")
    run = live(
        out, "--train-iters 1 --eval-iters 0 --grpo-prompts-per-step 6 --inference-max-requests 12", before=watch
    )
    steps = torch.tensor([list(map(int, line.split())) for line in (tmp_path / "steps").read_text().splitlines()])
    rollouts = run.rollouts(1)
    assert all(len(rollout["response_tokens"]) > 1 for rollout in rollouts[::4])
    # Each prompt once; then one token for each sampled token, bar the one that the prompt's own pass gives.
    most = sum(len(r["prompt_tokens"]) - 1 for r in rollouts[::4]) + sum(len(r["response_tokens"]) for r in rollouts)
    assert steps[:, 0].sum() <= most
    assert ((steps[2:, 1] > 0) & (steps[2:, 2] > 0)).any(), "new requests join those that are decoding"


@pytest.mark.parametrize("cache_gb", [0.00005, 0.01])
def test_evictions_and_the_tokens_that_they_cost_are_reported(out, tmp_path, live, cache_gb):
    """Without the prefix cache, and with blocks shorter than any prompt, nothing is shared."""
    flags = (
        "--train-iters 1 --eval-iters 0 --seq-length 64 --no-inference-dynamic-batching-prefix-caching "
        f"--inference-dynamic-batching-block-size 4 --inference-dynamic-batching-buffer-size-gb {cache_gb}"
    )
    run = live(out, flags, before=functools.partial(count_engine_work, tmp_path / "steps"))
    computed, prefills, _ = torch.tensor(np.loadtxt(tmp_path / "steps", dtype=int)).sum(0).tolist()
    once = sum(len(r["prompt_tokens"]) + len(r["response_tokens"]) - 1 for r in run.rollouts(1))
    (line,) = run.steps
    assert line["inference/tokens_read_again"] == computed - once
    assert line["inference/evictions"] == prefills - 16 and (prefills > 16) == (cache_gb < 0.01)


def test_a_response_ends_where_the_sequence_limit_is(out, live):
    run = live(out, "--train-iters 1 --rl-max-new-tokens 30 --inference-max-seq-length 40 --grpo-prompts-per-step 8")
    cut = [r for r in run.rollouts(1) if r["finish_reason"] == "length"]
    assert {len(r["prompt_tokens"]) + len(r["response_tokens"]) for r in cut} == {40}


def test_one_token_responses(out, live):
    run = live(out, "--train-iters 2 --rl-max-new-tokens 1")
    assert [len(tokens) for tokens in responses(run, 2)] == [1] * 16
    assert run.steps[1]["rl/logprob_mismatch_max"] < 1e-4


def test_a_tiny_model_learns(out, live):
    run = live(out, "--train-iters 30 --grpo-group-size 8 --rl-max-new-tokens 8 --grpo-kl-beta 0")
    assert run.metrics[0]["eval/toy/pass@1"] < 0.3 and run.metrics[-1]["eval/toy/pass@1"] == 1
    assert run.steps[0]["rl/reward_mean"] < 0 and run.steps[-1]["rl/reward_mean"] > 0.6


def test_generation_may_cut_the_sequence_finer_than_training(out, tmp_path, env):
    model = tiny.make_model(tmp_path / "model", num_hidden_layers=1, num_attention_heads=8, num_key_value_heads=8)
    flags = "--train-iters 1 --lr 1e-3 --grpo-prompts-per-step 2 --rl-max-new-tokens 3 --eval-iters 0 --grpo-kl-beta 0"
    flags += " --tensor-model-parallel-size 2 --sequence-parallel --rl-inference-tensor-model-parallel-size 8"
    run = train(out, "--hf-model", model, "--langrl-env-config", env, flags, ranks=8)
    assert run.steps[0]["rl/logprob_mismatch_max"] < 1e-4
