"""Rollouts of several calls: their tree, its place in bins, and its gradient against transformers run call by call."""

import json
import math
import random

import numpy as np
import pytest
import torch

from megatron_rl.algorithms import GRPO
from megatron_rl.algorithms.advantages import Baseline
from megatron_rl.calls import Call, RolloutBuilder, calls_of, leaves, raw_tokens, rollout_of
from megatron_rl.errors import UserError
from megatron_rl.packing.bins import Sharding, build_bin
from megatron_rl.packing.pieces import pieces_of
from megatron_rl.packing.plan import Packer
from megatron_rl.packing.shapes import SHAPE, Shape
from megatron_rl.packing.stems import MARK, marks_of, note_stems
from megatron_rl.rollout import Group, Rollout
from megatron_rl.rollout_json import decode_group, decode_line, encode_group, encode_lines
from tests import oracle, tiny
from tests.launcher import train
from tests.test_attention import GROUPS, HEAD_DIM, HEADS, KERNELS, by_blocks, by_spans, dense
from tests.test_hybrid import make_hybrid
from tests.test_layouts import CP2, INVERTIBLE_ADAM, PP2, SP, assert_same_record, exported, gradients


def random_calls(rng, vocabulary=4):
    """Each goes on from any point of an earlier one. With so few tokens, many also begin alike by chance."""
    sequences, calls = [[]], []
    for _ in range(rng.randint(1, 7)):
        earlier = rng.choice(sequences)
        prompt = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        prompt = prompt + [rng.randrange(vocabulary) for _ in range(rng.randint(not prompt, 4))]
        response = [rng.randrange(vocabulary) for _ in range(rng.randint(1, 5))]
        calls.append(
            Call(prompt, response, [-rng.random() for _ in response], [int(rng.random() < 0.8) for _ in response])
        )
        sequences.append(prompt + response)
    return calls


def contexts_with_a_loss(calls):
    return [
        (*call.prompt_tokens, *call.response_tokens[: place + 1])
        for call in calls
        for place, counts in enumerate(call.loss_mask)
        if counts
    ]


def contexts_of_rows(bin):
    layout, contexts = bin.layout, []
    for segment, parent in zip(layout.segments, layout.parents, strict=True):
        before = () if parent is None else contexts[layout.segments[parent][-1]]
        contexts += [(*before, *bin.tokens[segment.start : row + 1].tolist()) for row in segment]
    return contexts


@pytest.mark.parametrize("seed", range(100))
def test_calls_come_back_from_their_tree_and_from_its_files(seed):
    calls = random_calls(random.Random(seed))
    rollout = rollout_of(calls)
    assert calls_of(rollout) == calls
    assert raw_tokens(rollout) == sum(len(call.prompt_tokens + call.response_tokens) for call in calls)
    assert decode_group(encode_group(Group(0, [rollout]))).rollouts == [rollout]
    assert calls_of(decode_line(json.loads(encode_lines(Group(0, [rollout]), 2)))) == calls
    assert calls_of(decode_line({"group": 0, "reward": None, "calls": list(map(vars, calls))})) == calls


@pytest.mark.parametrize("seed", range(100))
def test_a_bin_reads_each_context_once_and_predicts_each_loss_token_once(seed):
    rng = random.Random(seed)
    everyones = [random_calls(rng) for _ in range(3)]
    rollouts = list(map(rollout_of, everyones))
    expected = [context for calls in everyones for context in contexts_with_a_loss(calls)]
    bin = build_bin([rollouts], Sharding())
    contexts = contexts_of_rows(bin)[: bin.layout.tokens]
    assert sorted(contexts) == sorted({each[:length] for each in expected for length in range(1, len(each))})
    assert bin.positions.tolist()[: len(contexts)] == [len(each) - 1 for each in contexts]
    assert [
        (*contexts[row], token) for row, token in zip(bin.target_rows, bin.targets.tolist(), strict=True)
    ] == expected

    room, found = rng.choice([0, 12]), {}
    for piece in pieces_of(rollouts[0], room):
        bin = build_bin([[piece]], Sharding())
        assert bin.layout.tokens <= piece.rows and (piece.rows <= room or len(piece.branches) <= 1)
        places, contexts = bin.computed(torch.arange(len(bin.owners))).tolist(), contexts_of_rows(bin)
        assert len(places) == piece.loss_tokens and not found.keys() & places
        for place, row, token in zip(places, bin.target_rows, bin.targets.tolist(), strict=True):
            found[place] = (*contexts[row], token)
    assert [found[place] for place in sorted(found)] == contexts_with_a_loss(everyones[0])


