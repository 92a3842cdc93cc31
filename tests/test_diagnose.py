"""What `megatron-rl diagnose` finds, shows and advises. tests/on_failing_runs.py tries it on many real runs."""

import math
import pickle
import random
import re
import shlex
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import yaml

from megatron_rl.config import options
from megatron_rl.diagnosis.run import Diagnosis
from megatron_rl.diagnosis.watch import Watch
from tests import tiny
from tests.failing_runs import Case, play
from tests.launcher import command, train, untimed, write_lines
from tests.made_up_runs import (
    HOSTILE,
    data_of,
    diagnose,
    diagnose_json,
    report,
    rollout,
    scores,
    step,
    unscored_step,
    write_run,
)
from tests.simulated_runs import diagnosed, simulated
from tests.stored_runs import FOLDER

START = 41
ORDINARY = {"tool_calls_mean": 2, "tool_errors_mean": 0.1, "reward_std": 0.45}
FAULTS = {
    "reward_collapse": lambda n: {"rl/reward_mean": 0.1},
    "entropy_collapse": lambda n: {"rl/entropy": 0.03},
    "entropy_blow_up": lambda n: {"rl/entropy": 3},
    "gradient_spike": lambda n: {"grad_norm": 12} if n == 0 else {},
    "growing_mismatch": lambda n: {"rl/logprob_mismatch_mean": 0.004 * 1.5 ** (n + 1)},
    "runaway_length": lambda n: {"rl/length_mean": min(350 * 1.2 ** (n + 1), 1000), "rl/cut_off_share": min(n / 6, 1)},
    "reward_hacking": lambda n: {"env/sums/reward_mean": 0.98} | (scores("sums", 0.5 - n / 50) if n % 5 == 4 else {}),
    "held_out_decline": lambda n: scores("sums", 0.1) if n % 5 == 4 else {},
    "dead_groups": lambda n: {"rl/constant_group_share": 0.95},
    "failing_tools": lambda n: {"rl/tool_errors_mean": 1.5},
    "growing_memory": lambda n: {"memory/host_gb": 20 + 0.3 * (n + 1)},
    "unscored_responses": lambda n: {"rl/failed_share": 0.3, "rl/unscored_share": 0.3},
    "nothing_to_train_on": lambda n: {"rl/kept_share": 0},
    "not_finite": lambda n: {"grad_norm": None} if n == 0 else {},
}


def lines_with(fault, steps=60, until=math.inf, **more):
    """A run that has levelled off by `START`, from where `fault` gives the changes, by the steps since."""
    usual = {"memory/host_gb": 20, "rl/kept_share": 1}
    return [
        step(n, **ORDINARY, **more)
        | usual
        | (scores("sums", min(0.2 + n / 50, 0.7)) if n % 5 == 0 else {})
        | (fault(n - START) if START <= n < until else {})
        for n in range(1, steps + 1)
    ]


def rewards(values):
    return [{"iteration": n, "rl/reward_mean": value} for n, value in enumerate(values, 1)]


def found(lines):
    return [(each.kind, each.step) for each in diagnosed(lines).failures()]


def with_checkpoints(folder, *steps, **config):
    for number in steps:
        (folder / "checkpoints" / f"iter_{number:07d}" / "megatron_rl").mkdir(parents=True)
    if config:
        (folder / "config.yaml").write_text(yaml.safe_dump({"rl_output_dir": str(folder), **config}))
    return folder


@pytest.mark.parametrize("kind", FAULTS)
def test_each_failure_is_found_alone_and_soon_with_real_flags(out, kind):
    (finding,) = diagnose_json(write_run(out, lines_with(FAULTS[kind])))
    is_held_out = kind in ("reward_hacking", "held_out_decline")
    assert finding["kind"] == kind
    assert finding["step"] == pytest.approx(START + 4 * (kind == "held_out_decline"), abs=1)
    assert finding["noticed_at"] <= START + (9 if is_held_out else 5)
    assert finding["message"].startswith(finding["title"]) and finding["evidence"] in finding["message"]
    flags = set(re.findall(r"--[a-z-]+", finding["remedy"])) - {"--details", "--clip-grad", "--exit-interval"}
    assert flags <= set(options.short_help().split())


