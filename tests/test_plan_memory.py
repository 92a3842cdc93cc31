"""`megatron-rl plan` against the real tensors of a step, on the GPU's code paths. `-s` prints each error."""

import functools
import json
import random

import pytest
import torch

from tests import families, real_memory, tiny
from tests.launcher import command

BIN = 256
SIZES = {"hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"vocab_size": 250, "max_position_embeddings": 4096, "num_hidden_layers": 4, "tie_word_embeddings": False}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 80}
LATENT = {"kv_lora_rank": 40, "q_lora_rank": 56, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
DELTA = {"head_dim": 48, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "shared_expert_intermediate_size": 72}
MODELS = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 64, "num_hidden_layers": 8}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"head_dim": 64}),
    "gpt_oss": ("gpt_oss", families.FAMILIES["gpt_oss"][1] | {"head_dim": 48, "intermediate_size": 80}),
    "deepseek_v3": ("deepseek_v3", families.FAMILIES["deepseek_v3"][1] | LATENT | {"moe_intermediate_size": 80}),
    "gemma3": ("gemma3_text", families.GEMMA | {"head_dim": 48}),
    "qwen3_5_moe": ("qwen3_5_moe_text", families.DELTA | EXPERTS | DELTA),
}
TP, PP, CP = (f"--{kind}-parallel-size 2" for kind in ("tensor-model", "pipeline-model", "context"))
EP, SP, SHARDED = "--expert-model-parallel-size 2", "--sequence-parallel", "--use-distributed-optimizer"
FULL, KL = "--recompute-granularity full", "--grpo-kl-beta 0.1"
CASES = [
    ("qwen2", 1, f"--transformer-impl local {KL}"),
    ("qwen2", 2, f"{PP} --rl-lora-rank 8"),
    ("qwen2", 2, f"--tensor-model-parallel-size 1 {SHARDED} --rl-algorithm ppo --grad-reduce-in-bf16"),
    ("qwen3", 2, f"{TP} {SP}"),
    ("qwen3", 2, f"{CP} {SHARDED}"),
    ("qwen3", 2, f"{PP} --num-layers-per-virtual-pipeline-stage 2"),
    ("qwen3", 2, f"{PP} --decoder-last-pipeline-num-layers 3 {FULL}"),
    ("qwen3", 1, "--fp8-format hybrid"),
    ("qwen3_moe", 2, f"{EP} {SHARDED} --rl-inference-expert-model-parallel-size 1"),
    ("qwen3_moe", 4, f"{TP} {PP} {SHARDED}"),
    ("gpt_oss", 2, f"{EP} {FULL}"),
    ("deepseek_v3", 2, f"{TP} {EP} --expert-tensor-parallel-size 1"),
    ("gemma3", 2, TP),
    ("qwen3_5_moe", 1, ""),
]
RUN = (
    f"--bf16 --seq-length {BIN} --grpo-kl-beta 0 --grpo-iterations 1 --train-iters 1 --lr 1e-4 --eval-iters 0 "
    "--grpo-prompts-per-step 4 --grpo-group-size 2 --cuda-graph-impl none --rl-inference-layers training "
    "--inference-dynamic-batching-block-size 64 --rl-reward-workers 1"
)


def full_bins():
    rng = random.Random(0)
    for number in range(8):  # no two begin alike
        tokens = [4 + number, *rng.choices(range(100), k=BIN - 1)]
        yield {"group": number // 2, "prompt_tokens": tokens[:16], "response_tokens": tokens[16:], "reward": number % 2}


@pytest.mark.parametrize(("family", "ranks", "layout"), CASES)
def test_the_plan_has_the_real_tensors_bytes(te, out, tmp_path, coin_env, family, ranks, layout):
    model_type, keys = MODELS[family]
    model = tiny.make_model(tmp_path / "model", model_type, dtype=torch.bfloat16, **SIZES | keys)
    files = tiny.record(tmp_path / "files", list(full_bins()))
    flags = "--hf-model", model, "--rl-replay-rollouts", files, "--langrl-env-config", coin_env, RUN, layout
    te.train(out, *flags, ranks=ranks, before=functools.partial(real_memory.watch, tmp_path / "real"))
    real = [json.loads(path.read_text()) for path in tmp_path.glob("real.*.json")]
    plan = json.loads(command(tmp_path / "plan", "plan", *flags, f"--gpus {ranks} --json").out)

    phases = [phase for phase in plan["phases"] if phase["name"] == "training"]
    assert len(real) == ranks and {each["stage"] for each in real} == {phase["stage"] for phase in phases}
    errors = {}
    for phase in phases:
        for part in ("weights", "gradients", "optimizer", "cache", "activations"):
            planned = 1e9 * sum(size for name, size in phase["parts"].items() if name.endswith(part))
            fullest = max(each[part] for each in real if each["stage"] == phase["stage"])
            errors[part] = max(errors.get(part, 0), planned / fullest - 1, key=abs)
    print(f"\n{family} {layout}:", ", ".join(f"{part} {error:+.1%}" for part, error in errors.items()))
    assert abs(errors.pop("activations")) <= 0.15, (phases, real)
    assert max(map(abs, errors.values())) <= 0.02, (phases, real)
