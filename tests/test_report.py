"""What `megatron-rl report` reads, judges and writes. tests/in_browser.py checks what a reader then sees."""

import gc
import json
import math
import re
import subprocess
import sys
import tarfile
import tracemalloc
from html.parser import HTMLParser
from statistics import fmean

import pytest

from megatron_rl.config import options
from megatron_rl.report import findings, groups
from megatron_rl.report.history import Curve, History
from megatron_rl.storage.lines import ALL_STEPS
from tests.launcher import train, write_lines
from tests.made_up_runs import (
    HOSTILE,
    data_of,
    hostile_run,
    report,
    rollout,
    run_without_rewards,
    scores,
    step,
    unscored_step,
    write_run,
)
from tests.stored_runs import FOLDER


@pytest.fixture
def shown(tmp_path):
    return lambda *words: data_of(report(tmp_path / "report.html", *words))


def values(run, name):
    return {point[0]: point[2] for point in run["curves"][name]["points"]}


def test_a_real_run(out, model, env, shown):
    small = "--grpo-prompts-per-step 2 --grpo-group-size 4 --rl-max-new-tokens 4 --lr 0.01 --rl-prompts-per-eval 2"
    run = train(out, "--hf-model", model, "--langrl-env-config", env, small, "--train-iters 3 --rl-profile")
    (page,) = shown(out)
    assert page["curves"].keys() == {name for line in run.metrics for name in line} - {"iteration"}
    for name in page["curves"]:
        expected = {line["iteration"]: line[name] for line in run.metrics if name in line}
        assert values(page, name) == pytest.approx(expected, rel=1e-5)
    times = {phase: sum(line[f"time/{phase}"] for line in run.steps) for phase in ("generate", "train")}
    assert dict(page["seconds"]) == pytest.approx(times) and dict(page["profile"])["forward_backward"] > 0
    assert (page["rolloutBatches"], page["environments"], page["notes"]) == (2, ["toy"], [])
    assert [finding["title"] for finding in page["findings"]] == ["Mostly cut off"]

    files = {(file["kind"], file["step"]): file["groups"] for file in page["files"]}
    assert list(files) == [("rollouts", 1), ("rollouts", 3), ("eval", 0), ("eval", 3)]
    recorded = sorted(run.rollouts(3), key=lambda r: (r["group"], -r["reward"]))
    responses = [(group, each) for group in files["rollouts", 3] for each in group["responses"]]
    for record, (group, each) in zip(recorded, responses, strict=True):
        assert (group["prompt"][0]["text"], each["messages"][0]["text"]) == (record["prompt"], record["response"])
        assert (each["reward"], each["advantage"]) == pytest.approx((record["reward"], record["advantage"]), rel=1e-5)

    # The charts and the findings name metrics, and would fall silent if one were renamed.
    source = (FOLDER.parent.parent / "megatron_rl/report/static/page.js").read_text("utf-8")
    of_other_methods = {
        "sft/loss",
        "distill/kl",
        "value_model/loss",
        "value_model/explained_variance",
        "rl/dropped_share",
    }
    charted = set(re.findall(r'key: "(.*?)"', source)) - of_other_methods
    assert charted | step(1, envs=("toy",)).keys() <= run.metrics[1].keys()


def test_stored_runs_need_no_torch(tmp_path):
    for stored in FOLDER.glob("format_*.tar.xz"):
        with tarfile.open(stored) as archive:
            archive.extractall(tmp_path / stored.name, filter="data")
    script = "import sys; sys.modules.update(torch=None, megatron=None, transformers=None, numpy=None)\n"
    script += "from megatron_rl.cli.main import main; main()"
    runs = [tmp_path / "format_1.tar.xz" / name for name in ("run", "whole")]
    words = [sys.executable, "-c", script, "report", *runs, "--output", tmp_path / "page.html"]
    subprocess.run(words, check=True, cwd=FOLDER.parent.parent)
    killed, whole = data_of(tmp_path / "page.html")
    assert (killed["steps"], whole["steps"]) == ([0, 2], [0, 4])
    assert [file["step"] for file in killed["files"]] == [1, 3, 0] and "no rollout files" in whole["notes"][0]