@pytest.mark.parametrize("kind", sorted(FAULTS.keys() - {"reward_hacking", "held_out_decline"}))
def test_a_failure_that_has_passed_is_said_to_be_over(kind):
    lasting, passed = (diagnosed(lines_with(FAULTS[kind], last, until=51)).failures() for last in (50, 80))
    assert [(each.kind, each.over_at) for each in lasting] == [(kind, None)]
    assert [each.kind for each in passed] == [kind] and START < passed[0].over_at <= 60


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (100, 0), (0.001, 0), (2, -1), (10, -10)])
@pytest.mark.parametrize("noise", [0, 0.03, 0.08])
def test_rewards_alone_of_any_scale(out, scale, offset, noise):
    rng = random.Random(0)
    rising = [min(0.1 + n / 25, 0.8) for n in range(30)]
    healthy, fallen = ([offset + scale * rng.gauss(x, noise) for x in rising + [end] * 20] for end in (0.8, 0.1))
    assert diagnose(write_run(out, rewards(healthy)), "--json") == "[]\n"
    assert diagnose(out) == f"{out}: no failure up to step 50.\n"
    (finding,) = diagnose_json(write_run(out, rewards(fallen)))
    assert finding["kind"] == "reward_collapse" and abs(finding["step"] - 31) <= (noise > 0.05)


def test_a_short_run_an_outlier_and_a_second_collapse():
    assert found(rewards([0.8, 0.79, 0.81, 0.8, 0.1, 0.1])) == [("reward_collapse", 5)]
    wobbling = [0.5 + 0.02 * math.sin(n * n) for n in range(20)]
    assert found(rewards([*wobbling, 0, *wobbling, 50, *wobbling])) == []
    twice = rewards([*wobbling, *[0.1] * 5, *wobbling, *[0.1] * 5])
    assert [(each.step, each.over_at is None) for each in diagnosed(twice).failures()] == [(21, False), (46, True)]


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize(
    ("curve", "first"), [([0.8] + [0.1] * 19, 2), ([0.1, 0.28, 0.45, 0.62, 0.8, 0.66, 0.52, 0.38, 0.24, 0.1], 6)]
)
def test_a_reward_that_falls_before_it_held_a_level(out, curve, first, noise):
    rng = random.Random(0)
    (finding,) = diagnose_json(write_run(out, rewards(rng.gauss(mean, noise) for mean in curve)))
    assert (finding["kind"], finding["step"], finding["over_at"]) == ("reward_collapse", first, None)
    assert ("first weights" in finding["branch"]["advice"]) == (first == 2)


def test_a_lucky_batch_at_the_start_is_no_peak():
    assert found(rewards([0.1, 0.1, 0.1, 0.9, *[0.1] * 10])) == []
    lucky, *rest = rewards([0.25, *[0] * 10])
    assert found([lucky | {"rl/reward_std": 0.43}, *rest]) == []


@pytest.mark.parametrize("curve", [[0.8, 0.1], [0.8, 0.8, 0.1, 0.1], [0.8, 0.6, 0.4, 0.2, 0.1], [0.8] * 30 + [0.1]])
def test_a_fall_that_is_not_yet_sure_is_a_note(out, curve):
    assert "Note: Falling reward: The mean reward fell from 0." in diagnose(write_run(out, rewards(curve)))
    assert [each["kind"] for each in data_of(report(out / "page.html", out))[0]["findings"]] == ["falling_reward"]
    assert diagnosed(rewards(reversed(curve[-5:]))).notes() == []


