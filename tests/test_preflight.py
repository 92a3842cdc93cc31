"""The GPU harness at a tiny size: each check passes on a sound run, and fails on a broken one.

A CPU has no graphs or FP8. Here those checks get an eager run's results, doctored, which tests their verdicts;
test_transformer_engine.py runs them on the stand-ins.
"""

import math
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from megatron_rl.device.patching import replace
from megatron_rl.errors import UserError
from megatron_rl.packing.bins import Sharding
from megatron_rl.preflight import reference, workload
from megatron_rl.preflight.checks import CHECKS, STEPS, Machine
from megatron_rl.preflight.launching import Processes
from megatron_rl.preflight.layout import Layout
from megatron_rl.preflight.report import Plan, make_checks, report
from megatron_rl.preflight.runs import RunFailed, Runs
from megatron_rl.rollout import Rollout
from megatron_rl.rollouts import policy
from tests.launcher import command, read_lines, train, wait_until, write_lines

ROOT = Path(__file__).parent.parent
CPU = Machine(False, "needs a GPU", "needs a GPU", lambda recipe: "needs a GPU")
LACKS_NOTHING = Machine(False, None, None, lambda recipe: None)
TINY = workload.SIZES["tiny"]
RUN_ON_A_CPU = ("defaults", "gradients", "sampler", "learning", "refit", "resume", "offload")


def forked(ranks=1, before=None):
    """Launches a run quickly. `before` is as for `command`."""

    def launch(words, logs):
        run = command(logs / "rank", *words, ranks=ranks, check=False, before=before)
        (logs / "0.txt").write_text(run.out + run.err)
        return next(filter(None, run.statuses), 0)

    return launch


def check(folder, names, launch, flags="", machine=CPU, ranks=1, **plan):
    return list(make_checks(Plan(folder, names.split(), "tiny", flags.split(), **plan), machine, launch, ranks))


def assert_pass(results):
    assert report(iter(results), allows_skips=False) == 0


def assert_fails(results, *causes):
    """For these causes and no other."""
    (result,) = results
    wrong = [measure.name for measure in result.measures if not measure.holds] + [result.reason] * bool(result.reason)
    assert result.outcome == "FAILED" and len(wrong) == len(causes), wrong
    assert all(cause in name for cause, name in zip(causes, wrong, strict=True)), wrong
    assert report(iter(results), allows_skips=True) == 1


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Every check's result, and a copy of each run by its name."""
    copies, launch = tmp_path_factory.mktemp("copies"), forked()

    def launch_and_copy(words, logs):
        status = launch(words, logs)
        shutil.copytree(logs.parent, copies / logs.parent.name.partition("-")[2])
        return status

    folder = tmp_path_factory.mktemp("sound")
    return check(folder, " ".join(CHECKS), launch_and_copy, both_layers=True), copies, folder


@pytest.fixture
def doctored(sound):
    """A launcher that runs nothing. It copies a sound run, and applies the changes given for that run's name."""

    def doctored(**changes):
        def launch(words, logs):
            name = logs.parent.name.partition("-")[2]
            source = name.removeprefix("fp8-") if (sound[1] / name.removeprefix("fp8-")).exists() else "eager"
            shutil.copytree(sound[1] / source, logs.parent, dirs_exist_ok=True)
            launch.commands[name] = " ".join(words)
            for change in changes.get(name.replace("-", "_"), ()):
                change(logs.parent)
            return 0

        launch.commands = {}
        return launch

    return doctored


def metric(name, value, step=None):
    def change(folder):
        lines = read_lines(folder / "metrics.jsonl")
        new = [line | {name: value} if step in (None, line["iteration"]) else line for line in lines]
        write_lines(folder / "metrics.jsonl", new)

    return change


def exported(step, edit, part=""):
    def change(folder):
        path = folder / "hf" / f"iter_{step:07d}" / "model.safetensors"
        torch.manual_seed(0)
        save_file({name: edit(w) if part in name else w for name, w in load_file(path).items()}, path)

    return change


def noise(share):
    return lambda tensor: tensor * (1 + share * torch.randn_like(tensor))


ON_GRAPHS = [metric("inference/graph_step_share", 0.9), metric("inference/graph_captures", 1)]


def test_a_cpu_passes_what_it_can_and_a_skip_fails_unless_allowed(sound, capsys):
    results, copies, folder = sound
    passed = [(result.check, result.layers) for result in results if result.outcome == "passed"]
    assert passed == [(name, "local") for name in RUN_ON_A_CPU]
    assert report(iter(results), allows_skips=True) == 0
    assert capsys.readouterr().out.endswith("7 passed, 0 failed, 7 skipped\n")
    assert all("needs a GPU" in result.reason for result in results if result.outcome == "skipped")
    assert report(iter(results), allows_skips=False) == 1
    assert len(list(copies.iterdir())) == 7, "sampler and learning share a run"
    assert not [*folder.glob("*/hf"), *folder.glob("*/checkpoints")]


