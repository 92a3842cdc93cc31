"""Ctrl-C, a hang-up and the clock each leave a checkpoint from which the same run goes on."""

import functools
import os
import pty
import signal
import types

import pytest

from megatron_rl.device.patching import replace, wrap
from megatron_rl.storage.checkpoints import STATE, CheckpointFolder, iteration_name
from tests.disturb import at, together
from tests.launcher import train
from tests.test_resume import LIVE, assert_bit_equal, names


@pytest.fixture(scope="module")
def whole(tmp_path_factory, model, coin_env):
    """A rollout batch lasts two steps."""
    flags = "--hf-model", model, "--langrl-env-config", coin_env, LIVE, "--train-iters 6 --rl-export-hf-interval 0"
    flags += ("--rl-reward-workers 1",)
    return flags, train(tmp_path_factory.mktemp("whole") / "run", *flags)


def as_on_a_terminal():
    """A suite that runs in the background, or under nohup, inherits signals that are ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def ctrl_c_twice():
    ctrl_c()
    ctrl_c()


def hang_up():
    signal.raise_signal(signal.SIGHUP)


def lose_the_terminal():
    """From here on, a write to standard output gives EIO, and one to standard error EPIPE."""
    for descriptor, (reader, writer) in enumerate((pty.openpty(), os.pipe()), 1):
        os.dup2(writer, descriptor)
        os.close(reader)
    hang_up()


def under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def ctrl_c_while_starting():
    wrap("megatron_rl.config.assemble:resolve_start", lambda _: lambda *args: ctrl_c())


def test_ctrl_c_and_a_hang_up_save_and_stop(out, whole):
    flags, expected = whole

    def disturbed(*accidents, more=""):
        return train(out, *flags, more, check=False, before=together(as_on_a_terminal, *accidents))

    run = disturbed(ctrl_c_while_starting)
    assert run.statuses == [-signal.SIGINT] and run.err == "" and not out.exists()
    run = disturbed(at("update", 1, ctrl_c))
    assert run.statuses == [0] and run.err == ""
    assert "Ctrl-C again" in run.out and "the same command continues from step 1" in run.out
    run = disturbed(at("update", 1, ctrl_c_twice))
    assert run.statuses == [-signal.SIGINT] and run.err == "" and names(out / "checkpoints") == ["iter_0000001"]
    run = disturbed(at("engine step", 2, lose_the_terminal), more="--rl-verbose")
    assert run.statuses == [0] and names(out / "checkpoints") == ["iter_0000001", "iter_0000002"]
    run = disturbed(under_nohup, at("update", 1, hang_up))
    assert "checkpoint of step 2" in run.out and "done;" in run.out
    assert_bit_equal(run, expected)


def minutes_pass(each_step, rank=0):
    """On this rank alone. The others' clocks stand still."""
    from megatron.training.global_vars import get_train_state

    pace = 60 * each_step if os.environ.get("RANK", "0") == str(rank) else 0
    clock = types.SimpleNamespace(monotonic=lambda: pace * get_train_state().iteration)
    replace("megatron_rl.training.saving:time", clock)


def test_by_default_a_run_saves_every_half_hour_and_keeps_two(out, whole):
    flags, expected = whole
    slow = functools.partial(minutes_pass, 31)
    train(out, *flags, check=False, before=together(slow, at("update", 4)))
    assert CheckpointFolder(out / "checkpoints").steps() == [2, 3]  # the second is inside a rollout batch
    run = train(out, *flags, "--rl-save-interval-minutes 0", before=slow)
    assert "checkpoint of step 3" in run.out and "sampled again" not in run.err
    assert names(out / "checkpoints") == ["iter_0000002", "iter_0000003", "iter_0000006"]
    assert_bit_equal(run, expected)


def test_all_ranks_go_by_one_clock(out, model, recorded):
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--lr 1e-2 --train-iters 4 --grpo-kl-beta 0"
    flags += ("--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --async-save",)
    run = train(out, *flags, ranks=2, before=functools.partial(minutes_pass, 11))
    assert names(run.folder / "checkpoints") == ["iter_0000003", "iter_0000004"]


@pytest.mark.parametrize(
    ("keep_last", "keep_every", "kept"),
    [(None, None, [2, 4, 6, 7, 8]), (1, None, [6, 8]), (2, None, [4, 6, 7, 8]), (1, 4, [4, 6, 8])],
)
def test_timed_checkpoints_displace_only_one_another(tmp_path, keep_last, keep_every, kept):
    folder = CheckpointFolder(tmp_path)
    for step in range(1, 9):
        folder.staging(step).mkdir()
        (tmp_path / iteration_name(step)).mkdir()
        if step not in (2, 4, 6):
            folder.mark_as_timed(step)
        folder.commit(step)
        folder.prune(keep_last, keep_every)
    assert folder.steps() == kept and (tmp_path / iteration_name(8) / STATE / "timed").exists()
