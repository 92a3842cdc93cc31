"""The command on Transformer Engine's layers. `tests/te_on_cpu` says what that can and cannot show."""

import pytest
import torch

from tests import gpu_on_cpu, launcher, oracle, te_on_cpu, test_lora, test_preflight, tiny
from tests.test_experts import by_expert
from tests.test_gradients import DESCENT, EVERY_TERM, EVERY_TERM_OPTIONS, LR, assert_matches, scored
from tests.test_graphs import GRAPHS
from tests.test_layouts import CP2, EP2, INVERTIBLE_ADAM, OVERLAP, PP2, RECOMPUTE, SP, TP2, exported, weights
from tests.test_mistakes import assert_refused

LOCAL, FP8 = "--transformer-impl local", "--bf16 --fp8-format hybrid"
FP8_WEIGHTS = f"{FP8} --fp8-param-gather"
WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 2, "initializer_range": 0.05}
ONE_STEP = f"--train-iters 1 --grpo-kl-beta 0 --seq-length 48 {INVERTIBLE_ADAM}"
ADAM = "--train-iters 3 --lr 3e-3 --lr-decay-style constant --adam-eps 1e-4 --grpo-iterations 1 --grpo-kl-beta 0"
OFFLOAD = "--optimizer-cpu-offload --optimizer-offload-fraction 0.5"
LIVE = (
    "--train-iters 2 --grpo-prompts-per-step 2 --grpo-group-size 3 --grpo-iterations 1 --rl-max-new-tokens 6 "
    "--eval-iters 0 --lr 0.02 --lr-decay-style constant --rl-export-hf-interval 1"
)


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
    [("wide", 2, f"{SP} {RECOMPUTE}"), ("wide_moe", 2, EP2), ("wide_moe", 2, f"{PP2} --no-moe-grouped-gemm")],
)
def test_float32_layouts_match_autograd(te, out, request, recorded, name, ranks, flags):
    model = request.getfixturevalue(name)
    run = te.train(out, *replaying(model, recorded), ONE_STEP, flags, ranks=ranks)
    print(oracle.assert_same_tensors(first_moments(run, model), true_gradients(model)))


def first_moments(run, model):
    """With β₁ = 0 these are the gradients, which an export would be too coarse to give back."""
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
        ("wide", 1, "--bf16 --attention-backend local", 0.02),
        ("wide", 2, f"--bf16 {CP2}", 0.02),
        ("wide", 1, f"{FP8} --fp8-recipe delayed", 0.3),  # its first bin has scales of 1
        ("wide", 2, f"{FP8} {SP}", 0.2),
        ("wide", 2, f"{FP8_WEIGHTS} {CP2} {RECOMPUTE} --no-gradient-accumulation-fusion", 0.2),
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
        ("wide", 2, f"{FP8_WEIGHTS} {OVERLAP} --rl-offload-reference --rl-offload-optimizer-during-inference", 0.06),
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


@pytest.mark.parametrize("flags", [FP8, f"{FP8_WEIGHTS} --rl-training-cuda-graphs"])
def test_recorded_graphs_follow_the_weights(te, out, wide, env, flags):
    words = (
        "--hf-model",
        wide,
        "--langrl-env-config",
        env,
        LIVE,
        "--train-iters 3 --seq-length 96 --grpo-kl-beta 0",
        GRAPHS,
        flags,
    )
    run = te.train(out, *words, before=gpu_on_cpu.graphs)
    assert all(line["inference/graph_captures"] == 1 and line["inference/graph_step_share"] > 0.4 for line in run.steps)
    new, old = (sampler_error(run, 3, out / "hf" / f"iter_{step:07d}") for step in (2, 1))
    print(f"{flags}: mean gaps {new:.3f} and {old:.3f}")
    assert max(line["rl/logprob_mismatch_mean"] for line in run.steps) < 0.06  # so the trainer has those weights too
    assert new < 0.06 < old / 2


@pytest.mark.parametrize("fusion", ["", "--no-gradient-accumulation-fusion"])
def test_keeping_weights_in_fp8_changes_no_gradient(te, tmp_path, wide_moe, recorded, fusion):
    """Either way a layer computes with the cast of its master weights, so the runs agree far closer than FP8 rounds."""
    words = (*replaying(wide_moe, recorded), ADAM, "--use-distributed-optimizer --seq-length 48", fusion)
    cast = te.train(tmp_path / "cast", *words, FP8)
    kept = te.train(tmp_path / "kept", *words, FP8_WEIGHTS)
    norms = [[line["grad_norm"] for line in run.steps] for run in (cast, kept)]
    print(norms)
    assert norms[1] == pytest.approx(norms[0], rel=1e-5)


