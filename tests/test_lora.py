"""LoRA against peft with autograd."""

import functools
import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

from tests import gpu_on_cpu, oracle, tiny
from tests.disturb import at
from tests.launcher import command, read_lines, train, untimed
from tests.test_gradients import EVERY_TERM
from tests.test_graphs import GRAPHS
from tests.test_layouts import CP2, EP2, INVERTIBLE_ADAM, OVERLAP, PP2, RECOMPUTE, SP, TP2, VIRTUAL, exported
from tests.test_mistakes import BASE, assert_refused, refused
from tests.test_resume import LIVE

LORA = "--rl-lora-rank 3 --rl-lora-alpha 7"
# The gradient is read from the update. A large alpha keeps that of A well above the rounding of A itself.
STEPS = f"--train-iters 2 --grpo-iterations 1 --seq-length 48 {EVERY_TERM} {INVERTIBLE_ADAM} {LORA} --rl-lora-alpha 30"
TERMS = {"low": 0.1, "high": 0.2, "beta": 0.3, "eta": 0.5, "temperature": 0.7, "cap": 1.5}
SOME = "--rl-lora-targets q_proj v_proj up_proj"


def adapted(model, folder, **options):
    return peft.PeftModel.from_pretrained(oracle.load(model), folder, **options).eval()


def step_folder(run, step):
    return run.folder / "hf" / f"iter_{step:07d}"


def assert_gradient_is_pefts(run, model):
    """In the second step, since in the first B is 0 and so A has no gradient."""
    policy, old = adapted(model, step_folder(run, 1), is_trainable=True), adapted(model, step_folder(run, 1))
    rollouts = tiny.awkward_rollouts(1)
    batch = list(zip(rollouts, oracle.advantages(rollouts), strict=True))
    metrics = oracle.grpo(policy, old, oracle.load(model), batch, **TERMS)
    metrics["lm loss"].backward()
    expected = {
        name.replace(".default", ""): each.grad for name, each in policy.named_parameters() if each.requires_grad
    }
    before, after = exported(run, 1), exported(run, 2)
    actual = {name: 5 * (update := before[name] - after[name]) / (1 - update.abs()) for name in before}
    print(f"worst relative error: {oracle.assert_same_tensors(actual, expected):.1e}")
    assert run.steps[1]["rl/kl_term"] == pytest.approx(metrics["rl/kl_term"].item(), rel=1e-3)
    assert run.steps[1]["grad_norm"] == pytest.approx(
        float(torch.cat([g.flatten() for g in expected.values()]).norm()), rel=1e-4
    )
    assert run.steps[0]["rl/kl_term"] == 0 < 1e-3 < run.steps[1]["rl/kl_term"]
    return {name.split(".")[-3] for name in actual}


LAYOUTS = {
    "one rank": (1, ""),
    "some modules, recomputed": (1, f"{SOME} {RECOMPUTE}"),
    "TP2": (2, TP2),
    "TP2 SP, some modules": (2, f"{SP} {SOME}"),
    "TP2 SP DP2 overlapped": (4, f"{SP} {OVERLAP}"),
    "TP4 with two key-value heads": (4, "--tensor-model-parallel-size 4"),
    "PP2": (2, PP2),
    "virtual stages": (2, VIRTUAL),
    "virtual stages, DP2 overlapped": (4, f"{VIRTUAL} {OVERLAP}"),
    "CP2": (2, CP2),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_gradients_match_peft(out, model, recorded, name):
    ranks, more = LAYOUTS[name]
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, STEPS, more, ranks=ranks)
    modules = assert_gradient_is_pefts(run, model)
    assert modules == {"q_proj", "v_proj", "up_proj"} if SOME in more else len(modules) == 7


def test_a_model_with_experts_adapts_its_attention(out, moe_model, recorded):
    run = train(out, "--hf-model", moe_model, "--rl-replay-rollouts", recorded, STEPS, EP2, ranks=2)
    assert assert_gradient_is_pefts(run, moe_model) == {"q_proj", "k_proj", "v_proj", "o_proj"}


@pytest.fixture
def live(model, coin_env):
    steps = "--grpo-iterations 1 --train-iters 3 --lr 3e-2 --rl-export-hf-interval 1 --eval-iters 0"
    return "--hf-model", model, "--langrl-env-config", coin_env, LIVE, steps, LORA


def assert_sampled_with_the_adapters(run, model):
    policy, start = adapted(model, step_folder(run, 2)).requires_grad_(False), oracle.load(model).requires_grad_(False)
    for rollout in run.rollouts(3):
        assert rollout["logprobs"] == pytest.approx(oracle.logprobs(policy, rollout).tolist(), abs=1e-4)
        assert rollout["logprobs"] != pytest.approx(oracle.logprobs(start, rollout).tolist(), abs=1e-3)
    assert run.steps[2]["rl/logprob_mismatch_max"] < 1e-4


