"""The model, the prompts, and the least time that a piece of work could take on this machine."""

import json
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from benchmarks.gpu import training_flops
from benchmarks.speed.contest import THREADS
from benchmarks.speed.job import Job
from megatron_rl.device.cpu.matmul import add_matmul

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEVER_SAMPLED = "<jupyter_script>"


def model_that_never_stops(folder: Path) -> str:
    """A copy whose stop token is one that it does not sample, so every contestant writes equally many tokens."""
    shutil.copytree(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]), folder)
    stop = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(_NEVER_SAMPLED)
    ids, text = {"eos_token_id": stop}, {"eos_token": _NEVER_SAMPLED}
    changes = {"config": ids, "generation_config": ids, "tokenizer_config": text, "special_tokens_map": text}
    for name, change in changes.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    return str(folder)


def gsm8k(path: Path | None) -> list[str]:
    """The first questions of its training set."""
    if path is not None:
        return [json.loads(line)["question"] for line in path.read_text().splitlines()[:400]]
    from datasets import load_dataset

    try:
        return list(load_dataset("openai/gsm8k", "main", split="train[:400]")["question"])
    except OSError as error:
        sys.exit(f"error: cannot fetch GSM8K ({type(error).__name__}); pass GSM8K=FILE, its training set's JSON Lines")


def vocabulary(model: str) -> int:
    return AutoConfig.from_pretrained(model).vocab_size


def prompt_lengths(job: Job) -> list[int]:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    return [len(ids) for ids in tokenizer.apply_chat_template(job.chats, add_generation_prompt=True)["input_ids"]]


def lengthened(model: str, questions: list[str], count: int, tokens: int) -> list[str]:
    """Prompts of about that many tokens with their template, each made of other questions."""
    tokenizer, (template,) = AutoTokenizer.from_pretrained(model), prompt_lengths(Job(model, [""], 0))
    texts = (" ".join(questions[first::count][:30]) for first in range(count))
    return [tokenizer.decode(tokenizer.encode(text)[: tokens - template]) for text in texts]


def forward_flops(job: Job) -> float:
    """One pass with each prompt computed once, and the vocabulary projected only where a token is sampled."""
    model: Any = AutoConfig.from_pretrained(job.model)
    size = SimpleNamespace(
        layers=model.num_hidden_layers,
        hidden=model.hidden_size,
        mlp=model.intermediate_size,
        heads=model.num_attention_heads,
        kv_heads=model.num_key_value_heads,
        head_dim=model.head_dim,
        vocabulary=model.vocab_size,
    )
    return sum(training_flops(size, prompt, [job.new_tokens] * job.group) for prompt in prompt_lengths(job)) / 3


class MatrixRate:
    """The best float32 rate of a large matmul, PyTorch's or this package's, in FLOP/s.

    Sample it between turns, as the machine's speed drifts.
    """

    def __init__(self) -> None:
        torch.set_num_threads(THREADS)
        self.samples: list[float] = []

    def sample(self) -> None:
        rates = []
        for rows, depth, columns in ((2048, 2048, 2048), (2048, 576, 3072)):  # a square, and a layer's largest
            left, right, out = torch.randn(rows, depth), torch.randn(columns, depth).T, torch.zeros(rows, columns)
            for multiply in (Tensor.addmm_, add_matmul) * 8:
                started = time.perf_counter()
                multiply(out, left, right)
                rates.append(2 * rows * depth * columns / (time.perf_counter() - started))
        self.samples.append(max(rates))