def judged(folder, lines):
    return findings.findings(History(write_run(folder, lines) / "metrics.jsonl", ALL_STEPS, 4, print))


@pytest.mark.parametrize(
    ("late", "title", "remedy"),
    [
        ({"constant_group_share": 0.85}, "Constant groups", "--rl-default-temperature"),
        ({"constant_group_share": 1, "correct_share": 1}, "Constant groups", "too easy"),
        ({"constant_group_share": 1, "correct_share": 0}, "Constant groups", "easier prompts"),
        ({"constant_group_share": 1, "unscored_share": 1}, "Unscored responses", "megatron-rl score"),
        ({"failed_share": 0.2, "unscored_share": 0.2}, "Unscored responses", "--rl-max-failed-share"),
        ({"cut_off_share": 0.55}, "Mostly cut off", "--rl-max-new-tokens"),
        ({"cut_off_share": 0.55, "turns_mean": 1.5}, "Mostly cut off", "max_turns"),
        ({"kept_share": 0}, "Nothing to train on", "some of the time"),
        ({"logprob_mismatch_mean": 0.03}, "Growing mismatch", "preflight"),
        ({"logprob_mismatch_mean": 0.03, "staleness_max": 2}, "Growing mismatch", "--rl-generation-lag"),
        ({"entropy": 0.02}, "Entropy collapse", "--grpo-kl-beta"),
        ({"kl_term": None}, "Values that are not finite", "--ckpt-step"),
        ({"kl_term": math.inf}, "Values that are not finite", "--ckpt-step"),
    ],
)
def test_each_failure_is_flagged_alone_with_real_flags(out, late, title, remedy):
    (finding,) = judged(out, [step(n, **late if n > 24 else {}) for n in range(1, 31)])
    assert finding.title == title and remedy in finding.remedy
    assert set(re.findall(r"--[a-z-]+", finding.remedy)) - {"--details"} <= set(options.short_help().split())


@pytest.mark.parametrize(
    "changes",
    [
        lambda n: {},
        lambda n: {"cut_off_share": 0.9, "constant_group_share": 1} if n < 20 else {},  # it has passed
        lambda n: {"cut_off_share": 0.5, "constant_group_share": 0.75},
        lambda n: {"logprob_mismatch_mean": 1e-6 * n**2},  # growing, but rounding
        lambda n: {"logprob_mismatch_mean": 0.04 if n % 4 != 1 else 1e-5},  # a lag, which evaluations empty
        lambda n: {"logprob_mismatch_mean": 5} if n == 30 else {},
        lambda n: {"entropy": 0.01, "correct_share": 0.97} if n > 20 else {},  # solved
        lambda n: {"kept_share": 0.06},  # OREAL's pairs
        lambda n: {"entropy": 0.01},  # a low temperature
    ],
)
def test_healthy_runs_are_not_flagged(out, changes):
    assert judged(out, [step(n, **changes(n)) for n in range(1, 31)]) == []


@pytest.mark.parametrize(("metric", "tile"), [("sft/loss", "sftLoss"), ("distill/kl", "teacherKl")])
def test_a_run_without_rewards_is_not_blamed_for_them(out, shown, metric, tile):
    (page,) = shown(run_without_rewards(out, metric))
    assert (page["findings"], page["notes"], page["reward"], page["rolloutBatches"]) == ([], [], [], 30)
    assert page[tile] == pytest.approx([fmean(3 / n for n in steps) for steps in (range(1, 7), range(25, 31))])
    assert ("generate" in dict(page["seconds"])) == (metric == "distill/kl")


def test_rewards_are_judged_wherever_they_are_meant_to_be(out):
    def titles(lines):
        return [(finding.title, finding.where) for finding in judged(out, lines)]

    lines = [unscored_step(n, "distill/kl") for n in range(1, 31)]
    assert titles([line | {"rl/failed_share": 0.5} for line in lines]) == [("Unscored responses", "")]
    beside = [line | step(line["iteration"], unscored_share=0.6) | {"env/sums/unscored_share": 0} for line in lines]
    assert titles(beside) == []
    assert titles([line | {"env/sums/constant_group_share": 1} for line in beside]) == [("Constant groups", "sums")]
    assert ("Unscored responses", "") in titles([unscored_step(n, "another/loss") for n in range(1, 31)])