@pytest.mark.parametrize("generator", ["a separate layout", "graphs", "vllm"])
def test_the_generator_samples_from_the_adapted_policy(out, live, model, serve, generator):
    options = {}
    if generator == "a separate layout":
        more, options = (
            f"{PP2} --rl-inference-tensor-model-parallel-size 2 --rl-inference-pipeline-model-parallel-size 1",
            {"ranks": 2},
        )
    elif generator == "graphs":
        more, options = GRAPHS, {"before": gpu_on_cpu.graphs}
    else:
        more = f"--rl-generator vllm --rl-vllm-url {serve().url}"
    run = train(out, *live, more, **options)
    assert_sampled_with_the_adapters(run, model)


def test_with_replayed_routes_the_reference_chooses_its_own(out, tmp_path, live, moe_model):
    flags = *live, "--moe-enable-routing-replay --lr 0.2 --hf-model", moe_model
    own, copy = train(out, *flags), train(tmp_path / "copy", *flags, "--rl-reference-model", moe_model)
    assert [line["rl/kl_term"] for line in own.steps] == pytest.approx([line["rl/kl_term"] for line in copy.steps])


@pytest.mark.parametrize("more", ["--rl-lora-dropout 0.2", "--rl-algorithm prime --bf16 --use-distributed-optimizer"])
def test_a_killed_run_continues_exactly_from_adapters_alone(out, tmp_path, live, more):
    flags = *live, "--save-interval 1 --global-batch-size 16", more
    whole = train(tmp_path / "whole", *flags)
    train(out, *flags, check=False, before=at("update", 3))
    run = train(out, *flags)
    assert "checkpoint of step 2" in run.out and untimed(run) == untimed(whole)
    assert all(torch.equal(tensor, exported(whole, 3)[name]) for name, tensor in exported(run, 3).items())
    saved = FileSystemReader(out / "checkpoints" / "iter_0000003").read_metadata().state_dict_metadata
    tensors = [name for name, entry in saved.items() if hasattr(entry, "size")]
    assert len(tensors) >= 3 * 4 * 7 * 2 and all("lora_" in name for name in tensors)  # each with Adam's two moments


def test_shared_weights_sample_with_the_adapters_and_dropout_changes_only_training(out, tmp_path, live, model):
    plain, run = train(tmp_path / "plain", *live), train(out, *live, "--rl-lora-dropout 0.5")
    assert_sampled_with_the_adapters(plain, model)
    assert run.rollouts(1) == plain.rollouts(1) and run.steps[0]["grad_norm"] != plain.steps[0]["grad_norm"]
    assert json.loads((step_folder(run, 3) / "adapter_config.json").read_text())["lora_dropout"] == 0.5


def test_an_evaluation_takes_the_checkpoints_own_adapters(out, tmp_path, model, coin_env, live):
    trained = train(out, *live, "--eval-iters 1", SOME)
    flags = "--langrl-env-config", coin_env, LIVE, "--skip-train --rl-lora-rank 5 --load", out / "checkpoints"
    run = train(tmp_path / "eval", *flags, "--hf-model", model)
    own, expected = (read_lines(each.folder / "eval" / "iter_0000003.jsonl") for each in (run, trained))
    assert [r["logprobs"] for r in own] == [r["logprobs"] for r in expected] and "checkpoint's own" in run.err
    other = tiny.make_model(tmp_path / "other", seed=5)
    assert_refused(train(tmp_path / "wrong", *flags, "--hf-model", other, check=False), "other weights")


def test_exports_and_a_change_of_layout(out, tmp_path, model, other_model, recorded):
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, STEPS, "--use-distributed-optimizer"
    train(out, *flags, TP2, "--exit-interval 1", ranks=2)
    run = train(out, *flags, PP2, ranks=2)
    assert_gradient_is_pefts(run, model)
    direct = train(tmp_path / "direct", *flags, TP2, "--rl-lora-export merged", ranks=2)
    export = functools.partial(command, tmp_path / "command", "export", out)
    export(tmp_path / "adapter")
    export(tmp_path / "merged", "--merge")
    written, expected = (
        load_file(f / "adapter_model.safetensors") for f in (tmp_path / "adapter", step_folder(run, 2))
    )
    torch.testing.assert_close(written, expected, rtol=0, atol=0)
    rollout = tiny.awkward_rollouts()[12]
    logits = oracle.logits(adapted(model, tmp_path / "adapter"), rollout)
    assert (logits - oracle.logits(oracle.load(model), rollout)).abs().max() > 0.1
    for folder in (tmp_path / "merged", step_folder(direct, 2)):
        torch.testing.assert_close(oracle.logits(oracle.load(folder), rollout), logits, atol=1e-4, rtol=0)
    retrained = tiny.make_model(tmp_path / "retrained", seed=5)
    assert_refused(export(tmp_path / "wrong", "--merge --hf-model", retrained, check=False), "other weights")
    assert_refused(train(out, *flags, "--rl-lora-alpha 8", check=False), "rl_lora_alpha was 30.0")


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("--rl-lora-rank 0", ["must be positive"]),
        (f"{LORA} --rl-lora-dropout 1", ["--rl-lora-dropout"]),
        (f"{LORA} --rl-lora-targets q_proj,v_prj", ["'v_prj'", "did you mean v_proj?"]),
        (f"{LORA} --rl-training-cuda-graphs", ["keep the adapters on"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_flags(out, model, env, more, words):
    refused(out, "--hf-model", model, "--langrl-env-config", env, BASE, more, words=words)