def test_fp8_weights_leave_and_enter_unrounded(te, tmp_path, wide, recorded):
    """At a rate of 0, whatever comes out must be the model that went in."""
    still = ("--rl-replay-rollouts", recorded, "--hf-model", wide, "--train-iters 1 --lr 0 --grpo-kl-beta 0")
    plain = te.train(tmp_path / "plain", *still, "--bf16", LOCAL)
    imported = te.train(tmp_path / "imported", *still, FP8_WEIGHTS, ranks=2)
    start = "--no-save-optim --pretrained-checkpoint", plain.folder / "checkpoints"
    loaded = te.train(tmp_path / "loaded", *still, FP8_WEIGHTS, "--async-save", *start)
    assert not launcher.command(tmp_path / "command", "export", imported.folder, tmp_path / "converted").err
    for result in (exported(imported, 1), exported(loaded, 1), weights(tmp_path / "converted")):
        oracle.assert_same_tensors(result, weights(wide), 1e-12)
    assert "rounded to FP8" in launcher.command(tmp_path / "command", "export", loaded.folder, tmp_path / "rounded").err
    assert oracle.assert_same_tensors(weights(tmp_path / "rounded"), weights(wide), 2**-4) > 0.01


@pytest.mark.parametrize("layout", ["torch_dist", "torch"])
def test_checkpoints_go_between_the_two_kinds_of_layers(te, tmp_path, wide_moe, recorded, layout):
    """Each run starts from the other kind's checkpoint, whose weights are not those of --hf-model."""
    words = (*replaying(wide_moe, recorded), "--train-iters 1 --grpo-kl-beta 0 --ckpt-format", layout)
    first = launcher.train(tmp_path / "first", *words, "--lr 0.1")
    second = te.train(tmp_path / "second", *words, "--lr 0 --pretrained-checkpoint", first.folder / "checkpoints")
    third = launcher.train(tmp_path / "third", *words, "--lr 0 --pretrained-checkpoint", second.folder / "checkpoints")
    for run in (second, third):
        oracle.assert_same_tensors(exported(run, 1), exported(first, 1), 1e-12)


def as_on_a_gpu():
    """Megatron's offloading tells host copies by `is_cuda` and makes each by pinning."""
    from megatron_rl.device.gpu import transformer_engine
    from megatron_rl.device.install import install

    install()
    transformer_engine.has_gpu = lambda: True
    torch.Tensor.is_cuda = property(te_on_cpu.is_cuda)
    torch.Tensor.pin_memory = lambda tensor: setattr(tensor, "is_offloaded", True) or tensor


@pytest.fixture(scope="module")
def late_start(tmp_path_factory):
    """The first step has no gradient, so its checkpoint is of an optimizer that has not stepped."""
    tied = [rollout | {"reward": 0} for rollout in tiny.awkward_rollouts()]
    return tiny.record(tmp_path_factory.mktemp("late"), tied, *map(tiny.awkward_rollouts, range(2)))


@pytest.fixture(scope="module")
def with_plain_adam(tmp_path_factory, wide, late_start):
    return launcher.train(tmp_path_factory.mktemp("plain") / "run", *replaying(wide, late_start), ADAM)


@pytest.mark.parametrize(
    ("machines", "flags"),
    [
        ("te te te", "--use-distributed-optimizer --use-precision-aware-optimizer"),
        ("te te te", OFFLOAD),
        ("pip pip pip", OFFLOAD),
        ("te pip te", ""),
        ("pip te pip", "--use-distributed-optimizer"),
    ],
)
def test_every_adam_continues_like_plain_adam(te, out, wide, late_start, with_plain_adam, machines, flags):
    for machine in machines.split():
        train = te.train if machine == "te" else launcher.train
        run = train(out, *replaying(wide, late_start), ADAM, "--exit-interval 1", flags, before=as_on_a_gpu)
    start = weights(wide)
    moves = [{name: end - start[name] for name, end in exported(each, 3).items()} for each in (run, with_plain_adam)]
    print(oracle.assert_same_tensors(*moves, 1e-3))