@pytest.mark.parametrize(("length", "within"), [(20, 5), (2000, 200)])
def test_a_slide_is_dated_from_its_start(length, within):
    rng = random.Random(1)
    curve = (0.8 - 0.7 * min(max(n - 300, 0) / length, 1) for n in range(1, 300 + length))
    ((kind, first),) = found(rewards(rng.gauss(mean, 0.05) for mean in curve))
    assert kind == "reward_collapse" and abs(first - 301) <= within


@pytest.mark.parametrize(("learns_until", "start"), [(32, 33), (20, 21)])
def test_entropy_that_rose_while_the_run_learned_is_no_part_of_a_blow_up(learns_until, start):
    rng, steps = random.Random(1), range(1, 45)
    entropy = np.interp(steps, [20, 25, 32, 39], [1.4, 2, 2, 3.9])
    reward = np.interp(steps, [1, learns_until, 33, 39], [0, 0.6, 0.6, 0])
    lines = [
        {
            "iteration": n,
            "rl/entropy": rng.gauss(entropy[n - 1], 0.03),
            "rl/reward_mean": rng.gauss(reward[n - 1], 0.01),
        }
        for n in steps
    ]
    assert abs(dict(found(lines))["entropy_blow_up"] - start) <= 2


def with_a_late_fall(rewards_at, **more):
    """The held-out score is level until step 52, and has fallen by 56. `rewards_at` has steps 1, 44, 45 and 64."""
    rng = random.Random(2)
    return [
        {"iteration": n, "rl/reward_mean": rng.gauss(np.interp(n, [1, 44, 45, 64], rewards_at), 0.02), **more}
        | (scores("sums", float(np.interp(n, [0, 16, 52, 60], [0.2, 0.7, 0.7, 0.35]))) if n % 4 == 0 else {})
        for n in range(1, 65)
    ]


@pytest.mark.parametrize(
    ("rewards_at", "start"),
    [([0.1, 0.4, 0.9, 1.5], 45), ([0.1, 0.4, 0.45, 1.5], 45), ([0, 0.86, 0.88, 1.26], 56)],
    ids=["a jump", "a bend", "a steady climb"],
)
def test_hacking_is_dated_from_where_the_training_reward_took_off(rewards_at, start):
    (finding,) = diagnosed(with_a_late_fall(rewards_at)).failures()
    assert finding.kind == "reward_hacking" and abs(finding.step - start) <= 2
    assert start - 4 <= finding.good_until < start


def test_hacking_long_after_a_best_score_that_has_been_merged_with_its_neighbours():
    lines = [
        {"iteration": n, "rl/reward_mean": (0.4 if n < 280 else 0.9) + 0.01 * math.sin(n * n)}
        | scores("sums", 0.8 if n == 10 else 0.5)
        for n in range(1, 301)
    ]
    assert [kind for kind, _ in found(lines)] == ["reward_hacking"]


def test_with_a_teacher_a_falling_score_is_not_put_down_to_the_reward():
    assert found(with_a_late_fall([0.1, 0.4, 0.9, 1.5], **{"distill/kl": 0.3})) == []


@pytest.mark.parametrize(("prompts", "group_size", "scale", "offset"), [(8, 8, 1, 0), (32, 2, 5, -7)])
def test_a_long_noisy_run_raises_nothing_and_takes_no_more_memory(prompts, group_size, scale, offset):
    lines = list(simulated(0, 2000, prompts, group_size, scale=scale, offset=offset))
    short, long = diagnosed(lines[:300]), diagnosed(lines)
    assert long.failures() == [] and len(pickle.dumps(long)) < 1.2 * len(pickle.dumps(short))


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(
            lambda n: (
                {"reward_mean": 0.98, "correct_share": 0.98, "entropy": 0.01, "constant_group_share": 0.95}
                if n > 30
                else {}
            ),
            id="solved",
        ),
        pytest.param(lambda n: {"length_mean": 200 + 30 * n, "reward_mean": 0.1 + n / 100}, id="learning to reason"),
        pytest.param(lambda n: {"entropy": 2 * 0.95**n, "reward_mean": 0.1 + n / 100}, id="sharpening"),
        pytest.param(lambda n: {"entropy": 0.3 + n / 50, "reward_mean": 0.1 + n / 100}, id="exploring"),
        pytest.param(lambda n: {"tool_errors_mean": 2 * 0.9**n}, id="learning its tools"),
        pytest.param(lambda n: {"constant_group_share": 1 if n < 20 else 0.4}, id="a hard start"),
        pytest.param(lambda n: {"reward_mean": 0.7 - n / 120, "retired_rows": n}, id="retiring easy prompts"),
        pytest.param(
            lambda n: {"staleness_max": min(n - 1, 8), "logprob_mismatch_mean": 1e-6 + 0.01 * min(n - 1, 8)},
            id="a lag that fills",
        ),
    ],
)
def test_what_healthy_runs_do(changes):
    assert found(step(n, **ORDINARY | changes(n)) for n in range(1, 61)) == []


