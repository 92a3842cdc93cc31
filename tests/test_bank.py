"""`--rl-durable-rollout-bank`: what was finished before a kill is not generated again."""

import functools
import signal

import numpy as np
import pytest
import torch

from megatron_rl.device.patching import wrap
from megatron_rl.errors import UserError
from megatron_rl.rollout import Group, Rollout
from megatron_rl.rollout_json import decode_group, encode_group
from megatron_rl.storage.bank import Bank, BankSettings
from tests import tiny
from tests.disturb import at, terminate
from tests.launcher import train
from tests.test_layouts import TP2, exported
from tests.test_resume import LIVE

BANK = "--rl-durable-rollout-bank --grpo-iterations 1 --train-iters 4 --eval-iters 0"


def count_requests(path):
    def counted(submit):
        def submitting(*args):
            with path.open("a") as file:
                file.write("x")
            submit(*args)

        return submitting

    path.touch()
    wrap("megatron_rl.generation.megatron.generator:EngineGenerator.submit", counted)


@pytest.fixture(scope="module")
def flags(model, coin_env):
    return "--hf-model", model, "--langrl-env-config", coin_env, LIVE, BANK


@pytest.fixture(scope="module")
def whole(tmp_path_factory, flags):
    return train(tmp_path_factory.mktemp("whole") / "run", *flags)


def samples(run):
    return [[(r["row"], r["response_tokens"], r["reward"]) for r in run.rollouts(step)] for step in (1, 2, 3, 4)]


@pytest.mark.parametrize(("saving", "restored"), [("", [4, 4, 2, 0]), ("--save-interval 2", [0, 0, 2, 0])])
def test_finished_groups_survive_a_kill_and_a_torn_one_is_dropped(out, tmp_path, flags, whole, saving, restored):
    assert train(out, *flags, saving, check=False, before=at("deposit", 12)).statuses == [-signal.SIGKILL]
    (ledger,) = out.glob("checkpoints/rollout_bank/*/iter_0000003.*")
    ledger.write_bytes(ledger.read_bytes()[:-40])
    run = train(out, *flags, saving, before=functools.partial(count_requests, tmp_path / "requests"))
    assert run.err.count("torn record") == 1
    assert [line["bank/restored_groups"] for line in run.steps] == restored
    # The third step's other groups had finished calls, and those of the torn one were all finished.
    calls = [line["bank/restored_calls"] for line in run.steps]
    assert calls[2] == sum(calls) >= 4 and len((tmp_path / "requests").read_text()) == 4 * (2 + 4) - calls[2]
    assert samples(run) == samples(whole)
    assert all(torch.equal(tensor, exported(whole, 4)[name]) for name, tensor in exported(run, 4).items())
    assert not [path for path in out.glob("checkpoints/rollout_bank/**/*") if path.is_file()]


def test_another_layout_reads_it_from_a_folder_of_its_own(out, tmp_path, flags, whole):
    flags += ("--rl-rollout-bank-max-bytes 100 --rl-rollout-bank-dir", tmp_path / "bank")
    killed = train(out, *flags, ranks=2, check=False, before=at("update", 2))
    assert killed.err.count("over --rl-rollout-bank-max-bytes 100") == 1
    ledgers = sorted(tmp_path.glob("bank/**/*.jsonl"))
    other = train(tmp_path / "other", *flags, "--train-iters 1")
    assert other.steps[0]["bank/restored_groups"] == 0 and sorted(tmp_path.glob("bank/**/*.jsonl")) == ledgers
    run = train(out, *flags, TP2, ranks=2)
    assert [line["bank/restored_groups"] for line in run.steps] == [4, 4, 0, 0] and samples(run) == samples(whole)


def test_groups_of_other_settings_are_not_used(out, flags):
    train(out, *flags, check=False, before=at("update", 2))
    run = train(out, *flags, "--lr 1e-2")
    assert "under other settings" in run.err and not any(line["bank/restored_groups"] for line in run.steps)
    assert all(line["rl/logprob_mismatch_max"] < 1e-4 for line in run.steps)


@pytest.fixture
def fragile(tmp_path, model):
    """Flags whose reward fails on some rows until a file named `up` exists."""
    env = tiny.make_environment(tmp_path)
    (tmp_path / "reward.py").write_text(
        "import os\n"
        "def digits(completion_ids, answer):\n"
        f"    assert os.path.exists({str(tmp_path / 'up')!r}) or int(answer[0]) % 4\n"
        "    return [ids[0] for ids in completion_ids]\n"
    )
    return "--hf-model", model, "--langrl-env-config", env, LIVE, BANK, "--grpo-prompts-per-step 8"


