"""Megatron-LM's RL flags and command lines."""

import argparse
import base64
import csv
import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest
import torch

from benchmarks.parity.cases import CASES, COMMON, TRL_COMMON
from megatron_rl.config import support
from megatron_rl.config.algorithm import BUILT_IN_FLAGS
from megatron_rl.config.flags import Notices
from megatron_rl.config.parsing import parse_flags
from megatron_rl.errors import UserError
from tests import oracle
from tests.disturb import at, terminate, together
from tests.launcher import command, read_lines, train, untimed, write_lines
from tests.test_layouts import EP2, PP2, TP2
from tests.test_methods import saved_tensors
from tests.test_resume import LIVE
from tests.test_run import wandb_offline

TRANSPORT_OR_PARSER = """
    rl_inference_parsers inference_coordinator_port coordinator_host inference_use_synchronous_zmq_collectives
    inference_text_gen_server_logging inference_shards disagg_kv_transport_backend refit_method
    inference_dynamic_batching_prefix_caching_coordinator_policy inference_dynamic_batching_prefix_caching_routing_alpha
    inference_dynamic_batching_prefix_cache_ttl_seconds inference_dynamic_batching_media_cache_coordinator_policy
    inference_dynamic_batching_media_cache_routing_weight"""
OTHER_ARCHITECTURES = "num_speculative_tokens inference_shortcut_moe_overlap"
WITHOUT_A_FLAG = "grpo_samples_per_iteration return_log_probs skip_prompt_log_probs use_flashinfer_fused_rope"


def another_value(action, default):
    if action.nargs == 0:
        return not default
    if action.choices:
        return next(choice for choice in action.choices if choice != default)
    if action.nargs in ("*", "+"):
        return ["attn"]
    return "text" if action.type in (str, None) else 1 if default != 1 else 0.5


def test_each_field_of_megatrons_settings_is_read_warned_of_or_refused_by_name():
    from megatron.training.arguments import add_megatron_arguments
    from megatron.training.config.inference_config import InferenceSetupConfig
    from megatron.training.config.rl_config import RLConfig

    plain = parse_flags(["--langrl-env-config", "env.yaml"])
    actions = {action.dest: action for action in add_megatron_arguments(argparse.ArgumentParser())._actions}
    fields = {field.name for kind in (RLConfig, InferenceSetupConfig) for field in dataclasses.fields(kind)}
    assert fields - actions.keys() == set(WITHOUT_A_FLAG.split())
    package = support.__file__.removesuffix("config/support.py")
    sources = [
        path.read_text() for path in Path(package).rglob("*.py") if path.name not in ("support.py", "options.py")
    ]
    engine = inspect.getsource(InferenceSetupConfig.to_inference_config)
    refused = set()
    for name in fields & actions.keys() - {"perform_rl_step", "inference_dynamic_batching"}:  # on, and no flag is off
        flag, value = actions[name].option_strings[0], another_value(actions[name], plain.defaults[name])
        flags = dataclasses.replace(plain.with_values(**{name: value}), given={name: flag}, notices=Notices())
        try:
            support.check_flags(flags)
        except UserError as error:
            assert str(error).startswith(flag)
            refused.add(name)
            continue
        is_read = any(re.search(rf"[.\" ]{name}\b", text) for text in sources) or f"self.{name}" in engine
        fills_a_field = any(name == declared.argument for declared in BUILT_IN_FLAGS)
        assert is_read or fills_a_field or any(flag in warning for warning in flags.notices.warnings), name
    assert refused == set(f"{TRANSPORT_OR_PARSER} {OTHER_ARCHITECTURES}".split())


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_comparison_with_trl_is_configured_only_by_the_porting_page(case):
    page = (Path(__file__).parents[1] / "docs" / "porting.md").read_text()
    words = set(re.findall(r"[\w-]+", page.partition("## From TRL")[2].partition("## From verl")[0]))
    flags = {word for word in f"{COMMON} {case.flags}".split() if word.startswith("--")}
    assert {*flags, *case.settings, *TRL_COMMON, *case.environment, case.trainer} - words == set()


@pytest.fixture
def live(model, coin_env):
    return "--hf-model", model, "--langrl-env-config", coin_env, LIVE


