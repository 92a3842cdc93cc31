"""`megatron-rl plan`, and what a run says of its memory. `test_plan_memory.py` holds the bytes against real tensors."""

import functools
import json

import pytest
import torch
import transformers
import yaml

from megatron_rl.device.patching import replace
from megatron_rl.errors import Outage
from tests.disturb import at
from tests.launcher import command, train
from tests.published import PUBLISHED, config_of
from tests.test_examples import EXAMPLES, QWEN3, architecture_only
from tests.test_gpu_defaults import CONFIGS, RANKS
from tests.test_mistakes import assert_refused

QWEN3_8B = CONFIGS["qwen3-8b.sh"]
QWEN3_32B = QWEN3_8B | {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
QWEN3_32B |= {"num_attention_heads": 64}
BATCH = "--grpo-prompts-per-step 64 --grpo-group-size 16 --grpo-iterations 1 --grpo-kl-beta 0 --rl-max-new-tokens 4096"
TP2 = "--gpus 8 --tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer"


def config_alone(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def plan(out, tmp_path):
    def run(config, *flags):
        done = command(out, "plan", *flags, "--hf-model", config_alone(tmp_path / "model", config), "--json")
        return json.loads(done.out)

    return run


def parts(planned, name="training"):
    return next(phase["parts"] for phase in planned["phases"] if phase["name"] == name)


def count_in_transformers(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config.get_text_config()).num_parameters()


@pytest.mark.parametrize("name", ["Qwen3-Next-80B-A3B", "gpt-oss-20b", "Gemma-3-27B", "GLM-4.5-Air", "DeepSeek-V3"])
def test_the_parameters_are_transformers_to_the_last_one(plan, name):
    found = plan(config_of(name).to_dict(), "--gpus 1")["parameters"]
    assert found == count_in_transformers(config_of(name)) and round(found / 1e9) == PUBLISHED[name][0]


def test_a_hybrids_parameters_are_transformers(plan):
    config = transformers.AutoConfig.for_model("nemotron_h", layers_block_type=["mamba", "moe", "attention", "mlp"])
    assert plan(config.to_dict(), "--gpus 1")["parameters"] == count_in_transformers(config)


def test_every_recipe_for_gpus_is_listed():
    for_gpus = {str(path.relative_to(EXAMPLES)) for path in EXAMPLES.rglob("*.sh") if "80 GB" in path.read_text()}
    assert for_gpus == set(RANKS)


@pytest.mark.parametrize("recipe", RANKS)
def test_the_recipe_fits(plan, recipe):
    planned = plan(CONFIGS[recipe], EXAMPLES / recipe, f"--gpus {RANKS[recipe]} --gpu h100")
    assert planned["fits"] and planned["needed_gb"] <= planned["peak_gb"] < 85 and not planned["layouts"]
    assert planned["kv_cache"]["requests"] >= 16


def test_the_parts_of_qwen3_8b_worked_on_paper(plan):
    planned = plan(QWEN3_8B, BATCH, TP2, "--grpo-kl-beta 0.1 --rl-inference-layers training")
    half = 8.190735360 / 2
    expected = {"weights": 2 * half, "gradients": 4 * half, "optimizer": 12 * half / 4, "reference's weights": 2 * half}
    assert {name: parts(planned)[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    cache = planned["kv_cache"]
    assert cache["gb"] * 1e9 == pytest.approx(cache["tokens"] * 36 * 2 * 4 * 128 * 2, rel=0.01)
    assert cache["requests"] == cache["tokens"] // 5120 and cache["engines"] == 4
    # 1,024 rollouts of 2,048 tokens and more, at 8 FLOPs a weight, cannot beat eight H100s' peak.
    assert 1 < planned["seconds"]["training"] / (1024 * 2048 * 8 * 7.6e9 / (8 * 989e12)) < 5


def test_a_job_that_does_not_fit_is_told_what_would(out, plan, tmp_path):
    planned = plan(QWEN3_8B, BATCH, "--gpus 1")
    assert not planned["fits"] and planned["peak_gb"] > 18 * 8.19
    enough = [each["change"] for each in planned["remedies"] if each["needed_gb"] < planned["usable_gb"]]
    assert enough == ["--optimizer-cpu-offload", "LoRA (--rl-lora-rank 32)"]
    assert plan(QWEN3_8B, BATCH, "--gpus 1 --optimizer-cpu-offload")["fits"]
    assert plan(QWEN3_8B, BATCH, "--gpus 1 --rl-lora-rank 32")["fits"]
    assert not plan(QWEN3_8B, BATCH, "--gpus 1 --optimizer-cpu-offload --host-gb 64")["fits"]
    text = command(out, "plan --gpus 1 --gpu B200 --hf-model", tmp_path / "model", BATCH).out
    assert "8.19 billion parameters" in text and "\nfits: it needs" in text and "1 × B200" in text


@pytest.mark.parametrize(("recipe", "gpus"), [("qwen3-8b.sh", 8), ("qwen3-30b-a3b.sh", 32)])
def test_proposed_layouts_are_files_that_fit_and_that_train_accepts(out, tmp_path, coin_env, recipe, gpus):
    model = architecture_only(tmp_path / "model", CONFIGS[recipe])
    flags = "--hf-model", model, "--langrl-env-config", coin_env, BATCH, "--lr 1e-6 --train-iters 4 --bf16"
    layouts = json.loads(command(out, "plan", *flags, f"--gpus {gpus} --json").out)["layouts"]
    assert ["rl_generator_ranks" in each["flags"] for each in layouts] == [False, False, True]
    assert layouts[0]["step_seconds"] <= layouts[1]["step_seconds"]
    for each in layouts:
        file = tmp_path / each["config"]
        again = json.loads(command(out, "plan --config", file, f"--gpus {gpus} --json").out)
        assert again["fits"] and again["phases"] == each["phases"]
        dry = command(out, "train --config", file, f"--rl-dry-run {gpus}")
        assert "will not fit" not in dry.err and f"it needs {each['needed_gb']:.1f} GB" in dry.out
    assert "older weights" in file.read_text() and yaml.safe_load(file.read_text())["rl_partial_rollouts"]


def test_a_proposal_that_was_edited_is_kept(out, tmp_path):
    words = "plan --gpus 2 --output mine --hf-model", config_alone(tmp_path / "model", QWEN3_8B), "--rl-lora-rank 8"
    first = tmp_path / json.loads(command(out, *words, "--json").out)["layouts"][0]["config"]
    first.write_text("edited")
    assert f"mine/{first.stem}.1.yaml" in command(out, *words).out and first.read_text() == "edited"


def test_layers_that_no_number_of_stages_divides_get_uneven_ones(plan):
    planned = plan(QWEN3_32B | {"num_hidden_layers": 61}, BATCH, "--gpus 16 --gpus-per-node 2")
    assert planned["fits"] and planned["flags"]["decoder_last_pipeline_num_layers"]


def test_when_no_layout_fits_nothing_is_written(out, tmp_path):
    run = command(out, "plan --gpus 2 --hf-model", config_alone(tmp_path / "model", QWEN3_32B), BATCH)
    assert "no layout fits 2 GPUs" in run.out and "does not fit" in run.out and not (tmp_path / "plans").exists()


def test_a_teacher_a_classifier_and_a_tower_count_at_their_own_sizes(plan, tmp_path):
    small = {"model_type": "qwen3", **QWEN3, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4}
    small |= {"num_key_value_heads": 8}
    teacher = config_alone(tmp_path / "teacher", QWEN3_32B)
    found = parts(plan(small, "--gpus 1 --rl-algorithm distill --rl-teacher-model", teacher))
    assert found["teacher's weights"] == pytest.approx(2 * 32.762, rel=1e-3)
    planned = plan(small, "--gpus 1 --rl-algorithm distill --rl-offload-teacher --rl-teacher-model", teacher)
    assert "teacher's weights" in parts(planned, "log-probs").keys() - parts(planned).keys()
    assert planned["host_parts"]["offloaded models"] > 65

    keys = {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"0": "score"}, "dtype": "bfloat16"}
    config_alone(tmp_path / "judge", QWEN3_8B | keys)
    rewards = [{"classifier": {"model": "judge"}}]
    entry = {"agent_type": "DatasetAgent", "agent_args": {"dataset": "absent.jsonl", "rewards": rewards}}
    (tmp_path / "env.yaml").write_text(json.dumps([entry]))
    found = parts(plan(small, "--gpus 1 --langrl-env-config", tmp_path / "env.yaml"))
    assert 2 * 7.57 < found["classifiers"] < 2 * 7.57 + 3

    found = parts(plan(config_of("Qwen3-VL-8B").to_dict(), "--gpus 1"))
    assert 0.8 < found["vision tower"] < 1.3


def test_sft_has_no_generation_and_megatrons_own_flags_need_no_config(out, plan):
    planned = plan(QWEN3_8B, TP2, "--rl-algorithm sft")
    assert planned["kv_cache"] is None and [phase["name"] for phase in planned["phases"]] == ["training"]
    gpt2 = "--num-layers 12 --hidden-size 768 --num-attention-heads 12 --max-position-embeddings 1024 --seq-length 1024"
    planned = json.loads(command(out, "plan --gpus 1 --json --vocab-size 50257", gpt2).out)
    assert planned["parameters"] == count_in_transformers(transformers.GPT2Config())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "--gpus"),
        ("--gpus 0", "at most 131,072"),
        ("--gpus 8 --gpu v100", "h100"),
        ("--gpus 8 --tensor-model-parallel-size 3", "does not divide"),
        ("--gpus 8 --pipeline-model-parallel-size 2 --pipeline-model-parallel-layout Et|tL", "the model's 36"),
        ("--gpus 8 --tensor-paralel-size 2", "did you mean"),
        ("--gpus 1 --response-tokens 100000", "--response-tokens"),
        ("--gpus 1 --gpu a100 --rl-lora-rank 0", "--rl-lora-rank"),
        ("--gpus 67", "no layout suits 67 GPUs"),
    ],
)
def test_a_mistake_gets_one_line(out, tmp_path, flags, words):
    assert_refused(
        command(out, "plan --hf-model", config_alone(tmp_path / "model", QWEN3_8B), flags, check=False), words
    )


