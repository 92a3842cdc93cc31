"""Starting from Megatron's own flags, checkpoints and tokenizers, and continuing a run."""

import shutil

import pytest
import sentencepiece
import torch

from tests import oracle, tiny
from tests.launcher import read_lines, train, untimed

ARCHITECTURE = (
    "--num-layers 4 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --group-query-attention "
    "--num-query-groups 2 --swiglu --normalization RMSNorm --norm-epsilon 1e-6 --disable-bias-linear "
    "--position-embedding-type rope --seq-length 128"
)
SMALL = "--grpo-prompts-per-step 4 --grpo-group-size 4 --rl-max-new-tokens 12 --lr 0.01 --grpo-kl-beta 0.1"


def convert(folder, model, recorded, *flags):
    """A Megatron checkpoint of the model's own weights."""
    run = train(folder, "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 1 --lr 0", *flags)
    return run.folder / "checkpoints"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, model, recorded):
    return convert(tmp_path_factory.mktemp("converted") / "run", model, recorded)


@pytest.fixture(scope="module")
def legacy_checkpoint(tmp_path_factory, model, recorded):
    """In the `torch` format, with the names that Transformer Engine's layers give their norms."""
    folder = convert(tmp_path_factory.mktemp("legacy") / "run", model, recorded, "--ckpt-format torch")
    (path,) = folder.glob("iter_*/mp_rank_00/model_optim_rng.pt")
    state = torch.load(path, weights_only=False)
    for name in list(state["model"]):
        fused = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        state["model"][fused.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")] = state["model"].pop(name)
    torch.save(state, path)
    return folder


@pytest.fixture(scope="module")
def sentencepiece_model(tmp_path_factory, env):
    prefix = tmp_path_factory.mktemp("sentencepiece") / "tokens"
    text = [row["prompt"] for row in read_lines(env.parent / "train.jsonl")] * 5
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_prefix=prefix, vocab_size=60, model_type="bpe", minloglevel=2
    )
    return prefix.with_suffix(".model")


def assert_sampled_from(run, model):
    policy = oracle.load(model).requires_grad_(False)
    for rollout in run.rollouts(1):
        assert rollout["logprobs"] == pytest.approx(oracle.logprobs(policy, rollout).tolist(), abs=1e-4)
    assert all(line["rl/logprob_mismatch_max"] < 1e-4 for line in run.steps)
    assert run.steps[0]["rl/kl_term"] == 0 < run.steps[1]["rl/kl_term"]


@pytest.mark.parametrize("source", ["checkpoint", "legacy_checkpoint"])
def test_architecture_flags_with_a_pretrained_checkpoint(out, model, env, source, request):
    start = ARCHITECTURE, "--pretrained-checkpoint", request.getfixturevalue(source)
    tokenizer = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", model
    assert_sampled_from(train(out, *start, *tokenizer, "--langrl-env-config", env, SMALL, "--train-iters 2"), model)


def test_architecture_from_the_checkpoint(out, model, env, checkpoint):
    start = "--use-checkpoint-args --finetune --load", checkpoint
    assert_sampled_from(train(out, *start, "--langrl-env-config", env, SMALL, "--train-iters 2"), model)


