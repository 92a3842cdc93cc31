"""The recipes' own commands on narrow models and a few CPU ranks, which keep each kind of parallelism and layer."""

import collections
import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.budget.counter import NAMES, count_run
from benchmarks.host_time import make_model
from megatron_rl.rehearsal.recipes import calls_of
from tests import launcher, optimised_on_cpu

ROOT = Path(__file__).resolve().parents[2]
REQUESTS = 8
"""Of each replica that generates."""
_SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}


@dataclass(frozen=True)
class Miniature:
    recipe: str
    layers: int
    """Of the real model."""
    config: dict[str, Any]
    ranks: int
    replicas: int
    layout: str = ""
    """The sizes that the recipe has too large for so few ranks."""


MINIATURES = {
    "8B": Miniature("qwen3-8b.sh", 36, {"model_type": "qwen3", "intermediate_size": 192}, 2, 1),
    "30B": Miniature(
        "qwen3-30b-a3b.sh", 48, {"model_type": "qwen3_moe", **_EXPERTS}, 4, 4, "--expert-model-parallel-size 2"
    ),
}


def recipe_flags(script: Path, folder: Path) -> list[Path]:
    """What the script passes to the command. As paths, which the tests' launcher never splits."""
    with calls_of(script, [], folder) as (call,):
        return [Path(word) for word in call.words]


def _on_counted_h100s(path: Path) -> None:
    optimised_on_cpu.h100()
    count_run(path)


def run(miniature: Miniature, layers: int, folder: Path, under_te: Any, more: str = "") -> launcher.Run:
    """Only the model, the data and the sizes differ from the recipe. `under_te` is a `tests.te_on_cpu.Launcher`."""
    folder.mkdir(parents=True, exist_ok=True)
    model = make_model(folder / "model", torch.bfloat16, num_hidden_layers=layers, **_SIZES, **miniature.config)
    prompts = miniature.replicas * REQUESTS // 4
    launcher.write_lines(folder / "prompts.jsonl", [{"prompt": f"{number:5}?"} for number in range(prompts)])
    settings = {"dataset": "prompts.jsonl", "rewards": [f"{ROOT / 'benchmarks' / 'speed' / 'job.py'}:scatter"]}
    (folder / "env.yaml").write_text(json.dumps([{"agent_type": "DatasetAgent", "agent_args": settings}]))
    sizes = (
        f"--grpo-prompts-per-step {prompts} --grpo-group-size 4 --rl-max-new-tokens 6 --inference-max-seq-length 16 "
        f"--train-iters 2 --rl-reward-workers 1 {miniature.layout} {more}"
    )
    return under_te.command(
        folder / "run",
        *recipe_flags(ROOT / "examples" / miniature.recipe, folder),
        *(
            "--hf-model",
            Path(model),
            "--langrl-env-config",
            folder / "env.yaml",
            "--rl-output-dir",
            folder / "run",
            sizes,
        ),
        ranks=miniature.ranks,
        before=functools.partial(_on_counted_h100s, folder / "counts.jsonl"),
    )


def counts_of(folder: Path) -> dict[str, dict[str, float]]:
    """The first rank's most common decoding step with all its requests, and its mean bin in the last training step."""
    lines = launcher.read_lines(folder / "counts.jsonl")
    steps = [line for line in lines if line["kind"] == "decoding" and line["tokens"] == REQUESTS]
    ((decoding, _),) = collections.Counter(tuple(line[name] for name in NAMES) for line in steps).most_common(1)
    training = [line for line in lines if line["kind"] == "training"][-1]
    return {"decoding": dict(zip(NAMES, decoding, strict=True)), "training": {name: training[name] for name in NAMES}}