def test_a_trend_starts_where_its_metric_does(out):
    lines = [step(n, logprob_mismatch_mean=0.003 if n < 40 else 0.15) for n in range(1, 61)]
    for line in lines[:25]:  # a frozen policy
        del line["rl/logprob_mismatch_mean"]
    assert [finding.title for finding in judged(out, lines)] == ["Growing mismatch"]


@pytest.mark.parametrize("words", [(), ("--steps", 4)])
def test_a_run_that_died_before_its_metrics_is_not_called_healthy(out, shown, words):
    write_run(out, [step(n) for n in (1, 2, 3)], rollouts_4=[rollout(0, None, failure="KeyError")])
    (page,) = shown(out, *words)
    assert [finding["title"] for finding in page["findings"]] == ["Unfinished step"] and page["files"][0]["step"] == 4


def test_findings_count_rollout_batches_and_look_into_each_environment(out):
    lines = [step(n, envs=("a", "b/c"), logprob_mismatch_mean=0.5) for n in range(1, 41)]
    for line in lines:
        line["env/b/c/cut_off_share"] = 1.0
        line["time/generate"] *= line["iteration"] % 10 == 1
    cut_off, mismatch = judged(out, lines)
    assert (cut_off.where, mismatch.title) == ("b/c", "Large mismatch")
    assert cut_off.evidence == "100% of responses hit the length limit in the last 2 rollout batches."


@pytest.mark.parametrize("limit", [1, 2, 7, 300])
def test_merged_points_are_exact(limit):
    series, curve = [math.sin(n) + 50 * (n == 333) for n in range(1000)], Curve(limit)
    for number, value in enumerate(series):
        curve.add(number, 2.0 * number, value)
    points, first = curve.shown()["points"], 0
    assert limit / 2 <= len(points) <= limit
    for last, *rest in points:
        own = series[first : last + 1]
        assert rest == pytest.approx([2 * last, fmean(own), min(own), max(own)], rel=1e-5)
        first = last + 1
    assert first == 1000 and curve.ends == [(0, series[0]), (999, series[-1])]


def test_page_and_memory_do_not_grow_with_the_run(tmp_path):
    def cost(scale):
        lines = [{"iteration": n, "time/step": 1.5, "rl/reward_mean": n % 7} for n in range(1, 256 * scale + 1)]
        rollouts = [rollout(g, r, response="word " * 40 * scale) for g in range(2 * scale) for r in range(3)]
        run = write_run(tmp_path / str(scale), lines, **{f"rollouts_{n}": rollouts for n in range(1, 2 * scale)})
        gc.collect()  # so that each report meets the collector at the same points
        tracemalloc.start()
        page = report(tmp_path / "page.html", run, "--points", 32, "--files", 2, "--groups", 2, "--characters", 100)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return len(json.dumps(data_of(page))), peak

    cost(1)  # imports
    assert cost(16) == pytest.approx(cost(2), rel=0.2)


def test_what_is_left_out_is_said_and_can_be_chosen(out, shown):
    text = "begin" + "." * 3000 + "finish"
    rollouts = [rollout(g, r, env_id="ab"[g >= 9], response=text) for g in range(12) for r in range(21)]
    write_run(out, [step(n) for n in range(1, 41)], **{f"rollouts_{n}": rollouts for n in range(11, 41, 10)})
    (run,) = shown(out, "--points", 10, "--files", 2, "--groups", 4, "--responses", 3, "--characters", 11)
    assert [file["step"] for file in run["files"]] == [11, 31] and run["files"][0]["total"] == 12
    chosen = run["files"][0]["groups"]
    assert [group["name"] for group in chosen] == ["0", "1", "9", "10"]
    assert [each["reward"] for each in chosen[3]["responses"]] == [20, 10, 0] and chosen[3]["size"] == 21
    assert chosen[0]["responses"][0]["messages"] == [{"role": "", "text": "begin", "omitted": 3000, "end": "finish"}]
    causes = ["--points", "--files", "--rl-keep-rollouts", "--groups", "--responses", "--characters"]
    assert [re.search("--[a-z-]+", note)[0] for note in run["notes"]] == causes

    (run,) = shown(out, "--steps", "25:31", "--groups", 12, "--responses", 21, "--characters", len(text))
    assert list(values(run, "grad_norm")) == list(range(25, 32)) and [file["step"] for file in run["files"]] == [21, 31]
    assert run["notes"] == ["Only steps 25 to 31 are shown and judged (--steps)."]


