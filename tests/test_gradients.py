"""Replayed rollouts through the whole command, against transformers and autograd."""

import json
import shutil

import pytest
import torch
import transformers

from tests import oracle, tiny
from tests.launcher import train, write_lines

LR = 0.05
DESCENT = (
    f"--optimizer sgd --sgd-momentum 0 --lr {LR} --lr-decay-style constant --weight-decay 0 --clip-grad 0 "
    "--save-wgrads-interval 1"
)
EVERY_TERM = (
    "--grpo-clamp-eps-lower 0.1 --grpo-clamp-eps-upper 0.2 --grpo-kl-beta 0.3 --grpo-entropy-term-weight 0.5 "
    "--rl-default-temperature 0.7 --rl-inference-logprobs-is-correction --rl-importance-sampling-truncation-coef 1.5"
)
EVERY_TERM_OPTIONS = {"low": 0.1, "high": 0.2, "beta": 0.3, "eta": 0.5, "temperature": 0.7, "cap": 1.5}


def scored(rollouts):
    return list(zip(rollouts, oracle.advantages(rollouts), strict=True))


def assert_matches(run, model, history, metrics=None):
    config = transformers.AutoConfig.from_pretrained(model)
    for line, (expected, gradients, _) in zip(run.steps, history, strict=True):
        for name in metrics or expected:
            assert line[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-7), name
        worst = oracle.assert_same_tensors(
            oracle.saved_by_megatron(run, "wgrads", line["iteration"], config), gradients
        )
        print(f"step {line['iteration']}: worst relative gradient error {worst:.1e}")


@pytest.fixture(scope="module")
def two_passes_of_two_batches(model, other_model):
    batch = scored(tiny.awkward_rollouts())
    history = oracle.descend(model, other_model, [batch[:8], batch[8:]] * 2, LR, **EVERY_TERM_OPTIONS)
    assert history[-1][0]["rl/truncated_from_above"] > 0 < history[-1][0]["rl/truncated_from_below"]
    return history


@pytest.mark.parametrize(
    ("layout", "bins"),
    [
        ("", 1),
        ("--seq-length 48", 2),
        ("--no-rl-prefix-sharing", 1),
        ("--no-rl-prefix-sharing --seq-length 40 --rl-sequence-packing-algo fifo", 6),
        ("--rl-sequence-packing-max-sequences-per-bin 3 --rl-sequence-packing-algo round-robin", 3),
        ("--no-rl-use-sequence-packing", 8),
        ("--no-rl-use-sequence-packing --micro-batch-size 4", 2),
        ("--recompute-granularity full --recompute-method uniform --recompute-num-layers 1", 1),
        ("--recompute-granularity selective --rerun-mode report_determinism_stats", 1),
    ],
)
def test_loss_and_gradients_match_autograd(out, model, other_model, recorded, two_passes_of_two_batches, layout, bins):
    flags = "--train-iters 4 --grpo-iterations 2 --global-batch-size 8 --rl-reference-model"
    run = train(
        out, "--hf-model", model, "--rl-replay-rollouts", recorded, flags, other_model, DESCENT, EVERY_TERM, layout
    )
    assert run.steps[0]["rl/bins"] == bins
    assert_matches(run, model, two_passes_of_two_batches)


def test_reference_is_the_starting_policy_by_default(out, model, recorded):
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 2 --grpo-kl-beta 2", DESCENT)
    assert run.steps[0]["rl/kl_term"] == 0 < run.steps[1]["rl/kl_term"]
    assert_matches(run, model, oracle.descend(model, model, [scored(tiny.awkward_rollouts())] * 2, LR, beta=2))


def test_responses_without_advantage_are_skipped_but_counted(out, model, recorded):
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 1 --grpo-kl-beta 0", DESCENT)
    batch = scored(tiny.awkward_rollouts())
    assert_matches(run, model, oracle.descend(model, model, [batch], LR), metrics=["lm loss"])
    needed = [rollout for rollout, advantage in batch if advantage != 0]
    prompts = {tuple(rollout["prompt_tokens"]) for rollout in needed}
    tokens = sum(map(len, prompts)) + sum(len(rollout["response_tokens"]) - 1 for rollout in needed)
    assert run.steps[0]["rl/computed_tokens"] == tokens


def forbid_extra_passes():
    from megatron_rl.runtime import passes
    from megatron_rl.training import model_source

    assert passes._schedule and model_source.ModelSource.build
    passes._schedule = model_source.ModelSource.build = None


def test_one_batch_and_no_kl_need_no_pass_but_training(out, model, recorded):
    flags = "--train-iters 3 --grpo-iterations 3 --grpo-kl-beta 0"
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, flags, DESCENT, before=forbid_extra_passes)
    history = oracle.descend(model, model, [scored(tiny.awkward_rollouts())] * 3, LR)
    assert_matches(run, model, history, metrics=["lm loss"])