@pytest.mark.parametrize("kernel", [*KERNELS, None, "spans"], ids=["fused", "tiled", "chosen", "spans"])
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_deep_trees_attend_like_separate_sequences(kernel, shards, seed):
    rng = random.Random(seed)
    tree = [rollout_of(random_calls(rng, vocabulary=2)) for _ in range(4)]
    bins = [build_bin([tree], Sharding(shards, shard)) for shard in range(shards)]
    layout, rows = bins[0].layout, len(bins[0].layout.key_order)
    paths = []
    for segment, parent in zip(layout.segments, layout.parents, strict=True):
        paths.append([*([] if parent is None else paths[parent]), *segment])
    assert max(sum(end > segment.start for end in layout.ends[:n]) for n, segment in enumerate(layout.segments)) >= 3
    torch.manual_seed(seed)
    inputs = q, k, v = [torch.randn(rows, heads, HEAD_DIM, requires_grad=True) for heads in (HEADS, GROUPS, GROUPS)]
    expected = torch.cat([dense(q[own], k[path], v[path]) for own, path in zip(layout.segments, paths, strict=True)])

    order = layout.key_order.argsort()
    outputs = [
        by_spans(q[own], k[order], v[order], bin.layout.spans)
        if kernel == "spans"
        else by_blocks(q[own], k, v, bin, kernel)
        for bin, own in zip(bins, order.chunk(shards), strict=True)
    ]
    actual, probe = torch.cat(outputs)[layout.key_order], torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, probe) for each in (actual, expected)))


def test_a_token_keeps_the_experts_that_it_was_first_read_with():
    builder = RolloutBuilder(Rollout([], []))
    calls = [Call([1, 2], [3, 4]), Call([1, 5], [6]), Call([1, 2, 3, 4, 7], [8, 9])]
    for number, call in enumerate(calls, 1):
        read = (call.prompt_tokens + call.response_tokens)[:-1]
        builder.add(call, np.array([[[10 * number + token]] for token in read], np.int16))
    rollout = builder.finish()
    bin = build_bin([[rollout]], Sharding(), (1, 1))
    assert sorted(bin.routes.flatten().tolist()) == [11, 12, 13, 25, 34, 37, 38] and leaves(rollout) == 2


def test_equal_tokens_are_shared_only_while_their_experts_agree():
    routes = [[[0, 1]], [[2, 3]], [[0, 1]]], [[[1, 0]], [[2, 1]], [[0, 1]]]
    tree = [Rollout([5, 6, 7], [2], routes=np.array(own, np.int16)) for own in routes]
    assert build_bin([tree], Sharding(), (1, 2)).tokens.tolist() == [5, 6, 7, 6, 7]


def test_groups_with_a_common_system_prompt_need_fewer_bins():
    prompts = [np.array([*[group % 2] * 600, *[10 + group] * 20], np.uint64) for group in range(12)]
    shapes = np.array([Shape(group, member, 0, 620, 21, 20, True) for group in range(12) for member in range(2)], SHAPE)
    assert Packer(1024, 50).place(shapes).bins_each == 12
    marks = [(group, 0, *mark) for group, prompt in enumerate(prompts) for mark in marks_of(prompt)]
    note_stems(shapes, np.array(marks, MARK))
    bins = Packer(1024, 50).place(shapes).bins_of(0)
    assert len(bins) == 4 and sum(len(tree) for bin in bins for tree in bin) == 24
    for bin in bins:
        tree = [Rollout(prompts[each.group].tolist(), [each.member] * 21) for tree in bin for each in tree]
        assert build_bin([tree], Sharding()).layout.tokens == 600 + 60 * len(bin) <= 1024