@pytest.mark.parametrize(
    "flags",
    [
        "--bf16 --use-distributed-optimizer --overlap-grad-reduce",
        "--expert-model-parallel-size 2 --moe-enable-routing-replay",
    ],
)
def test_two_ranks_pass_in_bf16_and_with_experts(tmp_path, flags):
    assert_pass(check(tmp_path, "gradients refit", forked(2), flags, ranks=2))


def skip_the_reduction():
    from megatron.core.distributed import DistributedDataParallel

    DistributedDataParallel.finish_grad_sync = lambda *args, **kwargs: None


def test_gradients_that_are_not_reduced_fail_even_in_bf16(tmp_path):
    results = check(tmp_path, "gradients", forked(2, skip_the_reduction), "--bf16", ranks=2)
    assert_fails(results, "worst gradient error", "norm")


@pytest.mark.parametrize(
    ("change", "causes"),
    [
        (exported(1, lambda w: w.roll(1), "1.self_attn.k_norm"), ["layers.1.self_attn.k_norm"]),
        (exported(1, lambda w: w * 1.06), ["the gradient's norm"]),
        (exported(1, lambda w: w * math.nan, "model.norm"), ["model.norm", "the gradient's norm"]),
    ],
)
def test_a_wrong_gradient_fails_at_the_bf16_tolerance(tmp_path, doctored, change, causes):
    assert_fails(check(tmp_path, "gradients", doctored(gradients=[change]), "--bf16"), *causes)


def refit_once():
    from megatron_rl.generation.megatron.inference_model import InferenceModel

    def refit(self, real=InferenceModel.refit):
        real(self)
        self.refit = lambda: None

    InferenceModel.refit = refit


def test_stale_weights_fail_even_in_bf16(tmp_path):
    results = check(tmp_path, "refit", forked(before=refit_once), "--bf16")
    assert_fails(results, "mean log-prob gap", "max log-prob gap", "updated weights", "first weights")


def probe_for_nothing():
    async def episode(agent, episode):
        raise ValueError("out of order")

    replace("megatron_rl.rollouts.live:_Probe.episode", episode)


def stop_in_the_probe():
    from megatron_rl.runtime.heartbeat import HEARTBEAT

    async def episode(agent, episode):
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: HEARTBEAT.stopping)
        await episode.generate(max_new_tokens=16)

    replace("megatron_rl.rollouts.live:_Probe.episode", episode)


@pytest.mark.parametrize(("before", "fails"), [(probe_for_nothing, True), (stop_in_the_probe, False)])
def test_a_refit_is_not_verified_without_a_sample(out, model, env, before, fails):
    flags = "--train-iters 1 --lr 0 --eval-iters 0 --grpo-kl-beta 0 --rl-reward-workers 1"
    flags += " --rl-inference-tensor-model-parallel-size 1 --rl-verify-model-weights-swap"
    run = train(out, "--hf-model", model, "--langrl-env-config", env, flags, before=before, check=False)
    assert "refit verified" not in run.out
    assert (run.statuses == [1]) == ("the inference model sampled nothing" in run.err) == fails


@pytest.mark.parametrize(
    ("tokens", "logprobs", "outputs", "gap"),
    [
        ([5, 6], [-1.0, -2.0], [[-1.25, -1.5]], 0.5),
        ([5, 6], [-1.0, math.nan], [[-1.0, -2.0]], math.inf),
        ([5, 6], [-1.0, -2.0], [[-1.0, math.nan]], math.inf),
        ([5, 6], None, [[-1.0, -2.0]], math.inf),
        ([5, 6], [-1.0, -2.0], [], math.inf),
        ([], [], [[]], math.inf),
    ],
)
def test_a_gap_with_nothing_to_compare_is_infinite(monkeypatch, tokens, logprobs, outputs, gap):
    monkeypatch.setattr(policy, "compute_outputs", lambda *_: map(torch.tensor, outputs))
    ranks = SimpleNamespace(sharding=Sharding(), concatenate=list)
    trained = policy.Policy([], mock.Mock(), None, 1, ranks)
    assert trained.largest_gap(Rollout([1], tokens, logprobs=logprobs), trained.head) == gap


def test_a_resume_that_loses_the_optimizer_fails_even_in_bf16(tmp_path):
    def launch(words, logs):
        return forked()([*words, *["--no-load-optim"] * ("--load" in words)], logs)

    assert_fails(check(tmp_path, "resume", launch, "--bf16"), "difference in that step")


