"""The GPU's branches of a whole run, on the stand-ins of gpu_on_cpu.py, against the plain CPU run."""

import functools

import pytest

from tests import gpu_on_cpu, oracle, tiny
from tests.disturb import at, terminate, together
from tests.launcher import train
from tests.test_layouts import CP2, EP2, INVERTIBLE_ADAM, OVERLAP, PP2, RECOMPUTE, SP, exported

STEPS = 3
LIVE = (
    "--grpo-prompts-per-step 4 --grpo-group-size 4 --grpo-iterations 1 --rl-max-new-tokens 8 --seq-length 96 "
    f"--train-iters {STEPS} --grpo-kl-beta 0.1 --eval-iters 0 --rl-reward-workers 1 {INVERTIBLE_ADAM}"
)
GRAPHS = "--cuda-graph-impl local --inference-dynamic-batching-num-cuda-graphs 2 --cuda-graph-warmup-steps 1"
SEPARATE = "--rl-inference-tensor-model-parallel-size 1"


@pytest.fixture(scope="module")
def cases(tmp_path_factory, coin_env):
    """The flags for a kind of model, and its plain run."""

    @functools.cache
    def case(kind, more=""):
        folder = tmp_path_factory.mktemp(kind)
        model = tiny.make_model(folder / "model", kind, num_hidden_layers=2, head_dim=8, **tiny.EXPERTS)
        flags = "--hf-model", model, "--langrl-env-config", coin_env, LIVE, more
        return flags, train(folder / "run", *flags)

    return case


def assert_same_run(run, plain):
    for step in range(1, STEPS + 1):
        for own, expected in zip(run.rollouts(step), plain.rollouts(step), strict=True):
            assert own["response_tokens"] == expected["response_tokens"]
            assert own["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)
        assert run.steps[step - 1]["grad_norm"] == pytest.approx(plain.steps[step - 1]["grad_norm"], rel=1e-4)
    oracle.assert_same_tensors(exported(run, STEPS), exported(plain, STEPS), 1e-5)
    assert plain.steps[-1]["rl/kl_term"] > 1e-3, "the weights must move enough for stale ones to show"


MATRIX = {
    "one graph, with full recomputation": ("qwen3", 1, RECOMPUTE),
    "a graph a layer": ("qwen3", 1, "--inference-cuda-graph-scope layer --rl-offload-optimizer-during-inference"),
    "pipeline stages": ("qwen3", 2, PP2),
    # Training then replaces the scratch buffer that the graphs were captured with.
    "sequence parallelism": ("qwen3", 2, f"{SP} --inference-dynamic-batching-max-tokens 32 --enable-chunked-prefill"),
    "a separate model": ("qwen3", 2, CP2),
    "experts": ("qwen3_moe", 2, f"{EP2} --recompute-granularity selective --recompute-modules moe"),
    "replayed routes": ("qwen3_moe", 1, "--moe-enable-routing-replay"),
    "training too": ("qwen3", 1, "--rl-training-cuda-graphs --rl-offload-optimizer-during-inference"),
    "training on two replicas": ("qwen3", 2, f"--rl-training-cuda-graphs {OVERLAP}"),
}


@pytest.mark.parametrize("name", MATRIX)
def test_graphs_are_captured_once_and_follow_the_weights(out, cases, name):
    kind, ranks, more = MATRIX[name]
    flags, plain = cases(kind)
    run = train(out, *flags, GRAPHS, more, ranks=ranks, before=gpu_on_cpu.graphs)
    assert_same_run(run, plain)
    assert all(line["inference/graph_captures"] == 1 and line["inference/graph_step_share"] > 0.4 for line in run.steps)
    assert run.err.count("prompts are not shared") == name.startswith("training")


def test_a_reference_without_fused_attention_reads_the_padded_bins(out, tmp_path, cases):
    reference = tiny.make_model(tmp_path / "reference", "qwen3", seed=1, num_hidden_layers=1, head_dim=12)
    flags, plain = cases("qwen3", f"--rl-reference-model {reference}")
    assert_same_run(train(out, *flags, GRAPHS, "--rl-training-cuda-graphs", before=gpu_on_cpu.graphs), plain)


def test_a_cache_that_moves_has_its_graphs_captured_again(out, cases):
    # Where an update cuts an unfinished response depends on the scheduling, so the plain run takes a GPU's.
    lagged = "--rl-partial-rollouts --rl-generation-lag 1 --inference-dynamic-batching-async-sched-mode async"
    flags, plain = cases("qwen3", f"{lagged} --rl-kv-cache-management-mode recompute")
    run = train(out, *flags, GRAPHS, before=gpu_on_cpu.graphs)
    assert_same_run(run, plain)
    assert [line["inference/graph_captures"] for line in run.steps] == [2, 3, 4] and "captured again" in run.err


def test_a_run_may_gain_and_lose_graphs_when_it_continues(out, cases):
    flags, plain = cases("qwen3")
    train(out, *flags, "--exit-interval 1")
    train(out, *flags, GRAPHS, before=together(gpu_on_cpu.graphs, at("update", 1, terminate)))
    assert_same_run(train(out, *flags), plain)


def test_flash_attn_generates_when_it_is_installed(out, cases):
    flags, plain = cases("qwen3")
    assert_same_run(train(out, *flags, before=gpu_on_cpu.flash_attn), plain)
