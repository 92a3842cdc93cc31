"""What a run's results are held against: transformers in fp32, one whole sequence at a time."""

import math
from pathlib import Path
from statistics import fmean, pstdev

import torch
import transformers
from torch import Tensor

from megatron_rl.device.machine import current_device
from megatron_rl.jsonl import JsonObject
from megatron_rl.preflight.runs import RunFailed

type Tensors = dict[str, Tensor]


def load(folder: Path) -> transformers.PreTrainedModel:
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if found["missing_keys"]:  # transformers would make them up
        raise RunFailed(f"{folder} lacks {sorted(found['missing_keys'])}")
    return model.to(current_device()).eval()


def weights(folder: Path) -> Tensors:
    return {name: parameter.detach() for name, parameter in load(folder).named_parameters()}


def minus(ends: Tensors, starts: Tensors, divisor: float = 1) -> Tensors:
    return {name: (ends[name] - starts[name]) / divisor for name in starts}


def logprobs(model: transformers.PreTrainedModel, rollout: JsonObject) -> Tensor:
    response = torch.tensor(rollout["response_tokens"], device=model.device)
    tokens = torch.tensor([rollout["prompt_tokens"] + rollout["response_tokens"][:-1]], device=model.device)
    logits = model(tokens, logits_to_keep=len(response), use_cache=False).logits[0]
    return logits.float().log_softmax(dim=1).gather(1, response[:, None])[:, 0]


def gradient(model: transformers.PreTrainedModel, rollouts: list[JsonObject]) -> Tensors:
    """The gradient of GRPO's loss at its first step, where every ratio is 1: −Σ advantage × log-prob / tokens."""
    tokens = sum(len(rollout["response_tokens"]) for rollout in rollouts)
    for rollout in rollouts:
        rewards = [other["reward"] for other in rollouts if other["group"] == rollout["group"]]
        advantage = (rollout["reward"] - fmean(rewards)) / (pstdev(rewards) + 1e-4)
        (-advantage * logprobs(model, rollout).sum() / tokens).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@torch.no_grad()
def logprob_gaps(model: transformers.PreTrainedModel, rollouts: list[JsonObject]) -> Tensor:
    """For each sampled token, how far the sampler's log-prob is from the model's."""
    return torch.cat([logprobs(model, each).cpu() - torch.tensor(each["logprobs"]) for each in rollouts]).abs()


def norm(tensors: Tensors) -> float:
    return math.hypot(*(float(tensor.square().sum().sqrt()) for tensor in tensors.values()))


def worst_tensor(actual: Tensors, expected: Tensors) -> tuple[str, float]:
    """The largest error relative to a tensor's own norm, so that a small tensor cannot hide behind large ones."""
    errors = {name: (actual[name] - tensor).norm() / tensor.norm() for name, tensor in expected.items()}
    return max(((name, float(error.nan_to_num(math.inf))) for name, error in errors.items()), key=lambda e: e[1])
