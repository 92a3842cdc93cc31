"""benchmarks/stages: what is left after a hang or a failure, and the profile's arithmetic.

`make test-gpu-rehearsal` runs the real stages, TRL's too.
"""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import roofline
from benchmarks.stages import __main__ as stages
from benchmarks.stages import correctness, profiles, watched
from benchmarks.stages.plan import ROOT, Plan
from benchmarks.stages.stage import Stage
from benchmarks.stages.supervisor import supervise
from benchmarks.stages.traces import summarise
from megatron_rl.errors import UserError
from megatron_rl.preflight import reference, workload
from megatron_rl.preflight.runs import Run
from tests.launcher import command, read_lines, wait_until

TINY = workload.SIZES["tiny"]
PRELUDE = """
import json, os, subprocess, sys, time
from pathlib import Path
from benchmarks.stages.results import Results
plan = json.loads(sys.argv[1])
results = Results(Path(plan["output"]), plan["name"])
"""
PASSES = "results.add('part', 'passed', rate=1 / 3, lost=float('nan'), flags=plan['flags'])"
HANGS = """
import os, pathlib, signal, time
def stuck_in_the_run():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pathlib.Path("started").write_text(f"{os.getpid()}\\n")
    time.sleep(600)
stuck_in_the_run()
"""


def script(body, plan):
    return [sys.executable, "-c", PRELUDE + body, json.dumps(dataclasses.asdict(plan))]


def read(folder):
    return json.loads((folder / "results.json").read_text(), parse_constant=pytest.fail)["stages"]


def started(folder):
    """The id of the process that runs HANGS there."""
    wait_until(lambda: (folder / "started").exists() and (folder / "started").read_text().endswith("\n"))
    return int((folder / "started").read_text())


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def plan(tmp_path, out):
    return Plan("profile", str(out), str(tmp_path), time.time() + 600, 300, ["gradients"], [], rehearses=True)


@pytest.fixture
def stage(plan):
    stage = Stage(plan)
    stage.results.begin()
    return stage


@pytest.fixture
def run(tmp_path, out, monkeypatch):
    """The command, with a script in place of each stage."""
    monkeypatch.setattr(stages, "WHEELS", tmp_path / "wheels")

    def run(words="", **bodies):
        monkeypatch.setattr(stages, "stage_command", lambda plan: script(bodies[plan.name], plan))
        return stages.run(["--output-dir", str(out), *words.split()])

    return run


def test_a_stage_that_fails_keeps_its_parts_and_hides_no_other(run, out, capfd):
    crashes = f"{PASSES}; raise MemoryError('no room')"
    assert run(correctness=crashes, profile=f"results.add('other', 'FAILED', 'too far'); {PASSES}", trl=PASSES) == 1
    results = read(out)
    assert {name: entry["outcome"] for name, entry in results.items()} == {
        "correctness": "FAILED",
        "profile": "FAILED",
        "trl": "passed",
    }
    assert results["correctness"]["reason"] == "MemoryError: no room"
    assert results["correctness"]["parts"] == {"part": {"outcome": "passed", "rate": 0.3333, "lost": None, "flags": []}}
    assert sorted(os.listdir(out)) == ["correctness.log", "profile.log", "results.json", "trl.log"]
    assert "Traceback" in (out / "correctness.log").read_text() and "too far" in capfd.readouterr().out


def test_stages_are_chosen_by_name_and_add_to_one_file(run, out):
    assert run("--stages trl,profile", trl=PASSES, profile="results.add('part', 'skipped')") == 1
    assert run("--stages profile --rl-offload-reference", profile=PASSES) == 0
    assert [(name, entry["outcome"]) for name, entry in read(out).items()] == [("trl", "passed"), ("profile", "passed")]
    assert read(out)["profile"]["parts"]["part"]["flags"] == ["--rl-offload-reference"]


def test_packed_wheels_reach_the_stages(run, tmp_path):
    (tmp_path / "wheels").mkdir()
    with zipfile.ZipFile(wheel := tmp_path / "wheels" / "packed-1-py3-none-any.whl", "w") as archive:
        archive.writestr("packed/__init__.py", "")
    assert run("--stages trl", trl=f"import packed; {PASSES}") == 0
    wheel.write_text("torn")
    with pytest.raises(UserError, match="pack_wheels"):
        run("--stages trl")


