"""A run that learns nothing, or scores only some of its responses, says so."""

import io

import pytest

from megatron_rl.metrics.progress import NothingToTrainOn, Progress
from megatron_rl.runtime.console import Console
from tests import tiny
from tests.launcher import read_lines, train
from tests.test_resume import names

SMALL = """
    --grpo-group-size 4 --rl-max-new-tokens 2 --lr 1e-3 --grpo-iterations 1 --rl-export-hf-interval 0
    --rl-reward-workers 1"""
EMPTY = {"rl/kept_share": 0, "rl/constant_group_share": 1, "rl/unscored_share": 0, "rl/correct_share": 1}
EMPTY["rl/cut_off_share"] = 0
USEFUL = EMPTY | {"rl/kept_share": 0.5, "rl/constant_group_share": 0.5, "rl/correct_share": 0.5}


@pytest.fixture
def scoring(tmp_path, model):
    def flags(score):
        env = tiny.make_environment(tmp_path)
        (tmp_path / "reward.py").write_text(
            f"def digits(completion_ids):\n    return [{score} for ids in completion_ids]\n"
        )
        return "--hf-model", model, "--langrl-env-config", env, SMALL

    return flags


@pytest.mark.parametrize(
    ("method", "ranks"),
    [
        ("dapo --rl-filter-rounds 2 --grpo-prompts-per-step 6 --rl-overlong-penalty 0", 2),
        ("oreal --oreal-freeze-steps 0 --grpo-prompts-per-step 12", 1),
        (
            "prime --rl-filter-groups accuracy --rl-filter-rounds 1 --rl-oversample-factor 3 --grpo-prompts-per-step 4",
            1,
        ),
    ],
)
def test_a_run_whose_every_group_is_filtered_stops_early(out, scoring, method, ranks):
    run = train(out, *scoring("0"), "--train-iters 100 --eval-iters 0 --rl-algorithm", method, ranks=ranks, check=False)
    assert run.statuses == [2] * ranks and "done" not in run.out and "Traceback" not in run.err
    line = run.errs[0].splitlines()[-1]
    assert "dropped all 36 groups of the last 3 rollout batches, and no response was right" in line
    assert "continues from step 2" in line and names(out / "checkpoints") == ["iter_0000002"]


def test_constant_rewards_are_warned_of_and_the_run_is_not_just_done(out, scoring):
    run = train(out, *scoring("1"), "--train-iters 5 --eval-iters 0 --grpo-prompts-per-step 11 --grpo-kl-beta 0")
    (warning,) = run.err.splitlines()
    assert "vary within none of the 33 groups of the last 3 rollout batches, and every response was right" in warning
    assert run.out.splitlines()[-1].startswith("ended without one update: every response was right; results are in")


def batches_until_it_stops(tmp_path, history, prompts, limit=None):
    progress = Progress(
        prompts, 4, limit, tmp_path, Console(io.StringIO(), io.StringIO(), speaks=True), has_updated=False
    )
    for count, metrics in enumerate([*history, *[EMPTY] * 100], 1):
        try:
            progress.after_rollout_batch(metrics)
        except NothingToTrainOn:
            return count - len(history)
        progress.after_step(metrics)
    return None


@pytest.mark.parametrize(
    ("history", "prompts", "limit", "expected"),
    [
        ([], 512, None, 3),
        ([], 4, None, 32 // 4),
        ([EMPTY, EMPTY, USEFUL], 512, None, 3),
        ([USEFUL], 4, None, 256 // 4),
        ([USEFUL], 4, 2, 2),
        ([], 512, 0, None),
    ],
)
def test_how_long_a_run_waits_for_something_to_train_on(tmp_path, history, prompts, limit, expected):
    assert batches_until_it_stops(tmp_path, history, prompts, limit) == expected


def test_a_reward_that_gives_nan_for_wrong_answers_is_shown_and_named_once(out, scoring):
    flags = scoring("1.0 if ids[0] % 2 else float('nan')")
    run = train(out, *flags, "--train-iters 2 --grpo-prompts-per-step 4 --rl-eval-samples 4 --rl-prompts-per-eval 4")

    def share(rollouts):
        even = sum(rollout["response_tokens"][0] % 2 == 0 for rollout in rollouts) / len(rollouts)
        assert 0 < even < 1
        return f"unscored {even:.0%}"

    lines = run.out.splitlines()
    for step in (1, 2):
        assert any(line.startswith(f"step {step}/2  reward 1.000  {share(run.rollouts(step))}  ") for line in lines)
    held_out = share(read_lines(out / "eval" / "iter_0000000.jsonl"))
    assert any(line.startswith("held-out at step 0") and held_out in line for line in lines)
    assert run.err.count("reward digits of toy gave None or NaN to some responses of a group") == 1
