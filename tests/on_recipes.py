"""Rehearses every shipped recipe, and prints what each took: pytest -s tests/on_recipes.py. Then other kinds of job.

The small recipes use their own models' files. The large ones get their published configs, a stand-in tokenizer with
as many tokens as their own, and GSM8K's rows in their datasets' layouts.
"""

import contextlib
import json
import re
import resource
import shutil
import subprocess
import sys
import time

import datasets
import pytest

from megatron_rl.config.parsing import parse_flags
from megatron_rl.models.export import write_files
from megatron_rl.models.model_files import ModelFiles
from megatron_rl.rehearsal.trials import try_episodes
from megatron_rl.storage.lock import FolderLock
from tests import tiny, tiny_qwen_vl, tiny_vlm
from tests.characters import open_agent
from tests.launcher import read_lines, train, write_lines
from tests.published import config_of
from tests.test_classifier import make_classifier
from tests.test_examples import EXAMPLES, EXPERTS, QWEN2_7B, QWEN3, QWEN3_8B, QWEN3_30B
from tests.test_judge import serve  # noqa: F401
from tests.test_real_templates import family  # noqa: F401
from tests.test_rehearsal import CONFIGS, HYBRID, JOB, MOE, QWEN, rehearse, without_weights, write_job

LARGE = {
    "qwen3-8b.sh": (8, {"model_type": "qwen3", **QWEN3, **QWEN3_8B}),
    "qwen3-30b-a3b.sh": (32, {"model_type": "qwen3_moe", **QWEN3, **QWEN3_30B, **EXPERTS}),
    "qwen3.5-9b.sh": (8, config_of("Qwen3.5-9B").to_dict()),
    "qwen3.5-35b-a3b.sh": (32, config_of("Qwen3.5-35B-A3B").to_dict()),
    "gpt-oss-20b.sh": (16, config_of("gpt-oss-20b").to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}),
    "oreal/oreal-7b.sh": (32, QWEN2_7B),
    "prime/prime-7b.sh": (8, QWEN2_7B),
}
RECIPES = sorted(path.relative_to(EXAMPLES).as_posix() for path in EXAMPLES.rglob("*.sh"))
_UNUSED_ROWS = 256  # a model's embedding has some more rows than its tokenizer has tokens


def with_a_large_tokenizer(folder, config):
    """With SmolLM2's tokenizer and template, and further tokens up to the config's vocabulary."""
    files = ModelFiles(tiny.SMOLLM).tokenizer_contents()
    tokenizer = json.loads(files["tokenizer.json"])
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    words = [word for word in vocabulary if word.isascii() and word.isalpha() and len(word) > 3]
    pairs = ((first, second) for first in words for second in words if first + second not in vocabulary)
    while len(vocabulary) < config.get("text_config", config)["vocab_size"] - _UNUSED_ROWS:
        pair = next(pairs)
        vocabulary["".join(pair)] = len(vocabulary)
        merges.append(" ".join(pair) if isinstance(merges[0], str) else list(pair))
    own = {"tokenizer.json": tokenizer, "config.json": config, "generation_config.json": {"eos_token_id": 2}}
    write_files({name: json.dumps(content).encode() for name, content in own.items()}, folder)
    write_files({"tokenizer_config.json": files["tokenizer_config.json"]}, folder)
    return folder


