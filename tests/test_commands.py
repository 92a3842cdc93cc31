"""`megatron-rl check`, `score` and `eval`, and a step of training on each public prompt file."""

import itertools
import json
import random
import subprocess
import sys
from statistics import fmean

import pytest

from megatron_rl.metrics.evaluation import held_out_scores, interval, pass_at_k
from tests import tiny
from tests.launcher import command, read_lines, train, write_lines

REWARDS = """
print("imported")
def chatty(completions, answer):
    print("scoring")
    return [float(text == str(gold)) for text, gold in zip(completions, answer)]
def never(completions): return [0] * len(completions)
def always(completions): return [1] * len(completions)
def broken(completions): return [1 / (text != "boom") for text in completions]
def unfinished(completions): raise NotImplementedError
"""


@pytest.fixture
def env_file(tmp_path):
    (tmp_path / "r.py").write_text(REWARDS)
    rows = [{"Question": f"is it {n}? \x1b[2J" + "a" * n, "answer": f"so\n#### {n}"} for n in range(1, 101)]
    write_lines(tmp_path / "rows.jsonl", rows)

    def write(*entries):
        entries = [{"agent_type": "DatasetAgent", "agent_args": {"dataset": "rows.jsonl"} | args} for args in entries]
        (tmp_path / "env.yaml").write_text(json.dumps(entries, default=str))
        return tmp_path / "env.yaml"

    return write


def test_check_shows_the_data_and_tries_the_rewards(out, env_file, model):
    env = env_file({"rewards": ["math", "r.py:chatty", "r.py:never", "r.py:always", "length"], "hold_out": 10})
    run = command(out, "check", env, "--hf-model", model)
    for expected in (
        "90 to train on, 10 held out",
        "GSM8K: prompt from Question, answer from answer",
        "min 21, p50 66, p90 102, p99 111, max 111 tokens",
        "| <s>u:is it 1? ",
        "math accepts 90 of 90 gold answers, and 0 wrong ones",
        "chatty accepts 90 of 90",
        "never accepts 0 of 90",
        "always accepts 90 of 90 gold answers, and 90 wrong ones",
        "length runs",
    ):
        assert expected in run.out
    assert "reward never refuses the gold answer" in run.err and "reward always takes" in run.err


def test_check_and_score_need_neither_megatron_nor_torch(tmp_path, env_file):
    env, rows = env_file({"rewards": "math"}), write_lines(tmp_path / "c.jsonl", [{"completion": "1", "answer": 1}])
    program = (
        "import sys; from megatron_rl.cli.main import main; main(); assert not {'torch', 'megatron'} & {*sys.modules}"
    )
    checked, scored = (
        subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True, check=True)
        for words in (["check", env], ["score", env, rows])
    )
    assert "user: is it 1? \\x1b[2J" in checked.stdout and "\x1b" not in checked.stdout
    assert (scored.stdout, scored.stderr) == ('{"reward": 1.0}\n', "")


@pytest.mark.parametrize(
    ("args", "flags", "words"),
    [
        ({"rewards": "math", "holdout": 1}, "", "did you mean hold_out"),
        ({"rewards": "r.py:unfinished"}, "", "reward unfinished raised NotImplementedError"),
        ({"rewards": "math"}, "--hf-model ./gone", "no such folder"),
        ({"rewards": "math"}, "--rows 0", "--rows"),
    ],
)
def test_check_exits_2(out, env_file, args, flags, words):
    run = command(out, "check", env_file(args), flags, check=False)
    assert run.statuses == [2] and words in run.err.splitlines()[-1]


def score(out, env, rows, *flags, **options):
    run = command(out, "score", env, write_lines(out.with_name("completions.jsonl"), rows), *flags, **options)
    return run, [json.loads(line) for line in run.out.splitlines()]


def test_score_prints_a_line_for_each_row_and_nothing_else(out, env_file):
    env = env_file({"dataset": "not/opened.jsonl", "rewards": ["math", "r.py:chatty"], "reward_weights": [1, 0.5]})
    rows = [
        {"question": "q", "answer": "so\n#### 1,000", "completion": "It is 1000."},
        {"answer": 7, "Completion": 7},
        {"answer": 7, "completion": "7", "finish_reason": "length"},
        {"answer": 7, "completion": ""},
        {
            "prompt": [{"role": "user", "content": "q"}],
            "answer": 7,
            "completion": [{"role": "assistant", "content": "7"}],
        },
    ]
    run, lines = score(out, env, rows)
    assert lines == [{"reward": reward} for reward in (1, 1.5, 0.5, 0, 1)] and "scoring" in run.err
    _, lines = score(out, env, rows[2:3], "--details")
    assert lines == [{"reward": 0.5, "correct": False, "rewards": {"math": 0, "chatty": 1}, "failure": None}]