def test_gradients_and_memory_that_only_look_wrong():
    def run(changes):
        return found(step(n) | changes(n) for n in range(1, 201))

    solved = {"grad_norm": 1e-4, "rl/constant_group_share": 1, "rl/correct_share": 1}
    assert run(lambda n: {"rl/correct_share": 0.98} | (solved if n % 20 else {}) if n > 50 else {}) == []
    assert run(lambda n: {"memory/host_gb": 20 - 10 * 0.7**n + 5 * (n >= 50) + n % 3}) == []  # caches, and a first save
    longer = {"rl/reward_mean": 0.0}
    assert run(lambda n: longer | {"memory/peak_gb": 40 + n / 10, "rl/length_mean": 200 + 2 * n}) == []
    assert run(lambda n: {"memory/peak_gb": 40 + max(n - 60, 0) / 20}) == [("growing_memory", 61)]


def test_a_rollout_batchs_later_steps_count_once_and_a_lag_moves_the_checkpoint(out):
    batches = lines_with(FAULTS["reward_collapse"], staleness_max=8)
    lines = [
        line | {"iteration": 4 * number + own + 1, "time/generate": 0 if own else 9}
        for number, line in enumerate(batches)
        for own in range(4)
    ]
    (finding,) = diagnose_json(with_checkpoints(write_run(out, lines), 144, 148, 152, 156, 160))
    assert (finding["step"], finding["noticed_at"], finding["branch"]["checkpoint"]) == (161, 165, 148)


def test_responses_that_were_near_the_limit_run_away_too():
    lines = (
        step(n, length_mean=1010, cut_off_share=0.95) if n > 20 else step(n, length_mean=800) for n in range(1, 31)
    )
    assert found(lines) == [("runaway_length", 21)]


@pytest.mark.parametrize("growing", [["peak"], ["held", "peak"]])
def test_a_growing_peak_is_a_failure_unless_a_leak_says_the_same(growing):
    usual = {"memory/host_gb": 20, "memory/held_gb": 30, "memory/peak_gb": 50}
    lines = lines_with(lambda n: {f"memory/{name}_gb": usual[f"memory/{name}_gb"] + 3 * (n + 1) for name in growing})
    (finding,) = diagnosed(usual | line for line in lines).failures()
    assert (finding.where, finding.step) == (f"memory/{growing[0]}_gb", START)


def test_one_environment_cannot_hide_and_none_is_said_twice():
    def where(fault):
        return [(each.kind, each.where) for each in diagnosed(lines_with(fault, envs=("a", "b/c"))).failures()]

    assert where(lambda n: {"env/b/c/reward_mean": 0}) == [("reward_collapse", "b/c")]
    names = "rl/reward_mean", "env/a/reward_mean", "env/b/c/reward_mean"
    assert where(lambda n: dict.fromkeys(names, 0)) == [("reward_collapse", "")]


@pytest.mark.parametrize("metric", ["sft/loss", "distill/kl"])
def test_a_run_without_rewards_is_judged_by_its_loss(metric):
    lines = [unscored_step(n, metric) for n in range(1, 41)]
    assert found(lines) == []
    assert found([*lines[:30], *(line | {metric: 2} for line in lines[30:])]) == [("loss_blow_up", 31)]