CALL = {"prompt_tokens": [4, 5], "response_tokens": [6, 2]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"calls": []}, "one or more"),
        ({"calls": [CALL, 7]}, "one or more"),
        ({"calls": [CALL], **CALL}, "both calls and prompt_tokens"),
        ({"calls": [CALL, {"prompt_tokens": [4]}]}, "call 2: response_tokens is missing"),
        ({"calls": [CALL | {"prompt_tokens": []}]}, "call 1: prompt_tokens"),
        ({"calls": [CALL | {"loss_mask": [1]}]}, "call 1: loss_mask has 1 entries"),
        ({"calls": [CALL, CALL | {"logprobs": [-1, -2]}]}, "only some of its calls"),
        ({"calls": [CALL] * 10_001}, "may have 10,000"),
        ({"calls": [CALL, CALL], "turn_rewards": [1]}, "1 entries for 2 calls"),
        (CALL | {"forks": [[1, 3]]}, "earlier place"),
        (CALL | {"forks": [[2, 0]]}, "lie in the response"),
        (CALL | {"forks": [[1, -1]]}, "cannot carry a loss"),
        (CALL | {"call_spans": [[1, 2], [0, 1]]}, "call_spans must be in order"),
    ],
)
def test_a_mistaken_line_is_refused(fields, words):
    with pytest.raises(UserError, match=words):
        decode_line({"group": 0, "reward": 1} | fields)


def test_a_turn_is_credited_with_what_came_from_it_on():
    first = rollout_of([Call([1], [2, 3]), Call([1, 2, 3, 4], [5])])
    second = rollout_of([Call([1], [6])])
    first.reward, first.turn_rewards, second.reward = 4.0, [3.0, 0.0], 2.0
    algorithm = GRPO(turn_credit="to-go", baseline=Baseline(estimator="dr-grpo"), max_new_tokens=99)
    algorithm.prepare([Group(0, [first, second])], None)
    # From the first turn on they earn 4 and 2, and from the second 1 and 2.
    assert [each.token_notes["advantage"].tolist() for each in (first, second)] == [[1, 1, -0.5], [-1]]


def forked_rollouts(seed=0):
    """Three groups under one system prompt. No call has more than 64 tokens, and most rollouts do."""
    rng = random.Random(seed)

    def tokens(low, high):
        return [rng.randrange(4, tiny.VOCAB) for _ in range(rng.randint(low, high))]

    def call(prompt, response):
        return {
            "prompt_tokens": prompt,
            "response_tokens": response,
            "logprobs": [rng.uniform(-6, -4) for _ in response],
        }

    def dropped_reasoning(history):
        for _ in range(3):
            answer = [*tokens(1, 2), tiny.STOP]
            yield call(history, tokens(6, 9) + answer)
            history = history + answer + tokens(1, 2)

    def sub_agent(prompt):
        yield call(prompt, said := tokens(3, 6))
        yield call(tokens(20, 25), found := tokens(8, 12)) | {"loss_mask": [0] + [1] * (len(found) - 1)}
        yield call(prompt + said + found[-3:], tokens(1, 5))

    def compaction(prompt):
        yield call(prompt, said := tokens(8, 12))
        yield call(prompt + said + tokens(1, 3), summary := tokens(4, 6))
        yield call(system + summary, tokens(10, 14))

    def twice(prompt):
        yield call(prompt, [7, 8, 9, tiny.STOP])
        yield call(prompt, [7, 8, 10])

    system = tokens(33, 33)
    return [
        {"group": group, "calls": list(kind(prompt)), "reward": rng.choice([0, 1]) + rng.random() / 4}
        for group, prompt in enumerate(system + tokens(2, 4) for _ in range(3))
        for kind in (dropped_reasoning, sub_agent, compaction, twice)
    ]


def true_step(folder, reference, rollouts, is_gspo):
    """(The loss, the mean ratio, the gradient), with each call as a sequence of its own."""
    model, frozen, losses, ratios = oracle.load(folder), oracle.load(reference), [], []
    for rollout, advantage in zip(rollouts, oracle.advantages(rollouts), strict=True):
        now, theirs, sampled = [], [], []
        for call in rollout["calls"]:
            counts = torch.tensor(call.get("loss_mask") or [1] * len(call["response_tokens"])).bool()
            now.append(oracle.logprobs(model, call)[counts])
            theirs.append(oracle.logprobs(frozen, call)[counts].detach())
            sampled.append(torch.tensor(call["logprobs"])[counts])
        now, theirs, sampled = map(torch.cat, (now, theirs, sampled))
        ratio = (now - sampled).mean().exp().expand(len(now)) if is_gspo else (now - sampled).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.7, 1.3) * advantage)
        losses.append((0.3 * ((theirs - now).exp() - (theirs - now) - 1) - gain).mean())
        ratios.append(ratio.detach())
    (loss := torch.stack(losses).mean()).backward()
    gradient = {name: parameter.grad for name, parameter in model.named_parameters()}
    return loss.item(), torch.cat(ratios).mean().item(), gradient


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    return tiny.record(tmp_path_factory.mktemp("forked"), forked_rollouts())


