"""`--rl-keep-sampling-mask`: log-probs within the sets that top-k and top-p left, against transformers and autograd."""

import json
import random

import numpy as np
import pytest
import torch
import transformers

from megatron_rl.calls import Call, calls_of, rollout_of
from megatron_rl.config.identity import changes_the_rollouts
from megatron_rl.device import backend
from megatron_rl.errors import UserError
from megatron_rl.generation.megatron import set_transfer
from megatron_rl.generation.megatron.sampler import choose_tokens, choose_tokens_with_sets
from megatron_rl.models.head import LogProbHead
from megatron_rl.models.set_logprobs import logprobs_within_sets
from megatron_rl.packing import sampling_sets
from megatron_rl.packing.sampling_sets import SamplingSets
from megatron_rl.rollout import Group, Rollout, SamplingMask
from megatron_rl.rollout_json import decode_group, decode_line, encode_group, encode_lines
from megatron_rl.rollouts.replay import RolloutReader
from tests import oracle, tiny
from tests.disturb import at, terminate
from tests.launcher import read_lines, train, write_lines
from tests.test_attention import LargestTensor
from tests.test_forks import SMALL_BINS, STEP, forked_rollouts, random_calls
from tests.test_head import float32_sums as float32_sums
from tests.test_layouts import CP2, SP, gradients
from tests.test_mistakes import assert_refused, refused
from tests.test_resume import assert_bit_equal
from tests.test_vllm import GENERATES, NOWHERE

KEEP = "--rl-keep-sampling-mask"


def as_lists(mask):
    return [ids.tolist() for ids in np.split(mask.ids, mask.sizes.cumsum()[:-1])]


def within(logits, sets):
    """[tokens, vocabulary] of log-probs. No set stands for all ids."""
    outside = torch.ones_like(logits, dtype=torch.bool)
    for row, ids in enumerate(sets):
        outside[row, ids or slice(None)] = False
    return logits.double().masked_fill(outside, -1e9).log_softmax(-1)


def logprobs_within(model, call, temperature):
    table = within(oracle.logits(model, call) / temperature, call["sampling_mask"])
    return table[range(len(table)), call["response_tokens"]], -(table.exp() * table).sum(dim=1)


def test_the_worked_example():
    """With p = (0.6, 0.3, 0.1), top-p 0.8 leaves tokens 0 and 1."""
    logits, later = torch.tensor([[0.6, 0.3, 0.1]]).log().requires_grad_(), torch.tensor([[0.5, 0.3, 0.2]]).log()
    settings = torch.ones(1), torch.zeros(1, dtype=torch.int32), torch.tensor([0.8])
    tokens, _, kept = choose_tokens_with_sets(logits.detach(), torch.tensor([0.5]).double(), *settings, False)
    assert (tokens.tolist(), kept.first_ids(9).tolist()) == ([0], [0, 1])
    sets = SamplingSets(SamplingMask(kept.sizes.numpy(), kept.first_ids(9).numpy()))
    old, new = (logprobs_within_sets(sets, each, torch.eye(3), tokens, 3, 1.0) for each in (logits, later))
    assert [kept.logprobs.item(), old.item(), (new - old).exp().item()] == pytest.approx(
        [-0.4055, -0.4055, 0.9375], abs=1e-4
    )
    assert torch.autograd.grad(old, logits)[0][0].tolist() == pytest.approx([1 / 3, -1 / 3, 0], abs=1e-6)


@pytest.mark.parametrize("is_raw", [False, True])
def test_the_sampler_keeps_what_transformers_filters_keep_however_little_room_the_copy_has(monkeypatch, is_raw):
    monkeypatch.setattr(set_transfer, "_LEAST_ROOM", 4)
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, pin_memory=False, **options: empty(*args, **options))
    rows = [(0.7, 0, 0.9), (0, 5, 0.5), (1.5, 6, 0), (1, 0, 0), (1, 40, 1), (0.8, 9, 0.7), (1, 1, 0)]
    settings = [torch.tensor(column) for column in zip(*rows, strict=True)]
    torch.manual_seed(0)
    logits, draws, transfer = torch.randn(len(rows), 40), torch.rand(len(rows)).double(), set_transfer.SetTransfer(9)
    tokens, logprobs, kept = choose_tokens_with_sets(logits, draws, *settings, is_raw)
    torch.testing.assert_close((tokens, logprobs), choose_tokens(logits, draws, *settings, is_raw), rtol=0, atol=0)
    asked = []
    for _ in range(2):
        transfer.start(kept._replace(first_ids=lambda count: asked.append(count) or kept.first_ids(count)))
        for row, (logprob, size, ids) in enumerate(transfer.finish()):
            temperature, top_k, top_p = rows[row]
            scores = logits[row : row + 1] / (temperature or 1)
            expected = filtered(scores, top_k, top_p)[0] if row not in (1, 3, 4) else []
            assert (size, ids.tolist()) == (len(expected), expected)
            table = within(logits[row : row + 1] if is_raw else scores, [expected])
            assert logprob == pytest.approx(table[0, tokens[row]].item(), abs=1e-6)
    total = int(kept.sizes.sum())
    assert asked == [4, total, 2 * total]  # only the first step waits a second time