def test_what_came_first_is_the_cause_and_sets_the_checkpoint(out):
    def fault(n):
        return {"rl/logprob_mismatch_mean": 0.3} | ({"rl/reward_mean": 0.1} if n >= 12 else {})

    mismatch, collapse = diagnose_json(with_checkpoints(write_run(out, lines_with(fault)), 30, 50))
    assert "growing mismatch of step 41" in collapse["cause"] and collapse["remedy"] == mismatch["remedy"]
    assert collapse["step"] == 53 and collapse["branch"]["checkpoint"] == 30

    lines = [{"lr": 1e-6} | line for line in lines_with(lambda n: {"lr": 1e-4, "rl/reward_mean": 0.1})]
    assert diagnosed(lines).failures()[0].cause == "The learning rate jumped from 1e-06 to 0.0001 at step 41."
    parts = {"env/sums/rewards/format": 0.2, "env/sums/rewards/math": 0.5}
    lines = [parts | line for line in lines_with(lambda n: {"rl/reward_mean": 0.2, "env/sums/rewards/math": 0})]
    assert "math fell most, from 0.5 to 0." in diagnosed(lines).failures()[0].evidence


ERROR = {"role": "tool", "name": "search", "is_error": True}
ROLLOUTS = [
    rollout(0, 0.5, logprobs=[-0.1, -0.1, -0.1], response="usual", correct=True),
    rollout(0, 0.5, logprobs=[-0.1, -0.2, -0.1], response="usual too"),
    rollout(1, -1, logprobs=[-0.5, -9.25, -30], loss_mask=[1, 1, 0], response=HOSTILE, advantage=-8),
    rollout(1, 3, response_tokens=[9, *[4, 5, 6] * 7], response="hacked", correct=False, advantage=0.1),
    rollout(2, 0, turns=[ERROR | {"content": f"port {n} refused"} for n in (80, 81)] + [ERROR | {"content": "no"}]),
    rollout(2, None, failure="the judge timed out", response_tokens=[3]),
]


@pytest.mark.parametrize(
    ("kind", "line", "shows", "text"),
    [
        ("reward_collapse", 3, "reward -1", HOSTILE),
        ("entropy_collapse", 1, "4 of 6 responses are this one", "usual"),
        ("entropy_blow_up", 3, "token 2 had the log-prob -9.25", "<7>[[<8>]]"),
        ("gradient_spike", 3, "advantage -8, reward -1", HOSTILE),
        (
            "growing_mismatch",
            2,
            "token 2 had the log-prob -0.20 in the generator, and -7.00 in the trainer",
            "<7>[[<8>]]",
        ),
        ("runaway_length", 4, "22 tokens, reward 3; it ends in this, 7 times", "<4><5><6>"),
        ("reward_hacking", 4, "wrong, yet with reward 3", "hacked"),
        ("dead_groups", 1, "all 2 responses of its group, 1 distinct, got reward 0.5", "usual"),
        ("failing_tools", 5, "2 of 3 errors of search are like this", "port 80 refused"),
        ("unscored_responses", 6, "1 of 1 failures are like this", "the judge timed out"),
    ],
)
def test_the_rollouts_that_show_it(out, kind, line, shows, text):
    worst = {"rl/logprob_mismatch_worst_generator": -0.2, "rl/logprob_mismatch_worst_trainer": -7}
    lines = lines_with(lambda n: FAULTS[kind](n) | worst)
    write_run(out, lines, **{f"rollouts_{n}": ROLLOUTS for n in range(START, 61)})
    (finding,) = diagnose_json(out)
    assert (line, shows, text) in [(each["line"], each["shows"], each["text"]) for each in finding["examples"]]
    printed = diagnose(out)
    assert f"{finding['examples'][0]['file']}:{line}: {shows}" in printed
    assert all(each.isprintable() for each in printed.split("\n"))
    (shown,) = data_of(report(out / "page.html", out))[0]["findings"]
    assert shown.items() >= finding.items()


