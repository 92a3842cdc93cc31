"""Routes in rollout files: a replay trains on them, and refuses those that do not fit."""

import base64
import json
import random

import numpy as np
import pytest
import torch

from megatron_rl.errors import UserError
from megatron_rl.rollout import Group, Rollout
from megatron_rl.rollout_json import encode_lines
from megatron_rl.rollouts.replay import RolloutReader
from megatron_rl.rollouts.routes import RouteReader
from megatron_rl.storage.files import FORMAT
from tests import oracle, tiny
from tests.launcher import command, read_lines, train, write_lines
from tests.made_up_runs import report
from tests.test_endpoint import environment
from tests.test_experts import by_expert
from tests.test_forks import forked_rollouts
from tests.test_layouts import CP2, EP2, INVERTIBLE_ADAM, PP2, REPLAY, gradients
from tests.test_mistakes import refused

STEP = f"--train-iters 1 --grpo-iterations 1 --grpo-kl-beta 0 --seq-length 64 {INVERTIBLE_ADAM}"


def packed(routes, dtype="<i4"):
    array = np.array(routes, dtype)
    return {"dtype": dtype, "shape": array.shape, "base64": base64.b64encode(array.tobytes()).decode()}


def drawn_routes(call, seed):
    """For `moe_model`, whatever its routers would choose. Equal contexts get equal experts under one seed."""
    tokens = call["prompt_tokens"] + call["response_tokens"]
    generators = (random.Random(str((seed, tokens[:length]))) for length in range(1, len(tokens)))
    return [[rng.sample(range(4), 2) for _ in range(3)] for rng in generators]


