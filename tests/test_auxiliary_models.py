"""OREAL, PRIME and the filters in real runs: layouts, checkpoints, live sampling, empty steps and clashing flags."""

import functools

import pytest
import torch

from tests import oracle, tiny
from tests.launcher import command, train, untimed
from tests.test_layouts import (
    CP2,
    EP2,
    INVERTIBLE_ADAM,
    OVERLAP,
    PP2,
    SP,
    TP2,
    VIRTUAL,
    assert_same_record,
    exported,
    gradients,
    weights,
)
from tests.test_methods import saved_tensors
from tests.test_mistakes import refused

# OREAL's trunk gets a gradient in proportion to its head, and a small one would drown in the weights' rounding.
RATES = {"oreal": 4, "prime": 1}
REWARD_MODEL = {
    method: f"--rl-reward-model-lr {rate} --rl-reward-model-min-lr {rate} --rl-reward-model-weight-decay 0 "
    "--rl-reward-model-clip-grad 1e9"
    for method, rate in RATES.items()
}
METHODS = {
    "gspo": "--rl-algorithm gspo --global-batch-size 8 --grpo-iterations 1 --grpo-clamp-eps-upper 0.3",
    "oreal": f"--rl-algorithm oreal --oreal-freeze-steps 0 --oreal-token-weights top-k {REWARD_MODEL['oreal']} "
    "--save-interval 1",
    "prime": f"--rl-algorithm prime --rl-oversample-factor 1 --prime-loss bon_rm --prime-lambda 0.5 "
    f"{REWARD_MODEL['prime']} --grpo-entropy-term-weight 0.3 --save-interval 1",
}


def reward_model_gradients(run, method):
    """Of its second step, which also depends on all of the first. INVERTIBLE_ADAM's update is −lr·g/(|g| + 5)."""
    before, after = (saved_tensors(run.folder / "checkpoints" / "reward_model", step) for step in (1, 2))
    return {name: 5 * (update := (before[name] - after[name]) / RATES[method]) / (1 - update.abs()) for name in before}


@pytest.fixture(scope="module")
def singles(tmp_path_factory, recorded):
    @functools.cache
    def single(method, model):
        flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 2 --seq-length 48"
        flags += (INVERTIBLE_ADAM, METHODS[method])
        return flags, train(tmp_path_factory.mktemp("single") / "run", *flags)

    return single


LAYOUTS = {"DP2": (2, OVERLAP), "TP2": (2, TP2), "PP2": (2, PP2), "CP2": (2, CP2)}
MATRIX = {f"{method} {name}": (method, *layout) for method in METHODS for name, layout in LAYOUTS.items()} | {
    "oreal TP2 SP CP2": ("oreal", 4, f"{SP} {CP2}"),
    "prime DP2 PP2 virtual": ("prime", 4, VIRTUAL),
    "prime TP2 with the vocabulary on both ranks": ("prime", 2, f"{SP} --make-vocab-size-divisible-by 8"),
    "oreal EP2": ("oreal", 2, EP2),
}


@pytest.mark.parametrize(("method", "ranks", "layout"), MATRIX.values(), ids=MATRIX)
def test_both_models_gradients_equal_one_ranks(out, singles, model, moe_model, method, ranks, layout):
    model = moe_model if layout == EP2 else model
    flags, single = singles(method, model)
    run = train(out, *flags, layout, ranks=ranks)
    assert_same_record(run, single)
    errors = [oracle.assert_same_tensors(gradients(run, model, i), gradients(single, model, i)) for i in (1, 2)]
    print(f"worst relative error: policy {max(errors):.1e}")
    if method != "gspo":
        expected = reward_model_gradients(single, method)
        assert all(gradient.any() for name, gradient in expected.items() if "expert" not in name)
        worst = oracle.assert_same_tensors(reward_model_gradients(run, method), expected)
        print(f"worst relative error: reward model {worst:.1e}")


LIVE = "--grpo-prompts-per-step 3 --grpo-group-size 4 --rl-max-new-tokens 4 --lr 1e-3 --rl-prompts-per-eval 6"
LIVE_METHODS = {
    "oreal": "--rl-algorithm oreal --oreal-freeze-steps 1 --rl-reward-model-lr 1e-2 --rl-eval-samples 8",
    "prime": "--rl-algorithm prime --rl-oversample-factor 2 --no-rl-filter-cut-off --rl-reward-model-lr 1e-3 "
    "--prime-batch-size 8 --rl-eval-samples 8",
    "dapo": "--rl-algorithm dapo --grpo-iterations 1",
}