@pytest.mark.parametrize("damage", ["not JSON\n\n{}\n", '{"reward": "high", "logprobs": 3}\n', "", None])
def test_a_finding_stands_without_its_rollouts(out, damage):
    write_run(out, lines_with(lambda n: {"rl/reward_mean": 0.1, "rl/entropy": 3}), rollouts_1=ROLLOUTS)
    for number in range(START, 61) if damage is not None else ():
        (out / "rollouts" / f"iter_{number:07d}.jsonl").write_text(damage)
    assert [each["examples"] for each in diagnose_json(out)] == [[], []]


def test_the_checkpoint_is_complete_and_from_before_and_the_folder_is_new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = write_run(tmp_path / "my run's", lines_with(FAULTS["reward_collapse"]))

    def branch():
        return diagnose_json(run)[0]["branch"]

    assert branch() == {"advice": branch()["advice"], "checkpoint": None, "command": None}
    assert "No checkpoint is from before it (it has none)" in diagnose(run)
    assert "(the earliest is of step 40)" in diagnose(with_checkpoints(run, 40, 50))  # it sampled the first bad batch
    (with_checkpoints(run, 10, 20, 30) / "checkpoints" / ".iter_0000030.partial").mkdir()
    assert "repeat the run's command" in branch()["advice"] and branch()["advice"].endswith("--ckpt-step 20")

    (tmp_path / "my run's-from-20").mkdir()
    with_checkpoints(run, lr=1, tensorboard_dir="/boards", rl_push_to_hub="me/model", load_optim=False)
    assert shlex.split(branch()["command"]) == [
        *("megatron-rl", "train", "--config", "my run's/config.yaml", "--rl-output-dir", "my run's-from-20-2"),
        *("--load", "my run's/checkpoints", "--ckpt-step", "20", "--tensorboard-dir", "my run's-from-20-2/tensorboard"),
        *("--rl-push-to-hub", "me/model-from-20", "--load-optim"),
    ]

    child = write_run(tmp_path / "child", lines_with(FAULTS["reward_collapse"])[10:])
    with_checkpoints(child, 50, load=str(run / "checkpoints"), ckpt_step=10)
    assert """--load 'my run'"'"'s/checkpoints' --ckpt-step 10""" in diagnose(child)
    dead = [step(n, constant_group_share=1, correct_share=0, reward_mean=0) for n in range(1, 31)]
    assert "from the run's first step, so there is no checkpoint" in diagnose(write_run(run, dead))


def test_the_console_says_each_once_also_across_a_restart(out):
    lines, said = lines_with(FAULTS["reward_collapse"], 70, until=55), []
    for first, last in ((0, 45), (45, 65), (65, 70)):
        watch = Watch(write_run(out, lines[:first]), said.append, said.append)
        for line in map(dict, lines[first:last]):
            number = line.pop("iteration")
            for is_held_out in (False, True):  # as a run has them
                watch.add(number, {name: own for name, own in line.items() if name.startswith("eval/") == is_held_out})
    (finding,) = diagnosed(lines).failures()
    assert [line.partition(":")[0] for line in said] == ["Reward collapse from step 41", f"{finding.heading}."]


def test_a_fault_in_the_watch_does_not_end_the_run(out, monkeypatch):
    said = []
    watch = Watch(write_run(out, []), said.append, said.append)
    monkeypatch.setattr(Diagnosis, "add", lambda *given: 1 / 0)
    for number in (1, 2):
        watch.add(number, {})
    assert len(said) == 1 and "no longer watched for failures: ZeroDivisionError" in said[0]


