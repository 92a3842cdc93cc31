"""Damage to a checkpoint is named before anything loads, and costs that one checkpoint."""

import errno
import os
import shutil

import pytest

from megatron_rl.errors import Outage
from megatron_rl.storage.integrity import find_damage
from tests.disturb import at, terminate
from tests.launcher import command, train, untimed
from tests.test_formats import unpack
from tests.test_mistakes import assert_refused
from tests.test_resume import LIVE, PRIME, assert_bit_equal, contents, names

LATEST, TENSORS = "iter_0000003", "__0_0.distcp"


def zero_a_page(path, share=0.4):
    """One that held something else."""
    content = path.read_bytes()
    start = next(at for at in range(int(len(content) * share), len(content)) if content[at])
    path.write_bytes((content[:start] + bytes(4096) + content[start + 4096 :])[: len(content)])


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def empty(path):
    os.truncate(path, 0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory, model, coin_env):
    """A PRIME run that saved in the background at step 2, and inside a rollout batch at 3; and one left alone."""
    root = tmp_path_factory.mktemp("saved")
    flags = "--hf-model", model, "--langrl-env-config", coin_env, LIVE, PRIME, "--rl-oversample-factor 1"
    flags += ("--train-iters 4 --save-interval 2 --rl-export-hf-interval 0 --rl-reward-workers 1",)
    train(root / "run", *flags, "--async-save", before=at("update", 3, terminate))
    return flags, root / "run", train(root / "whole", *flags)


@pytest.fixture
def checkpoints(out, saved):
    return shutil.copytree(saved[1], out) / "checkpoints"


def assert_each_is_named(folder, files):
    assert find_damage(folder, whole_run=True) is None
    for path in files:
        content = path.read_bytes()
        for damage in (zero_a_page, cut, empty, os.remove):
            damage(path)
            assert str(path) in (find_damage(folder, whole_run=True) or ""), (path, damage)
            path.write_bytes(content)


def files_of(folder):
    both = (*folder.rglob("*"), *(folder.parent / "reward_model" / folder.name).rglob("*"))
    return [path for path in both if path.is_file() and path.parent.name != "tokenizer"]


def test_any_damage_to_any_file_is_named(checkpoints):
    files = [path for path in files_of(checkpoints / LATEST) if path.name != "manifest.json"]
    assert {TENSORS, ".metadata", "train_state.pt", "state.json", "collection_0.jsonl"} <= {p.name for p in files}
    assert_each_is_named(checkpoints / LATEST, files)
    cut(checkpoints / LATEST / "megatron_rl" / "manifest.json")
    assert "manifest.json" in find_damage(checkpoints / LATEST, whole_run=True)
    shutil.rmtree(checkpoints / LATEST / "megatron_rl")
    assert "megatron_rl is missing" in find_damage(checkpoints / LATEST, whole_run=True)


def test_so_it_is_in_a_checkpoint_of_the_first_release(tmp_path):
    unpack(1, tmp_path)
    folder = tmp_path / "run" / "checkpoints" / "iter_0000001"
    assert_each_is_named(folder, [path for path in files_of(folder) if path.name != "run_config.yaml"])
    for damage in (cut, zero_a_page, empty, os.remove):
        damage(folder / "run_config.yaml")
        assert "run_config.yaml" in (find_damage(folder, whole_run=True) or ""), damage


def test_the_ranks_shares_cover_every_page(checkpoints):
    path = checkpoints / LATEST / TENSORS
    (checkpoints / LATEST / "megatron_rl" / "manifest.json").unlink()  # whose samples would find some of them
    content, finders = path.read_bytes(), set()
    for tenth in range(10):
        zero_a_page(path, tenth / 10)
        found = {rank for rank in range(5) if find_damage(checkpoints / LATEST, False, rank, 5)}
        assert 1 <= len(found) <= 2
        finders |= found
        path.write_bytes(content)
    assert finders == set(range(5))


