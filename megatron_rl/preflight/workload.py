"""A random model, a toy task and recorded rollouts, all made on the spot."""

import copy
import json
import math
import random
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from megatron_rl.device.machine import current_device
from megatron_rl.preflight.families import FAMILIES

_LOGIT_SPREAD = 1.5
_PARITY = 0.6
_TOKENS_FOR_A_STOP = 64
_TASK = "megatron_rl.preflight.task"


@dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    longest: int
    """Prompts and recorded responses each have up to this many tokens."""
    new_tokens: int
    experts: int = 0
    family: str = "qwen3"


SIZES = {
    "0.6b": Size(28, 1024, 3072, 16, 8, 128, 151936, longest=320, new_tokens=48),  # Qwen3-0.6B's shape
    "narrow": Size(28, 256, 768, 4, 2, 128, 4096, longest=48, new_tokens=16),
    "tiny": Size(2, 64, 192, 4, 2, 16, 250, longest=24, new_tokens=12),
}


@torch.no_grad()
def write_model(folder: Path, size: Size, stops_early: bool = True) -> Path:
    """With `stops_early`, many tokens end a response, so that the engine's batch shrinks as it does in real runs.

    Without, none does, so that every response has the same length.
    """
    kind = FAMILIES[size.family]
    keys = {
        "num_hidden_layers": size.layers,
        "hidden_size": size.hidden,
        "intermediate_size": size.mlp,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.kv_heads,
        "head_dim": size.head_dim,
        "vocab_size": size.vocabulary,
        "max_position_embeddings": 40960,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "tie_word_embeddings": True,
        "pad_token_id": None,
        "eos_token_id": 1,
    }
    model_type = kind.with_experts if size.experts else kind.model_type
    config = transformers.AutoConfig.for_model(model_type, **keys | copy.deepcopy(kind.keys(size)))
    with current_device():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        torch.manual_seed(0)
        randomise(model)
        # Among so many tokens, a few steps can teach a preference only if the even ones share a direction.
        # That is (1, …, 1), and no layer writes along it at first, so the toy task starts at a reward of a half.
        embedding = model.get_output_embeddings().weight
        # What all inputs share serves the layers as a bias, which they lack.
        embedding += torch.randn(size.hidden) / math.sqrt(size.hidden)
        embedding.sub_(embedding.mean(dim=1, keepdim=True)).mul_(_LOGIT_SPREAD)
        embedding[0::2] += _PARITY / math.sqrt(size.hidden)
        embedding[1::2] -= _PARITY / math.sqrt(size.hidden)
        if not config.tie_word_embeddings:
            inputs = model.get_input_embeddings()
            inputs.weight.copy_(embedding / inputs.embed_scale)
        # If every layer had an equal say, rounding would grow with the depth until FP8 could hide a mistake.
        for depth, layer in enumerate(model.model.layers, 1):
            for name, parameter in layer.named_parameters():
                if any(last in name for last in ("o_proj", "out_proj", "down_proj")):
                    weight = parameter.unsqueeze(-1) if name.endswith("bias") else _by_output(model, name, parameter)
                    weight.sub_(weight.mean(dim=-2, keepdim=True)).div_(depth)
                elif size.family == "gemma3" and name.startswith("post_"):  # these norms would undo that
                    parameter.add_(1).div_(depth).sub_(1)
    stops = size.vocabulary // _TOKENS_FOR_A_STOP if stops_early else 0
    model.generation_config.eos_token_id = list(range(1, 1 + stops))
    model.to(torch.bfloat16).save_pretrained(folder)

    backend = Tokenizer(models.WordLevel({f"t{index}": index for index in range(size.vocabulary)}, unk_token="t0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@torch.no_grad()
def randomise(model: transformers.PreTrainedModel) -> None:
    """Weights with which every part of a layer shows in its output."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # so that a state lasts for some tokens
            parameter.uniform_(-4, 0)
        elif parameter.ndim == 1 or name.endswith("_bias"):  # norms of 1 and biases of 0 would hide a wrong mapping
            parameter.normal_(float("norm" in name and parameter.mean() > 0.5), 0.1)
        else:
            weight = _by_output(model, name, parameter)
            weight.copy_(torch.empty_like(weight).normal_(0, weight.shape[-1] ** -0.5))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.05)


def _by_output(model: transformers.PreTrainedModel, name: str, weight: torch.Tensor) -> torch.Tensor:
    """A view as […, outputs, inputs]."""
    return weight.mT if ".experts." in name and model.config.model_type == "gpt_oss" else weight


def write_task(folder: Path, size: Size, **own_keys: object) -> Path:
    keys = {"vocabulary": size.vocabulary, "longest": size.longest, "rewards": [f"{_TASK}:even_share"], **own_keys}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "env.yaml").write_text(json.dumps([{"agent_type": f"{_TASK}:RandomPrompts", "agent_args": keys}]))
    return folder / "env.yaml"


def uneven_lengths(size: Size, groups: int) -> list[tuple[int, list[int]]]:
    """Each group's prompt and responses. The first two groups hold the shortest and the longest of both."""
    rng, longest = random.Random(0), size.longest
    extremes = [(1, [1, 2, longest, 3]), (longest, [longest, 1, longest, longest])]
    others = [(rng.randint(1, longest), [rng.randint(1, longest) for _ in range(4)]) for _ in range(groups - 2)]
    return extremes + others


def write_rollouts(folder: Path, size: Size, lengths: list[tuple[int, list[int]]], rollout_batches: int) -> Path:
    rng = random.Random(0)
    folder.mkdir(parents=True)
    for number in range(1, rollout_batches + 1):
        rollouts = []
        for group, (prompt_length, responses) in enumerate(lengths):
            shared = {"group": group, "prompt_tokens": _tokens(rng, size, prompt_length)}
            for member, length in enumerate(responses):  # no two begin alike, so a bin shares only the prompt
                tokens = [member, *_tokens(rng, size, length)[1:]]
                rollouts.append(shared | {"response_tokens": tokens, "reward": rng.random()})
        (folder / f"iter_{number:07d}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rollouts))
    return folder


def _tokens(rng: random.Random, size: Size, count: int) -> list[int]:
    return rng.choices(range(size.vocabulary), k=count)
