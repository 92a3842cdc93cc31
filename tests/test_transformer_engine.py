"""The command on Transformer Engine's layers. `tests/te_on_cpu` says what that can and cannot show."""

import pytest
import torch

from tests import oracle, te_on_cpu, tiny
from tests.launcher import untimed
from tests.test_experts import by_expert
from tests.test_gradients import DESCENT, EVERY_TERM, EVERY_TERM_OPTIONS, LR, assert_matches, scored
from tests.test_layouts import CP2, EP2, INVERTIBLE_ADAM, OVERLAP, PP2, RECOMPUTE, SP, TP2, exported, gradients, weights

LOCAL, FP8 = "--transformer-impl local", "--bf16 --fp8-format hybrid"
FP8_WEIGHTS = f"{FP8} --fp8-param-gather"
WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 2, "initializer_range": 0.05}
ONE_STEP = f"--train-iters 1 --grpo-kl-beta 0 --seq-length 48 {INVERTIBLE_ADAM}"
ADAM = "--lr 3e-3 --lr-decay-style constant --global-batch-size 16 --grpo-iterations 1 --grpo-kl-beta 0"
LIVE = (
    "--train-iters 2 --grpo-prompts-per-step 2 --grpo-group-size 3 --grpo-iterations 1 --rl-max-new-tokens 6 "
    "--eval-iters 0 --lr 0.02 --lr-decay-style constant --rl-export-hf-interval 1"
)


@pytest.fixture(scope="module")
def te():
    launcher = te_on_cpu.Launcher()
    yield launcher
    launcher.close()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """FP8 needs multiples of 16 on every rank. Its weights are in bf16, so a run can hold them exactly."""
    return tiny.make_model(tmp_path_factory.mktemp("wide"), "qwen3", dtype=torch.bfloat16, **WIDE)


@pytest.fixture(scope="module")
def wide_moe(tmp_path_factory):
    """Every token visits every expert, so that rounding cannot change a route."""
    experts = tiny.EXPERTS | {"moe_intermediate_size": 32, "num_experts_per_tok": 4, "mlp_only_layers": [0]}
    return tiny.make_model(tmp_path_factory.mktemp("wide_moe"), "qwen3_moe", dtype=torch.bfloat16, **WIDE, **experts)


def replaying(model, recorded):
    return "--hf-model", model, "--rl-replay-rollouts", recorded


def true_gradients(folder):
    model = oracle.load(folder)
    oracle.grpo(model, oracle.load(folder), model, scored(tiny.awkward_rollouts()))["lm loss"].backward()
    return by_expert(model)


def flat(tensors):
    return {"all": torch.cat([tensors[name].double().flatten() for name in sorted(tensors)])}


def test_float32_gradients_match_autograd(te, out, model, other_model, recorded):
    flags = "--train-iters 2 --grpo-iterations 2 --seq-length 48 --rl-reference-model"
    run = te.train(out, *replaying(model, recorded), flags, other_model, DESCENT, EVERY_TERM)
    assert "linear_qkv.layer_norm_weight" in str(
        torch.load(next(out.glob("checkpoints/wgrads/*/*")), weights_only=False)
    )
    batches = [scored(tiny.awkward_rollouts())] * 2
    assert_matches(run, model, oracle.descend(model, other_model, batches, LR, **EVERY_TERM_OPTIONS))


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("wide", 2, f"{SP} {RECOMPUTE}"),
        ("wide", 2, PP2),
        ("wide_moe", 2, EP2),
        ("wide_moe", 1, "--no-moe-grouped-gemm"),
    ],
)
def test_float32_layouts_match_autograd(te, out, request, recorded, name, ranks, flags):
    model = request.getfixturevalue(name)
    run = te.train(out, *replaying(model, recorded), ONE_STEP, flags, ranks=ranks)
    print(oracle.assert_same_tensors(gradients(run, model, 1), true_gradients(model), 3e-4))


