"""Generation on Megatron's inference-optimised layers, with the stand-ins of optimised_on_cpu.py."""

import functools

import pytest
import torch

from tests import optimised_on_cpu, oracle, tiny
from tests.test_layouts import EP2, PP2, SP, TP2
from tests.test_mistakes import assert_refused

WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 2, "initializer_range": 0.1}
LIVE = (
    "--train-iters 2 --grpo-prompts-per-step 2 --grpo-group-size 3 --grpo-iterations 1 --rl-max-new-tokens 5 "
    "--inference-max-seq-length 48 --eval-iters 0 --lr 0.02 --lr-decay-style constant --rl-export-hf-interval 1 "
    "--grpo-kl-beta 0 --rl-reward-workers 1 --inference-dynamic-batching-num-cuda-graphs 2 --cuda-graph-warmup-steps 1"
)
WHOLE_EXPERTS = "--expert-tensor-parallel-size 1"
RECOMPUTE_MLP = "--recompute-granularity selective --recompute-modules mlp"
NO_SWITCH = functools.partial(optimised_on_cpu.h100, has_switch=False)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Every token visits every expert, so that rounding cannot change a route."""
    experts = tiny.EXPERTS | {"moe_intermediate_size": 32, "num_experts_per_tok": 4, "mlp_only_layers": [0]}
    return {
        kind: tiny.make_model(tmp_path_factory.mktemp(kind), kind, dtype=torch.bfloat16, **WIDE, **more)
        for kind, more in (("qwen3", {}), ("qwen3_moe", experts), ("qwen2", {}))
    }


def gap(run, step, folder):
    """The largest between the sampler's log-probs at that step and transformers' with these weights."""
    policy = oracle.load(folder).float().requires_grad_(False)
    gaps = [oracle.logprobs(policy, each) - torch.tensor(each["logprobs"]) for each in run.rollouts(step)]
    return float(torch.cat(gaps).abs().max())


CASES = {
    "dense, fused over the switch": ("qwen3", f"--bf16 {TP2} {RECOMPUTE_MLP}", optimised_on_cpu.h100),
    "dense, over NCCL": ("qwen3", f"--bf16 {SP}", NO_SWITCH),
    "dense, asked for in float32": ("qwen3", f"{PP2} --transformer-impl inference_optimized", NO_SWITCH),
    "experts over the switch": ("qwen3_moe", f"--bf16 {SP} {EP2} {WHOLE_EXPERTS}", optimised_on_cpu.h100),
    "experts over NCCL": (
        "qwen3_moe",
        f"--bf16 {EP2} --moe-enable-routing-replay",
        functools.partial(NO_SWITCH, permutes_in_triton=True),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_sampler_follows_the_trained_weights(te, out, models, coin_env, name):
    kind, more, machine = CASES[name]
    run = te.train(
        out, "--hf-model", models[kind], "--langrl-env-config", coin_env, LIVE, more, ranks=2, before=machine
    )
    assert "with inference-optimised layers in CUDA graphs" in run.out
    assert ("go over NCCL" in run.out) == ("NCCL" in name)
    assert all(line["inference/graph_step_share"] > 0.4 for line in run.steps)
    # bf16 has 8 bits, and a logit near 2 passes through about ten roundings.
    tolerance, trained = 10 * 2 * 2**-8 if "--bf16" in more else 1e-4, run.folder / "hf" / "iter_0000001"
    assert gap(run, 1, models[kind]) < tolerance and gap(run, 2, trained) < tolerance
    assert gap(run, 2, models[kind]) > 0.3, "the weights must move enough for stale ones to show"


@pytest.mark.parametrize(
    ("kind", "more", "obstacle"),
    [
        ("qwen2", TP2, "biases in linear layers"),
        ("qwen3", f"{TP2} --rl-lora-rank 4", "LoRA"),
        ("qwen3_moe", "--fp8-format hybrid", "FP8"),
        ("qwen3_moe", TP2, "experts cut by tensor parallelism"),
        ("qwen3_moe", "--transformer-impl local", "local layers"),
    ],
)
def test_the_default_steps_aside_and_the_flag_does_not(te, out, models, coin_env, kind, more, obstacle):
    flags = "--hf-model", models[kind], "--langrl-env-config", coin_env, LIVE, "--bf16 --rl-dry-run 2", more
    run = te.train(out, *flags, before=optimised_on_cpu.h100)
    assert f"does not use Megatron's inference-optimised layers, because of {obstacle}" in run.out
    run = te.train(out, *flags, "--rl-inference-layers optimized", before=optimised_on_cpu.h100, check=False)
    assert_refused(run, "--rl-inference-layers", obstacle)
