"""Rewards in real worker processes: arguments, sums, routes, and what hangs or dies."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_rl.rewards.rubric import Rubric
from megatron_rl.rewards.scorer import Scorer, failure_report
from megatron_rl.rollout import Prompt, Rollout
from tests.launcher import wait_until

REWARDS = """
import asyncio, json, os, pathlib, signal, subprocess, time
import numpy as np
from megatron_rl.rewards.verdict import Verdict
HERE = pathlib.Path(__file__).parent

def spy(**arguments):
    (HERE / "seen.json").write_text(json.dumps(arguments))
    print("a line on standard output")
    return [0, 0]
def given(completions, scores):
    return np.array(scores) if scores == [2, 3] else scores
async def later(completions, Answer):
    await asyncio.sleep(0)
    return [Answer[0] / 8, None]
def partial(completions):
    return [Verdict(0.5, False), Verdict(0, True)]
def odd(completions, result):
    return eval(result[0])
def pid(completions):
    return [os.getpid()] * len(completions)
def endless(completions):
    child = subprocess.Popen(["sleep", "600"])
    (HERE / "pids.tmp").write_text(f"{os.getpid()} {child.pid}")
    (HERE / "pids.tmp").rename(HERE / "pids")
    9 ** 9 ** 9 ** 9
def crash(completions):
    os.kill(os.getpid(), signal.SIGKILL)
def alarm(completions):
    signal.signal(signal.SIGALRM, print)
    return [1, 1]
def ranked(completions):
    with (HERE / "calls").open("a") as calls:
        calls.write(".")
    for text in completions:
        eval(text)
    return [sorted(completions).index(text) for text in completions]
def verls(solution_str):
    return eval(solution_str)
async def meets(completions, number):
    (HERE / f"arrived-{number[0]}").touch()
    while len(list(HERE.glob("arrived-*"))) < 8:
        await asyncio.sleep(0.01)
    return [1, 1]
async def awaited(completions):
    await asyncio.sleep(0.2)
    return [eval(text) for text in completions]
def gated(completions):
    while not (HERE / "gate").exists():
        time.sleep(0.01)
    return [1, 1]