def filtered(scores, top_k, top_p):
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p:
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    return [row.isfinite().nonzero()[:, 0].tolist() for row in scores]


def random_set(rng, token, sizes=(0, 1, 2, 5, 30, 90), vocabulary=tiny.VOCAB):
    size = rng.choice(sizes)
    return [token, *rng.sample([other for other in range(vocabulary) if other != token], size - 1)] if size else []


@pytest.mark.parametrize("has_buffer", [False, True])
@pytest.mark.parametrize("sizes", [(0, 1, 2, 5, 90), (1,), (0,)], ids=str)
def test_the_head_in_many_blocks_and_padded_tiles(monkeypatch, cpu_kernels, sizes, has_buffer):
    monkeypatch.setattr(sampling_sets, "BLOCK", 8)
    monkeypatch.setattr("megatron_rl.models.set_logprobs.BLOCK", 8)
    monkeypatch.setattr(backend.cpu, "TILE_LOGITS", 16 * 14)
    monkeypatch.setattr(backend.cpu, "TILE_MULTIPLE", 4)
    torch.manual_seed(0)
    inputs = hidden, weight = torch.randn(37, 16, requires_grad=True), torch.randn(128, 16, requires_grad=True)
    targets, probe, rng = torch.randint(100, (37,)), torch.randn(2, 37), random.Random(0)
    sets = [random_set(rng, token, sizes) for token in targets.tolist()]
    if has_buffer:
        weight.main_grad = torch.zeros_like(weight)
    actual = logprobs_within_sets(SamplingSets(SamplingMask.of(sets)), *inputs, targets, 100, 0.6, None, True)
    table = within(hidden.double() @ weight[:100].double().T / 0.6, sets)
    expected = torch.stack([table[range(37), targets], -(table.exp() * table).sum(dim=1)]).float()
    torch.testing.assert_close(actual, expected)
    (actual * probe).sum().backward()
    total = weight.main_grad.add_(weight.grad) if has_buffer else weight.grad
    wanted = torch.autograd.grad((expected * probe).sum(), inputs)
    torch.testing.assert_close((hidden.grad, total), wanted, rtol=1e-5, atol=5e-5)


def test_bfloat16_adds_its_gradient_to_a_float32_buffer_as_on_a_gpu(float32_sums):
    torch.manual_seed(0)
    with torch.device(float32_sums):
        inputs = hidden, weight = [torch.randn(rows, 16).bfloat16().requires_grad_() for rows in (9, 128)]
        targets = torch.randint(100, (9,))
    rng, exact = random.Random(0), [each.detach().double().requires_grad_() for each in inputs]
    sets = [random_set(rng, token) for token in targets.tolist()]
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    actual = logprobs_within_sets(SamplingSets(SamplingMask.of(sets)), *inputs, targets, 100, 0.7)
    expected = within(exact[0] @ exact[1][:100].T / 0.7, sets)[range(9), targets]
    torch.testing.assert_close(actual, expected.float())
    (actual.sum() + expected.sum()).backward()
    for gradient, each in zip((hidden.grad, weight.main_grad), exact, strict=True):
        assert (gradient - each.grad).norm() <= 2**-7 * each.grad.norm()