@pytest.fixture(scope="module")
def env(coin_env):
    return coin_env


@pytest.mark.parametrize(("method", "ranks", "more"), [("oreal", 1, "--bf16"), ("oreal", 2, OVERLAP), ("dapo", 2, "")])
def test_a_continued_run_equals_an_uninterrupted_one(tmp_path, model, env, method, ranks, more):
    """PRIME's is in test_resume.py."""
    flags = "--hf-model", model, "--langrl-env-config", env, LIVE, LIVE_METHODS[method], more, "--train-iters 4"
    whole = train(tmp_path / "whole", *flags, ranks=ranks)
    train(tmp_path / "parts", *flags, "--exit-interval 2", ranks=ranks)
    parts = train(tmp_path / "parts", *flags, ranks=ranks)
    assert "continuing from the checkpoint of step 2" in parts.out and untimed(parts) == untimed(whole)
    assert sum(line["grad_norm"] > 0 for line in whole.steps) >= 2
    if method != "dapo":
        own, expected = (saved_tensors(run.folder / "checkpoints" / "reward_model", 4) for run in (parts, whole))
        assert all(torch.equal(own[name], expected[name]) for name in expected)


@pytest.mark.parametrize("method", ["oreal", "prime"])
def test_eval_reports_how_the_saved_reward_model_ranks(tmp_path, model, env, method):
    shared = "--hf-model", model, f"--rl-algorithm {method} --rl-max-new-tokens 4 --rl-eval-samples 8"
    run = train(tmp_path / "run", *shared, "--langrl-env-config", env, LIVE, LIVE_METHODS[method], "--train-iters 2")
    load = "--load", run.folder / "checkpoints", "--rl-prompts-per-eval 6 --rl-output-dir e"
    (scores,) = command(tmp_path / "e", "eval", env, *shared, *load, PP2, ranks=2).metrics
    name = "eval/toy/reward_model_accuracy"
    assert run.metrics[0][name] == 0.5 != scores[name] and scores == pytest.approx(
        {n: run.metrics[2][n] for n in scores}
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_constant_groups_are_replaced_and_a_replay_keeps_the_same(tmp_path, model, env, ranks):
    flags = "--hf-model", model, LIVE, "--rl-algorithm dapo --grpo-iterations 1 --train-iters 2 --grpo-group-size 2"
    run = train(tmp_path / "live", *flags, "--langrl-env-config", env, ranks=ranks)
    for line in run.steps:
        rollouts = run.rollouts(line["iteration"])
        groups = [rollouts[first : first + 2] for first in range(0, len(rollouts), 2)]
        mixed = [n for n, group in enumerate(groups) if len({r["correct"] for r in group}) == 2]
        assert [n for n, group in enumerate(groups) if all(r["kept"] for r in group)] == mixed[:3]
        assert len(groups) == line["rl/sampled_groups"] == 3 * (mixed[2] // 3 + 1)
        assert line["rl/reward_mean"] == pytest.approx(sum(r["reward"] for r in rollouts) / len(rollouts))
    assert max(line["rl/sampled_groups"] for line in run.steps) > 3
    flags = (
        "--hf-model",
        model,
        "--rl-max-new-tokens 4 --lr 1e-3 --rl-algorithm dapo --grpo-iterations 1 --train-iters 2",
    )
    replayed = train(tmp_path / "replayed", *flags, "--rl-replay-rollouts", run.folder)
    assert [line["grad_norm"] for line in replayed.steps] == pytest.approx(
        [line["grad_norm"] for line in run.steps], rel=1e-4
    )


def test_prime_oversamples_once_and_fills_up_with_failing_groups(out, model, env):
    flags = LIVE, LIVE_METHODS["prime"], "--train-iters 3 --rl-accuracy-bounds 0.75 1 --eval-iters 0"
    run, filled = train(out, "--hf-model", model, "--langrl-env-config", env, *flags), False
    for step in (1, 2, 3):
        groups = [run.rollouts(step)[first : first + 4] for first in range(0, 24, 4)]
        fails = [sum(r["correct"] for r in group) not in (3, 4) for group in groups]
        assert [n for n in range(6) if groups[n][0]["kept"]] == sorted(sorted(range(6), key=fails.__getitem__)[:3])
        filled |= 3 < sum(fails) < 6
    assert filled and len(run.rollouts(1)) == 24


def same_weights(run, folder, first, second):
    before, after = (saved_tensors(run.folder / "checkpoints" / folder, step) for step in (first, second))
    return all(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize(
    ("flags", "ranks", "empty"),
    [
        ("--grpo-filter-groups-with-same-reward --grpo-iterations 1 --grpo-entropy-term-weight 1", 1, 0.35),
        ("--rl-algorithm dapo --grpo-iterations 1", 2, 0.35),
        (f"--rl-algorithm oreal --oreal-freeze-steps 0 --oreal-token-weights top-k {PP2}", 2, 0.35),
        (f"--rl-algorithm prime --rl-oversample-factor 1 {CP2}", 2, None),
    ],
)
def test_an_empty_step_moves_nothing_and_one_token_responses_train(out, tmp_path, model, flags, ranks, empty):
    short = [
        {**r, "response_tokens": [5 + n], "loss_mask": None, "logprobs": None}
        for n, r in enumerate(tiny.awkward_rollouts())
    ]
    files = tiny.record(tmp_path / "files", short, [{**r, "reward": empty} for r in short], short)
    common = "--hf-model", model, "--rl-replay-rollouts", files, "--train-iters 3 --lr 0.01 --save-interval 1"
    run = train(out, *common, flags, ranks=ranks)
    for folder in ("", "reward_model")[: 1 + ("oreal" in flags or "prime" in flags)]:
        assert same_weights(run, folder, 1, 2) and not same_weights(run, folder, 2, 3)
    assert (
        [line["rl/kept_share"] > 0 for line in run.steps] == [line["grad_norm"] > 0 for line in run.steps] == [1, 0, 1]
    )
    assert not any(None in line.values() for line in run.steps)


def test_resampling_gives_up_after_its_rounds(out, tmp_path, model):
    env = tiny.make_environment(tmp_path)
    (tmp_path / "reward.py").write_text("def digits(completions):\n    return [1] * len(completions)\n")
    flags = LIVE, "--train-iters 2 --grpo-iterations 1 --grpo-filter-groups-with-same-reward --rl-filter-rounds 3"
    run = train(out, "--hf-model", model, "--langrl-env-config", env, *flags, ranks=2)
    assert run.err.count("only 0 of 9 groups vary in reward; the step trains on none") == 2
    assert all(torch.equal(tensor, weights(model)[name]) for name, tensor in exported(run, 2).items())


def test_oreals_two_schedules_and_its_variant_without_a_reward_model(tmp_path, model, recorded):
    common = "--hf-model", model, "--rl-replay-rollouts", recorded, "--rl-algorithm oreal --train-iters 4"
    rates = "--lr 8e-4 --min-lr 2e-4 --lr-warmup-iters 2 --rl-reward-model-lr 5e-4 --rl-reward-model-warmup-iters 1"
    run = train(tmp_path / "with", *common, rates, "--oreal-freeze-steps 2")
    assert [line["lr"] for line in run.steps] == pytest.approx([4e-4, 8e-4, 8e-4, 5e-4])
    assert [line["reward_model/lr"] for line in run.steps] == pytest.approx([5e-4, 5e-4, 4e-4, 2e-4])
    assert [line["grad_norm"] > 0 for line in run.steps] == [False, False, True, True]
    run = train(tmp_path / "without", *common, "--lr 1e-3 --no-oreal-reward-model")
    assert run.steps[0]["grad_norm"] > 0 and run.steps[0]["rl/kept_share"] == 14 / 16
    assert not (run.folder / "checkpoints" / "reward_model").exists()


@pytest.mark.parametrize(("flag", "norms_decay"), [("", False), ("--rmsnorm-weight-decay-mult 1", True)])
def test_norm_weights_decay_only_if_asked_and_the_reward_model_has_its_own_warm_up(
    out, model, recorded, flag, norms_decay
):
    """With so large an ε, Adam's step is its decay alone: a factor of 1 − rate × weight decay."""
    flags = "--rl-algorithm oreal --oreal-freeze-steps 0 --train-iters 3 --exit-interval 1 --adam-eps 1e12"
    flags += " --lr 0.2 --lr-warmup-iters 2 --weight-decay 1 --rl-reward-model-lr 0.4 --rl-reward-model-weight-decay 1"
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, flags, flag)
    assert (run.steps[0]["lr"], run.steps[0]["reward_model/lr"]) == pytest.approx((0.1, 0.4))
    start = weights(model)
    for folder, factor in ((out / "checkpoints", 0.9), (out / "checkpoints" / "reward_model", 0.6)):
        saved = saved_tensors(folder, 1)
        norms = {
            "decoder.final_layernorm.weight": start["model.norm.weight"],
            "decoder.layers.mlp.linear_fc1.layer_norm_weight": torch.stack(
                [tensor for name, tensor in sorted(start.items()) if "post_attention_layernorm" in name]
            ),
        }
        for name, tensor in norms.items():
            torch.testing.assert_close(saved[name].float(), tensor.float() * (factor if norms_decay else 1))
        embedding = saved["embedding.word_embeddings.weight"].float()
        torch.testing.assert_close(embedding, start["model.embed_tokens.weight"].float() * factor)


def test_the_reward_model_starts_from_a_checkpoint_and_is_clipped_on_its_own(tmp_path, model, recorded):
    common = "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 1 --lr 1e-2"
    start = train(tmp_path / "start", *common).folder
    flags = (
        "--rl-algorithm prime --optimizer sgd --sgd-momentum 0 --rl-reward-model-lr 1 --rl-reward-model-clip-grad 0.01"
    )
    runs = [
        train(tmp_path / name, *common, flags, "--rl-reward-model", source)
        for name, source in (("megatron", start / "checkpoints"), ("exported", start / "hf" / "iter_0000001"))
    ]
    assert untimed(runs[0]) == untimed(runs[1]) and runs[0].steps[0]["reward_model/grad_norm"] > 0.02
    before, after = (
        saved_tensors(start / "checkpoints", 1),
        saved_tensors(runs[0].folder / "checkpoints" / "reward_model", 1),
    )
    assert torch.cat([(after[n] - before[n]).flatten() for n in before]).norm().item() == pytest.approx(0.01, rel=1e-3)
    train(
        tmp_path / "oreal", *common, "--rl-algorithm oreal --pretrained-checkpoint", start / "checkpoints", PP2, ranks=2
    )
    other = train(start, *common, "--rl-algorithm prime", check=False)
    assert other.statuses == [2] and "has no reward model" in other.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rl-algorithm dr_grpo", "did you mean dr-grpo"),
        ("--rl-algorithm math:pi", "no function or class"),
        ("--rl-algorithm pathlib:Path", "is no algorithm"),
        ("--rl-algorithm megatron_rl.algorithms:Algorithm", "has no advantages method"),
        ("--prime-beta 1", "--prime-beta does not go with --rl-algorithm grpo"),
        ("--no-oreal-reward-model", "does not go with --rl-algorithm grpo"),
        ("--rl-algorithm oreal --grpo-clamp-eps-upper 0.2", "does not go with --rl-algorithm oreal"),
        ("--rl-algorithm prime --rl-advantage rloo", "does not go with --rl-algorithm prime"),
        ("--rl-algorithm prime --rl-overlong-penalty 1", "does not go with --rl-algorithm prime"),
        ("--rl-reward-model x", "needs a reward model"),
        ("--rl-algorithm oreal --no-oreal-reward-model --rl-reward-model-lr 1", "needs a reward model"),
        ("--rl-algorithm oreal --no-oreal-reward-model --oreal-freeze-steps 1", "would train nothing"),
        ("--rl-algorithm oreal --grpo-iterations 2", "one step a rollout batch"),
        ("--rl-algorithm oreal --oreal-positive-level 1", "leaves no token"),
        ("--rl-algorithm oreal --rl-reward-model-min-lr 1", "may not exceed"),
        ("--rl-algorithm prime --rl-reward-model ./gone", "not found"),
        ("--rl-algorithm prime --rerun-mode validate_results", "second trained model"),
        ("--rl-algorithm prime --ckpt-assume-constant-structure", "second trained model"),
        ("--rl-algorithm prime --rl-accuracy-bounds 0.8 0.2", "the lower first"),
        ("--rl-algorithm cispo --rl-dual-clip 3", "clips only a weight"),
        ("--rl-algorithm dapo --grpo-group-size 1", "every group is constant"),
        ("--rl-algorithm dapo --rl-overlong-buffer 5", "exceeds the limit of 4"),
        ("--rl-dual-clip 0.5", "above 1"),
        ("--rl-oversample-factor 0.5", "1 or more"),
        ("--rl-ratio-against generator --rl-inference-logprobs-is-correction", "is a correction itself"),
        ("--rl-importance-sampling-mask", "no weights to mask"),
        ("--grpo-filter-groups-with-same-reward --rl-filter-groups none", "contradicts"),
    ],
)
def test_flags_that_clash(out, model, env, flags, words):
    refused(out, "--hf-model", model, "--langrl-env-config", env, LIVE, "--train-iters 2", flags, words=[words])


