"""`megatron-rl diagnose` on real tiny runs: each failure, and ten healthy ones. The name keeps this out of `make test`.

SEEDS="11 12" pytest -s tests/on_failing_runs.py
"""

import os
import shlex

import pytest

from megatron_rl.diagnosis.branch import branch_before
from megatron_rl.diagnosis.finding import TITLES
from tests.failing_runs import FAILING, HEALTHY, play
from tests.launcher import command, train, untimed
from tests.made_up_runs import diagnose_json
from tests.simulated_runs import diagnosed, simulated

SEEDS = [int(seed) for seed in os.environ.get("SEEDS", "11").split()]


@pytest.mark.parametrize("kind", FAILING)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_failure_is_found_within_five_steps_of_its_start(tmp_path, kind, seed):
    start = 29 + 2 * (seed % 4)
    run = play(tmp_path, FAILING[kind], seed, start, steps=start + 15)
    found = diagnose_json(run.folder)
    listed = ", ".join(
        f"{each['kind']} {each['step'] - start:+} (said {each['noticed_at'] - start:+})" for each in found
    )
    print(f"\n{kind}, seed {seed}, from step {start}: {listed}")
    finding = next(each for each in found if each["kind"] == kind)
    assert all(each["noticed_at"] >= start for each in found), "the run was healthy until then"
    assert abs(finding["step"] - start) <= 5
    assert finding["cause"] and (finding["examples"] or kind == "growing_memory")
    assert finding["branch"]["checkpoint"] < start and finding["branch"]["command"]
    assert f"warning: {TITLES[kind]}" in run.err


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_healthy_run_raises_nothing(tmp_path, name, seed):
    run = play(tmp_path, HEALTHY[name], 100 * seed + list(HEALTHY).index(name), start=10**6, steps=60)
    first, *_, last = (line.get("distill/kl", line.get("sft/loss", line.get("rl/reward_mean"))) for line in run.steps)
    found = diagnose_json(run.folder)
    print(f"\n{name}, seed {seed}: {first:.2f} to {last:.2f}; {[each['message'] for each in found]}")
    assert found == [] and "megatron-rl diagnose" not in run.err and "no longer watched" not in run.err


@pytest.mark.parametrize("start", ["--finetune", "--no-load-optim", "--override-ckpt-iteration 1", "--ckpt-step 1"])
def test_the_command_repeats_the_steps_however_the_run_began(tmp_path, model, env, start):
    small = "--grpo-prompts-per-step 2 --grpo-iterations 1 --rl-max-new-tokens 4 --lr 0.01 --rl-reward-workers 1"
    flags = "--hf-model", model, "--langrl-env-config", env, small, "--save-interval 1 --rl-prompts-per-eval 2"
    first = train(tmp_path / "first", *flags, "--train-iters 2")
    elsewhere = "--tensorboard-dir", tmp_path / "boards"
    run = train(tmp_path / "run", *flags, *elsewhere, "--train-iters 5 --load", first.folder / "checkpoints", start)
    _, *words = shlex.split(branch_before(run.folder, 3).command)
    assert untimed(command(tmp_path / "run-from-3", *words)) == untimed(run)[-2:]


@pytest.mark.parametrize(("prompts", "group_size", "most"), [(2, 4, 3), (8, 8, 0), (32, 2, 0), (64, 8, 0)])
def test_false_alarms_in_long_simulated_runs(prompts, group_size, most):
    runs = [diagnosed(simulated(seed, 2000, prompts, group_size)).failures() for seed in range(1000, 1005)]
    print(f"\n{prompts} prompts × {group_size}: {[each.heading for run in runs for each in run]}")
    assert sum(map(len, runs)) <= most
