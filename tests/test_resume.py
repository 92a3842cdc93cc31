"""A run that is killed, signalled or out of disk, and started again, against one that was left alone."""

import functools
import resource
import signal
import sys
import threading
import time
import traceback

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import oracle, tiny
from tests.disturb import at, kill, terminate, together, with_variables
from tests.launcher import command, train, untimed, wait_until
from tests.test_layouts import CP2, EP2, OVERLAP, PP2, TP2, assert_same_record, exported, weights
from tests.test_methods import saved_tensors
from tests.test_mistakes import assert_refused

LIVE = "--grpo-prompts-per-step 4 --grpo-group-size 4 --rl-max-new-tokens 6 --lr 1e-3 --rl-prompts-per-eval 4"
PRIME = "--rl-algorithm prime --rl-reward-model-lr 1e-2 --global-batch-size 8"
# PRIME's rewards are differences of log-probs. After small steps they would be mostly rounding, which a layout changes.
LARGE_STEPS = "--adam-eps 5 --lr 1 --rl-reward-model-lr 1"
# Four steps to a rollout batch in GRPO and two in PRIME, so that there are old log-probs and notes to carry over.
METHODS = {
    "grpo": "--global-batch-size 8 --grpo-kl-beta 0.1 --train-iters 12 --save-interval 4 --eval-interval 4",
    "oreal": "--rl-algorithm oreal --oreal-freeze-steps 1 --rl-reward-model-lr 1e-2 --train-iters 6 --save-interval 2",
    "prime": f"{PRIME} --rl-oversample-factor 2 --no-rl-filter-cut-off "
    "--train-iters 6 --save-interval 2 --eval-interval 2",
}


@pytest.fixture(scope="module")
def wholes(tmp_path_factory, model, coin_env):
    @functools.cache
    def whole(method, more="", ranks=1):
        flags = "--hf-model", model, "--langrl-env-config", coin_env, LIVE, METHODS[method], more
        run = train(tmp_path_factory.mktemp("whole") / "run", *flags, ranks=ranks)
        assert sum(line["grad_norm"] > 0 for line in run.steps) >= 4
        return flags, run

    return whole


def assert_bit_equal(run, whole):
    last = whole.steps[-1]["iteration"]
    for part in ("checkpoints", "checkpoints/reward_model"):
        if (whole.folder / part).exists():
            own, expected = (saved_tensors(each.folder / part, last) for each in (run, whole))
            assert all(torch.equal(own[name], expected[name]) for name in expected)
    assert untimed(run) == untimed(whole)
    for folder in ("rollouts", "eval"):
        own, expected = ({p.name: p.read_bytes() for p in (each.folder / folder).glob("*")} for each in (run, whole))
        assert own == expected


def names(folder):
    return sorted(path.name for path in folder.glob("*iter_*"))


def curves(run):
    """Megatron's own are among them, over steps and over samples."""
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    tags = "rl/reward_mean", "eval/toy/pass@1", "lm loss", "lm loss vs samples"
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


def test_a_run_that_starts_again_leaves_tensorboard_one_value_a_step(out, wholes):
    flags, whole = wholes("grpo")
    train(out, *flags, check=False, before=at("update", 3))
    assert curves(train(out, *flags)) == curves(whole)


@pytest.mark.parametrize("method", METHODS)
def test_killed_again_and_again_it_ends_with_the_same_weights(out, wholes, method):
    flags, whole = wholes(method)
    models, interval = (1, 4) if method == "grpo" else (2, 2)
    # (accident, the checkpoints that exist after it). Each attempt counts its calls anew.
    for accident, saved in (
        (at("update", interval + 1), 1),
        (at("engine step", 3), 1),
        (at("tensor's write", 5), 1),
        (at("checkpoint's metadata", models), 1),  # the reward model is saved, and the policy is not
        (at("commit", 1), 1),  # Megatron has finished, and moved its trackers
        (at("commit", 2), 2),
        (at("backward", 1), 2),
    ):
        assert train(out, *flags, check=False, before=accident).statuses == [-signal.SIGKILL]
        assert len(list(out.glob("checkpoints/iter_*/megatron_rl"))) == saved
    for tracker in out.glob("checkpoints/**/latest_*"):  # as a kill leaves them while Megatron writes them
        tracker.write_bytes(b"")
    run = train(out, *flags)
    assert f"checkpoint of step {2 * interval}" in run.out
    assert_bit_equal(run, whole)
    assert names(out / "checkpoints") == names(whole.folder / "checkpoints")
    assert curves(run) == curves(whole)