def test_the_head_multiplies_only_the_sets_rows_and_builds_no_tokens_by_vocabulary_tensor(monkeypatch):
    hidden, weight = torch.randn(4000, 8, requires_grad=True), torch.randn(30000, 8, requires_grad=True)
    logits, matmul = [], backend.cpu.matmul
    monkeypatch.setattr(backend.cpu, "matmul", lambda *both: logits.append((result := matmul(*both)).numel()) or result)
    few = SamplingSets(SamplingMask.of([[0, 1 + row % 50 * 500] if row % 2 else [0] for row in range(4000)]))
    logprobs_within_sets(few, hidden, weight, torch.zeros(4000, dtype=torch.long), 30000, 1.0)
    assert logits == [2000 * 26]
    every_id = SamplingSets(SamplingMask.of([[0, *range(1 + row % 1000, 30000, 1000)] for row in range(1000)] * 4))
    with LargestTensor() as largest:
        logprobs_within_sets(every_id, hidden, weight, torch.zeros(4000, dtype=torch.long), 30000, 1.0).sum().backward()
    assert largest.elements <= 4000 * 30000 / 25


def test_auxiliary_models_ignore_the_sets_and_a_continued_run_does_not():
    assert not LogProbHead(max_length=9, vocab_size=9, temperature=0.5).plain().within_sets
    assert changes_the_rollouts("rl_keep_sampling_mask") and not changes_the_rollouts("rl_keep_rollouts")


@pytest.mark.parametrize("seed", range(10))
def test_sets_come_back_from_a_tree_of_calls_and_from_its_files(seed):
    rng, calls, written = random.Random(seed), [], []
    for call in random_calls(rng):
        sets = [random_set(rng, token, (1, 3), 70000) for token in call.response_tokens]
        calls.append(Call(**vars(call) | {"sampling_mask": SamplingMask.of(sets)}))
        written.append(vars(call) | {"sampling_mask": sets})
    group = Group(0, [rollout_of(calls)])
    assert decode_group(encode_group(group)) == group
    assert calls_of(decode_line(json.loads(encode_lines(group, 2)))) == calls
    assert calls_of(decode_line({"group": 0, "reward": None, "calls": written})) == calls


def test_a_rollout_without_sets_is_stored_without_the_field():
    group = Group(0, [Rollout([1], [2]), rollout_of([Call([1], [2]), Call([3], [4])])])
    assert "sampling_mask" not in encode_group(group) + encode_lines(group, 2)


def packed(sizes="AgE=", ids="AwUE", dtype="|u1"):
    return {
        "sizes": {"dtype": dtype, "shape": [2], "base64": sizes},
        "ids": {"dtype": "|u1", "shape": [3], "base64": ids},
    }


LINE = {"group": 0, "prompt_tokens": [1, 2], "response_tokens": [3, 4], "reward": 1}