def test_sentencepiece(out, model, env, checkpoint, sentencepiece_model):
    start = ARCHITECTURE, "--pretrained-checkpoint", checkpoint
    tokenizer = "--tokenizer-type SentencePieceTokenizer --tokenizer-model", sentencepiece_model
    run = train(out, *start, *tokenizer, "--langrl-env-config", env, SMALL, "--train-iters 2 --grpo-iterations 1")
    pieces, policy = sentencepiece.SentencePieceProcessor(str(sentencepiece_model)), oracle.load(model)
    for rollout in run.rollouts(1):
        assert rollout["prompt_tokens"] == pieces.encode(rollout["prompt"], add_bos=True)
        assert rollout["response"] == pieces.decode(rollout["response_tokens"])
        assert (rollout["finish_reason"] == "stop") == (rollout["response_tokens"][-1] == pieces.eos_id())
        table = oracle.logits(policy, rollout)[:, : len(pieces)].log_softmax(-1)
        expected = table[range(len(table)), rollout["response_tokens"]]
        assert rollout["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert all(line["rl/logprob_mismatch_max"] < 1e-4 for line in run.steps)


def test_megatrons_default_gpt_from_random_weights(out, env, sentencepiece_model):
    """Learned positions, LayerNorm, GELU and biases; a chat template on a SentencePiece tokenizer."""
    flags = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 64 --init-method-std 0.2"
    tokenizer = "--tokenizer-type SentencePieceTokenizer --tokenizer-model", sentencepiece_model
    template = "--chat-template {{messages[0].content}}hi --rl-skip-bos-token"
    run = train(out, flags, *tokenizer, template, "--langrl-env-config", env, SMALL, "--train-iters 4")
    first = run.rollouts(1)[0]
    pieces = sentencepiece.SentencePieceProcessor(str(sentencepiece_model))
    assert first["prompt_tokens"] == pieces.encode(first["prompt"] + "hi")
    assert all(line["rl/logprob_mismatch_max"] < 1e-4 for line in run.steps)
    assert run.steps[0]["rl/kl_term"] == 0 < run.steps[1]["rl/kl_term"]
    assert "random weights" in run.err


def test_a_megatron_checkpoint_as_the_reference(tmp_path, model, recorded, checkpoint):
    policy = tiny.make_model(tmp_path / "policy", seed=5)
    flags = "--hf-model", policy, "--rl-replay-rollouts", recorded, "--train-iters 1 --lr 0.01 --rl-reference-model"
    (line,) = train(tmp_path / "run", *flags, checkpoint).steps
    batch = [(rollout, 0.0) for rollout in tiny.awkward_rollouts()]
    expected = oracle.grpo(oracle.load(policy), oracle.load(policy), oracle.load(model), batch)["rl/kl_term"]
    assert line["rl/kl_term"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("source", ["checkpoint", "legacy_checkpoint"])
@pytest.mark.parametrize("wrong", ["--qk-layernorm", "--ffn-hidden-size 64"])
def test_a_checkpoint_of_another_architecture_is_refused(out, recorded, source, wrong, request):
    start = ARCHITECTURE, wrong, "--vocab-size 100 --pretrained-checkpoint", request.getfixturevalue(source)
    run = train(out, *start, "--rl-replay-rollouts", recorded, "--train-iters 1 --lr 0.1", check=False)
    assert run.statuses == [2] and len(run.err.splitlines()) == 1
    assert "architecture flags" in run.err


def test_the_same_command_continues_the_same_run(tmp_path, model, env):
    """With the distributed optimizer. test_resume.py has the plain one."""
    flags = "--hf-model", model, "--langrl-env-config", env, SMALL, "--train-iters 6 --eval-interval 2"
    flags += ("--use-distributed-optimizer",)
    whole = train(tmp_path / "whole", *flags)
    train(tmp_path / "parts", *flags, "--exit-interval 2")
    # As if killed after step 4, before its checkpoint.
    shutil.copytree(tmp_path / "parts" / "checkpoints", tmp_path / "kept")
    train(tmp_path / "parts", *flags, "--exit-interval 4")
    shutil.rmtree(tmp_path / "parts" / "checkpoints")
    shutil.move(tmp_path / "kept", tmp_path / "parts" / "checkpoints")

    parts = train(tmp_path / "parts", *flags)
    assert "continuing from the checkpoint of step 2" in parts.out
    assert untimed(parts) == untimed(whole) and parts.rollouts(5) == whole.rollouts(5)
    (attempt,) = (parts.folder / "superseded").iterdir()
    assert (attempt / "metrics.jsonl").exists()
    assert [path.name for path in (attempt / "rollouts").iterdir()] == ["iter_0000003.jsonl"]

    finished = train(tmp_path / "parts", *flags)
    assert "0 steps left" in finished.out and untimed(finished) == untimed(whole)
    longer = train(tmp_path / "parts", *flags, "--train-iters 8", check=False)
    assert longer.statuses == [2] and "--override-opt-param-scheduler" in longer.err
    assert untimed(longer) == untimed(whole)


def test_ckpt_step_chooses_the_start_and_the_reference_but_never_rewinds_a_requeue(tmp_path, model, recorded):
    replay = "--hf-model", model, "--rl-replay-rollouts", recorded, "--lr 0.01 --grpo-iterations 1"
    source = train(tmp_path / "source", *replay, "--train-iters 2 --save-interval 1").folder / "checkpoints"
    flags = *replay, "--train-iters 4 --save-interval 1 --ckpt-step 1 --no-load-optim --pretrained-checkpoint", source
    whole = train(tmp_path / "whole", *flags)
    assert whole.steps[0]["rl/kl_term"] == 0 < whole.steps[1]["rl/kl_term"]
    train(tmp_path / "parts", *flags, "--exit-interval 2")
    parts = train(tmp_path / "parts", *flags)
    assert "checkpoint of step 2" in parts.out and "--ckpt-step, --no-load-optim have no effect" in parts.err
    assert untimed(parts) == untimed(whole)


def test_earlier_results_are_protected(model, env, checkpoint):
    folder = checkpoint.parent
    before = (folder / "metrics.jsonl").read_bytes()
    for flags, cause in (
        (("--hf-model", model, "--skip-train"), "--skip-train would write into"),
        (("--hf-model", folder / "hf" / "iter_0000001", SMALL, "--train-iters 1"), "an export that this run"),
        ((ARCHITECTURE, "--finetune", SMALL, "--train-iters 1"), "--finetune would overwrite"),
    ):
        run = train(folder, "--langrl-env-config", env, *flags, check=False)
        assert run.statuses == [2] and cause in run.err
    assert (folder / "metrics.jsonl").read_bytes() == before


def test_saving_with_flags_that_exchange_tensors_between_ranks(out, model, recorded):
    flags = "--lr 0.01 --train-iters 1 --data-parallel-random-init --exit-signal-handler"
    train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, flags, ranks=2)
    assert (out / "checkpoints" / "latest_checkpointed_iteration.txt").read_text() == "1"
