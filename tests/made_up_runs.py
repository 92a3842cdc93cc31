"""Runs' folders with chosen figures and text, for the tests of the report and the diagnosis."""

import contextlib
import io
import json
import math
import random
import re
import sys
from unittest import mock

from megatron_rl.cli.main import main
from tests.launcher import write_lines

MARKUP = "</script><script>window.ran=1</script><!--<script><img src=x onerror=window.ran=1>&amp;$data ${x}"
UNSEEN = "\u202egnp.exe\x00\x1b[31m\u2028\udc80"
HOSTILE = MARKUP + UNSEEN


def step(number, steps=30, envs=("sums",), seed=0, **changes):
    """A line of a healthy run. `changes` are by the name after rl/, and apply to each environment too."""
    rng, done = random.Random(seed * 10**7 + number), 1 - math.exp(-3 * number / steps)

    def near(value):
        return value * rng.uniform(0.9, 1.1)

    right = near(0.15 + 0.6 * done)
    outcomes = {"reward_mean": right, "correct_share": right, "length_mean": near(200 + 150 * done)}
    outcomes |= {"cut_off_share": near(0.1), "constant_group_share": near(0.3), "unscored_share": 0, "failed_share": 0}
    tokens = {"entropy": near(1.2 - 0.8 * done), "kl_term": near(0.05 * done), "logprob_mismatch_mean": near(0.004)}
    generating, training = near(20), near(12)
    return {
        "iteration": number,
        **{f"rl/{name}": value for name, value in (outcomes | tokens | changes).items()},
        **{f"env/{env}/{name}": changes.get(name, value) for env in envs for name, value in outcomes.items()},
        "lm loss": near(0.1) - 0.1,
        "grad_norm": near(1),
        "clip_ratio/region_mean": near(0.002),
        "time/generate": generating,
        "time/train": training,
        "time/step": generating + training,
    }


def unscored_step(number, metric, env="chats"):
    """A line of a run without rewards, whose `metric` falls. One that reads its responses generates nothing."""
    outcomes = {"correct_share": 0, "constant_group_share": 1, "unscored_share": 1, "kept_share": 1}
    line = step(number, envs=(env,), **outcomes, entropy=2 / number**2) | {metric: 3 / number}
    absent = ("reward_mean", "kl_term", "region_mean")
    absent += ("time/generate", "entropy", "mismatch_mean") if metric == "sft/loss" else ()
    return {name: value for name, value in line.items() if not name.endswith(absent)}


def run_without_rewards(folder, metric):
    held_out = f"eval/chats/{metric.partition('/')[2]}"
    lines = [{"iteration": 0, held_out: 2.5}, *(unscored_step(number, metric) for number in range(1, 31))]
    lines[-1][held_out] = 0.5
    return write_run(folder, lines, rollouts_1=[rollout(group, None, env_id="chats") for group in range(2)])


def scores(env, value):
    return {f"eval/{env}/pass@1{end}": value + shift for end, shift in (("", 0), ("_low", -0.05), ("_high", 0.05))}


def rollout(group, reward, **fields):
    tokens = {"prompt_tokens": [5, 6], "response_tokens": [7, 8, 2]}
    text = {"env_id": "sums", "prompt": f"Question {group}?", "response": f"Answer worth {reward}."}
    return {"format": 1, "group": group, **tokens, "reward": reward, "advantage": (reward or 0) - 0.5, **text, **fields}


def write_run(folder, lines, **files):
    """Files are named like rollouts_3 or eval_0."""
    write_lines(folder / "metrics.jsonl", lines)
    for name, rollouts in files.items():
        kind, number = name.split("_")
        write_lines(folder / kind / f"iter_{int(number):07d}.jsonl", rollouts)
    return folder


def hostile_run(parent):
    """Every place that a model or a user can write to holds HOSTILE."""
    turns = [{"role": "assistant", "content": HOSTILE}, {"role": HOSTILE, "content": HOSTILE}]
    fields = {"env_id": HOSTILE, "prompt": HOSTILE, "columns": {HOSTILE: HOSTILE}, "row": HOSTILE}
    rollouts = [
        rollout(HOSTILE, 1, **fields, response=HOSTILE, rewards={HOSTILE: 1, "__proto__": 0}),
        rollout(HOSTILE, None, **fields, turns=turns, failure=HOSTILE),
    ]
    odd = {HOSTILE: None, "__proto__": 1, "constructor": 2, f"env/{HOSTILE}/cut_off_share": 1}
    lines = [step(n, envs=(HOSTILE, "sums")) | scores(HOSTILE, 0.5) | odd for n in (1, 2)]
    return write_run(
        parent / f"<img src=x onerror=window.ran=1>{UNSEEN.replace(chr(0), '')}", lines, rollouts_1=rollouts
    )


def report(output, *words):
    """The real command, in this process."""
    with mock.patch.object(sys, "argv", ["megatron-rl", "report", "--output", *map(str, (output, *words))]):
        main()
    return output


def diagnose(*words):
    """What the real command prints, in this process."""
    with (
        mock.patch.object(sys, "argv", ["megatron-rl", "diagnose", *map(str, words)]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        main()
    return printed.getvalue()


def diagnose_json(folder):
    return json.loads(diagnose(folder, "--json"))


def data_of(page):
    runs = json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text("utf-8"), re.DOTALL)[1])
    return [run | {"curves": dict(run["curves"])} for run in runs]