def test_both_forms_hold_the_same_sets():
    assert as_lists(decode_line(LINE | {"sampling_mask": packed()}).sampling_mask) == [[3, 5], [4]]
    assert as_lists(decode_line(LINE | {"sampling_mask": [[3, 5], None]}).sampling_mask) == [[3, 5], []]


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        ([[3]], "1 sets for 2 response tokens"),
        ([[3], [5, 3]], r"sampling_mask\[1\] lacks token 4"),
        ([[3], [4, 50]], "token 50, outside the vocabulary"),
        ([[3], [4, -1]], "a list of token ids for each"),
        ([[3], [4, 2**31]], "a list of token ids for each"),
        ([[3], [4.0]], "a list of token ids for each"),
        ([3, 4], "a list of token ids for each"),
        (packed(dtype="<f4"), "as a run records it"),
        (packed(sizes="AgI="), "add up to 4, and it has 3"),
        (packed(sizes="BP8=", dtype="|i1"), "from 0 to"),
        (packed(ids="AwU="), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistaken_mask_is_refused(tmp_path, mask, words):
    path = write_lines(tmp_path / "f", [LINE, LINE | {"sampling_mask": mask}])
    with pytest.raises(UserError, match=f"line 2: .*{words}"):
        list(RolloutReader(50, 6, keeps_sampling_mask=True).rollouts(path))


def forked_with_sets():
    """Some tokens have no set, and nor has any of one rollout. Another's sets lie on one tensor-parallel rank."""
    rng, rollouts = random.Random(0), forked_rollouts()
    for number, rollout in enumerate(rollouts):
        for call in rollout["calls"]:
            sets = [random_set(rng, token) if number else [] for token in call["response_tokens"]]
            if number == 3:
                sets = [[token, 5] for token in call["response_tokens"]]
            call["sampling_mask"] = sets
    return rollouts


@pytest.fixture(scope="module")
def truth(model, other_model):
    """(The loss, the gradient) of GSPO against the generator, with a KL term and true entropy."""
    policy, frozen, rollouts, losses = oracle.load(model), oracle.load(other_model), forked_with_sets(), []
    for rollout, advantage in zip(rollouts, oracle.advantages(rollouts), strict=True):
        parts = []
        for call in rollout["calls"]:
            theirs, sampled = logprobs_within(frozen, call, 0.7)[0].detach(), torch.tensor(call["logprobs"])
            counts = torch.tensor(call.get("loss_mask") or [1] * len(sampled)).bool()
            parts.append(torch.stack([*logprobs_within(policy, call, 0.7), theirs, sampled])[:, counts])
        now, entropy, theirs, sampled = torch.cat(parts, dim=1)
        ratio = (now - sampled).mean().exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.7, 1.3) * advantage)
        losses.append((0.3 * ((theirs - now).exp() - (theirs - now) - 1) - gain - 0.5 * entropy).mean())
    (loss := torch.stack(losses).mean()).backward()
    return loss.item(), {name: parameter.grad for name, parameter in policy.named_parameters()}


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, "--seq-length 1024"), (4, f"{SP} {CP2} {SMALL_BINS} --make-vocab-size-divisible-by 8")],
    ids=["one bin", "TP2 CP2 pieces"],
)
def test_a_replays_gradient_equals_autograds(out, tmp_path, model, other_model, truth, ranks, layout):
    files = tiny.record(tmp_path / "files", forked_with_sets())
    flags = "--hf-model", model, "--rl-reference-model", other_model, "--rl-replay-rollouts", files, KEEP
    terms = "--rl-policy-loss gspo --rl-default-temperature 0.7 --rl-entropy true --grpo-entropy-term-weight 0.5"
    run = train(out, *flags, STEP, terms, layout, ranks=ranks)
    print(f"worst relative error {oracle.assert_same_tensors(gradients(run, model, 1), truth[1]):.1e}")
    assert run.steps[0]["lm loss"] == pytest.approx(truth[0], rel=1e-4)
    assert "have no sampling_mask" in run.err
    for line, given in zip(run.rollouts(1)[1:], forked_with_sets()[1:], strict=True):
        recorded = [as_lists(call.sampling_mask) for call in calls_of(decode_line(line))]
        assert recorded == [call["sampling_mask"] for call in given["calls"]]


def test_a_replay_without_the_flag_warns_and_drops_the_sets(out, tmp_path, model):
    files = tiny.record(tmp_path / "files", forked_with_sets())
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", files, "--train-iters 1 --lr 0.1 --grpo-kl-beta 0")
    assert "is unused, though its logprobs are within those sets" in run.err
    assert not any("sampling_mask" in line for line in run.rollouts(1))


AGENT = """
import asyncio
from megatron_rl.envs import DatasetAgent

class Forking(DatasetAgent):
    async def episode(self, episode):
        await episode.generate(max_new_tokens=3)
        episode.append("1+1")
        await episode.generate(max_new_tokens=2)
        # These two together exceed the budget, so one is cut.
        await asyncio.gather(episode.complete([5, 6, 7]), episode.complete(episode.prompt.tokens[:4]))
"""
LIVE = (
    "--grpo-prompts-per-step 2 --grpo-group-size 4 --rl-max-new-tokens 10 --lr 0.01 --rl-prompts-per-eval 2 "
    f"--rl-reward-workers 1 --rl-default-temperature 0.8 {KEEP}"
)


@pytest.fixture(scope="module")
def forking_env(tmp_path_factory):
    env = tiny.make_coin_environment(tmp_path_factory.mktemp("forking"))
    (env.parent / "agent.py").write_text(AGENT)
    env.write_text(env.read_text().replace("DatasetAgent", "agent.py:Forking"))
    return env


def assert_sampled_within_sets(run, model, top_k, top_p):
    """The first step's rollouts come from the starting weights."""
    policy, sizes = oracle.load(model).requires_grad_(False), []
    for call in (call for line in run.rollouts(1) for call in calls_of(decode_line(line))):
        given = vars(call) | {"sampling_mask": as_lists(call.sampling_mask)}
        assert given["sampling_mask"] == filtered(oracle.logits(policy, given) / 0.8, top_k, top_p)
        assert call.logprobs == pytest.approx(logprobs_within(policy, given, 0.8)[0].tolist(), abs=1e-4)
        sizes += call.sampling_mask.sizes.tolist()
    assert run.steps[0]["rl/sampling_set_mean"] == pytest.approx(np.mean(sizes))
    assert run.steps[0]["rl/logprob_mismatch_max"] < 1e-4 and run.steps[0]["grad_norm"] > 0
    held_out = [line for path in (run.folder / "eval").iterdir() for line in read_lines(path)]
    assert held_out and not any("sampling_mask" in line for line in held_out)