def first_moments(run, model):
    """With β₁ = 0 these are the gradients, which an export in bf16 would be too coarse to give back."""
    from megatron.core import dist_checkpointing

    from megatron_rl.models.huggingface import HuggingFaceModel
    from megatron_rl.models.saved_checkpoint import SavedCheckpoint

    folder = run.folder / "checkpoints" / "iter_0000001"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        checkpoint, everything = SavedCheckpoint(folder), dist_checkpointing.load_tensors_metadata(str(folder))
        for key in checkpoint._saved:
            (checkpoint._saved[key],) = (v for k, v in everything.items() if k.endswith(f"state.exp_avg.{key}"))
        return dict(checkpoint.tensors(HuggingFaceModel(str(model))))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("name", "ranks", "flags", "tolerance"),
    [
        ("wide", 1, "--bf16", 0.02),
        ("wide", 2, f"--bf16 {CP2}", 0.02),
        ("wide", 1, f"{FP8} --fp8-recipe delayed", 0.2),
        ("wide", 2, f"{FP8} {SP}", 0.2),
        ("wide", 2, f"{FP8_WEIGHTS} {CP2} {RECOMPUTE}", 0.2),
        ("wide_moe", 2, f"{FP8_WEIGHTS} {EP2}", 0.2),
        ("wide_moe", 1, f"{FP8} --no-moe-grouped-gemm", 0.2),
    ],
)
def test_narrow_gradients_are_near_autograd(te, out, request, recorded, name, ranks, flags, tolerance):
    model = request.getfixturevalue(name)
    run = te.train(out, *replaying(model, recorded), ONE_STEP, flags, ranks=ranks)
    actual, expected = first_moments(run, model), true_gradients(model)
    error = oracle.assert_same_tensors(flat(actual), flat(expected), tolerance)
    worst = oracle.assert_same_tensors(actual, expected, 2 * tolerance)  # a factor of 2 in any one tensor is beyond it
    print(f"{flags}: relative gradient error {error:.3f}, in the worst tensor {worst:.3f}")
    assert error > tolerance / 8, "it was computed in more bits than were asked for"


def sampler_error(run, iteration, folder):
    """The mean gap between the sampler's log-probs and those of transformers on these weights."""
    model = oracle.load(folder)
    gaps = [torch.tensor(r["logprobs"]) - oracle.logprobs(model, r).detach() for r in run.rollouts(iteration)]
    return float(torch.cat(gaps).abs().mean())


@pytest.mark.parametrize(
    ("name", "ranks", "flags", "tolerance"),
    [
        ("wide_moe", 2, f"{EP2} --rl-inference-expert-model-parallel-size 1", 1e-5),
        ("wide", 2, f"{FP8} {SP}", 0.06),
        ("wide_moe", 1, FP8, 0.06),
        ("wide", 1, f"{FP8} --fp8-recipe delayed", 0.01),
        ("wide", 2, f"{FP8_WEIGHTS} {OVERLAP} --rl-offload-reference", 0.06),
        ("wide", 2, f"{FP8_WEIGHTS} {TP2} --rl-inference-tensor-model-parallel-size 1", 0.06),
    ],
)
def test_the_sampler_has_the_updated_weights(te, out, request, env, name, ranks, flags, tolerance):
    model = request.getfixturevalue(name)
    run = te.train(out, "--hf-model", model, "--langrl-env-config", env, LIVE, "--grpo-kl-beta 0.1", flags, ranks=ranks)
    errors = [sampler_error(run, *each) for each in ((1, model), (2, out / "hf" / "iter_0000001"), (2, model))]
    print(f"{flags}: mean gaps {errors}, first KL {run.steps[0]['rl/kl_term']}")
    assert max(errors[:2]) < tolerance < errors[2] / 3
    assert run.steps[0]["rl/kl_term"] < 1e-2


def test_fp8_weights_leave_and_enter_unrounded(te, tmp_path, wide, recorded):
    """At a rate of 0, whatever comes out must be the model that went in."""
    still = ("--rl-replay-rollouts", recorded, "--hf-model", wide, "--train-iters 1 --lr 0 --grpo-kl-beta 0")
    plain = te.train(tmp_path / "plain", *still, "--bf16", LOCAL)
    imported = te.train(tmp_path / "imported", *still, FP8_WEIGHTS, "--async-save", ranks=2)
    loaded = te.train(tmp_path / "loaded", *still, FP8_WEIGHTS, "--pretrained-checkpoint", plain.folder / "checkpoints")
    te.command(tmp_path / "command", "export", imported.folder, tmp_path / "converted")
    for result in (exported(imported, 1), exported(loaded, 1), weights(tmp_path / "converted")):
        oracle.assert_same_tensors(result, weights(wide), 1e-12)


def offload_to_a_marked_host():
    """Megatron's optimizer tells host copies by `is_cuda`, and gets each from `pin_memory`."""
    from megatron_rl.device.install import install

    install()
    torch.Tensor.pin_memory = lambda tensor: setattr(tensor, "is_offloaded", True) or tensor


@pytest.mark.parametrize(
    "flags", ["--bf16", FP8_WEIGHTS, "--bf16 --optimizer-cpu-offload --optimizer-offload-fraction 0.5"]
)
def test_a_run_continues_bit_for_bit(te, tmp_path, wide, recorded, flags):
    words, options = (*replaying(wide, recorded), ADAM, "--train-iters 3", flags), {"before": offload_to_a_marked_host}
    whole = te.train(tmp_path / "whole", *words, **options)
    te.train(tmp_path / "parts", *words, "--exit-interval 1", **options)
    parts = te.train(tmp_path / "parts", *words, **options)
    assert untimed(parts) == untimed(whole)
    oracle.assert_same_tensors(exported(parts, 3), exported(whole, 3), 1e-12)