def test_a_sound_file_from_another_step_is_noticed(checkpoints):
    for name in (f"{{}}/{TENSORS}", "{}/train_state.pt", f"reward_model/{{}}/{TENSORS}", "{}/megatron_rl/state.json"):
        target = checkpoints / name.format(LATEST)
        content = target.read_bytes()
        shutil.copy(checkpoints / name.format("iter_0000002"), target)
        assert str(target) in find_damage(checkpoints / LATEST, whole_run=True)
        target.write_bytes(content)


def test_the_weights_alone_need_no_reward_model(checkpoints):
    shutil.rmtree(checkpoints / "reward_model")
    assert find_damage(checkpoints / LATEST, whole_run=False) is None
    assert "reward_model" in find_damage(checkpoints / LATEST, whole_run=True)


@pytest.mark.parametrize("sound_reads", [0, 1, 5])
def test_a_read_that_fails_is_an_outage_and_no_damage(checkpoints, monkeypatch, sound_reads):
    reads = [os.pread] * sound_reads

    def failing(*args):
        if not reads:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return reads.pop()(*args)

    monkeypatch.setattr("megatron_rl.storage.integrity._THREADS", 1)
    monkeypatch.setattr(os, "pread", failing)
    with pytest.raises(Outage, match="Input/output error"):
        find_damage(checkpoints / LATEST, whole_run=True)


def test_the_run_goes_back_one_checkpoint_and_deletes_nothing(out, tmp_path, saved, checkpoints):
    flags, _, whole = saved
    zero_a_page(checkpoints / LATEST / TENSORS)
    before = contents(checkpoints)
    warning = f"warning: {LATEST} is damaged: {checkpoints / LATEST / TENSORS} fails its checksum in bytes "
    assert warning in train(out, *flags, "--rl-dry-run 1").err
    branch = train(tmp_path / "branch", *flags, "--load", checkpoints, ranks=2)
    assert branch.err.count(warning) == 1 and "checkpoint of step 2" in branch.out
    assert contents(checkpoints) == before

    run = train(out, *flags)
    (line,) = run.err.splitlines()
    assert line.startswith(warning) and "checkpoint of step 2" in run.out
    assert_bit_equal(run, whole)
    (aside,) = (checkpoints / "damaged").iterdir()
    moved = {checkpoints / path.relative_to(aside): content for path, content in contents(aside).items()}
    assert moved == {path: content for path, content in before.items() if LATEST in path.parts}
    assert names(checkpoints) == names(checkpoints / "reward_model") == ["iter_0000002", "iter_0000004"]


def test_a_checkpoint_that_was_asked_for_or_the_last_one_is_refused(out, tmp_path, saved, checkpoints):
    flags, new = saved[0], tmp_path / "new"
    cut(checkpoints / LATEST / ".metadata")
    words = "damaged", str(checkpoints / LATEST / ".metadata")
    for asking in ("--ckpt-step 3 --load", "--pretrained-checkpoint", "--rl-reference-model"):
        assert_refused(train(new, *flags, asking, checkpoints, check=False), *words)
    assert_refused(command(new, "export", out, new, check=False), *words)
    cut(checkpoints / "reward_model" / "iter_0000002" / TENSORS)
    before = contents(out)
    assert_refused(train(out, *flags, check=False), "all 2 checkpoints", *words)
    assert contents(out) == before and not new.exists()


def test_the_legacy_format(out, tmp_path, model, recorded):
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--lr 1e-2 --train-iters 2 --grpo-iterations 1"
    flags += ("--save-interval 1 --ckpt-format torch --rl-export-hf-interval 0 --grpo-kl-beta 0",)
    expected, folder = untimed(train(out, *flags)), out / "checkpoints" / "iter_0000002"
    assert_each_is_named(folder, [weights := folder / "mp_rank_00" / "model_optim_rng.pt"])
    zero_a_page(weights)
    assert str(weights) in find_damage(folder, whole_run=False)
    run = train(out, *flags)
    assert str(weights) in run.err and "checkpoint of step 1" in run.out and untimed(run) == expected