def test_episodes_that_fork_under_top_p_continue_inside_a_rollout_batch(tmp_path, model, forking_env):
    flags = "--hf-model", model, "--langrl-env-config", forking_env, LIVE, "--rl-default-top-p 0.9 --train-iters 3"
    flags += ("--global-batch-size 4 --grpo-iterations 1 --rl-durable-rollout-bank",)
    whole = train(tmp_path / "whole", *flags)
    assert_sampled_within_sets(whole, model, 0, 0.9)
    assert any(line["forks"] for line in whole.rollouts(1))
    assert "continues from step 1" in train(tmp_path / "cut", *flags, before=at("update", 1, terminate)).out
    assert_bit_equal(train(tmp_path / "cut", *flags), whole)


def test_a_lag_with_overlapped_steps_and_evaluations_between_under_top_k(out, model, coin_env):
    lag = "--rl-partial-rollouts --rl-generation-lag 1 --rl-ratio-against generator --inference-max-requests 5"
    steps = "--train-iters 3 --grpo-iterations 1 --eval-interval 1 --rl-eval-samples 2 --lr 1e-12 --rl-lora-rank 2"
    engine = "--inference-dynamic-batching-async-sched-mode async --rl-default-top-k 7"
    run = train(out, "--hf-model", model, "--langrl-env-config", coin_env, LIVE, lag, steps, engine)
    assert_sampled_within_sets(run, model, 7, 0)
    assert any(line["rl/staleness_max"] for line in run.steps)
    assert all(line["rl/logprob_mismatch_max"] < 1e-4 for line in run.steps)
    policy = oracle.load(model)  # it has all but stood still
    for line in read_lines(out / "eval" / "iter_0000001.jsonl"):
        assert line["logprobs"] == pytest.approx(oracle.logprobs(policy, line, 0.8).tolist(), abs=1e-4)


@pytest.fixture
def through(out, model, env):
    def through(server, **options):
        flags = f"--rl-generator vllm --rl-vllm-timeout 30 --rl-vllm-url {server.url} --train-iters 1"
        sampling = "--rl-default-top-k 9 --rl-default-top-p 0.8 --rl-ratio-against generator --seq-length 128"
        return train(out, "--hf-model", model, "--langrl-env-config", env, LIVE, flags, sampling, **options)

    return through


def test_vllm_returns_the_sets_under_both_filters_and_evaluates_greedily(serve, through, model):
    server = serve()
    server.returns_masks = True
    run = through(server)
    assert_sampled_within_sets(run, model, 9, 0.8)
    assert "checked 1 of 1" in run.out and "warning" not in run.err
    for line in read_lines(run.folder / "eval" / "iter_0000000.jsonl"):
        assert line["response_tokens"] == oracle.logits(oracle.load(model), line).argmax(dim=1).tolist()


@pytest.mark.parametrize(
    ("returns_masks", "words"), [(False, "start it with --return-sampling-mask"), (True, "start a later vLLM")]
)
def test_a_server_that_gives_no_sets_is_refused(serve, through, returns_masks, words):
    server = serve()
    server.returns_masks, server.streams_masks = returns_masks, False
    assert_refused(through(server, check=False), words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"--rl-reference-url {NOWHERE}", ["whole vocabulary", "--rl-reference-url"]),
        (GENERATES, ["only under top-k", "--rl-default-top-k"]),
    ],
)
def test_what_vllm_cannot_do_is_refused(out, model, env, flags, words):
    common = "--train-iters 1 --rl-default-top-p 0.9 --rl-dry-run 1"
    refused(out, "--hf-model", model, "--langrl-env-config", env, LIVE, common, flags, words=words)


def test_the_flag_warns_where_nothing_is_cut_off(out, model, env):
    run = train(out, "--hf-model", model, "--langrl-env-config", env, LIVE, "--train-iters 1 --rl-dry-run 1")
    assert f"{KEEP} has no effect without --rl-default-top-k or --rl-default-top-p" in run.err