"""


@pytest.fixture
def rubric(tmp_path):
    (tmp_path / "r.py").write_text(REWARDS)
    return lambda *entries, **options: Rubric.of(entries, tmp_path, **options)


def submit(scorer, rubric, texts=("x", "y"), content="q", source=None, reasons=("stop", "stop"), **columns):
    rollouts = [
        Rollout([1], [5, 2], finish_reason=why, response=text) for text, why in zip(texts, reasons, strict=True)
    ]
    return scorer.submit(rubric, Prompt("e", 0, content, [1], {"answer": 4, **columns}, "4", source), rollouts)


def scored(*arguments, **options):
    return submit(*arguments, **options).result()


def given(scores, name="given", **keys):
    return {"function": "r.py:given", "scores": scores, "name": name, **keys}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_rewards_get_trls_arguments(scorer, rubric, tmp_path):
    chat = [{"role": "user", "content": "q"}]
    shared = {"answer": [4, 4], "completion_ids": [[5, 2]] * 2, "finish_reasons": ["stop", "length"]}
    shared |= {"final_turns": ["x", "y"], "gold_answers": ["4", "4"]}
    for content, completions in (("q", ["x", "y"]), (chat, [[{"role": "assistant", "content": t}] for t in "xy"])):
        scored(scorer, rubric("r.py:spy"), content=content, reasons=("stop", "length"))
        seen = json.loads((tmp_path / "seen.json").read_text())
        assert seen == {"prompts": [content] * 2, "completions": completions, **shared}


def test_weighted_sum_over_the_scores_that_apply(scorer, rubric):
    first, second = scored(scorer, rubric(given([2, float("nan")]), "r.py:later", weights=[3, -2]))
    assert (first.reward, first.correct, first.rewards) == (5, True, {"given": 2, "later": 0.5})
    assert (second.reward, second.correct, second.failure) == (None, None, None)
    assert [r.reward for r in scored(scorer, rubric(given([2, 3], weight=0.5)))] == [1, 1.5]


def test_a_bonus_never_makes_a_wrong_answer_correct(scorer, rubric):
    def outcome(*entries):
        return [(r.reward, r.correct) for r in scored(scorer, rubric(*entries), texts=("\\boxed{5}", "4"))]

    assert outcome("format", "math") == [(1, False), (1, True)]
    assert outcome("format", given([0, 1])) == [(1, False), (1, True)]
    assert outcome(given([9, -9], "bonus"), given([0, 1], verifier=True)) == [(9, False), (-8, True)]
    assert outcome(given([9, -9], "bonus", verifier=False), given([0, 1])) == [(9, False), (-8, True)]
    assert outcome("format", given([None, None])) == [(1, None), (0, None)]
    assert outcome("r.py:partial") == [(0.5, False), (0, True)]
    assert outcome("format") == [(1, True), (0, False)]


def test_routes_choose_rewards_in_their_configured_order(scorer, rubric):
    entries = given([1, 0], "a", verifier=True), given([0, 1], "b", verifier=True), given([0.25, 0.25], "everywhere")
    routes = {"one": ["a"], "both": ["b", "a"]}

    def outcome(source, **more):
        rollouts = scored(scorer, rubric(*entries, routes=routes | more), source=source)
        return list(rollouts[0].rewards), [r.reward for r in rollouts], [r.correct for r in rollouts]

    assert outcome("one") == (["a", "everywhere"], [1.25, 0.25], [True, False])
    assert outcome("both") == (["b", "a", "everywhere"], [1.25, 1.25], [False, True])
    assert outcome("other") == outcome(None) == ([], [None, None], [None, None])
    assert outcome("other", **{"*": ["b"]})[0] == ["b", "everywhere"]


def test_a_future_comes_at_once_and_can_be_asked_again(scorer, rubric, tmp_path):
    future = submit(scorer, rubric("r.py:gated"))
    assert scored(scorer, rubric("r.py:alarm"))[0].reward == 1, "the other worker goes on, on its main thread"
    with pytest.raises(TimeoutError):
        future.result(timeout=0.05)
    (tmp_path / "gate").touch()
    assert [rollout.reward for rollout in future.result()] == [1, 1]


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        *((result, "it must return a list of 2") for result in ("1.0", "None", "[1]", "{0: 1, 1: 0}")),
        *((result, "a score is a finite number") for result in ("['1', '0']", "[1e999, -1e999]", "[[1], [0]]")),
        ("1 / 0", "raised ZeroDivisionError: division by zero (<string> line 1)"),
        ("exit(3)", "ended its process, with status 3"),
    ],
)
def test_a_failure_voids_the_whole_reward(scorer, rubric, result, cause):
    for rollout in scored(scorer, rubric(given([1, 1]), "r.py:odd"), result=result):
        assert (rollout.reward, rollout.correct, rollout.rewards) == (None, None, {"given": 1, "odd": None})
        assert rollout.failure.startswith("reward odd ") and cause in rollout.failure


def test_one_worker_survives_an_endless_job_and_a_crash(rubric, tmp_path):
    with Scorer(1) as scorer:
        entries = "r.py:pid", "r.py:pid", {"function": "r.py:endless", "timeout": 2}, "r.py:crash", "r.py:pid"
        first, again, hung, crashed, last = (t.result()[0] for t in [submit(scorer, rubric(e)) for e in entries])
        assert hung.failure == "reward endless did not finish within its timeout of 2 s"
        assert crashed.failure == "reward crash ended its process, with status -9"
        assert os.getpid() != first.reward == again.reward != last.reward > 0
        wait_until(lambda: not any(map(is_alive, (tmp_path / "pids").read_text().split())))
    assert not is_alive(int(last.reward))


def test_an_endless_answer_costs_its_group_nothing(scorer, rubric):
    texts = r"\boxed{9^{9^{9^{9^9}}} + 0.5}", r"\boxed{4}"  # as the gold is written, so it takes no time
    endless, right = scored(scorer, rubric({"function": "math", "timeout": 3}), texts=texts)
    assert (endless.reward, right.reward) == (None, 1) and "timeout" in endless.failure


def test_neither_a_hung_worker_nor_its_child_outlives_a_killed_run(rubric, tmp_path):
    program = (
        "from tests.test_scorer import *\n"
        f"scored(Scorer(1), Rubric.of([{{'function': 'r.py:endless', 'timeout': 600}}], Path({str(tmp_path)!r})))"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parent.parent) as run:
        wait_until((tmp_path / "pids").exists)
        run.kill()
    worker, child = map(int, (tmp_path / "pids").read_text().split())
    wait_until(lambda: not is_alive(worker) and not is_alive(child))


@pytest.mark.parametrize("breaking", ["time.sleep(600)", "1 / 0", "os._exit(3)"])
def test_a_response_that_breaks_a_reward_costs_the_others_nothing(scorer, rubric, breaking):
    """The function ranks what it is given, so called on each response alone it would give 0 to all."""
    texts = [breaking, "3", breaking, "1", breaking, "2"]
    rollouts = scored(scorer, rubric({"function": "r.py:ranked", "timeout": 1}), texts, reasons=["stop"] * 6)
    assert [rollout.reward for rollout in rollouts] == [None, 2, None, 0, None, 1]
    assert [bool(rollout.failure) for rollout in rollouts] == [True, False] * 3


def test_a_bad_score_voids_only_its_own_response(scorer, rubric):
    assert [r.reward for r in scored(scorer, rubric("r.py:odd"), result="[1e999, 2]")] == [None, 2]


def test_a_reward_that_never_answers_is_given_up_on_early(rubric, tmp_path):
    with Scorer(2) as scorer:
        hanging = rubric({"function": "r.py:ranked", "timeout": 0.2})
        futures = [submit(scorer, hanging, ["time.sleep(600)"] * 2) for _ in range(100)]
        assert all("timeout of 0.2 s" in rollout.failure for future in futures for rollout in future.result())
        assert len((tmp_path / "calls").read_text()) < 20
        assert [r.reward for r in scored(scorer, hanging, ["2", "1"])] == [1, 0], "later groups try it again"


def test_responses_that_hang_at_the_same_time_are_no_outage(rubric):
    with Scorer(4) as scorer:
        one_by_one = rubric({"function": "r.py:verls", "timeout": 1})
        futures = [submit(scorer, one_by_one, ["1", "time.sleep(600)" if 0 < n < 5 else "1"]) for n in range(40)]
        assert sum(rollout.reward is None for future in futures for rollout in future.result()) == 4


def test_async_rewards_wait_side_by_side(scorer, rubric):
    """None of the eight ends before all have begun, and there are two workers."""
    futures = [submit(scorer, rubric({"function": "r.py:meets", "timeout": 20}), number=n) for n in range(8)]
    assert [future.result()[0].reward for future in futures] == [1] * 8


def test_an_async_reward_that_blocks_its_worker_harms_no_other_group(rubric):
    with Scorer(1) as scorer:
        groups = [["1", "2"], ["time.sleep(600)", "3"], ["4", "5"]]
        futures = [submit(scorer, rubric({"function": "r.py:awaited", "timeout": 1.5}), texts) for texts in groups]
        assert [[r.reward for r in future.result()] for future in futures] == [[1, 2], [None, 3], [4, 5]]


def test_the_report_names_the_commonest_cause():
    assert failure_report([None, None]) == (0, "")
    assert failure_report(["a", None, "b", "b"]) == (0.75, "3 of 4 responses could not be scored: for 2 of them, b")


def test_reward_files_import_their_own_neighbours(tmp_path):
    for number, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "shared_part.py").write_text(f"SCORE = {number}")
        (tmp_path / name / "r.py").write_text(
            f"from shared_part import SCORE\ndef {name}(completions): return [SCORE] * 2"
        )
    with Scorer(1) as scorer:
        assert scored(scorer, Rubric.of(["a/r.py:a", "b/r.py:b"], tmp_path))[0].rewards == {"a": 0, "b": 1}
