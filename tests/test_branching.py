"""`--load` with `--ckpt-step` and a new folder: going on from before a collapse, with something changed."""

import json
import shutil

import pytest
import torch

from tests import oracle, tiny
from tests.disturb import at, terminate
from tests.launcher import train, untimed, write_lines
from tests.test_layouts import exported
from tests.test_mistakes import assert_refused
from tests.test_resume import LIVE, contents

STEPS = "--train-iters 6 --save-interval 2 --lr-decay-style constant --rl-export-hf-interval 1 --eval-iters 0"


@pytest.fixture(scope="module")
def original(tmp_path_factory, model, coin_env):
    """It has checkpoints after each rollout batch of two steps, and one inside the second."""
    folder = tmp_path_factory.mktemp("original") / "run"
    flags = "--hf-model", model, "--langrl-env-config", coin_env, LIVE, STEPS, "--grpo-kl-beta 0"
    train(folder, *flags, before=at("update", 3, terminate))
    run = train(folder, *flags)
    before = contents(folder)
    yield run, (*flags, "--load", folder / "checkpoints")
    assert contents(folder) == before


def update(run, step, before):
    return {name: tensor - exported(before, step - 1)[name] for name, tensor in exported(run, step).items()}


def test_with_nothing_changed_it_repeats_the_original(out, original):
    run, flags = original
    branch = train(out, *flags, "--ckpt-step 3")
    assert untimed(branch) == untimed(run)[3:] and "change" not in branch.out.replace(str(out), "")
    assert all(torch.equal(tensor, exported(run, 6)[name]) for name, tensor in exported(branch, 6).items())


def test_another_learning_rate_scales_the_next_update_and_a_requeue_goes_on(out, tmp_path, original):
    run, flags = original
    copy = shutil.copytree(run.folder / "checkpoints", tmp_path / "copy")
    flags += ("--load", copy, "--ckpt-step 3 --lr 3e-3")
    branch = train(out, *flags, "--exit-interval 4")
    assert "--lr changed from 0.001 to 0.003" in branch.out and "from step 3" in branch.out
    tripled = {name: 3 * tensor for name, tensor in update(run, 4, run).items()}
    oracle.assert_same_tensors(update(branch, 4, run), tripled, 1e-3)
    origin = json.loads((out / "checkpoints" / "run.json").read_text())["branched_from"]
    assert origin["step"] == 3 and "--lr changed from 0.001 to 0.003" in origin["changes"]
    shutil.rmtree(copy)
    branch = train(out, *flags)
    assert "checkpoint of step 4" in branch.out
    assert [(line["iteration"], line["lr"]) for line in branch.steps] == [(4, 3e-3), (5, 3e-3), (6, 3e-3)]


@pytest.mark.parametrize("optimizer", ["--bf16", "--use-distributed-optimizer --decoupled-lr 5e-3"])
def test_both_models_take_new_rates_with_any_optimizer(tmp_path, model, recorded, optimizer):
    """The first step has a rate of 0, so a run that had the new rates all along is the same."""
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--rl-algorithm prime --rl-oversample-factor 1"
    flags += (optimizer, "--train-iters 3 --lr-warmup-iters 1 --save-interval 1 --rl-reward-model-lr 1e-3")
    whole = train(tmp_path / "whole", *flags, "--lr 2e-2 --min-lr 1e-3")
    first = train(tmp_path / "first", *flags, "--lr 1e-2 --exit-interval 1").folder / "checkpoints"
    assert untimed(train(tmp_path / "branch", *flags, "--lr 2e-2 --min-lr 1e-3 --load", first)) == untimed(whole)[1:]
    faster = train(tmp_path / "faster", *flags, "--lr 1e-2 --rl-reward-model-lr 4e-3 --load", first)
    assert faster.steps[0]["reward_model/lr"] == 4e-3


def test_adams_settings_follow_the_flags(out, original):
    """Without memory, Adam moves a weight by the learning rate, whatever its gradient."""
    run, flags = original
    branch = train(out, *flags, "--ckpt-step 2 --adam-beta1 0 --adam-beta2 0 --adam-eps 1e-20 --weight-decay 0")
    moved = update(branch, 3, run)["model.layers.1.mlp.up_proj.weight"].abs()
    assert moved.flatten().tolist() == pytest.approx([1e-3] * moved.numel(), rel=1e-3)


def test_a_new_kl_weight_is_against_the_starting_model(out, original, model):
    run, flags = original
    branch = train(out, *flags, "--ckpt-step 2 --grpo-kl-beta 0.5")
    policy, batch = oracle.load(run.folder / "hf" / "iter_0000002"), [(r, 0.0) for r in branch.rollouts(3)]
    expected = oracle.grpo(policy, policy, oracle.load(model), batch)["rl/kl_term"].item()
    assert branch.steps[0]["rl/kl_term"] == pytest.approx(expected, rel=1e-3) and expected > 0


def test_a_first_kl_term_cannot_use_a_rollout_batch_that_was_begun_without_one(out, original):
    branch = train(out, *original[1], "--ckpt-step 3 --grpo-kl-beta 1e-9")
    assert "sampled again" in branch.err and branch.steps[0]["rl/logprob_mismatch_max"] < 1e-4


def test_another_reward_scores_an_unfinished_rollout_batch_anew(out, tmp_path, original):
    run, flags = original
    branch = train(out, *flags, "--ckpt-step 3 --langrl-env-config", tiny.make_environment(tmp_path))
    assert "the code of environment toy changed" in branch.out and "sampled again" in branch.err
    assert [r["row"] for r in branch.rollouts(4)] == [r["row"] for r in run.rollouts(3)]
    assert any(r["reward"] not in (0, 1) for r in branch.rollouts(4))


def test_another_dataset_is_read_from_its_beginning(out, tmp_path, original):
    _, flags = original
    env = tiny.make_coin_environment(tmp_path)
    write_lines(tmp_path / "train.jsonl", [{"prompt": f"Why {n}?"} for n in range(12)])
    branch = train(out, *flags, "--ckpt-step 2 --train-iters 8 --langrl-env-config", env)
    assert "the data of environment toy changed" in branch.out
    assert sorted(r["row"] for step in (3, 5, 7) for r in branch.rollouts(step)[::4]) == list(range(12))


def test_mistakes(out, tmp_path, original):
    _, flags = original
    for more, words in (
        (("--ckpt-step 5",), "among iter_0000002, iter_0000003, iter_0000004, iter_0000006"),
        (("--hf-model", tiny.make_model(tmp_path / "other", seed=3)), "its starting model differs"),
    ):
        assert_refused(train(out, *flags, *more, check=False), words)
        assert not out.exists()


def test_a_branch_that_saves_no_optimizer_still_loads_one(out, tmp_path, model, recorded):
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--lr 1e-2 --train-iters 4 --save-interval 2"
    whole = train(out, *flags)
    branch = train(
        tmp_path / "branch", *flags, "--no-save-optim --no-save-rng --ckpt-step 2 --load", out / "checkpoints"
    )
    assert branch.steps[-1]["grad_norm"] == whole.steps[-1]["grad_norm"]
