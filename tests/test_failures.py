"""Impossible layouts, and one rank failing while the others wait."""

import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny
from tests.launcher import free_port, train
from tests.test_layouts import EP2, PP2, TP2
from tests.test_mistakes import assert_refused

BASE = "--train-iters 2 --lr 1e-3 --grpo-prompts-per-step 6 --rl-max-new-tokens 4"


@pytest.mark.parametrize(
    ("ranks", "layout", "words"),
    [
        (3, "--tensor-model-parallel-size 3", ["--tensor-model-parallel-size 3", "4 attention heads"]),
        (3, "--pipeline-model-parallel-size 3", ["--pipeline-model-parallel-size 3", "4 layers"]),
        (6, f"{TP2} {PP2}", ["--tensor-model-parallel-size 2 × --pipeline-model-parallel-size 2", "has 6"]),
        (3, "--context-parallel-size 2", ["--context-parallel-size 2", "has 3"]),
        (3, "--expert-model-parallel-size 3", ["--expert-model-parallel-size 3", "4 experts"]),
        (2, f"{TP2} {EP2}", ["--expert-tensor-parallel-size 2 × --expert-model-parallel-size 2", "has 2"]),
        (5, "", ["--global-batch-size 12", "5 data-parallel ranks"]),
        (3, "--rl-inference-tensor-model-parallel-size 3", ["--rl-inference-tensor-model-parallel-size 3", "heads"]),
        (
            2,
            "--rl-inference-pipeline-model-parallel-size 4",
            ["--rl-inference-pipeline-model-parallel-size 4", "has 2"],
        ),
        (2, f"{PP2} --num-layers-per-virtual-pipeline-stage 3", ["--num-layers-per-virtual-pipeline-stage 3"]),
        (2, f"{PP2} --num-virtual-stages-per-pipeline-rank 3", ["--num-virtual-stages-per-pipeline-rank 3"]),
        (2, f"{PP2} --decoder-first-pipeline-num-layers 5", ["--decoder-first-pipeline-num-layers 5"]),
        (2, "--context-parallel-size 2 --seq-length 50", ["--context-parallel-size 2", "--seq-length 50"]),
    ],
)
def test_an_impossible_layout_names_its_flags(out, moe_model, env, ranks, layout, words):
    flags = "--hf-model", moe_model, "--langrl-env-config", env, BASE, layout
    assert_refused(train(out, *flags, f"--rl-dry-run {ranks}", check=False), *words)


def test_every_rank_of_a_refused_launch_says_why(out, model, env):
    run = train(out, "--hf-model", model, "--langrl-env-config", env, BASE, EP2, ranks=2, check=False)
    assert run.statuses == [2, 2] and run.errs[0] == run.errs[1]
    assert len(run.errs[0].splitlines()) == 1 and "--expert-model-parallel-size 2 needs a model with experts" in run.err


def fail_in_the_second_step(rank, how):
    from megatron_rl.training import step

    original, calls = step.loss_func, []

    def loss_func(*args):
        calls.append(None)
        if os.environ["RANK"] == str(rank) and len(calls) == 2:
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise MemoryError("planted")
        return original(*args)

    step.loss_func = loss_func


@pytest.mark.parametrize(("rank", "ranks", "layout"), [(0, 2, ""), (3, 4, f"{TP2} {PP2}")])
def test_all_ranks_exit_with_the_failed_ranks_error(out, model, recorded, rank, ranks, layout):
    fail = functools.partial(fail_in_the_second_step, rank, "raise")
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 4 --lr 1e-3", layout
    run = train(out, *flags, ranks=ranks, check=False, before=fail)
    assert run.statuses == [1] * ranks
    for err in run.errs:
        assert err.startswith(f"error: rank {rank}: Traceback") and err.count("MemoryError: planted") == 1


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_does_not_leave_the_other_waiting(out, model, recorded, rank):
    kill = functools.partial(fail_in_the_second_step, rank, "kill")
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 4 --lr 1e-3"
    run = train(out, *flags, ranks=2, check=False, before=kill)
    assert (run.statuses[rank], run.statuses[1 - rank]) == (-signal.SIGKILL, 1) and "error: " in run.errs[1 - rank]


def test_under_torchrun_a_reward_failing_on_one_rank_ends_both(out, tmp_path, model):
    env = tiny.make_environment(tmp_path)
    (tmp_path / "reward.py").write_text(
        "import os\ndef digits(completions):\n    return [1 / (1 - int(os.environ['RANK']))] * len(completions)\n"
    )
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    script = Path(__file__).parent.parent / "train_rl.py"
    flags = "--hf-model", model, "--langrl-env-config", env, "--rl-output-dir", out, *BASE.split()
    flags += ("--rl-max-failed-share", "0.4")
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    result = subprocess.run(
        [sys.executable, *launcher.split(), script, *flags], env=loopback, capture_output=True, text=True, timeout=180
    )
    assert result.returncode != 0
    assert result.stderr.count("4 of 8 responses could not be scored: reward digits raised ZeroDivisionError") == 2
