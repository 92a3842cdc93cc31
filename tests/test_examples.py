"""The recipes in examples/, at the sizes they are written for."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import pytest

from benchmarks.budget.miniatures import recipe_flags
from megatron_rl.loading import load_object
from tests import tiny
from tests.launcher import command, read_lines, write_lines
from tests.published import config_of

EXAMPLES = Path(__file__).parent.parent / "examples"
QWEN3 = {
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "tie_word_embeddings": False,
}
QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
QWEN3_30B = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "num_key_value_heads": 4}
QWEN2_7B = {"model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
QWEN2_7B |= {
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}


def architecture_only(folder, config):
    """A dry run never reads the weights."""
    tiny.make_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {}}')
    return folder


@pytest.mark.parametrize(
    ("recipe", "ranks", "config"),
    [
        ("qwen3-8b.sh", 8, {"model_type": "qwen3", **QWEN3, **QWEN3_8B}),
        ("qwen3-30b-a3b.sh", 32, {"model_type": "qwen3_moe", **QWEN3, **QWEN3_30B, **EXPERTS}),
        ("qwen3.5-9b.sh", 8, config_of("Qwen3.5-9B").to_dict()),
        ("qwen3.5-35b-a3b.sh", 32, config_of("Qwen3.5-35B-A3B").to_dict()),
        ("gpt-oss-20b.sh", 16, config_of("gpt-oss-20b").to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}),
    ],
)
def test_megatron_accepts_the_recipe(out, tmp_path, recipe, ranks, config):
    examples = shutil.copytree(EXAMPLES, tmp_path / "examples")
    for name in ("train.jsonl", "test.jsonl"):
        write_lines(examples / "gsm8k" / name, [{"question": "1 + 1?", "answer": "#### 2"}])
    model = architecture_only(tmp_path / "model", config)
    flags = *recipe_flags(examples / recipe, tmp_path), "--hf-model", model

    run = command(out, *flags, f"--rl-dry-run {ranks}")
    assert f"{ranks} ranks" in run.out and "accepted" in run.out
    assert run.err == ""
    assert not (tmp_path / "runs").exists()
    assert command(out, *flags, f"--rl-dry-run {ranks + 1}", check=False).statuses == [2]


@pytest.mark.parametrize(("recipe", "ranks"), [("oreal/oreal-7b.sh", 32), ("prime/prime-7b.sh", 8)])
def test_the_published_recipes_are_accepted(out, tmp_path, request, recipe, ranks):
    """With Qwen2.5-7B's architecture, and local files in place of the Hub's."""
    if recipe.startswith("prime"):
        request.getfixturevalue("bubblewrap")
    examples = shutil.copytree(EXAMPLES, tmp_path / "examples")
    rows = write_lines(tmp_path / "rows.jsonl", [{"question": "1 + 1?", "gold_answer": "2", "pass_rate": 0}] * 1000)
    env = examples / "oreal" / "env.yaml"
    env.write_text(
        env.read_text().replace("internlm/OREAL-RL-Prompts", str(rows)).replace("{instr", f"{{dataset: {rows}, instr")
    )
    golds = {"numina_olympiads": "2", "taco": json.dumps({"inputs": ["1 1"], "outputs": ["2"]})}
    chat = [{"role": "user", "content": "1 + 1?"}]
    eurus = [{"data_source": name, "prompt": chat, "reward_model": {"ground_truth": golds[name]}} for name in golds]
    for split in ("train", "validation"):
        datasets.Dataset.from_list(eurus * 300).to_parquet(tmp_path / "eurus" / f"{split}.parquet")
    env = examples / "prime" / "env.yaml"
    env.write_text(env.read_text().replace("PRIME-RL/Eurus-2-RL-Data", str(tmp_path / "eurus")))
    model = architecture_only(tmp_path / "model", QWEN2_7B)
    run = command(out, *recipe_flags(examples / recipe, tmp_path), "--hf-model", model, f"--rl-dry-run {ranks}")
    assert "accepted" in run.out and run.err == ""


@pytest.mark.parametrize("method", ["oreal", "prime"])
def test_the_small_recipes_run_with_a_tiny_model(out, tmp_path, model, method):
    examples = shutil.copytree(EXAMPLES, tmp_path / "examples")
    subprocess.run([sys.executable, examples / "quickstart" / "make_sums.py"], check=True)
    flags = recipe_flags(examples / method / "sums.sh", tmp_path)
    assert len(command(out, *flags, "--hf-model", model, "--train-iters 1 --rl-output-dir", out).steps) == 1


def test_the_quickstart_runs_with_a_tiny_model(out, tmp_path, model):
    folder = shutil.copytree(EXAMPLES / "quickstart", tmp_path / "quickstart")
    subprocess.run([sys.executable, folder / "make_sums.py"], check=True)
    seen, held_out = (
        {row["prompt"] for row in read_lines(folder / name)} for name in ("sums.jsonl", "sums_eval.jsonl")
    )
    assert len(held_out) == 64 and not seen & held_out
    flags = recipe_flags(folder / "train.sh", tmp_path)
    run = command(out, *flags, "--hf-model", model, "--train-iters 1 --rl-output-dir", out)
    assert "eval/sums/pass@1" in run.metrics[1]
    reward = load_object("reward.py:right_and_finished", folder)
    assert reward(["7 + 5 = 12", "7 + 5 = 12", "12 + 1", ""], [12] * 4, ["stop", "length", "stop", "stop"]) == [
        1,
        0,
        0,
        0,
    ]