def test_rollout_only_records_what_training_would_begin_with_and_continues(out, tmp_path, model, coin_env, live):
    trained = train(tmp_path / "trained", *live, "--lr 0 --train-iters 6 --rl-algorithm prime --eval-iters 0")
    flags = "--hf-model", model, "--langrl-env-config", coin_env, LIVE.replace("--lr 1e-3", "")
    flags += ("--rl-rollout-only --train-samples 96 --rl-algorithm prime",)
    train(out, *flags, before=at("end of a step", 2, terminate))
    run = train(out, *flags)
    assert "checkpoint of step 2" in run.out and [line["iteration"] for line in run.metrics] == [1, 2, 3, 4, 5, 6]
    for step in range(1, 7):
        own, expected = ([(r["response_tokens"], r["kept"]) for r in each.rollouts(step)] for each in (run, trained))
        assert own == expected and run.steps[step - 1]["rl/reward_mean"] == trained.steps[step - 1]["rl/reward_mean"]
    assert "0 steps left" in train(out, *flags).out and not (out / "hf").exists()


def test_rollout_only_with_an_optimizer_moves_no_weight(out, live):
    run = train(out, *live, "--rl-rollout-only --train-iters 4 --save-interval 2", PP2, ranks=2)
    assert sorted(path.name[9:12] for path in (out / "rollouts").iterdir()) == ["001", "003"]
    before, after = (saved_tensors(out / "checkpoints", step) for step in (2, 4))
    assert all(torch.equal(before[name], after[name]) for name in before) and "grad_norm" not in run.steps[0]


def test_the_profile_accounts_for_each_step_once(out, live):
    flags = *live, "--rl-profile --train-iters 4 --save-interval 2 --eval-iters 0"
    train(out, *flags, ranks=2, check=False, before=at("update", 4))
    run = train(out, *flags, ranks=2)
    lines = read_lines(out / "checkpoints" / "profiles" / "profile.jsonl")
    assert [line["iteration"] for line in lines] == [1, 2, 3, 4]
    assert list(lines[1]["seconds"]) == ["forward_backward", "optimizer"]
    assert {"generate", "prepare", "record", "pack", "logprobs"} < lines[2]["seconds"].keys()
    assert 0 < min(lines[2]["seconds"]["generate"]) <= run.steps[2]["time/generate"]
    rows = list(csv.DictReader((out / "checkpoints" / "profiles" / "profile.csv").open()))
    expected = [(line["iteration"], name, max(own)) for line in lines for name, own in line["seconds"].items()]
    assert [(int(row["iteration"]), row["phase"], float(row["max_s"])) for row in rows] == expected


def test_the_engines_figures_and_limits(out, live):
    flags = (
        "--train-iters 1 --grpo-prompts-per-step 8 --rl-max-new-tokens 60 --max-tokens-to-oom 64 --rl-generation-lag 0 "
        "--inference-wandb-logging --inference-logging-step-interval 2 --rl-persist-cuda-graphs "
        "--inference-dynamic-batching-track-paused-request-events --inference-dynamic-batching-buffer-size-gb 2e-4 "
        "--inference-dynamic-batching-track-generated-token-events"
    )
    run = train(out, *live, flags)
    (line,) = run.steps
    assert max(len(r["prompt_tokens"] + r["response_tokens"]) for r in run.rollouts(1)) == 64
    assert line["inference/pauses_per_request"] > 0 and 50 < line["inference/allocated_utilization"] <= 100
    assert line["inference/time_to_first_token_s"] > 0 < line["inference/time_per_token_s"]
    assert "rank 0 | step 2 |" in run.log


def test_raw_logprobs_are_before_temperature_on_both_sides(out, live, model):
    flags = "--train-iters 1 --rl-default-temperature 0.5 --eval-iters 0"
    run = train(out, *live, flags, "--inference-dynamic-batching-logprobs-mode raw_logprobs")
    policy = oracle.load(model).requires_grad_(False)
    for rollout in run.rollouts(1):
        assert rollout["logprobs"] == pytest.approx(oracle.logprobs(policy, rollout).tolist(), abs=1e-4)
    assert run.steps[0]["rl/logprob_mismatch_max"] < 1e-4 and "temperature 1" in run.err


ARCHITECTURE = """
    --num-layers 2 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --group-query-attention
    --num-query-groups 2 --swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope
    --untie-embeddings-and-output-weights --seq-length 512 --max-position-embeddings 512 --init-method-std 0.2"""
EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 24"
SCRIPT = """
    --perform-rl-step --grpo-prompts-per-step 4 --grpo-group-size 4 --grpo-iterations 1 --global-batch-size 8
    --micro-batch-size 1 --grpo-kl-beta 0.01 --grpo-entropy-term-weight 0.01 --grpo-clamp-eps-lower 0.2
    --grpo-clamp-eps-upper 0.28 --lr 1e-3 --min-lr 1e-4 --lr-decay-style cosine --clip-grad 1.0 --weight-decay 0.01
    --adam-beta1 0.9 --adam-beta2 0.95 --train-samples 48 --lr-warmup-samples 8 --eval-interval 4
    --rl-prompts-per-eval 2 --save-interval 2 --save-retain-interval 4 --dist-ckpt-strictness log_unexpected
    --make-vocab-size-divisible-by 16 --inference-max-seq-length 192 --inference-max-requests 16
    --inference-dynamic-batching-buffer-size-gb 0.01 --inference-dynamic-batching-num-cuda-graphs 1
    --inference-dynamic-batching-unified-memory-level 0 --rl-persist-cuda-graphs --attention-backend flash --bf16
    --sequence-parallel --use-distributed-optimizer --accumulate-allreduce-grads-in-fp32
    --recompute-granularity selective --empty-unused-memory-level 2 --data-parallel-random-init --log-throughput
    --log-progress --log-params-norm --log-straggler --timing-log-level 1 --log-timers-to-tensorboard
    --wandb-project rl --wandb-exp-name port --mock-data --data-cache-path cache
    --no-create-attention-mask-in-dataloader --rl-max-new-tokens 6"""


def tiktoken_flags(folder):
    pieces = [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)]
    (folder / "tokens.json").write_text(json.dumps(pieces))
    flags = "--tokenizer-type TikTokenizer --tiktoken-pattern v2 --tiktoken-num-special-tokens 16 --vocab-size 272"
    return flags, "--tokenizer-model", folder / "tokens.json"


@pytest.mark.parametrize(
    ("experts", "layout", "form", "starting"),
    [
        ("", TP2, "torch", "--finetune"),
        (
            EXPERTS,
            f"{EP2} --moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 1e-3",
            "torch_dist",
            "--no-load-optim",
        ),
    ],
    ids=["dense", "MoE"],
)
def test_a_launch_scripts_command_line_survives_a_requeue(tmp_path, model, recorded, experts, layout, form, starting):
    """Only --transformer-impl, --te-rng-tracker, --cuda-graph-impl and unified memory are left out."""
    tokenizer = "--tokenizer-type HuggingFaceTokenizer --vocab-size 100 --tokenizer-model", model
    shared = (
        ARCHITECTURE,
        experts,
        layout,
        f"--ckpt-format {form}",
        *(tiktoken_flags(tmp_path) if experts else tokenizer),
    )
    pretraining = "--rl-replay-rollouts", recorded, "--train-iters 1 --lr 0 --make-vocab-size-divisible-by 16"
    pretrained = train(tmp_path / "pretrained", *shared, *pretraining, ranks=2).folder / "checkpoints"
    rows = [{"problem": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(20)]
    write_lines(tmp_path / "math.jsonl", rows)
    (tmp_path / "env.yaml").write_text(
        "- agent_type: examples.rl.environments.math.bigmath_agent.BigMathAgent\n"
        "  agent_args: {dataset: math.jsonl, hold_out: 4, answer_format: boxed}\n  weight: 1.0\n"
    )

    def launch(folder, before=None):
        places = "--save", folder, "--load", folder, "--tensorboard-dir", folder / "tb"
        flags = *shared, SCRIPT, starting, "--use-checkpoint-args --pretrained-checkpoint", pretrained, *places
        befores = together(wandb_offline, *filter(None, [before]))
        return command(folder, "train", *flags, "--langrl-env-config env.yaml", ranks=2, before=befores)

    whole = launch(tmp_path / "whole")
    assert "continues from step 3" in launch(tmp_path / "parts", at("update", 3, terminate)).out
    parts = launch(tmp_path / "parts")
    assert untimed(parts) == untimed(whole) and len(whole.steps) == 6
    assert all(line["grad_norm"] > 0 for line in whole.steps) and whole.steps[-1]["rl/kl_term"] > 0
    assert sorted(path.name for path in parts.folder.glob("iter_*")) == ["iter_0000004", "iter_0000006"]