@pytest.mark.parametrize(("method", "more", "ranks"), [("grpo", "", 1), ("grpo", PP2, 2), ("prime", OVERLAP, 2)])
def test_sigterm_saves_inside_a_rollout_batch_or_while_generating(out, tmp_path, wholes, method, more, ranks):
    flags, whole = wholes(method, more, ranks)
    status, steps = tmp_path / "status", 4 if method == "grpo" else 2
    reporting = with_variables(MEGATRON_RL_STATUS_FILE=status)
    for accident, saved in (
        (at("update", 1, terminate, ranks - 1), 1),
        (at("engine step", 2, terminate, ranks - 1), steps),  # in the evaluation that is due at that step
        (at("update", steps - 1, terminate, 0), 2 * steps - 1),
    ):
        run = train(out, *flags, ranks=ranks, before=together(accident, reporting))
        assert f"stopped; the same command continues from step {saved}" in run.out and run.err == ""
        assert status.read_text() == f"stopped {saved}\n"
    run = train(out, *flags, ranks=ranks, before=reporting)
    assert_bit_equal(run, whole)
    assert status.read_text() == f"finished {3 * steps}\n" and not (out / "superseded").exists()


def slowly():
    time.sleep(0.02)


@pytest.mark.parametrize("layout", [TP2, EP2])
def test_a_signal_to_one_rank_ends_a_long_generation_on_all(out, tmp_path, coin_env, layout):
    endless = tiny.make_model(tmp_path / "model", "qwen3_moe", **tiny.EXPERTS, max_position_embeddings=4096)
    for name in ("generation_config.json", "tokenizer_config.json"):
        (endless / name).write_text((endless / name).read_text().replace('"eos_token', '"no_token'))
    (endless / "config.json").write_text((endless / "config.json").read_text().replace('_id": 2', '_id": null'))
    flags = "--hf-model", endless, "--langrl-env-config", coin_env, LIVE, "--train-iters 2 --eval-iters 0", layout
    accidents = together(at("engine step", None, slowly), at("engine step", 5, terminate, 1))
    run = train(out, *flags, "--rl-max-new-tokens 4000 --rl-default-temperature 0", ranks=2, before=accidents)
    assert "stopped; the same command starts again" in run.out and not (out / "rollouts").exists()


def as_if_started_an_hour_ago():
    from megatron.training import training

    training._TRAIN_START_TIME -= 3600


def test_a_time_limit_saves_and_stops(out, wholes):
    flags, whole = wholes("grpo")
    run = train(out, *flags, "--exit-duration-in-mins 59", before=as_if_started_an_hour_ago)
    assert "continues from step 1" in run.out
    run = train(out, *flags, "--exit-signal-handler-for-training", before=at("update", 1, terminate))
    assert "continues from step 2" in run.out
    assert_bit_equal(train(out, *flags, "--exit-duration-in-mins 600"), whole)


def after_training_has_moved_on():
    from megatron.training.global_vars import get_train_state

    wait_until(lambda: get_train_state().iteration > 2)


def kill_once_the_save_is_handed_over():
    """Until then, Megatron's tracker names the unfinished checkpoint, which only the next start would repair."""
    from megatron_rl.training.saving import Saving

    main = threading.main_thread().ident
    while True:
        calls = {frame.f_code for frame, _ in traceback.walk_stack(sys._current_frames()[main])}
        if Saving.save.__code__ not in calls or Saving.check.__code__ in calls:  # the next save waits for this one
            kill()
        time.sleep(0.05)


@pytest.mark.parametrize(("method", "more", "ranks"), [("oreal", "", 1), ("prime", OVERLAP, 2)])
def test_saving_in_the_background(out, wholes, method, more, ranks):
    flags, whole = wholes(method, more, ranks)
    flags += ("--async-save --use-persistent-ckpt-worker",)
    late = at("tensor's write", 1, after_training_has_moved_on)
    killing = at("checkpoint's metadata", 4, kill_once_the_save_is_handed_over, rank=0)
    train(out, *flags, ranks=ranks, check=False, before=together(late, killing))
    assert (out / "checkpoints" / "latest_checkpointed_iteration.txt").read_text() == "2"
    run = train(out, *flags, ranks=ranks)
    assert "checkpoint of step 2" in run.out
    assert_bit_equal(run, whole)