@pytest.mark.parametrize(
    ("name", "run", "change", "cause"),
    [
        ("sampler", "eager", metric("rl/logprob_mismatch_max", 0.01, step=3), "max log-prob gap"),
        ("sampler", "eager", metric("rl/logprob_mismatch_mean", None, step=3), "mean log-prob gap"),
        ("sampler", "eager", exported(STEPS - 1, noise(0.01)), "updated weights"),
        ("learning", "eager", metric("rl/reward_mean", 0.6, step=STEPS), "reward from"),
        ("refit", "refit", lambda folder: (folder / "output" / "0.txt").unlink(), "separate models"),
    ],
)
def test_doctored_results_fail(tmp_path, doctored, name, run, change, cause):
    assert_fails(check(tmp_path, name, doctored(**{run: [change]})), cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ([], "did not report inference/graph_step_share"),
        ([*ON_GRAPHS, metric("inference/graph_step_share", 0, step=2)], "share of engine steps"),
        ([*ON_GRAPHS, metric("inference/graph_step_share", None, step=2)], "share of engine steps"),
        ([*ON_GRAPHS, metric("inference/graph_captures", 2, step=STEPS)], "captures after"),
        ([*ON_GRAPHS, metric("rl/logprob_mismatch_mean", 0.02, step=2)], "over the eager engine's"),
        ([*ON_GRAPHS, exported(STEPS - 1, noise(0.5))], "updated weights"),
    ],
)
def test_graphs_fail_when_unused_captured_again_or_unlike_eager(tmp_path, doctored, changes, cause):
    assert_fails(check(tmp_path, "graphs", doctored(graphs=changes), "--bf16", LACKS_NOTHING), cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "worst gradient error"),  # the same as without FP8, so it was not on
        ({"fp8_gradients": [exported(1, torch.neg, "0.mlp.up_proj")]}, "layers.0.mlp.up_proj"),
        ({"fp8_gradients": [exported(1, lambda w: w / 2)]}, "the gradient's norm"),
        ({"fp8_gradients": [exported(1, noise(0.2))], "fp8": [metric("rl/logprob_mismatch_mean", 0.7)]}, "mean log"),
    ],
)
def test_fp8_fails_when_it_is_off_or_far_from_bf16(tmp_path, doctored, changes, cause):
    assert_fails(check(tmp_path, "fp8", doctored(**changes), machine=LACKS_NOTHING), cause)


@pytest.mark.parametrize("name", ["offload", "training-graphs"])
def test_offloading_and_training_graphs_fail_if_learning_stops(tmp_path, doctored, name):
    launch = doctored(**{name.replace("-", "_"): [*ON_GRAPHS, metric("rl/reward_mean", 0.5)]})
    assert_fails(check(tmp_path, name, launch, machine=LACKS_NOTHING), "reward from")


def test_the_users_fp8_and_graph_flags_reach_only_the_runs_that_are_about_them(tmp_path, doctored):
    launch = doctored(graphs=ON_GRAPHS, fp8=ON_GRAPHS, fp8_gradients=[exported(1, noise(0.2))])
    flags = "--bf16 --fp8-format=e4m3 --fp8-recipe blockwise --inference-dynamic-batching-num-cuda-graphs 3"
    assert_pass(check(tmp_path, "gradients graphs fp8", launch, flags, LACKS_NOTHING))

    def runs_with(words):
        return [name for name, line in launch.commands.items() if words in line]

    assert runs_with("--bf16") == runs_with("--transformer-impl transformer_engine") == [*launch.commands]
    assert runs_with("fp8-format") == runs_with("--fp8-format e4m3 --fp8-recipe blockwise") == ["fp8-gradients", "fp8"]
    assert runs_with("--cuda-graph-impl local") == runs_with("-num-cuda-graphs 3") == ["graphs", "fp8"]


def test_only_the_defaults_run_leaves_graphs_to_train(tmp_path, doctored):
    launch = doctored()
    assert_pass(check(tmp_path, "defaults sampler refit offload", launch))
    assert "cuda-graph" not in launch.commands.pop("defaults")
    assert all("--cuda-graph-impl none" in line for line in launch.commands.values())


def test_a_check_that_measures_nothing_fails(tmp_path, monkeypatch):
    monkeypatch.setitem(CHECKS, "sampler", lambda checks: iter(()))
    assert_fails(check(tmp_path, "sampler", None), "it measured nothing")


def test_a_check_that_raises_does_not_hide_the_next(tmp_path, doctored):
    launch = doctored(gradients=[lambda folder: (folder / "hf/iter_0000001/model.safetensors").write_text("torn")])
    results = check(tmp_path, "gradients learning", launch)
    assert_fails(results[:1], "SafetensorError")
    assert_pass(results[1:])