@pytest.mark.parametrize(
    "flags", [f"{FP8_WEIGHTS} --rl-algorithm prime --rl-reward-model-lr 1e-2", f"--bf16 {OFFLOAD}"]
)
def test_master_weights_continue_bit_for_bit(te, tmp_path, wide, recorded, flags):
    words = (*replaying(wide, recorded), ADAM, "--train-iters 2", flags)
    whole = te.train(tmp_path / "whole", *words, before=as_on_a_gpu)
    te.train(tmp_path / "parts", *words, "--exit-interval 1", before=as_on_a_gpu)
    parts = te.train(tmp_path / "parts", *words, before=as_on_a_gpu)
    assert launcher.untimed(parts) == launcher.untimed(whole)
    oracle.assert_same_tensors(exported(parts, 2), exported(whole, 2), 1e-12)


def test_a_dry_run_without_a_gpu_only_warns(out, wide_moe, recorded):
    run = launcher.train(out, *replaying(wide_moe, recorded), ADAM, FP8_WEIGHTS, "--rl-dry-run 8 --cp-comm-type a2a")
    assert (
        "a real run would stop here: --fp8-format needs a GPU" in run.err and "--cp-comm-type has no effect" in run.err
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{FP8} --fp8-recipe mxfp8", ["--fp8-format", "mxfp8", "capability 10.0", "tensorwise"]),
        (f"{FP8} {LOCAL}", ["--fp8-format needs Transformer Engine's layers"]),
        (f"{FP8} --tensor-model-parallel-size 2 --rl-dry-run 2", ["multiples of 16", "MLP hidden size is 24"]),
        (f"{FP8_WEIGHTS} --fp8-recipe delayed", ["--fp8-param-gather needs scales", "tensorwise"]),
        (f"{FP8} --rl-training-cuda-graphs", ["--rl-training-cuda-graphs", "add --fp8-param-gather"]),
        (f"{FP8_WEIGHTS} {OFFLOAD}", ["--optimizer-cpu-offload cannot update"]),
        ("--attention-backend fused", ["no float32 kernel", "--bf16"]),
        ("--bf16 --attention-backend auto", ["no fused attention", "--attention-backend local"]),
        ("--bf16 --attention-backend fused", ["no fused attention", "--attention-backend to auto or local"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(te, out, tmp_path, model, recorded, flags, words):
    odd = tiny.make_model(tmp_path / "odd", head_dim=4) if "--bf16 --attention-backend" in flags else model
    assert_refused(te.train(out, *replaying(odd, recorded), "--train-iters 1 --lr 1", flags, check=False), *words)


def test_adapters_see_the_norm_inside_a_layer(te, out, model, recorded):
    run = te.train(out, *replaying(model, recorded), test_lora.STEPS, SP, ranks=2)
    test_lora.assert_gradient_is_pefts(run, model)


def test_the_preflight_passes_fp8_and_graphs_on_the_stand_ins(te, tmp_path):
    def launch(words, logs):
        run = te.command(logs / "rank", *words, check=False, before=gpu_on_cpu.graphs)
        (logs / "0.txt").write_text(run.out + run.err)
        return run.statuses[0]

    flags = "--bf16 --transformer-impl transformer_engine --inference-dynamic-batching-num-cuda-graphs 2"
    checks = "fp8 graphs training-graphs"
    test_preflight.assert_pass(test_preflight.check(tmp_path, checks, launch, flags, test_preflight.LACKS_NOTHING))


def test_a_hybrids_gradients_and_its_checkpoint_in_local_layers(te, out, tmp_path):
    from tests import test_hybrid as hybrid
    from tests.launcher import train

    model, reference = (hybrid.make_hybrid(tmp_path / f"model{seed}", "M*E-", seed=seed) for seed in (0, 1))
    files = tiny.record(tmp_path / "files", hybrid.rollouts())
    hybrid.assert_true_gradients(out, model, reference, files, "--transformer-impl transformer_engine", train=te.train)
    train(
        tmp_path / "local", *replaying(model, files), hybrid.UNCHANGED, "--pretrained-checkpoint", out / "checkpoints"
    )
    hybrid.assert_bit_equal(tmp_path / "local" / "hf" / "iter_0000001", out / "hf" / "iter_0000001")