def test_any_numbers_are_survived():
    rng, names = random.Random(0), [*lines_with(FAULTS["growing_memory"])[-1], "lr", "rl/staleness_max", "sft/loss"]
    names += ["memory/peak_gb", "env/b/reward_mean", "rl/retired_rows", "rl/sampled_groups"]
    for _ in range(20):
        own, values, lines = rng.sample(names[1:], 20), {}, []
        for number in range(60):
            odd = [0, 1, -1, 1e-300, 1e299, -1e299, None, rng.random(), rng.random()]
            values |= {name: rng.choice(odd) for name in own if rng.random() < 0.2}
            lines.append({"iteration": number} | values)
        diagnosis = diagnosed(lines)
        assert all(0 <= each.step <= each.noticed_at and str(each) for each in diagnosis.failures())
        assert all(each.step is None for each in diagnosis.notes())


def test_runs_of_earlier_releases_and_killed_ones_need_no_torch(tmp_path):
    with tarfile.open(FOLDER / "format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 3, "lm lo')
    script = "import sys; sys.modules.update(torch=None, megatron=None, transformers=None, numpy=None)\n"
    words = [sys.executable, "-c", f"{script}from megatron_rl.cli.main import main; main()", "diagnose"]
    (line,) = subprocess.check_output([*words, tmp_path / "run"], text=True, cwd=FOLDER.parent.parent).splitlines()
    assert "no failure up to step 2. Note: " in line and "Unfinished step" in line
    assert diagnose_json(tmp_path / "run") == diagnose_json(write_run(tmp_path / "empty", [])) == []


@pytest.mark.parametrize(
    ("words", "lines", "message"),
    [
        ("", [], "required: RUN"),
        ("nowhere", [], "nowhere is not a folder"),
        (". --json", [], "such as run"),
        ("run/metrics.jsonl", [], "such as run"),
        ("run", [{"step": 1}], "line 1: iteration is None"),
        ("run --json", [step(1, entropy="high")], "rl/entropy is 'high'"),
    ],
)
def test_bad_input(out, monkeypatch, capsys, words, lines, message):
    monkeypatch.chdir(write_run(out, lines).parent)
    with pytest.raises(SystemExit, match="2"):
        diagnose(*words.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


def test_a_real_run_says_its_failure_and_the_command_branches_from_before(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--rl-algorithm dr-grpo --grpo-prompts-per-step 4 --rl-prompts-per-eval 2 --eval-interval 100"
    run = play(tmp_path, Case(f"{flags} --save {tmp_path / 'elsewhere'}", fault="outlier"), 0, start=10, steps=10)
    (finding,) = diagnose_json(run.folder)
    assert (finding["kind"], finding["step"], finding["branch"]["checkpoint"]) == ("gradient_spike", 10, 8)
    assert f"warning: {finding['message']}" in run.err and finding["branch"]["command"] in run.out
    response, token = finding["examples"]
    outlier = run.rollouts(10)[response["line"] - 1]
    assert outlier["reward"] > 100 and response["text"] == outlier["response"] and "<" not in token["text"][:2]

    _, *words = shlex.split(finding["branch"]["command"])
    branch = command(tmp_path / "run-from-8", *words)
    assert untimed(branch) == untimed(run)[-2:] and (branch.folder / "checkpoints" / "iter_0000010").is_dir()
    assert 0.1 < run.steps[0]["memory/host_gb"] <= run.steps[-1]["memory/peak_gb"] * 1.01


def test_a_real_run_names_the_token_of_the_largest_mismatch(out, model, tmp_path):
    rollouts = tiny.awkward_rollouts()
    rollouts[3]["logprobs"][5] = -40.5
    write_lines(tmp_path / "recorded" / "iter_0000001.jsonl", rollouts)
    (line,) = train(
        out, "--hf-model", model, "--rl-replay-rollouts", tmp_path / "recorded", "--train-iters 1 --lr 0.001"
    ).steps
    assert line["rl/logprob_mismatch_worst_generator"] == -40.5
    assert line["rl/logprob_mismatch_worst_trainer"] + 40.5 == pytest.approx(line["rl/logprob_mismatch_max"])