def test_a_step_without_gradient_leaves_the_weights(out, tmp_path, model):
    flat = [{**rollout, "reward": 0.35} for rollout in tiny.awkward_rollouts()]
    files = tiny.record(tmp_path / "files", tiny.awkward_rollouts(), flat, tiny.awkward_rollouts(1))
    flags = "--train-iters 3 --grpo-iterations 1 --grpo-kl-beta 0 --lr 0.03 --save-params-interval 1"
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", files, flags)
    config = transformers.AutoConfig.from_pretrained(model)
    first, second, third = (oracle.saved_by_megatron(run, "params", step, config) for step in (1, 2, 3))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert not any(torch.equal(second[name], third[name]) for name in first)
    assert (run.steps[1]["lm loss"], run.steps[1]["grad_norm"], run.steps[1]["rl/computed_tokens"]) == (0, 0, 0)
    assert None not in run.steps[1].values()
    assert [line["lr"] for line in run.steps] == pytest.approx([0.03, 0.02, 0.01])


@pytest.mark.parametrize("layout", ["", "--seq-length 40", "--no-rl-use-sequence-packing"])
@pytest.mark.parametrize(
    "horizon", ["--train-iters 6 --lr-warmup-iters 2", "--train-samples 96 --lr-warmup-samples 32"]
)
def test_learning_rate_follows_its_schedule_whatever_the_bins(out, model, recorded, layout, horizon):
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, "--lr 0.004", horizon, layout)
    assert [line["lr"] for line in run.steps] == pytest.approx([0, 0.002, 0.004, 0.003, 0.002, 0.001])


LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    "variant",
    [
        {"tie_word_embeddings": False, "shard_size": "20KB"},
        {"dtype": torch.bfloat16, "num_key_value_heads": 4, "head_dim": 16},
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
        {"rope_parameters": LLAMA3},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.5}},
    ],
    ids=["untied and sharded", "stored in bf16", "biases", "llama3 rope", "linear rope"],
)
def test_llama_variants(out, tmp_path, recorded, variant):
    model = tiny.make_model(tmp_path / "model", **variant)
    assert ("shard_size" in variant) == (model / "model.safetensors.index.json").exists()
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 1", DESCENT)
    assert_matches(run, model, oracle.descend(model, model, [scored(tiny.awkward_rollouts())], LR, beta=0.001))


def test_rope_theta_at_the_top_of_the_config(out, tmp_path, recorded):
    nested = tiny.make_model(tmp_path / "nested", rope_parameters=LLAMA3)
    legacy = shutil.copytree(nested, tmp_path / "legacy")
    config = json.loads((legacy / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (legacy / "config.json").write_text(json.dumps(config))
    run = train(out, "--hf-model", legacy, "--rl-replay-rollouts", recorded, "--train-iters 1", DESCENT)
    assert_matches(run, nested, oracle.descend(nested, nested, [scored(tiny.awkward_rollouts())], LR, beta=0.001))


def test_bf16_is_close(out, model, recorded):
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 1 --bf16", DESCENT)
    ((_, gradients, _),) = oracle.descend(model, model, [scored(tiny.awkward_rollouts())], LR, beta=0.001)
    config = transformers.AutoConfig.from_pretrained(model)
    oracle.assert_same_tensors(oracle.saved_by_megatron(run, "wgrads", 1, config), gradients, tolerance=0.1)


def test_smollm2_on_its_own_samples(out, tmp_path, smollm):
    """Trained weights have large, confident logits, which tiny random models do not."""
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "What is 76 + 1?"}, {"prompt": "What is 18 + 5?"}])
    (tmp_path / "reward.py").write_text("def turns(completions):\n    return [0, 1, 1, 0.5]\n")
    (tmp_path / "env.yaml").write_text(
        "- {agent_type: DatasetAgent, agent_args: {dataset: rows.jsonl, rewards: [reward.py:turns]}}"
    )
    flags = "--grpo-prompts-per-step 2 --grpo-group-size 4 --rl-max-new-tokens 12 --train-iters 1"
    options = "--rl-default-temperature 0.6 --rl-default-top-p 0.9 --rl-export-hf-interval 0 --no-save-optim"
    run = train(out, "--hf-model", tiny.SMOLLM, "--langrl-env-config", tmp_path / "env.yaml", flags, options, DESCENT)
    assert run.steps[0]["rl/logprob_mismatch_max"] < 1e-4
    history = oracle.descend(smollm, smollm, [scored(run.rollouts(1))], LR, beta=0.001, temperature=0.6)
    assert_matches(run, smollm, history)
    shutil.rmtree(out / "checkpoints")
