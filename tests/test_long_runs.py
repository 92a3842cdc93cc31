"""What a week on a cluster meets: slow and hung ranks, no network, W&B across requeues, and growth."""

import ctypes
import functools
import gc
import os
import shutil
import threading
import time

import pytest
import torch

from megatron_rl.training.saving import Saving
from tests import tiny
from tests.disturb import at, terminate_with_descendants, together, with_variables
from tests.launcher import read_lines, train, wait_until
from tests.test_resume import LIVE, names
from tests.test_run import wandb_offline

TIMEOUT = 6
STEPS = "--grpo-iterations 1 --train-iters 2 --eval-iters 0"


@pytest.fixture
def flags(model, coin_env):
    return "--hf-model", model, "--langrl-env-config", coin_env, LIVE, STEPS


def slow_in_the_second_step():
    from megatron.training.global_vars import get_train_state

    time.sleep(get_train_state().iteration * TIMEOUT / 4)


class WatchdogsClock:
    """It moves only when it is told to, so nothing else in a run can be too slow."""

    now = readings = 0

    def install(self):
        from megatron_rl.runtime import failures

        failures.time, failures._POLL_SECONDS = self, 0.005

    def monotonic(self):
        self.readings += 1
        return self.now

    def let_a_second_pass(self):
        """For twice the timeout in all."""
        if self.now < 2 * TIMEOUT:
            self._wait_for_a_look()  # at the beat that went before
            self.now += 1
            self._wait_for_a_look()
            print(f"the clock shows {self.now}")

    def _wait_for_a_look(self):
        readings = self.readings
        wait_until(lambda: self.readings > readings + 4)


def test_a_save_that_makes_progress_may_outlast_the_timeout(out, flags):
    clock = WatchdogsClock()
    slow = together(clock.install, at("tensor's write", None, clock.let_a_second_pass))
    run = train(out, *flags, f"--distributed-timeout-seconds-after-init {TIMEOUT}", before=slow)
    assert f"the clock shows {2 * TIMEOUT}" in run.log


def test_a_replica_may_generate_for_longer_than_the_timeout(out, flags):
    slow = at("engine step", None, slow_in_the_second_step, rank=1)
    run = train(out, *flags, f"--distributed-timeout-seconds-after-init {TIMEOUT}", ranks=2, before=slow)
    assert run.steps[1]["time/generate"] > 1.4 * TIMEOUT


def outlive_the_hung_rank():
    """Its beats then hide the hang for a while."""
    from megatron.training.global_vars import get_train_state

    time.sleep(get_train_state().iteration * TIMEOUT / 12)


def hang_in_the_second_step(holds_the_interpreter):
    from megatron.training.global_vars import get_train_state

    if get_train_state().iteration:
        (ctypes.PyDLL(None).sleep if holds_the_interpreter else time.sleep)(1000)


@pytest.mark.parametrize(
    ("place", "ranks", "holds"), [("engine step", 1, False), ("backward", 2, False), ("engine step", 2, True)]
)
def test_a_hung_rank_dumps_its_stacks_and_the_run_ends(out, tmp_path, flags, place, ranks, holds):
    hang = at(place, None, functools.partial(hang_in_the_second_step, holds), rank=ranks - 1)
    before = together(hang, with_variables(MEGATRON_RL_STATUS_FILE=tmp_path / "status"))
    if holds:
        before = together(before, at(place, None, outlive_the_hung_rank, rank=0))
    more = f"--distributed-timeout-seconds-after-init {TIMEOUT} --save-interval 1"
    run = train(out, *flags, more, ranks=ranks, check=False, before=before)
    assert run.statuses == [1] * ranks and (tmp_path / "status").read_text() == "failed 1\n"
    assert "in hang_in_the_second_step" in (out / "logs" / f"rank_{ranks - 1}.log").read_text()
    assert place == "backward" or "the run has hung" in run.errs[0]  # there, gloo's own timeout may come first