@pytest.mark.parametrize(
    ("method", "first", "second"),
    [
        ("--global-batch-size 8", TP2, PP2),
        ("--global-batch-size 8 --use-distributed-optimizer", TP2, PP2),
        (f"{PRIME} --rl-oversample-factor 1 --use-distributed-optimizer {LARGE_STEPS}", "", CP2),
    ],
)
def test_a_checkpoint_continues_under_another_layout(tmp_path, model, recorded, method, first, second):
    """It is taken inside a rollout batch, and the steps after it need the old log-probs and Adam's moments."""
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--seq-length 48 --train-iters 5 --lr 1e-2"
    flags += ("--adam-eps 1e-3 --rl-export-hf-interval 1", method)
    whole = train(tmp_path / "whole", *flags, first, ranks=2)
    train(tmp_path / "parts", *flags, first, ranks=2, before=at("update", 1, terminate))
    parts = train(tmp_path / "parts", *flags, second, ranks=2)
    assert "checkpoint of step 1" in parts.out and "sampled again" not in parts.err
    assert_same_record(parts, whole)

    def update(run, step):
        return {name: tensor - exported(run, step - 1)[name] for name, tensor in exported(run, step).items()}

    error = oracle.assert_same_tensors(update(parts, 2), update(whole, 2))
    last = oracle.assert_same_tensors(exported(parts, 5), exported(whole, 5))
    print(f"worst relative errors: next update {error:.1e}, last weights {last:.1e}")


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # the kernel's own refusal, partway through a file


@pytest.mark.parametrize("more", ["", "--async-save", "--ckpt-format torch"])
def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, model, recorded, more):
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 4 --save-interval 2 --lr 1e-2", more
    flags += ("--rl-keep-checkpoints 1 --rl-verbose --tensorboard-dir=",)
    out = tmp_path / "parts"
    train(out, *flags, "--exit-interval 2")
    run = train(out, *flags, "--rl-export-hf-interval 0", check=False, before=at("update", 2, fill_the_disk))
    assert run.statuses == [2] and run.err.splitlines()[-1].startswith("error: cannot write (")
    assert names(out / "checkpoints") == [".iter_0000004.partial", "iter_0000002", "iter_0000004"]
    run, whole = train(out, *flags), train(tmp_path / "whole", *flags)
    assert "checkpoint of step 2" in run.out and names(out / "checkpoints") == ["iter_0000004"]
    assert all(torch.equal(tensor, exported(whole, 4)[name]) for name, tensor in exported(run, 4).items())


def test_export_and_eval_pass_over_a_half_written_checkpoint(out, tmp_path, wholes, model, coin_env):
    flags, whole = wholes("grpo")
    train(out, *flags, check=False, before=at("commit", 2))
    (out / "checkpoints" / "latest_train_state.pt").write_bytes(b"")
    assert "iter_0000004" in command(tmp_path / "log", "export", out, tmp_path / "hf").out
    assert weights(tmp_path / "hf")
    load = "--hf-model", model, "--rl-max-new-tokens 6 --rl-prompts-per-eval 4 --load", out / "checkpoints"
    (line,) = command(tmp_path / "e", "eval", coin_env, *load, "--rl-output-dir e").metrics
    assert line == {name: whole.metrics[4][name] for name in line}
    assert_refused(command(tmp_path / "log", "export", out, tmp_path / "x", "--ckpt-step 8", check=False), "no iter_")


def test_starting_flags_lapse_and_a_run_without_its_optimizer_keeps_its_schedule(tmp_path, wholes):
    flags, whole = wholes("grpo")
    flags += ("--finetune --no-load-optim --no-load-rng",)
    train(tmp_path / "a", *flags, "--exit-interval 4")
    assert_bit_equal(train(tmp_path / "a", *flags), whole)
    train(tmp_path / "b", *flags, "--no-save-optim --exit-interval 4")
    assert [line["lr"] for line in train(tmp_path / "b", *flags).steps] == [line["lr"] for line in whole.steps]


def test_the_reference_stays_the_step_that_the_run_started_from(tmp_path, model, recorded):
    replay = "--hf-model", model, "--rl-replay-rollouts", recorded, "--lr 0.01 --grpo-iterations 1 --train-iters 3"
    source = train(tmp_path / "source", *replay, "--exit-interval 1").folder / "checkpoints"
    flags = *replay, "--grpo-kl-beta 0.5 --use-checkpoint-args --pretrained-checkpoint", source
    whole = train(tmp_path / "whole", *flags)
    train(tmp_path / "parts", *flags, "--exit-interval 1")
    train(tmp_path / "source", *replay)
    assert untimed(train(tmp_path / "parts", *flags)) == untimed(whole)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