def test_a_dry_run_warns_of_a_32b_model_on_one_gpu(out, tmp_path, coin_env):
    flags = "--hf-model", architecture_only(tmp_path / "model", QWEN3_32B), "--langrl-env-config", coin_env
    flags += ("--rl-max-new-tokens 32000 --train-iters 2 --lr 1e-6 --rl-dry-run 1",)
    run = train(out, *flags)
    assert "the job will not fit" in run.err and "each H100 has 73.5 GB" in run.err and "--rl-lora-rank" in run.err
    assert "will not fit" not in train(out, *flags, "--rl-lora-rank 8 --rl-dry-run-gpu h200").err


STEP = "--grpo-prompts-per-step 2 --grpo-group-size 2 --rl-max-new-tokens 4 --train-iters 2 --lr 1e-3 --eval-iters 0"


def test_a_run_warns_when_the_machine_is_too_small(out, model, coin_env):
    small = functools.partial(replace, "megatron_rl.device.machine:host_memory_bytes", functools.partial(int, 1e5))
    assert (
        "the job will not fit"
        in train(out, "--hf-model", model, "--langrl-env-config", coin_env, STEP, before=small).err
    )


def fail(error):
    raise error


CUDA = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of")


def allocate_too_much():
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("place", "action", "more", "words", "not_again"),
    [
        (
            "backward",
            functools.partial(fail, CUDA),
            "",
            ["2.00 GiB;", "training takes", "--recompute-gran"],
            "--use-distributed",
        ),
        ("backward", allocate_too_much, "--recompute-granularity full", ["can't allocate", " GB with "], "--recompute"),
        ("engine step", functools.partial(fail, CUDA), "", ["generation takes", "buffer-size-gb"], "--recompute"),
    ],
)
def test_running_out_of_memory_names_what_to_change(out, model, coin_env, place, action, more, words, not_again):
    flags = "--hf-model", model, "--langrl-env-config", coin_env, STEP, more
    run = train(out, *flags, check=False, before=at(place, 1, action))
    assert_refused(run, *words)
    assert not_again not in run.err


