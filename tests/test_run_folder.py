"""What a folder with a checkpoint accepts: other inputs, other places, other sizes, and no second run."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
import threading
from subprocess import PIPE

import pytest

from megatron_rl.errors import UserError
from megatron_rl.storage import lock
from tests import tiny
from tests.launcher import train, write_lines
from tests.test_mistakes import assert_refused
from tests.test_resume import LIVE, METHODS, assert_bit_equal, contents

OVERRIDE = "--override-opt-param-scheduler"


@pytest.fixture(scope="module")
def original(tmp_path_factory, model, coin_env):
    flags = "--hf-model", model, "--langrl-env-config", coin_env, LIVE, METHODS["grpo"]
    return flags, train(tmp_path_factory.mktemp("whole") / "run", *flags)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, original):
    flags, _ = original
    return flags, train(tmp_path_factory.mktemp("stopped") / "run", *flags, "--exit-interval 4").folder


def test_another_model_or_dataset_is_refused_and_nothing_changes(tmp_path, stopped, model, other_model, recorded):
    flags, folder = stopped
    before = contents(folder)
    env = tiny.make_coin_environment(tmp_path / "env")
    (env.parent / "train.jsonl").write_text((env.parent / "train.jsonl").read_text().replace("17 +", "71 +"))
    retokenized = shutil.copytree(model, tmp_path / "retokenized")
    (retokenized / "tokenizer.json").write_text(
        (model / "tokenizer.json").read_text().replace('"6":', '"x6":').replace('"7":', '"6":').replace('"x6":', '"7":')
    )
    for change, words in (
        (("--hf-model", tiny.make_model(tmp_path / "seed", seed=9)), "its starting model differs"),
        (("--hf-model", tiny.make_model(tmp_path / "rope", rope_theta=500)), "rotary_base was 10000"),
        (("--hf-model", other_model), "num_layers was 4, and is now 8"),
        (("--hf-model", retokenized), "its tokenizer differs"),
        (("--rl-reference-model", other_model), "the reference changed"),
        (("--langrl-env-config", env), "the data of environment toy changed"),
        (("--rl-replay-rollouts", recorded), "the data of environment toy is gone"),
        (("--rl-rollout-only",), "--rl-rollout-only changed"),
        (("--ckpt-step 4",), "at every requeue"),
        (("--load", folder / "checkpoints", "--save", tmp_path / "elsewhere"), "write over its original"),
    ):
        assert_refused(train(folder, *flags, *change, check=False), words)
    assert contents(folder) == before


def test_a_run_and_its_inputs_may_move(tmp_path, stopped, original):
    flags, folder = stopped
    moved = "--hf-model", tiny.make_model(tmp_path / "model", shard_size="20KB")
    moved += ("--langrl-env-config", tiny.make_coin_environment(tmp_path / "env"))
    run = train(shutil.copytree(folder, tmp_path / "run"), *flags, *moved)
    assert run.out.count("change ") == 1 and "--exit-interval changed from 4 to None" in run.out
    assert_bit_equal(run, original[1])


def test_no_prompt_is_skipped_or_repeated_when_a_rollout_batch_changes_size(tmp_path, model):
    env = tiny.make_coin_environment(tmp_path)
    write_lines(tmp_path / "train.jsonl", [{"prompt": f"What is {n}?"} for n in range(20)])
    flags = "--hf-model", model, "--langrl-env-config", env, LIVE, "--train-iters 6 --grpo-iterations 1 --eval-iters 0"
    train(tmp_path / "run", *flags, "--exit-interval 3")
    run = train(tmp_path / "run", *flags, "--grpo-prompts-per-step 8 --global-batch-size 16 --train-iters 5", OVERRIDE)
    assert "--grpo-prompts-per-step changed from 4 to 8" in run.out
    assert sorted(r["row"] for step in (1, 2, 3, 4) for r in run.rollouts(step)[::4]) == list(range(20))


def test_a_folder_whose_tracker_was_set_back_is_refused(tmp_path, original):
    flags, whole = original
    folder = shutil.copytree(whole.folder, tmp_path / "run", ignore=shutil.ignore_patterns("megatron_rl", "*state.pt"))
    (folder / "checkpoints" / "latest_checkpointed_iteration.txt").write_text("4")
    assert_refused(train(folder, *flags, check=False), "holds step 12 too")


def test_a_second_run_on_the_folder_is_refused(tmp_path, stopped):
    flags, folder = stopped
    before = contents(folder)
    held = lock.FolderLock(folder / "checkpoints")
    for output in (folder, tmp_path / "other"):
        run = train(output, *flags, "--save", folder / "checkpoints", check=False, ranks=1 + (output == folder))
        assert set(run.statuses) == {2} and f"another run (process {os.getpid()} on " in run.errs[0]
    held.release()
    assert contents(folder) == before


def test_where_locks_do_not_reach_other_nodes_the_holders_beat_does(tmp_path, monkeypatch):
    def unsupported(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock, "_BEATS_TO_WAIT", 1200)  # the first sign of life ends the wait
    held = lock.FolderLock(tmp_path)
    with pytest.raises(UserError, match="another run"):
        lock.FolderLock(tmp_path)
    last_words = (tmp_path / ".lock").read_text()
    held.release()
    (tmp_path / ".lock").write_text(last_words)  # as a kill leaves it
    monkeypatch.setattr(lock, "_BEATS_TO_WAIT", 3)
    lock.FolderLock(tmp_path).release()
    assert not any(thread.name == "folder-lock" for thread in threading.enumerate())


def test_a_lock_that_the_server_keeps_for_a_lost_node_is_broken(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.01)
    (tmp_path / ".lock").write_text("process 7 on lost-node, alive at 1")
    hold = "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1], 'a'), fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / ".lock"], stdin=PIPE, stdout=PIPE) as server:
        server.stdout.readline()
        lock.FolderLock(tmp_path).release()
        server.communicate(b"\n")