def test_a_stage_that_hangs_is_killed_with_its_runs_and_leaves_all_their_stacks(plan, tmp_path, out):
    class EndsOnceStuck:
        name, output, scratch = plan.name, plan.output, plan.scratch
        deadline = property(lambda self: started(tmp_path) and time.time())

    body = f"""{PASSES}
os.chdir(plan["scratch"])
os.makedirs("1-run/output")
def stuck_in_the_stage():
    subprocess.run([sys.executable, "-c", {HANGS!r}], stderr=open("1-run/output/0.txt", "w"), process_group=0)
stuck_in_the_stage()"""
    supervise(script(body, plan), os.environ | {"PYTHONPATH": str(ROOT)}, EndsOnceStuck())
    entry, log = read(out)["profile"], (out / "profile.log").read_text()
    assert entry["outcome"] == "FAILED" and "took too long" in entry["reason"] and [*entry["parts"]] == ["part"]
    assert "in stuck_in_the_stage" in log and "in stuck_in_the_run" in log
    wait_until(lambda: is_gone(started(tmp_path)))


def test_a_run_that_hangs_is_killed_with_its_children_and_the_stage_goes_on(stage, tmp_path, out, monkeypatch):
    def wait(process, timeout, real=subprocess.Popen.wait):
        return real(process, 0 if started(tmp_path) and timeout == 300 else timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", wait)
    (log := tmp_path / "output" / "0.txt").parent.mkdir()
    silent = "import faulthandler; faulthandler.disable()"  # or its stack would interleave with the child's
    parent = f"{silent}; import subprocess, sys; subprocess.run([sys.executable, '-c', {HANGS!r}])"
    with stage.part("hangs") as figures:
        figures["before"] = 1
        Run(tmp_path, stage.python(["-c", parent], log, tmp_path)).check()
    with stage.part("raises"):
        raise KeyError("a bug")
    with stage.part("next"):
        pass
    hangs, raises, last = read(out)["profile"]["parts"].values()
    assert hangs["before"] == 1 and "killed, as the run took over 300 s" in hangs["reason"]
    assert [part["outcome"] for part in (hangs, raises, last)] == ["FAILED", "FAILED", "passed"]
    assert "in stuck_in_the_run" in log.read_text()
    wait_until(lambda: is_gone(started(tmp_path)))


def test_no_run_starts_when_the_stages_time_is_up(plan, tmp_path):
    stage = Stage(dataclasses.replace(plan, deadline=time.time()))
    assert stage.python(["-c", "open('ran', 'w')"], tmp_path / "log", tmp_path) == 1
    assert "time was up" in (tmp_path / "log").read_text() and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("body", "outcome", "tests"),
    [
        ("pass", "passed", "2 passed, 0 failed, 0 skipped"),
        ("assert case == 'a b'", "FAILED", "1 passed, 1 failed, 0 skipped"),
        ("case == 'a b' or os._exit(3)", "FAILED", "1 passed, 0 failed, 0 skipped"),
        ("pytest.skip('no Triton')", "FAILED", "0 passed, 0 failed, 2 skipped"),
    ],
)
def test_the_kernels_tests_are_counted_however_they_end(stage, tmp_path, out, monkeypatch, body, outcome, tests):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    source = f"import os, pytest\n@pytest.mark.parametrize('case', ['a b', 'c'])\ndef test_it(case): {body}"
    (file := tmp_path / "test_some_kernel.py").write_text(source)
    correctness.run_tests(stage, file)
    part = read(out)["profile"]["parts"][file.name]
    assert (part["outcome"], part["tests"]) == (outcome, tests)


def test_a_mistake_is_named(run, out, plan):
    with pytest.raises(UserError, match="did you mean profile"):
        run("--stages trl,profiles")
    with pytest.raises(UserError, match=r"^no GPU$"):
        run(correctness="print('error: no GPU', file=sys.stderr); sys.exit(2)")
    (out / "results.json").write_text('{"mine": 1}')
    with pytest.raises(UserError, match="not written by this command"):
        run(correctness=PASSES)
    for change, message in (
        ({"checks": ["graph"]}, "did you mean graphs"),
        ({"flags": ["--lr", "1"]}, "--lr is for the checks to choose"),
        ({"flags": ["--num-experts", "8"]}, "one dense model"),
    ):
        with pytest.raises(UserError, match=message):
            Stage(dataclasses.replace(plan, **change)).check_the_plan()