def test_flags_that_do_nothing_and_rollouts_without_logprobs(out, model, env, recorded):
    flags = "--hf-model", model, "--train-iters 2 --lr 1 --rl-dry-run 1"
    idle = "--rl-algorithm prime --prime-use-gt --rl-kl-estimator k1 --rl-filter-rounds 2 --rl-ratio-clamp 3"
    warnings = train(out, *flags, "--langrl-env-config", env, idle).err.splitlines()
    assert sorted(line.split()[1] for line in warnings) == sorted(word for word in idle.split()[2:] if "--" in word)
    said = train(out, *flags, "--langrl-env-config", env, "--rl-algorithm oreal").err
    assert "frozen in all 2 steps" in said and "one pass over the data" in said
    refused(out, *flags, "--rl-replay-rollouts", recorded, "--rl-ratio-against generator", words=["needs logprobs"])


def test_oreals_saved_head_is_kept_and_never_taken_for_a_vocabulary(tmp_path, model, recorded):
    common = "--hf-model", model, "--rl-replay-rollouts", recorded, "--lr 1e-3 --train-iters 1"
    saved = train(tmp_path / "first", *common, "--rl-algorithm oreal --rl-reward-model-lr 0.1").folder / "checkpoints"
    start = "--rl-reward-model", saved / "reward_model"
    again = train(tmp_path / "again", *common, "--rl-algorithm oreal --rl-reward-model-lr 0", *start, PP2, ranks=2)
    before, after = (saved_tensors(folder / "reward_model", 1) for folder in (saved, again.folder / "checkpoints"))
    assert before["output_layer.weight"].any() and all(torch.equal(before[name], after[name]) for name in before)
    refused(tmp_path / "prime", *common, "--rl-algorithm prime", *start, words=["score head"])
    assert "has no reward model" in train(tmp_path / "first", *common, "--rl-algorithm prime", check=False).err


