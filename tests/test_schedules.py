"""A run that continues with another batch size or optimizer: its schedule against the formulas on paper."""

import functools
import json
import math
import shutil
from pathlib import Path

import pytest

from megatron_rl.device.patching import wrap
from tests.launcher import read_lines, train, untimed
from tests.test_mistakes import assert_refused

PEAK, FLOOR = 1e-2, 1e-3
RATES = f"--lr {PEAK} --min-lr {FLOOR} --lr-decay-style cosine --grpo-iterations 1 --grpo-kl-beta 0"
DECAY = "--start-weight-decay 0.1 --end-weight-decay 0.2 --weight-decay-incr-style linear"
SMALL = "--grpo-group-size 4 --rl-max-new-tokens 2 --eval-iters 0 --rl-export-hf-interval 0 --rl-reward-workers 1"


def cosine(done, warm_up, end):
    if done <= warm_up:
        return PEAK * done / warm_up
    return FLOOR + (PEAK - FLOOR) * (1 + math.cos(math.pi * (done - warm_up) / (end - warm_up))) / 2


def note_weight_decay(path):
    def noting(hook):
        def before_the_step(trainer, *, optimizer, **others):
            with Path(path).open("a") as file:
                print(json.dumps(max(group["weight_decay"] for group in optimizer.param_groups)), file=file)
            hook(trainer, optimizer=optimizer, **others)

        return before_the_step

    wrap("megatron_rl.training.trainer:Trainer.before_optimizer_step", noting)


def rates(*runs):
    return [line["lr"] for run in runs for line in run.steps]


def test_a_schedule_in_steps_keeps_its_place_through_every_change_of_batch_size(tmp_path, model, coin_env):
    flags = "--hf-model", model, "--langrl-env-config", coin_env, RATES, DECAY, SMALL
    flags += ("--train-iters 10 --lr-warmup-fraction 0.23 --exit-interval 2 --grpo-prompts-per-step",)
    go = functools.partial(train, before=functools.partial(note_weight_decay, tmp_path / "decay"))
    go(tmp_path / "run", *flags, "4")
    go(tmp_path / "run", *flags, "1")
    run = go(tmp_path / "run", *flags, "3 --use-checkpoint-opt-param-scheduler --lr 0.5")
    assert "--grpo-prompts-per-step changed from 1 to 3" in run.out
    load = "--load", run.folder / "checkpoints"
    go(tmp_path / "branch", *flags, "6 --no-load-optim --no-save-optim", *load)
    branch = go(tmp_path / "branch", *flags, "2 --no-save-optim", *load)  # its checkpoint holds no schedule
    assert rates(run, branch) == pytest.approx([cosine(step, 2.3, 10) for step in range(10)], rel=1e-9)
    assert read_lines(tmp_path / "decay") == pytest.approx([0.1 + 0.01 * step for step in range(10)], rel=1e-9)


def test_a_branch_with_fewer_prompts_keeps_both_models_schedules(tmp_path, model, coin_env):
    flags = "--hf-model", model, "--langrl-env-config", coin_env, RATES, SMALL, "--train-iters 4 --lr-warmup-iters 1"
    flags += ("--rl-algorithm oreal --oreal-freeze-steps 0 --rl-reward-model-warmup-iters 1",)
    flags += (f"--rl-reward-model-lr {PEAK} --rl-reward-model-min-lr {FLOOR} --grpo-prompts-per-step",)
    first = train(tmp_path / "run", *flags, "8 --exit-interval 2")
    branch = train(tmp_path / "branch", *flags, "4 --load", first.folder / "checkpoints")
    expected = pytest.approx([cosine(2, 1, 4), cosine(3, 1, 4)], rel=1e-9)
    assert rates(branch) == expected and [line["reward_model/lr"] for line in branch.steps] == expected


def test_a_schedule_in_samples_keeps_its_place_in_samples_and_uses_them_all(out, model, coin_env):
    flags = "--hf-model", model, "--langrl-env-config", coin_env, RATES, SMALL
    flags += ("--train-samples 48 --lr-warmup-samples 4 --grpo-prompts-per-step",)
    train(out, *flags, "1 --exit-interval 4")
    run = train(out, *flags, "4")
    assert "with 2 steps left" in run.out and "step 6/6" in run.out
    assert rates(run) == pytest.approx([cosine(samples, 4, 48) for samples in (0, 4, 8, 12, 16, 32)], rel=1e-9)


def test_another_kind_of_optimizer_follows_the_checkpoint_or_is_named(tmp_path, model, recorded):
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--lr 1e-2 --train-iters 3 --grpo-iterations 1"
    flags += ("--rl-export-hf-interval 0 --grpo-kl-beta 0 --save-interval 1",)
    whole = train(tmp_path / "whole", *flags, "--use-distributed-optimizer")
    shutil.rmtree(shutil.copytree(whole.folder, tmp_path / "on") / "checkpoints" / "iter_0000003")
    shutil.rmtree(tmp_path / "on" / "checkpoints" / "iter_0000002")
    run = train(tmp_path / "on", *flags)
    assert "--use-distributed-optimizer stays on" in run.err and "changed" not in run.out
    assert "checkpoint of step 1" in run.out and untimed(run) == untimed(whole)

    train(tmp_path / "off", *flags, "--exit-interval 1")
    for change, words in (
        ("--use-distributed-optimizer", "saved without --use-distributed-optimizer"),
        ("--optimizer sgd", "saved as adam"),
        ("--bf16", "saved for float32 weights"),
        ("--decoupled-lr 1e-3", "saved without --decoupled-lr"),
        ("--ckpt-format torch", "cannot load the torch_dist checkpoint"),
    ):
        assert_refused(train(tmp_path / "off", *flags, change, check=False), words)
    way_round = "--use-distributed-optimizer --no-load-optim --load", tmp_path / "off" / "checkpoints"
    assert [line["iteration"] for line in train(tmp_path / "new", *flags, *way_round).steps] == [2, 3]