def test_episodes_replays_and_rollouts_in_any_order(out, shown):
    turns = [{"role": ("assistant", "tool")[n % 2], "content": f"{n}" + "x" * 900 * (n == 8)} for n in range(9)]
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which?"}]}]
    bare = {"group": "bare", "prompt_tokens": [5, 6], "response_tokens": [7, 2], "reward": None}
    episode = rollout(0, 1, turns=turns, loss_mask=[1, 0, 1], prompt=prompt, images=[{"sha256": "0"}])
    write_run(out, [], rollouts_1=[bare, episode, bare | {"prompt_tokens": [9], "reward": 2}])
    replayed, played = shown(out, "--characters", 400)[0]["files"][0]["groups"]
    scored, unscored = replayed["responses"]
    assert (replayed["prompt"][0]["text"], scored["prompt"][0]["text"], unscored["prompt"]) == ("5 6", "9", None)
    assert unscored["messages"] == [{"role": "token ids", "text": "7 2"}] and unscored["advantage"] is None
    (response,) = played["responses"]
    assert (played["prompt"][0]["text"], played["images"], response["tokens"]) == ("[image]Which?", 1, 2)
    roles = ["assistant", "tool", "5 left out (--characters)", "tool", "assistant"]
    assert [message["role"] for message in response["messages"]] == roles
    assert sum(len(message["text"] + message.get("end", "")) for message in response["messages"]) == 400


def test_an_agents_turns_tool_calls_and_branches(out, shown):
    call = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    turns = [
        {"role": "assistant", "content": "Adding.", "tool_calls": [call]},
        {"role": "tool", "name": "add", "tool_call_id": "call00000", "content": "b is missing", "is_error": True},
        {"role": "user", "content": "Summarise.", "branch": 1},
        {"role": "assistant", "content": "It failed.", "branch": 1},
    ]
    calls = [{"prompt_tokens": [5], "response_tokens": [6, 2]}, {"prompt_tokens": [7], "response_tokens": [2]}]
    written = {"group": 1, "calls": calls, "reward": 0}
    write_run(out, [], rollouts_1=[rollout(0, 1, turns=turns, turn_rewards=[-0.5, 0]), written])
    (played,), (replayed,) = (group["responses"] for group in shown(out)[0]["files"][0]["groups"])
    assert [played[name] for name in ("turns", "toolCalls", "toolErrors", "branches")] == [2, 1, 1, 2]
    assert played["messages"] == [
        {"role": "assistant", "text": 'Adding.\n→ add({"a": 1})', "turn": "1", "reward": "-0.5"},
        {"role": "tool", "text": "b is missing", "name": "add", "error": True},
        {"role": "user", "text": "Summarise.", "branch": "1"},
        {"role": "assistant", "text": "It failed.", "turn": "2", "branch": "1"},
    ]
    assert (replayed["turns"], replayed["tokens"], replayed["messages"][0]["text"]) == (2, 3, "6 2 2")


def test_a_run_that_is_killed_at_any_byte_of_a_write(out, shown):
    first, old = json.dumps(step(1)) + "\n", json.dumps({"iteration": 2, "grad_norm": 1}) + "\n"
    new = json.dumps(json.loads(old) | scores("a", 0.5)) + "\n"
    appending = [(first + old[:end], 1) for end in range(1, len(old) - 1)]
    rewriting = [(first + old + new[len(old) : end], 2) for end in (len(old) + 9, len(new))]
    path = write_run(out, []) / "metrics.jsonl"
    for text, last in [*appending, *rewriting, (first + "\0" * 9, 1)]:
        path.write_text(text)
        (run,) = shown(out)
        assert run["steps"][-1] == last and "metrics.jsonl is incomplete" in run["notes"][0]
    for text in ("", first[:20]):
        path.write_text(text)
        assert shown(out)[0]["steps"] == []