def test_every_retained_checkpoint_keeps_its_reward_model(out, model, recorded):
    flags = "--rl-algorithm oreal --lr 1e-3 --train-iters 4 --save-interval 1 --save-retain-interval 2"
    train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, flags)
    for folder in (out / "checkpoints", out / "checkpoints" / "reward_model"):
        assert sorted(int(path.name[-1]) for path in folder.glob("*iter_*")) == [2, 4]


def test_an_fp16_overflow_costs_the_reward_model_no_step(tmp_path, model, recorded):
    flags = "--hf-model", model, "--rl-replay-rollouts", recorded, "--rl-algorithm oreal --lr 1e-3 --train-iters 1"
    half, full = (train(tmp_path / f"run{more}", *flags, more).steps[0] for more in ("--fp16", ""))
    assert half["reward_model/grad_norm"] == pytest.approx(full["reward_model/grad_norm"], rel=0.02)


def test_a_frozen_step_leaves_the_routers_biases(out, env, model):
    flags = (
        "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 64 --num-experts 4 --disable-bias-linear"
    )
    flags += (
        " --moe-router-enable-expert-bias --moe-router-score-function sigmoid --tokenizer-type HuggingFaceTokenizer"
    )
    steps = "--rl-algorithm oreal --oreal-freeze-steps 1 --train-iters 2 --save-interval 1"
    train(out, flags, "--tokenizer-model", model, "--langrl-env-config", env, LIVE, steps)
    biases = [saved_tensors(out / "checkpoints", step)["decoder.layers.mlp.router.expert_bias"] for step in (1, 2)]
    assert not biases[0].any() and biases[1].any()


def test_a_subclass_has_its_methods_preset_and_its_own_fields(out, tmp_path, model, env):
    (tmp_path / "mine.py").write_text(
        "from megatron_rl.algorithms import PRIME\nclass Mine(PRIME):\n    kl_beta = 0.25\n"
    )
    flags = (
        "--hf-model",
        model,
        "--langrl-env-config",
        env,
        "--train-iters 1 --lr 1 --rl-dry-run 1 --rl-algorithm mine.py:Mine",
    )
    said = train(out, *flags).out
    assert (
        "256 prompts" in said
        and "KL weight 0.25" in said
        and "KL weight 2" in train(out, *flags, "--grpo-kl-beta 2").out
    )
