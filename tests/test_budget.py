"""What the recipes' miniatures ask of a GPU, on the stand-ins. A change that adds to a count must say so here."""

import functools

import pytest

from benchmarks.budget import miniatures
from benchmarks.budget.counter import count_run
from tests import gpu_on_cpu
from tests.launcher import read_lines, train

# Waits, launches, kernels, collectives and host collectives, with two layers; and bytes.
BUDGETS = {
    "8B": {"decoding": ((1, 11, 51, 8, 0), 761_132), "training": ((0, 243, 243, 25, 0), 2_071_936)},
    "30B": {"decoding": ((2, 13, 62, 5, 0), 393_768), "training": ((5, 125, 125, 18, 0), 3_335_334)},
}


@pytest.mark.parametrize("name", BUDGETS)
def test_a_recipe_runs_on_the_tuned_path_within_its_budget(te, tmp_path, name):
    run = miniatures.run(miniatures.MINIATURES[name], 2, tmp_path, te)
    assert "with inference-optimised layers in CUDA graphs" in run.out and "\ndefault " not in run.out
    assert "refit verified" in run.out
    assert all(line["inference/graph_step_share"] == line["inference/graph_captures"] == 1 for line in run.steps)
    for kind, counts in miniatures.counts_of(tmp_path).items():
        *exact, moved = counts.values()
        # Rounding may send a token to another rank's expert.
        assert (tuple(exact), moved) == (BUDGETS[name][kind][0], pytest.approx(BUDGETS[name][kind][1], rel=0.02))


def counted(path):
    gpu_on_cpu.graphs()
    count_run(path)


@pytest.mark.parametrize("more", ["", "--inference-dynamic-batching-async-sched-mode legacy --cuda-graph-impl none"])
def test_no_dense_step_waits_twice(out, tmp_path, model, env, more):
    """Requests end, join and take new blocks at different steps."""
    flags = (
        "--train-iters 1 --lr 0.01 --eval-iters 0 --grpo-kl-beta 0 --grpo-prompts-per-step 6 --grpo-group-size 3 "
        "--rl-max-new-tokens 16 --inference-max-requests 8 --inference-dynamic-batching-block-size 4 "
        "--rl-default-top-p 0.95 --inference-dynamic-batching-num-cuda-graphs 1 --cuda-graph-warmup-steps 1"
    )
    before = functools.partial(counted, tmp_path / "counts.jsonl")
    train(out, "--hf-model", model, "--langrl-env-config", env, flags, *more.split(), before=before)
    steps = [line for line in read_lines(tmp_path / "counts.jsonl") if line["kind"] != "training"]
    # A model's very first pass also uploads the frequencies of its rotary embedding.
    assert all(line["waits"] == (line["tokens"] > 0) for line in steps[1:])
    assert any(line["kind"] == "decoding" and 0 < line["finished"] < line["tokens"] for line in steps)
    assert sum(line["kind"] == "admitting" for line in steps) > 4