def test_failed_rewards_are_kept_only_once_they_are_trained_on(tmp_path, fragile):
    assert train(tmp_path / "stopped", *fragile, "--rl-max-failed-share 0", check=False).statuses == [2]
    trained = train(tmp_path / "trained", *fragile, "--rl-max-failed-share 1", check=False, before=at("update", 2))
    failed = trained.steps[0]["rl/failed_share"]
    (tmp_path / "up").touch()
    line = train(tmp_path / "stopped", *fragile).steps[0]
    assert line["rl/failed_share"] == 0 and line["bank/restored_groups"] == 8 * (1 - failed) < 8
    assert train(tmp_path / "trained", *fragile, "--rl-max-failed-share 1").steps[0]["rl/failed_share"] == failed


def test_nothing_is_banked_after_a_signal_which_may_have_reached_a_rewards_own_programs(out, flags):
    train(out, *flags, before=at("deposit", 2, terminate))
    assert train(out, *flags).steps[0]["bank/restored_groups"] == 2


def test_groups_from_weights_that_will_not_come_again_are_not_used(tmp_path, flags):
    def assert_on_policy(run, restored):
        assert [line["bank/restored_groups"] for line in run.steps[-2:]] == restored
        assert all(line["rl/logprob_mismatch_max"] < 1e-4 for line in run.steps)

    forgetful = *flags, "--no-save-optim --save-interval 2"
    train(tmp_path / "a", *forgetful, check=False, before=at("update", 4))
    assert_on_policy(train(tmp_path / "a", *forgetful), [4, 0])

    original = train(tmp_path / "b", *flags, "--save-interval 1").folder / "checkpoints"
    branch = *flags, "--lr 1e-2 --load", original
    train(tmp_path / "c", *branch, "--ckpt-step 2", check=False, before=at("update", 2))
    assert_on_policy(train(tmp_path / "c", *branch, "--ckpt-step 1"), [0, 0])


def test_a_shorter_bin_sets_aside_groups_that_would_not_fit(out, flags):
    flags += ("--rl-max-new-tokens 40",)
    train(out, *flags, "--seq-length 128", check=False, before=at("update", 1))
    assert train(out, *flags, "--seq-length 48 --train-iters 1").steps[0]["bank/restored_groups"] == 0


def group(index):
    rng = np.random.default_rng(index)
    rollout = Rollout(
        [1, 2],
        [3],
        reward=rng.random(),
        logprobs=[-rng.random()],
        response='"}\n\u2028\x00\ud800 答',
        policy_versions=[(0, 7)],
        routes=rng.integers(9, size=(2, 3, 2), dtype=np.int16),
        notes={"rivals": [rng.random(), float("inf")], "q": np.float64(rng.random())},
        token_notes={"weight": rng.random(1)},
        old_logprobs=rng.random(1, dtype=np.float32),
    )
    return Group(index, [rollout, Rollout([5], [], failure="no")])


def test_a_group_reads_back_bit_for_bit():
    line = encode_group(group(3))
    assert line.isascii() and line.count("\n") == 1
    for own, expected in zip(decode_group(line).rollouts, group(3).rollouts, strict=True):
        np.testing.assert_equal(vars(own), vars(expected))
    assert decode_group(line).rollouts[0].routes.dtype == np.int16


def test_a_ledger_cut_at_any_byte_gives_its_whole_records(tmp_path):
    settings = BankSettings(tmp_path, "digest", 0)
    writer = Bank(settings, print)
    for index in range(2):
        writer.add(5, group(index))
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        bank = Bank(settings, (warnings := []).append)
        bank.contents = bank.scan(5)
        assert bank.scan(5) == bank.contents and len(warnings) == (whole[:size][-1:] not in b"\n")
        assert list(bank.contents) == [(5, index) for index in range(whole[:size].count(b"\n") - 1)]
    assert encode_group(bank.take(5, 1)) == encode_group(group(1)) and bank.scan(6) == {}
    path.write_bytes(whole.replace(b'{"group": 0', bytes(11)))  # a lost node can leave a hole
    assert list(bank.scan(0)) == [(5, 1)] and "line 2 is damaged" in warnings[-1]
    path.write_bytes(whole.replace(b'"format": 2', b'"format": 3'))
    with pytest.raises(UserError, match="upgrade megatron_rl"):
        bank.scan(0)
