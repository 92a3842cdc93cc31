"""A user's mistake exits 2 with one line, before any weights load, and leaves no folder behind."""

import json
import shutil
from importlib import metadata

import pytest
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.launcher import command, train, write_lines

BASE = "--train-iters 2 --lr 1e-3 --grpo-prompts-per-step 4 --rl-max-new-tokens 4"


def forbid_weights():
    from megatron_rl.models.huggingface import HuggingFaceModel

    HuggingFaceModel.tensor = None


def assert_refused(run, *words):
    assert run.statuses == [2], run.err
    (line,) = run.err.splitlines()
    assert line.startswith("error: ") and all(word in line for word in words), line


def refused(out, *flags, words, before=forbid_weights):
    assert_refused(train(out, *flags, check=False, before=before), *words)
    assert not out.exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--hf-model ./no/model", ["./no/model not found", "folder"]),
        ("--langrl-env-config gone.yaml", ["gone.yaml", "--langrl-env-config"]),
        ("--seq-length 20", ["eval.jsonl line 1", "no room to answer", "--seq-length"]),
        ("--global-batch-size 3", ["--global-batch-size 3", "8 rollouts", "divisor"]),
        ("--no-rl-use-sequence-packing --micro-batch-size 3", ["--micro-batch-size 3", "multiple of 3"]),
        ("--micro-batch-size 2", ["--micro-batch-size 2", "--no-rl-use-sequence-packing"]),
        ("--save-interval 3", ["--save-interval 3", "2 steps"]),
        ("--seq-length 64 --inference-max-seq-length 65", ["--seq-length 64", "raise"]),
        ("--tensor-model-parallel-size 2", ["--tensor-model-parallel-size 2", "torchrun"]),
        ("--hidden-size 64", ["--hidden-size contradicts", "32"]),
        ("--grpo-kl-bata 1", ["did you mean --grpo-kl-beta?"]),
        ("--train-iters many", ["--train-iters", "many"]),
        ("--rl-default-top-p 1.5", ["between 0 and 1"]),
        ("--rl-default-temperature nan", ["0 or more"]),
        ("--grpo-group-size 0", ["--grpo-group-size is 0", "positive"]),
        ("--min-lr 1", ["--min-lr", "--lr"]),
        ("--lr-warmup-iters 2", ["warm-up", "--lr-warmup-iters"]),
        ("--rl-generation-lag 1", ["requires --rl-partial-rollouts"]),
        ("--rl-partial-rollouts --rl-generation-lag inf", ["--rl-generation-lag is inf"]),
        ("--rl-inference-parsers a", ["--rl-inference-parsers is not supported"]),
        ("--async-save --ckpt-format torch", ["--async-save does not go with --ckpt-format torch"]),
        ("--save-interval 4 --save-retain-interval 6", ["--save-retain-interval must be a multiple"]),
        ("--rl-keep-checkpoints 0", ["--rl-keep-checkpoints is 0"]),
        ("--rl-rollout-bank-dir /dev/null/bank", ["not a writable folder", "--rl-rollout-bank-dir"]),
        ("--fp8-format e4m3", ["--fp8-format needs a GPU"]),
        ("--fp8-param-gather", ["--fp8-param-gather", "add --fp8-format"]),
        ("--transformer-impl transformer_engine", ["--transformer-impl needs a GPU"]),
        ("--transformer-impl inference_optimized", ["--transformer-impl needs a GPU"]),
        ("--moe-grouped-gemm", ["--moe-grouped-gemm needs a GPU"]),
        ("--te-rng-tracker", ["--te-rng-tracker needs a GPU"]),
        ("--te-precision-config-file x", ["--te-precision-config-file is not supported"]),
        ("--attention-backend unfused", ["unfused", "use local"]),
        ("--optimizer-cpu-offload", ["--optimizer-cpu-offload needs a GPU"]),
        ("--window-size 8,0", ["--window-size is not supported"]),
        ("--data-path x", ["--data-path is not supported"]),
        ("--pretrained-checkpoint gone", ["--pretrained-checkpoint gone holds no Megatron checkpoint"]),
        ("--load gone", ["--load gone holds no Megatron checkpoint"]),
        ("--rl-reference-model ./gone", ["./gone not found"]),
        ("--rl-replay-rollouts gone", ["gone has no iter_*.jsonl"]),
        ("--inference-dynamic-batching-buffer-size-gb 1e-6", ["cannot hold one sequence"]),
        ("--recompute-granularity full --recompute-method block", ["Megatron refuses", "recompute_num_layers"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_flags(out, model, env, flags, words):
    refused(out, "--hf-model", model, "--langrl-env-config", env, BASE, flags, words=words)


def test_missing_flags(out, model, env):
    refused(out, "--langrl-env-config", env, BASE, words=["no model", "--hf-model"])
    refused(out, "--hf-model", model, BASE, words=["no prompts", "--langrl-env-config"])
    refused(out, "--hf-model", model, "--langrl-env-config", env, "--lr 1", words=["--train-iters"])
    refused(out, "--hf-model", model, "--langrl-env-config", env, "--train-iters 1", words=["--lr"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, ["unsupported architecture 'gpt2'", "llama"]),
        ({"hidden_act": "gelu"}, ["gelu", "silu"]),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, ["dynamic"]),
        ({"quantization_config": {"bits": 4}}, ["quantised"]),
        ({"hidden_size": "wide"}, ["hidden_size"]),
    ],
)
def test_unsupported_models(out, tmp_path, model, env, change, words):
    config = shutil.copytree(model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    refused(out, "--hf-model", config.parent, "--langrl-env-config", env, BASE, words=words)


def offline():
    import huggingface_hub

    huggingface_hub.constants.HF_HUB_OFFLINE = True


def test_a_model_that_the_hub_cannot_give(out, env):
    flags = "--hf-model nobody/nothing --langrl-env-config", env, BASE
    refused(out, *flags, words=["nobody/nothing not found", "Hub"], before=offline)


@pytest.mark.parametrize("damage", ["no file", "cut short", "no tensor", "wrong shape"])
def test_damaged_weights(out, tmp_path, model, env, damage):
    weights = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
    tensors = load_file(model / weights.name)
    weights.unlink()
    if damage == "cut short":
        weights.write_bytes((model / weights.name).read_bytes()[:-100])
    elif damage != "no file":
        norm = tensors.pop("model.norm.weight")
        save_file(tensors if damage == "no tensor" else tensors | {"model.norm.weight": norm[:1]}, weights)
    run = train(out, "--hf-model", weights.parent, "--langrl-env-config", env, BASE, check=False)
    assert_refused(run, "model.safetensors" if damage in ("no file", "cut short") else "model.norm.weight")


def test_a_bad_environment_file_keeps_its_text_as_text(out, tmp_path, model):
    (tmp_path / "env.yaml").write_text(
        '- {agent_type: DatasetAgent, agent_args: {dataset: "a\\nb\\e[2J", rewards: [math]}}'
    )
    refused(out, "--hf-model", model, "--langrl-env-config", tmp_path / "env.yaml", BASE, words=["a b\\x1b[2J"])


def test_a_reward_that_raises(out, tmp_path, model):
    env = tiny.make_environment(tmp_path)
    (tmp_path / "reward.py").write_text("def digits(completions):\n    print('looking')\n    return 1 / 0\n")
    run = train(out, "--hf-model", model, "--langrl-env-config", env, BASE, check=False)
    *printed, line = run.err.splitlines()
    assert run.statuses == [2] and "looking" in "".join(printed)
    assert line.startswith("error: 8 of 8") and "digits raised ZeroDivisionError" in line and "reward.py line 3" in line


def test_bad_replays(out, tmp_path, model, recorded):
    flags = "--hf-model", model, "--lr 1e-3 --rl-replay-rollouts"
    refused(out, *flags, recorded, "--train-iters 9", words=["4 rollout files", "8 steps"])
    files = tiny.record(tmp_path / "files", tiny.awkward_rollouts(), [{"group": 0}])
    refused(out, *flags, files, "--train-iters 4", words=["iter_0000002.jsonl line 1", "prompt_tokens is missing"])
    own = write_lines(out / "rollouts" / "iter_0000001.jsonl", tiny.awkward_rollouts())
    before = own.read_bytes()
    assert_refused(train(out, *flags, out, "--train-iters 1", check=False), "write over", "--rl-output-dir")
    assert own.read_bytes() == before


def another_megatron():
    metadata.version = lambda name: "0.20.1"


def test_another_megatron_version(out, model, env):
    flags = "--hf-model", model, "--langrl-env-config", env, BASE
    refused(out, *flags, words=["megatron-core 0.21", "0.20.1", "pip install"], before=another_megatron)


def test_an_unknown_command(out):
    assert_refused(command(out, "trian", check=False), "did you mean train?")