def test_a_servers_lack_of_memory_is_an_outage_for_which_the_job_is_requeued(out, model, coin_env):
    outage = functools.partial(fail, Outage("a request to vLLM failed: CUDA out of memory"))
    run = train(
        out, "--hf-model", model, "--langrl-env-config", coin_env, STEP, check=False, before=at("backward", 1, outage)
    )
    assert run.statuses == [1] and "by its plan" not in run.err


def test_a_run_with_a_checkpoint_is_told_nothing_that_would_not_load_it(out, model, coin_env):
    flags = "--hf-model", model, "--langrl-env-config", coin_env, STEP, "--grpo-iterations 1 --save-interval 1"
    flags += ("--recompute-granularity full --rl-kv-cache-management-mode recompute --seq-length 64",)
    before, after = (
        train(
            out.with_name(f"at-{step}"),
            *flags,
            ranks=2,
            check=False,
            before=at("update", step, functools.partial(fail, CUDA)),
        )
        for step in (1, 2)
    )
    assert "--use-distributed-optimizer" in before.err and "by its plan" in after.err
    assert "--use-distributed-optimizer" not in after.err and "LoRA" not in after.err and "offload" not in after.err


def test_no_remedy_is_one_that_a_run_would_refuse(plan):
    flags = "--tensor-model-parallel-size 1 --cuda-graph-impl local --rl-training-cuda-graphs --seq-length 16384"
    changes = " ".join(each["change"] for each in plan(QWEN3_8B, "--gpus 2 --gpu h200", flags)["remedies"])
    assert changes and not any(word in changes for word in ("recompute", "LoRA", "pipeline", "context"))


def test_a_job_that_only_samples_gets_a_layout(plan):
    assert plan(QWEN3_32B, "--gpus 8 --gpu a100-40gb --rl-rollout-only")["fits"]


def test_an_evaluations_small_cache_is_not_held_to_trainings_requests(out, model, env):
    small = "--enable-chunked-prefill --inference-dynamic-batching-max-tokens 16 --rl-prompts-per-eval 2"
    assert "accepted" in command(out, "eval", env, "--hf-model", model, small, "--rl-dry-run 1").out