def test_retention(out, flags):
    flags += ("--train-iters 7 --save-interval 1 --eval-iters 1 --eval-interval 2 --rl-export-hf-interval 1",)
    flags += ("--rl-keep-checkpoints 2 --save-retain-interval 3 --rl-keep-rollouts 3 --rl-keep-exports 1",)
    train(out, *flags, check=False, before=at("pruning", 2))
    train(out, *flags, check=False, before=at("end of a step", 1))
    run = train(out, *flags)
    kept = {name: [int(each[5:12]) for each in names(out / name)] for name in ("checkpoints", "rollouts", "eval", "hf")}
    assert kept == {"checkpoints": [3, 6, 7], "rollouts": [5, 6, 7], "eval": [4, 6, 7], "hf": [7]}
    assert len(run.steps) == 7 and not list(out.glob("superseded/*/rollouts/iter_000000[1-4]*"))


def offline(cache):
    """The Hub's client reads its variables when it is imported, which here was before the fork."""
    import socket

    from huggingface_hub import constants

    os.environ["HF_HUB_OFFLINE"] = "1"
    constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE = True, str(cache)
    socket.getaddrinfo = socket.socket.connect = lambda *args: os._exit(99)


def test_a_model_named_on_the_hub_trains_and_continues_from_the_cache(out, tmp_path, flags, model):
    repository = tmp_path / "hub" / "models--lab--tiny"
    shutil.copytree(model, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    before = functools.partial(offline, tmp_path / "hub")
    train(out, *flags, "--hf-model lab/tiny --exit-interval 1", before=before)
    run = train(out, *flags, "--hf-model lab/tiny", before=before)
    assert len(run.steps) == 2 and (out / "hf" / "iter_0000002" / "tokenizer.json").exists()
    missing = train(tmp_path / "other", *flags, "--hf-model lab/absent", before=before, check=False)
    assert missing.statuses == [2] and "lab/absent not found" in missing.err


def test_a_requeue_continues_its_wandb_run_and_a_branch_has_its_own(out, tmp_path, model, recorded):
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--lr 1e-3 --train-iters 4"
    flags += ("--wandb-project test --wandb-exp-name a/b",)
    train(out, *flags, "--exit-interval 2", before=wandb_offline)
    train(out, *flags, before=wandb_offline)
    train(tmp_path / "branch", *flags, "--ckpt-step 2 --load", out / "checkpoints", before=wandb_offline)
    own, branch = (
        [path.name for path in folder.glob("**/offline-run-*/*.wandb")] for folder in (out, tmp_path / "branch")
    )
    assert own[0] == own[1] != branch[0]


@pytest.mark.parametrize(("place", "call"), [("update", 1), ("engine step", 12)])
def test_a_signal_that_reaches_wandbs_service_and_the_reward_workers_too(out, flags, place, call):
    before = together(wandb_offline, at(place, call, terminate_with_descendants))
    run = train(out, *flags, "--wandb-project test --async-save", before=before)
    assert "continues from step 1" in run.out


def take_stock(path):
    from megatron.training.global_vars import get_train_state

    if get_train_state().iteration + 1 in (40, 200):
        next(each for each in gc.get_objects() if type(each) is Saving).check(wait=True)
        wait_until(lambda: all(thread.name != "prune" for thread in threading.enumerate()))
        gc.collect()
        objects = gc.get_objects()
        tensors = len({each.untyped_storage().data_ptr() for each in objects if issubclass(type(each), torch.Tensor)})
        with path.open("a") as file:
            print([len(objects), tensors, len(os.listdir("/dev/fd")), threading.active_count()], file=file)


def test_nothing_piles_up_in_200_steps(out, tmp_path, coin_env):
    """benchmarks/long_run.py has the step time."""
    model = tiny.make_model(tmp_path / "model", num_hidden_layers=1)
    flags = "--hf-model", model, "--langrl-env-config", coin_env, LIVE, "--rl-max-new-tokens 2 --train-iters 200"
    flags += ("--save-interval 20 --eval-interval 20 --async-save --rl-durable-rollout-bank --rl-keep-checkpoints 1",)
    flags += ("--rl-reward-workers 1",)  # a second one starts when two groups happen to be scored at once
    run = train(out, *flags, before=at("end of a step", None, functools.partial(take_stock, tmp_path / "stock")))
    early, late = read_lines(tmp_path / "stock")
    print(early, late)
    assert late[0] - early[0] < 160 and all(now <= then for then, now in zip(early[1:], late[1:], strict=True))
    assert run.steps[-1]["memory/peak_gb"] < 1.01 * run.steps[39]["memory/peak_gb"]
    assert len(read_lines(out / "metrics.jsonl")) == 201