@pytest.fixture(scope="module")
def truth(model, other_model):
    return {loss: true_step(model, other_model, forked_rollouts(), loss == "gspo") for loss in ("clip", "gspo")}


STEP = (
    "--train-iters 1 --grpo-iterations 1 --grpo-kl-beta 0.3 --rl-loss-aggregation sequence "
    f"--rl-ratio-against generator --grpo-clamp-eps-lower 0.3 --grpo-clamp-eps-upper 0.3 {INVERTIBLE_ADAM}"
)
SMALL_BINS = "--seq-length 64"  # which cut most rollouts into pieces
LAYOUTS = {
    "one bin": ("gspo", 1, "--seq-length 1024"),
    "each branch alone": ("clip", 1, "--no-rl-prefix-sharing"),
    "DP2": ("gspo", 2, SMALL_BINS),
    "CP2": ("clip", 2, f"{CP2} --seq-length 128"),
    "PP2": ("clip", 2, f"{PP2} {SMALL_BINS}"),
    "TP2 PP2 CP2": ("gspo", 8, f"{SP} {PP2} {CP2} {SMALL_BINS} --make-vocab-size-divisible-by 8"),
}


@pytest.mark.parametrize(("loss", "ranks", "layout"), LAYOUTS.values(), ids=LAYOUTS)
def test_gradients_equal_the_oracles_call_by_call(out, model, other_model, forked, truth, loss, ranks, layout):
    flags = "--hf-model", model, "--rl-reference-model", other_model, "--rl-replay-rollouts", forked
    run = train(out, *flags, STEP, layout, "--rl-policy-loss", loss, ranks=ranks)
    (line,), (value, ratio, gradient) = run.steps, truth[loss]
    print(f"worst relative error {oracle.assert_same_tensors(gradients(run, model, 1), gradient):.1e}")
    assert (line["lm loss"], line["rl/pi_over_pi_old"]) == pytest.approx((value, ratio), rel=1e-4)
    calls = [call for rollout in forked_rollouts() for call in rollout["calls"]]
    sequences = [call["prompt_tokens"] + call["response_tokens"] for call in calls]
    assert line["rl/raw_tokens"] == sum(map(len, sequences)) and line["rl/forks_mean"] == 1.25
    if line["rl/bins"] == 1 and "sharing" not in layout:
        assert line["rl/computed_tokens"] == len({tuple(each[:n]) for each in sequences for n in range(1, len(each))})


def test_a_hybrid_branches_from_its_recurrent_state(out, tmp_path, other_model, forked):
    hybrid = make_hybrid(tmp_path / "hybrid", "M*-")
    run = train(out, "--hf-model", hybrid, "--rl-reference-model", other_model, "--rl-replay-rollouts", forked, STEP)
    loss, _, expected = true_step(hybrid, other_model, forked_rollouts(), is_gspo=False)
    assert run.steps[0]["lm loss"] == pytest.approx(loss, rel=1e-4)
    norm = math.sqrt(sum(float(each.square().sum()) for each in expected.values()))
    assert run.steps[0]["grad_norm"] == pytest.approx(norm, rel=1e-4)


@pytest.mark.parametrize(
    "method",
    [
        "--rl-algorithm oreal --oreal-freeze-steps 0 --rl-reward-model-lr 0.01 --train-iters 2",
        "--rl-algorithm gspo --grpo-iterations 2 --global-batch-size 6 --train-iters 4 --rl-lora-rank 2",
    ],
)
def test_cutting_rollouts_into_pieces_changes_no_step(tmp_path, model, method):
    rollouts = [each | {"correct": bool(n % 2)} for n, each in enumerate(forked_rollouts())]
    files = tiny.record(tmp_path / "files", rollouts, rollouts)
    flags = "--hf-model", model, "--rl-replay-rollouts", files, "--grpo-prompts-per-step 3 --grpo-group-size 4"
    whole, cut = (
        train(tmp_path / name, *flags, "--lr 0.3 --adam-eps 1", method, layout, ranks=ranks)
        for name, layout, ranks in (("whole", "", 1), ("cut", SMALL_BINS, 2))
    )
    assert_same_record(cut, whole)
    last = len(whole.steps)
    oracle.assert_same_tensors(exported(cut, last), exported(whole, last))