def test_a_gpus_trace_counts_overlapping_kernels_once():
    spans = [
        ("kernel", "gemm", 0, 100),
        ("kernel", "norm", 50, 100),
        ("gpu_memcpy", "Memcpy DtoH", 300, 10),
        ("kernel", "gemm", 400, 40),
        ("gpu_user_annotation", "Optimizer.step", 0, 1000),
        ("cuda_runtime", "cudaGraphLaunch", 0, 5),
        ("cuda_driver", "cuLaunchKernelEx", 390, 5),
        ("cuda_runtime", "cudaMemcpyAsync", 10, 20),
        ("cuda_runtime", "cudaStreamSynchronize", 30, 280),
    ]
    events = [dict(zip(("cat", "name", "ts", "dur"), span, strict=True), ph="X") for span in spans]
    summary = summarise([{"ph": "M", "name": "process_name"}, *events], has_gpu=True)
    assert summary.pop("top_kernels")[:2] == [["gemm", pytest.approx(140e-6), 2], ["norm", 100e-6, 1]]
    assert summary == pytest.approx(
        {
            "busy_seconds": 200e-6,
            "waiting_seconds": 300e-6,
            "kernels": 4,
            "launches": 2,
            "graph_launches": 1,
            "waits": 1,
        }
    )


def test_the_traced_and_the_timed_decoding_read_as_much_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    watch, generator = watched.DecodingWatch(2, requests=4, new_tokens=512), SimpleNamespace(tokens_sampled=0)
    step = watch.around(lambda own: setattr(own, "tokens_sampled", own.tokens_sampled + 4))
    for _ in range(2):
        watch.before_each_step()
        for _ in range(512):
            step(generator)
    windows = [(w["steps"], w["tokens"], w["mean_length"], "trace" in w) for w in read_lines(watched.WINDOWS)]
    assert windows == [(256, 1024, 256, False), (32, 128, 256, True)]


def test_a_decoding_steps_bytes_are_the_matrices_and_the_cache_of_transformers(tmp_path):
    model = reference.load(workload.write_model(tmp_path, TINY))
    cache = model(model.dummy_inputs["input_ids"][:1], use_cache=True).past_key_values
    numbers = sum(each.numel() for each in model.parameters() if each.ndim == 2)
    numbers += sum(layer.keys.numel() + layer.values.numel() for layer in cache.layers)
    assert roofline.decoding_bytes(TINY, cache.get_seq_length()) == 2 * numbers


def run_watched(options):
    sys.argv[1:1] = options
    watched.main()
    sys.exit(0)


def run_watched_with_a_profiler_that_crashes(options):
    import torch

    torch.profiler.profile.start = lambda self: os._exit(11)
    run_watched(options)


def test_the_profile_measures_real_runs_and_keeps_the_times_if_the_profiler_crashes(stage, out, monkeypatch):
    def launcher(*options):
        program = run_watched if "--decoding" in options else run_watched_with_a_profiler_that_crashes
        before = functools.partial(program, ["--stand-ins", *options])
        return lambda words, logs: command(logs / "rank", *map(Path, words), check=False, before=before).statuses[0]

    monkeypatch.setattr(stage, "launcher", launcher)
    monkeypatch.setattr(profiles, "WARM_UP", 0)
    monkeypatch.setattr(profiles, "_TRACED_STEP", 2)
    stage.flags += ["--inference-dynamic-batching-num-cuda-graphs", "1", "--cuda-graph-impl", "local"]
    profiles.perform(stage)
    _, decoding, training = read(out)["profile"]["parts"].values()
    assert decoding["outcome"] == "passed", decoding
    assert decoding["bandwidth_share"]["target"] == 0.6 and decoding["kernels"] > 0 and decoding["top_kernels"]
    assert decoding["run_metrics"]["inference/graph_step_share"] > 0.5
    assert training["outcome"] == "FAILED" and "status 11" in training["reason"] and training["mfu"]["value"] > 0