@pytest.fixture(scope="module")
def examples(tmp_path_factory, data):
    folder = shutil.copytree(EXAMPLES, tmp_path_factory.mktemp("recipes") / "examples")
    for script in ("quickstart/make_sums.py", "colours/make_pictures.py"):
        subprocess.run([sys.executable, folder / script], check=True)
    shutil.copy(data / "gsm8k_train_first2000.jsonl", folder / "gsm8k" / "train.jsonl")
    shutil.copy(data / "gsm8k_test.jsonl", folder / "gsm8k" / "test.jsonl")

    env, rows = folder / "oreal" / "env.yaml", data / "oreal_format_gsm8k_derived.jsonl"
    text = env.read_text().replace("internlm/OREAL-RL-Prompts", str(rows))
    env.write_text(text.replace("{instr", f"{{dataset: {rows}, instr"))

    def eurus(source, question, gold):
        chat = [{"role": "user", "content": question}]
        return {"data_source": source, "prompt": chat, "reward_model": {"ground_truth": gold}}

    sums = [eurus("gsm8k", row["question"], row["gold_answer"]) for row in read_lines(rows)]
    tests = ({"inputs": [f"{number} 1"], "outputs": [str(number + 1)]} for number in range(len(sums) // 4))
    programs = [eurus("taco", "Read two numbers, and print their sum.", json.dumps(each)) for each in tests]
    for split in ("train", "validation"):
        datasets.Dataset.from_list(sums + programs).to_parquet(folder / "eurus" / f"{split}.parquet")
    env = folder / "prime" / "env.yaml"
    env.write_text(env.read_text().replace("PRIME-RL/Eurus-2-RL-Data", str(folder / "eurus")))
    return folder


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_recipe_passes_its_rehearsal(examples, tmp_path, request, recipe):
    if recipe == "prime/prime-7b.sh":
        request.getfixturevalue("bubblewrap")
    flags = []
    if recipe in LARGE:
        gpus, config = LARGE[recipe]
        flags = ["--gpus", str(gpus), "--hf-model", with_a_large_tokenizer(tmp_path / "model", config)]
    started, before = time.monotonic(), cpu_seconds()
    command = [sys.executable, "-m", "megatron_rl", "rehearse", examples / recipe, *flags]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    ranks = re.search(r"steps on (\d+ ranks?)", run.stdout)
    took = f"{time.monotonic() - started:.0f} s, {cpu_seconds() - before:.0f} s of CPU"
    print(f"\n{recipe}: {took}, on {ranks and ranks[1]}")

    assert run.returncode == 0, run.stdout + run.stderr
    for check in ("flags", "steps", "evaluation", "resume", "log-probs", "gradient", "export"):
        assert re.search(rf"^passed +{check} ", run.stdout, re.MULTILINE), run.stdout
    assert " 0 skipped" in run.stdout and " 0 with a gradient" not in run.stdout, run.stdout
    assert not (tmp_path / "runs").exists()


EVERY_CHECK = {"flags", "steps", "evaluation", "resume", "log-probs", "gradient", "export"}
TWO = "--tensor-model-parallel-size 2"
JOBS = {
    "virtual stages and context": (
        QWEN,
        "--pipeline-model-parallel-size 3 --num-virtual-stages-per-pipeline-rank 4 --context-parallel-size 4",
    ),
    "uneven stages, and mini-batches": (
        CONFIGS["Gemma-3-27B"](),
        "--pipeline-model-parallel-size 4 --decoder-last-pipeline-num-layers 14 --global-batch-size 32 "
        "--recompute-granularity full --rl-mask-cut-off --async-save --rl-durable-rollout-bank",
    ),
    "generator ranks and a lag": (
        MOE,
        "--rl-generator-ranks 1 --rl-partial-rollouts --rl-inference-logprobs-is-correction --grpo-iterations 1",
    ),
    "latent attention, and sampling sets": (
        CONFIGS["DeepSeek-V3"](),
        f"{TWO} --rl-default-top-k 20 --rl-keep-sampling-mask --grpo-iterations 1",
    ),
    "Mamba": (HYBRID, f"{TWO} --pipeline-model-parallel-size 3 --rl-algorithm scalerl --grpo-iterations 1"),
    "LoRA and a critic": (
        QWEN,
        "--rl-lora-rank 8 --rl-lora-dropout 0.1 --rl-algorithm ppo --ppo-freeze-steps 5 --grpo-group-size 1 "
        "--rl-default-temperature 0.7 --rl-default-top-p 0.9 --rl-keep-sampling-mask",
    ),
    "vLLM": (
        QWEN,
        "--rl-generator vllm --rl-vllm-url http://policy.invalid --rl-reference-url http://reference.invalid",
    ),
    "an own algorithm and family": (
        {"model_type": "phi3"},
        f"--rl-model-family {EXAMPLES}/own_family/phi3.py:Phi3 "
        f"--rl-algorithm {EXAMPLES}/own_algorithm/learned_baseline.py:LearnedBaseline",
    ),
}


def passed(run):
    assert run.statuses == [0], run.out + run.err
    return set(re.findall(r"^passed +(\S+)", run.out, re.MULTILINE))


@pytest.mark.parametrize("kind", JOBS)
def test_another_job_passes(out, tmp_path, kind):
    config, flags = JOBS[kind]
    assert passed(rehearse(out, *write_job(tmp_path, config), flags)) >= EVERY_CHECK


def test_a_job_with_teachers_and_a_classifier_passes(out, tmp_path):
    flags = write_job(tmp_path, rewards=[{"classifier": {"model": str(make_classifier(tmp_path / "classifier"))}}])
    without_weights(tmp_path / "teacher", MOE)
    (first,) = json.loads((tmp_path / "env.yaml").read_text())
    second = {"agent_type": "DatasetAgent", "agent_args": {"dataset": "rows.jsonl"}, "weight": 0.1}
    entries = [first | {"teacher": "teacher"}, second | {"teacher": "http://teacher.invalid"}]
    (tmp_path / "env.yaml").write_text(json.dumps(entries))
    assert passed(rehearse(out, *flags, "--rl-algorithm distill")) >= EVERY_CHECK


def test_a_job_with_qwens_images_passes(out, tmp_path):
    model, env = tiny_qwen_vl.make_model(tmp_path / "model", "qwen3_vl"), tiny_vlm.make_environment(tmp_path)
    run = rehearse(out, "--hf-model", model, "--langrl-env-config", env, JOB, "--grpo-iterations 1")
    assert passed(run) >= EVERY_CHECK - {"evaluation"}


def test_a_job_that_replays_passes(out, model, recorded):
    run = rehearse(out, "--hf-model", model, "--rl-replay-rollouts", recorded, "--train-iters 1 --lr 1e-6")
    assert passed(run) == EVERY_CHECK - {"evaluation"}


@pytest.mark.parametrize(
    ("flags", "checks"),
    [("--skip-train", {"evaluation"}), ("--rl-rollout-only --train-iters 9", {"steps", "resume", "log-probs"})],
)
def test_a_job_that_does_not_train_passes(out, tmp_path, flags, checks):
    assert passed(rehearse(out, *write_job(tmp_path)[:-1], flags)) >= checks


def test_a_job_from_a_megatron_checkpoint_passes(out, tmp_path, moe_model, env):
    job = "--langrl-env-config", env, "--lr 1e-6 --grpo-prompts-per-step 4 --rl-max-new-tokens 8 --train-iters 2"
    train(tmp_path / "first", "--hf-model", moe_model, *job)
    start = "--use-checkpoint-args --pretrained-checkpoint", tmp_path / "first" / "checkpoints"
    assert passed(rehearse(out, *start, *job, TWO)) >= EVERY_CHECK - {"export"}


def test_a_hybrid_that_flags_describe_passes(out, tmp_path, model):
    layers = "--hybrid-layer-pattern M-M*|M*M-|M*ME|M*M- --num-experts 64 --hidden-size 4096 --num-attention-heads 32"
    layers += " --position-embedding-type none --disable-bias-linear --normalization RMSNorm"
    flags = *write_job(tmp_path)[2:], "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", model
    run = rehearse(out, *flags, layers, "--pipeline-model-parallel-size 4 --grpo-iterations 1")
    assert passed(run) >= EVERY_CHECK - {"export"}


def test_a_judge_is_asked_once_and_the_jobs_own_run_is_only_read(out, tmp_path, model, serve):  # noqa: F811
    judge, real = serve("A"), tmp_path / "real"
    flags = *write_job(tmp_path), "--hf-model", model, "--seq-length 200 --rl-max-new-tokens 4 --grpo-iterations 1"
    flags += "--rl-durable-rollout-bank --tensorboard-dir", real / "curves"
    train(real, *flags, "--exit-interval 1")
    write_job(tmp_path, rewards=[{"function": "own.py:right", "judge": {"urls": [judge.url], "model": "judge"}}])

    def files():
        return {path: path.stat().st_mtime_ns for path in (real, *real.rglob("*")) if path.name != ".lock"}

    with contextlib.ExitStack() as running:
        running.callback(FolderLock(real).release)  # as while the job runs; its holder touches that file
        locked = files()
        run = rehearse(out, *flags, "--rl-output-dir", real)
        assert files() == locked
    assert passed(run) >= EVERY_CHECK and "continuing from step 1 in" in run.out
    assert len(judge.requests) == 1


def test_long_prompts_fit(out, tmp_path):
    flags = write_job(tmp_path)
    write_lines(tmp_path / "rows.jsonl", [{"prompt": f"{n}" + " Say." * 600, "answer": str(n)} for n in range(12)])
    assert passed(rehearse(out, *flags, "--seq-length 4096 --grpo-iterations 1 --grpo-group-size 2")) >= EVERY_CHECK


@pytest.mark.parametrize("name", ["gptoss", "glm4moe", "deepseekv3", "qwen3", "qwen3_5_think"])
def test_a_scripted_episode_calls_a_tool_in_a_released_template(tmp_path, family, scorer, name):  # noqa: F811
    write_job(tmp_path)
    agent = open_agent(tmp_path, max_length=4096, tokenizer=family(name)[1], dataset="rows.jsonl", tools=["own.py:add"])
    trial = try_episodes(parse_flags([]), agent, [agent.train_prompt(0, 0)], scorer)
    assert trial.doubt is None and "made 2 model calls, and read 1 replies" in trial.summary