def routed_rollouts():
    """Forked and plain ones. Within a group, some agree on the prompt's experts and some do not."""
    rollouts = forked_rollouts()[:8]
    rollouts += [each | {"group": 2} for each in tiny.awkward_rollouts()[:3]]
    for number, rollout in enumerate(rollouts):
        for call in rollout.get("calls", [rollout]):
            call["routes"] = drawn_routes(call, number // 2)
    return [*rollouts, {"group": 2, "prompt_tokens": [5], "response_tokens": [6], "loss_mask": [0], "reward": 0}]


def true_gradient(folder, rollouts, forces):
    """Of transformers, with each call as a sequence of its own. If it `forces`, the routers take the call's routes."""
    model, terms = oracle.load(folder), []

    def force(layer, output):
        chosen = torch.tensor([*call["routes"], call["routes"][0]])[:, layer]  # nothing reads the last token's output
        return output[0], output[0].gather(1, chosen).softmax(-1), chosen

    for layer, block in enumerate(model.model.layers[1:] if forces else ()):
        block.mlp.gate.register_forward_hook(lambda _, __, output, layer=layer: force(layer, output))
    for rollout, advantage in zip(rollouts, oracle.advantages(rollouts), strict=True):
        for call in rollout.get("calls", [rollout]):
            counts = torch.tensor(call.get("loss_mask") or [1] * len(call["response_tokens"])).bool()
            if counts.any():
                terms.append(-advantage * oracle.logprobs(model, call)[counts])
    torch.cat(terms).mean().backward()
    return by_expert(model)


def test_a_replay_trains_on_the_files_experts_and_records_them_again(out, tmp_path, moe_model):
    rollouts, flags = routed_rollouts(), ("--hf-model", moe_model, STEP, REPLAY, "--rl-replay-rollouts")
    expected, free = (true_gradient(moe_model, rollouts, forces) for forces in (True, False))
    assert all((expected[name] - free[name]).norm() > 0.01 * free[name].norm() for name in free)
    for call in (rollouts[0]["calls"][1], *rollouts[1]["calls"], rollouts[8]):
        call["routes"] = packed(call["routes"])
    run = train(out, *flags, tiny.record(tmp_path / "files", rollouts))
    oracle.assert_same_tensors(gradients(run, moe_model, 1), expected)
    assert "routes" not in run.err
    again = train(tmp_path / "again", *flags, out, PP2, CP2, "--seq-length 128", ranks=4)
    oracle.assert_same_tensors(gradients(again, moe_model, 1), expected)


def test_without_the_flag_routes_are_unused_and_one_warning_says_so(out, tmp_path, moe_model):
    """Only the second file has any, and the rank that checks it does not speak."""
    files = tiny.record(tmp_path / "files", tiny.awkward_rollouts()[:12], routed_rollouts())
    flags = "--hf-model", moe_model, STEP, "--train-iters 2 --rl-replay-rollouts", files
    run = train(out, *flags, ranks=2)
    (warning,) = (line for line in run.err.splitlines() if "routes" in line)
    assert "iter_0000002.jsonl" in warning and "unused" in warning and REPLAY in warning
    expected = true_gradient(out / "hf" / "iter_0000001", routed_rollouts(), forces=False)
    oracle.assert_same_tensors(gradients(run, moe_model, 2), expected)
    assert not any("routes" in line for line in run.rollouts(2))
    refused(tmp_path / "flagged", *flags, REPLAY, words=["iter_0000001.jsonl line 1", "no routes", REPLAY])


def test_a_replay_gives_the_recorded_runs_gradients(out, tmp_path, moe_model):
    """In the second pass the routers have moved, so only the recorded experts give the same gradient."""
    passes = "--hf-model", moe_model, STEP, "--train-iters 2 --grpo-iterations 2 --seq-length 96"
    live = *passes, REPLAY, "--grpo-prompts-per-step 2 --grpo-group-size 3 --rl-reward-workers 1 --langrl-env-config"
    env = environment(tmp_path, "Python")
    run = train(out, *live, env, "--rl-prompts-per-eval 1")
    collected = train(tmp_path / "collected", *live, env, "--rl-rollout-only --eval-iters 0")
    assert all(line["forks"] and line["routes"]["dtype"] == "|u1" for line in run.rollouts(1))
    assert [line["routes"] for line in collected.rollouts(1)] == [line["routes"] for line in run.rollouts(1)]
    assert not any("routes" in line for line in read_lines(out / "eval" / "iter_0000000.jsonl"))
    assert run.rollouts(1)[0]["routes"]["base64"][:40] not in report(tmp_path / "page.html", out).read_text()

    replay = train(tmp_path / "replay", *passes, REPLAY, EP2, "--rl-replay-rollouts", collected.folder, ranks=2)
    for step in (1, 2):
        oracle.assert_same_tensors(gradients(replay, moe_model, step), gradients(run, moe_model, step))
    free = train(tmp_path / "free", *passes, "--rl-replay-rollouts", out)
    assert free.steps[1]["grad_norm"] != pytest.approx(run.steps[1]["grad_norm"], rel=1e-3)


@pytest.mark.parametrize(("experts", "width"), [(256, 1), (512, 2)])
def test_routes_are_stored_in_the_narrowest_type(tmp_path, experts, width):
    routes = np.arange(99 * 40 * 8, dtype=np.int16).reshape(99, 40, 8) % experts
    text = encode_lines(Group(0, [Rollout([1] * 50, [2] * 50, routes=routes)]), FORMAT)
    assert len(json.loads(text)["routes"]["base64"]) == routes.size * width * 4 / 3
    (tmp_path / "f").write_text(text)
    ((_, rollout),) = RolloutReader(9, 100, routes=RouteReader(40, 8, experts)).rollouts(tmp_path / "f")
    assert np.array_equal(rollout.routes, routes)


ROW = [[0, 1], [2, 3]]
CALL = {"prompt_tokens": [1, 2], "response_tokens": [3, 4], "routes": [ROW] * 3}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (CALL | {"routes": None}, f"it has no routes, which {REPLAY} needs"),
        (CALL | {"routes": [ROW] * 4}, "4 rows for 4 tokens"),
        (CALL | {"routes": [ROW[:1]] * 3}, "1 expert layers and top-2, and the model has 2 and top-2"),
        (CALL | {"routes": [[[0], [1]]] * 3}, "2 expert layers and top-1"),
        (CALL | {"routes": [ROW, ROW, [[0, 1], [2]]]}, "differ in length"),
        (CALL | {"routes": [ROW, ROW, [[0, 1], [2, 0.5]]]}, "whole numbers"),
        (CALL | {"routes": ROW}, "whole numbers in lists of"),
        (CALL | {"routes": "AAEC"}, "or {dtype, shape, base64}"),
        (CALL | {"routes": [ROW, ROW, [[0, 1], [2, 4]]]}, "[2][1] has expert 4; the model's are 0 to 3"),
        (CALL | {"routes": packed([ROW, [[256, 1], [2, 3]], ROW])}, "[1][0] has expert 256"),
        (CALL | {"routes": [ROW, ROW, [[0, -1], [2, 3]]]}, "has expert -1"),
        (CALL | {"routes": [ROW, ROW, [[0, 1], [3, 3]]]}, "[2][1] is [3, 3]; a token's experts in a layer must differ"),
        (CALL | {"routes": [[[0, 0]] * 2] * 3, "forks": [[0, 0]]}, "[0][0] is [0, 0]"),
        (CALL | {"routes": packed([ROW] * 3) | {"base64": "AAAA"}}, "base64 is damaged, or is not the 48 bytes"),
        (CALL | {"routes": packed([ROW] * 3, "uint8") | {"base64": "AAECAwAB?AgMAAQID"}}, "base64 is damaged"),
        (CALL | {"routes": packed([ROW] * 3, "<f4")}, "dtype is '<f4'; it must be an integer type"),
        (CALL | {"routes": packed([ROW] * 3) | {"shape": [-1, 2, 2]}}, "shape is [-1, 2, 2]"),
        (CALL | {"routes": {"base64": "AAAA"}}, "dtype is missing"),
        ({"calls": [CALL, CALL | {"routes": None}]}, "call 2: it has no routes"),
        ({"calls": [CALL, CALL | {"routes": [ROW] * 2}]}, "call 2: routes: they have 2 rows for 4 tokens"),
        ({"calls": [CALL], "routes": [ROW] * 3}, "both calls and routes"),
    ],
)
def test_bad_routes_are_named(tmp_path, fields, words):
    path = write_lines(tmp_path / "f", [{"group": 0, "reward": 1} | each for each in (CALL, fields)])
    with pytest.raises(UserError) as error:
        list(RolloutReader(9, 9, routes=RouteReader(2, 2, 4)).rollouts(path))
    assert str(error.value).startswith(f"{path} line 2: ") and words in str(error.value)


def test_score_gives_rewards_a_column_named_routes_but_no_experts(out, tmp_path):
    (tmp_path / "r.py").write_text(
        "def sees(completions, **columns):\n    return [float('routes' in str(columns))] * len(completions)\n"
    )
    entry = {"agent_type": "DatasetAgent", "agent_args": {"dataset": "unopened.jsonl", "rewards": "r.py:sees"}}
    (tmp_path / "env.yaml").write_text(json.dumps([entry]))
    rows = [{"completion": "a"} | each for each in (CALL, {"calls": [CALL]}, {"routes": ["A1", "M25"]})]
    run = command(out, "score", tmp_path / "env.yaml", write_lines(tmp_path / "rows.jsonl", rows))
    assert [json.loads(line)["reward"] for line in run.out.splitlines()] == [0, 0, 1]