def test_a_file_that_is_pruned_meanwhile(out, shown, monkeypatch):
    write_run(out, [step(1), step(2)], rollouts_1=[rollout(0, 1)], rollouts_2=[rollout(0, 1)])
    spread = groups._spread
    pruned = out / "rollouts/iter_0000001.jsonl"
    monkeypatch.setattr(groups, "_spread", lambda *given: pruned.unlink(missing_ok=True) or spread(*given))
    (run,) = shown(out)
    assert [file["step"] for file in run["files"]] == [2] and "was removed" in run["notes"][0]


def test_runs_with_one_name_are_told_apart(tmp_path, shown, monkeypatch):
    names = ["a/x/run", "b/x/run", "y/run", "other"]
    folders = [write_run(tmp_path / name, [step(1)]) for name in names]
    monkeypatch.chdir(folders[-1])
    assert [run["name"] for run in shown(*folders[:-1], ".")] == names


def test_text_adds_nothing_to_the_markup_or_the_terminal(tmp_path, capsys):
    def markup(page):
        found, parser = [], HTMLParser()
        parser.handle_starttag = lambda *tag: found.append(tag)
        parser.feed(page.read_text("utf-8"))
        return found

    page = report(tmp_path / "hostile.html", hostile_run(tmp_path))
    assert all(line.isprintable() for line in capsys.readouterr().out.split("\n"))
    assert markup(page) == markup(report(tmp_path / "plain.html", write_run(tmp_path / "plain", [])))
    assert not any(name == "src" or (name == "href" and to[0] != "#") for _, own in markup(page) for name, to in own)
    assert data_of(page)[0]["files"][0]["groups"][0]["responses"][0]["messages"][0]["text"] == HOSTILE


@pytest.mark.parametrize(
    ("words", "file", "content", "message"),
    [
        ("", None, None, "required: RUN"),
        ("nowhere", None, None, "nowhere is not a folder"),
        (".", None, None, "such as run"),
        ("run ./run/", None, None, "given twice"),
        ("run --output run/metrics.jsonl", None, None, "ends in .html"),
        ("run --output run/metrics.jsonl/page.html", None, None, "choose another --output"),
        ("run --groups 0", None, None, "--groups"),
        ("run --steps 9:3", None, None, "not a step or a range"),
        ("run --steps 5:", None, None, "no step within --steps"),
        ("run", "metrics.jsonl", '{"iteration": 1}\n0.5}\n{"iteration": 3}\n', "line 2 is not valid JSON"),
        ("run", "metrics.jsonl", '{"iteration": 1}\n{"iteration": 2,}\n', "line 2 is not valid JSON"),
        ("run", "metrics.jsonl", "step,reward", "line 1 is not valid JSON"),
        ("run", "metrics.jsonl", [{"step": 1}], "line 1: iteration is None"),
        ("run", "metrics.jsonl", [step(2), step(1)], "iteration 1 follows 2"),
        ("run", "metrics.jsonl", [step(1, entropy="high")], "rl/entropy is 'high'"),
        ("run", "eval/iter_0000001.jsonl", [rollout(0, 1, format=99)], "upgrade megatron_rl"),
        ("run", "eval/iter_0000001.jsonl", [{"reward": 1}], "line 1: group is None"),
        ("run", "eval/iter_0000001.jsonl", [rollout(0, 1, turns=3)], "turns is 3"),
        ("run", "profiles/profile.jsonl", [{"iteration": 1, "seconds": 3}], "no seconds by phase"),
    ],
)
def test_bad_input(out, monkeypatch, capsys, words, file, content, message):
    monkeypatch.chdir(write_run(out, [step(1)]).parent)
    if file:
        (out / file).write_text(content) if isinstance(content, str) else write_lines(out / file, content)
    with pytest.raises(SystemExit, match="2"):
        report("page.html", *words.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line and not list(out.parent.rglob("*.html*"))