def test_a_hung_run_is_killed_at_its_limit_and_leaves_its_stacks(tmp_path, monkeypatch):
    (tmp_path / "megatron_rl").mkdir()  # Python looks in the working folder first
    (tmp_path / "megatron_rl" / "__init__.py").write_text("import time\ndef stuck(): time.sleep(600)\nstuck()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(RunFailed, match="killed, as the run took too long"):
        Runs(tmp_path, Processes(run_seconds=3).launch).train("hung")
    assert "Fatal Python error: Aborted" in (tmp_path / "1-hung/output/0.txt").read_text()


def test_a_refused_run_fails_with_its_reason_and_the_rest_go_on(tmp_path):
    results = check(tmp_path, "gradients graphs", forked(), "--pipeline-model-parallel-size 2")
    assert_fails(results[:1], "status 2: error: --pipeline-model-parallel-size 2 needs a multiple of 2 ranks")
    assert results[1].outcome == "skipped"


@pytest.mark.parametrize(
    ("flags", "layers", "heads", "experts"),
    [
        ("--tensor-model-parallel-size 8 --pipeline-model-parallel-size 4", 28, 16, 0),
        ("--pipeline-model-parallel-size 8 --rl-inference-tensor-model-parallel-size 32", 32, 32, 0),
        ("--pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 3", 48, 16, 0),
        ("--pipeline-model-parallel-size 4 --account-for-loss-in-pipeline-split", 31, 16, 0),
        ("--expert-model-parallel-size 32 --num-layers 10", 10, 16, 32),
        ("--moe-router-dtype fp32", 28, 16, 8),
    ],
)
def test_the_model_fits_the_layout(flags, layers, heads, experts):
    size = Layout.parse(flags.split()).fit(workload.SIZES["0.6b"])
    assert (size.layers, size.heads, size.experts) == (layers, heads, experts)


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        ("gradient", "", "did you mean gradients"),
        ("gradients", "--lr 1e-6", "--lr is for the checks to choose"),
        ("gradients", "--rl-algorithm prime", "--rl-algorithm is for the checks to choose"),
        ("gradients", "examples/qwen3-8b.sh", "without a recipe"),
        ("gradients", "--fp16", "no tolerances"),
        ("gradients", "--context-parallel-size two", "must be a number"),
    ],
)
def test_a_mistake_is_named_before_any_run(tmp_path, names, flags, message):
    with pytest.raises(UserError, match=message):
        check(tmp_path, names, None, flags)


def test_missing_packages_are_named_in_one_line(tmp_path):
    hide = "import sys; sys.modules.update(megatron=None, torch=None); from megatron_rl.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", hide, "preflight"], cwd=ROOT, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "lacks megatron-core, torch;" in line


@pytest.fixture(scope="module")
def gpu_script():
    return runpy.run_path(str(ROOT / "benchmarks" / "gpu.py"))


def test_the_flop_formula_agrees_with_torchs_counter(tmp_path, gpu_script):
    model, (prompt, response) = reference.load(workload.write_model(tmp_path, TINY)), (9, 12)

    def count(prompt, response):
        rollout = {"prompt_tokens": [5] * prompt, "response_tokens": [6] * response}
        with FlopCounterMode(display=False) as counter:
            reference.logprobs(model, rollout).sum().backward()
        length, counts = prompt + response - 1, counter.get_flop_counts()
        masked = 12 * TINY.layers * TINY.heads * TINY.head_dim * length * (length - 1) // 2
        rope = sum(sum(own.values()) for name, own in counts.items() if name.endswith("rotary_emb"))
        return counter.get_total_flops() - masked - rope

    assert gpu_script["training_flops"](TINY, prompt, [response]) == count(prompt, response)
    shared_prompt = count(prompt, 1) - 6 * TINY.vocabulary * TINY.hidden
    assert (
        gpu_script["training_flops"](TINY, prompt, [response, 3])
        == count(prompt, response) + count(prompt, 3) - shared_prompt
    )


def test_the_benchmark_reports_its_figures_or_why_not(tmp_path, gpu_script):
    sizes = {"bin_tokens": 256, "bins": 2, "prompts": 2, "new_tokens": 4}
    rows = {name: text for name, text, _ in gpu_script["benchmark"](tmp_path, TINY, CPU, forked(), 0.01, **sizes)}
    training, generation = rows.pop("training, local layers"), rows.pop("eager generation, local layers")
    rates = sorted(
        line["throughput/trained_tokens_per_s"] for line in read_lines(tmp_path / "1-training/metrics.jsonl")[2:]
    )
    assert training.startswith(f"{rates[1]:,.0f} tokens/s") and "MFU" in training and "peak memory" in generation
    assert len(rows) == 5 and set(rows.values()) == {"skipped: it needs a GPU"}