def test_score_with_several_environments_tokens_and_failures(out, env_file, model):
    env = env_file({"env_id": "short", "rewards": "length"}, {"env_id": "shaky", "rewards": "r.py:broken"})
    rows = [
        {"completion": "ak1"},
        {"completion": "boom", "env_id": "shaky"},
        {"completion": "x", "completion_ids": [1]},
    ]
    run, lines = score(out, env, rows, "--env-id short --hf-model", model)
    assert [line["reward"] for line in lines] == [-0.003, None, -0.001] and "warning: 1 of 3 responses" in run.err
    run, lines = score(out, env, rows[1:2], check=False)
    assert (run.statuses, lines) == ([2], [{"reward": None}]) and "ZeroDivisionError" in run.err
    assert "line 1: it needs an env_id" in score(out, env, rows, check=False)[0].err


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"answer": 1}, "no completion"),
        ({"completion": "1"}, "no gold answer"),
        ({"completion": "1", "answer": 1, "finish_reason": "eos"}, "stop or length"),
    ],
)
def test_score_refuses_a_broken_row_before_it_prints(out, env_file, row, words):
    run, lines = score(out, env_file({"rewards": "math"}), [{"completion": "1", "answer": 1}] * 3 + [row], check=False)
    assert (run.statuses, lines) == ([2], []) and "completions.jsonl line 4" in run.err and words in run.err


def test_pass_at_k_is_the_mean_over_all_subsets():
    for correct, k in itertools.product(range(7), range(1, 7)):
        subsets = itertools.combinations([True] * correct + [False] * (6 - correct), k)
        assert pass_at_k(6, correct, k) == pytest.approx(fmean(map(any, subsets)))
    assert interval(0.5, 10) == pytest.approx((0.2366, 0.7634), abs=1e-4) and interval(0, 10)[0] == 0


def test_the_interval_covers_the_truth():
    """A prompt's chance p is uniform, so pass@k is 1 − 1/(k + 1)."""
    rng = random.Random(0)
    trials = [held_out_scores([rng.binomialvariate(6, rng.random()) for _ in range(30)], 6) for _ in range(400)]
    for k in (1, 2, 4, 6):
        assert fmean(trial[f"pass@{k}"] for trial in trials) == pytest.approx(k / (k + 1), abs=0.01)
        assert fmean(trial[f"pass@{k}_low"] <= k / (k + 1) <= trial[f"pass@{k}_high"] for trial in trials) >= 0.93


def test_eval_measures_an_export_as_training_did(tmp_path, model, env):
    sampling = "--rl-max-new-tokens 4 --rl-eval-samples 6"
    run = train(
        tmp_path / "run", "--hf-model", model, "--langrl-env-config", env, sampling, "--train-iters 1 --lr 0.01"
    )
    export = run.folder / "hf" / "iter_0000001"
    evaluated = command(tmp_path / "e", "eval", env, "--hf-model", export, sampling, "--rl-output-dir e", ranks=2)
    (scores,) = evaluated.metrics
    assert scores | {"iteration": 1} == {name: run.metrics[1][name] for name in scores}
    rollouts = read_lines(tmp_path / "e" / "eval" / "iter_0000000.jsonl")
    groups = [[r["correct"] for r in rollouts if r["group"] == group] for group in range(8)]
    assert scores["eval/toy/pass@1"] == pytest.approx(fmean(map(fmean, groups)))
    assert scores["eval/toy/pass@1"] < scores["eval/toy/pass@6"] == fmean(map(any, groups))
    assert f"pass@6 {scores['eval/toy/pass@6']:.3f} ({scores['eval/toy/pass@6_low']:.3f} to" in evaluated.out


def test_eval_takes_every_row_and_says_when_none_is_held_out(out, env_file, model):
    env = env_file({"rewards": "r.py:always", "max_k": 2})
    run = command(out, "eval --hf-model", model, env, "--rl-max-new-tokens 1 --rl-output-dir", out)
    assert "pass@2 1.000 (0.963 to 1.000)" in run.out and "100 prompts × 2" in run.out and "training rows" in run.err
    assert not (out / "checkpoints").exists()


def test_each_public_prompt_file_trains(out, env_file, data, model):
    files = sorted([*data.glob("*.jsonl"), *data.glob("*.parquet")])
    env = env_file(*({"dataset": file, "rewards": "length" if "trl" in file.name else "math"} for file in files))
    flags = f"--train-iters 1 --lr 1e-3 --grpo-prompts-per-step {len(files)} --rl-max-new-tokens 32"
    run = train(
        out, "--hf-model", model, "--langrl-env-config", env, flags, "--max-position-embeddings 1024", check=False
    )
    assert run.statuses == [0], run.err
    assert [run.steps[0][f"env/{file.stem}/unscored_share"] for file in files] == [0] * len(files)


@pytest.mark.parametrize("flags", ["--train-iters 2", "--train-iters 4 --eval-interval 2 --save-interval 2"])
def test_a_failed_evaluation_loses_no_step(out, tmp_path, model, flags):
    """Megatron evaluates after its last save, but before one at an interval."""
    env = tiny.make_environment(tmp_path)
    (tmp_path / "reward.py").write_text(
        "import os\ndef digits(completions):\n"
        f"    assert len(completions) > 1 or not os.path.exists({str(out / 'rollouts')!r})\n"
        "    return [len(text) for text in completions]\n"
    )
    run = train(
        out, "--hf-model", model, "--langrl-env-config", env, "--lr 1e-3 --rl-max-new-tokens 4", flags, check=False
    )
    assert run.statuses == [2] and "8 of 8 responses" in run.err and "continues from step 2" in run.err
    assert (out / "checkpoints" / "latest_checkpointed_iteration.txt").read_text() == "2"
