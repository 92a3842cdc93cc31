"""What a run's results are held against: transformers in fp32, one whole sequence at a time."""

import functools
import inspect
import io
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, pstdev

import PIL.Image
import torch
import transformers
from torch import Tensor

from megatron_rl.calls import calls_of
from megatron_rl.device.machine import current_device
from megatron_rl.jsonl import JsonObject
from megatron_rl.preflight.measures import Measure, Tolerance
from megatron_rl.preflight.runs import RunFailed
from megatron_rl.rollout import SamplingMask
from megatron_rl.rollout_json import decode_image, decode_line

type Tensors = dict[str, Tensor]

# Adam's first step is lr × g / (|g| + eps), so with this eps it is plain descent, through the real reduction and
# optimizer. The step dwarfs the weights, so their rounding cannot swallow it, and the export holds the gradient.
_EPS, DESCENT_STEP = 1e6, 1e7
DESCENT = f"--train-iters 1 --adam-eps {_EPS} --lr {_EPS * DESCENT_STEP} --clip-grad 0 --no-save-optim"


def load(folder: Path, attention: str = "eager") -> transformers.PreTrainedModel:
    sees_images = "vision_config" in json.loads((folder / "config.json").read_text())
    kind = transformers.AutoModelForImageTextToText if sees_images else transformers.AutoModelForCausalLM
    model, found = kind.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation=attention,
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


def logprobs(model: transformers.PreTrainedModel, rollout: JsonObject, temperature: float = 1.0) -> Tensor:
    """Of each token that carries a loss, within its sampling set if it has one. Each image must bring its file."""
    parts = [torch.empty(0, device=model.device)]
    for call in calls_of(decode_line({"group": 0, "reward": None} | rollout)):
        places = [place for place in range(len(call.response_tokens)) if not call.loss_mask or call.loss_mask[place]]
        if not places:
            continue
        tokens = torch.tensor([call.prompt_tokens + call.response_tokens[: places[-1]]], device=model.device)
        rows = torch.tensor(places, device=model.device)
        images = _image_inputs(model, rollout["images"], tokens) if rollout.get("images") else {}
        output = model(tokens, logits_to_keep=rows + len(call.prompt_tokens) - 1, use_cache=False, **images)
        logits = output.logits[0].float() / temperature
        if call.sampling_mask is not None:
            logits = logits.masked_fill(_outside(call.sampling_mask, places, logits), -math.inf)
        response = torch.tensor(call.response_tokens, device=model.device)[rows]
        parts.append(logits.log_softmax(dim=1).gather(1, response[:, None])[:, 0])
    return torch.cat(parts)


def _outside(sets: SamplingMask, places: list[int], logits: Tensor) -> Tensor:
    outside = torch.zeros_like(logits, dtype=torch.bool)
    for row, place in enumerate(places):
        if len(ids := sets.between(place, place + 1).ids):
            outside[row] = True
            outside[row, torch.from_numpy(ids).long()] = False
    return outside


def _image_inputs(model: transformers.PreTrainedModel, images: list[dict[str, str]], tokens: Tensor) -> Tensors:
    """By the processor that lies beside the model."""
    pictures = [PIL.Image.open(io.BytesIO(decode_image(image, {}).data)) for image in images]
    inputs = _image_processor(model.name_or_path)([pictures], return_tensors="pt")
    marks = {"mm_token_type_ids": (tokens == model.config.image_token_id).long()}
    known = inspect.signature(model.forward).parameters
    return {name: value.to(model.device) for name, value in {**inputs, **marks}.items() if name in known}


@functools.cache
def _image_processor(folder: str) -> transformers.BaseImageProcessor:
    """The classes on PIL, which need no torchvision."""
    is_qwen = transformers.AutoConfig.from_pretrained(folder).model_type.startswith("qwen")
    kind = transformers.Qwen2VLImageProcessorPil if is_qwen else transformers.Idefics3ImageProcessorPil
    return kind.from_pretrained(folder)


def gradient(model: transformers.PreTrainedModel, rollouts: list[JsonObject], temperature: float = 1.0) -> Tensors:
    """The gradient of GRPO's loss at its first step, where every ratio is 1: −Σ advantage × log-prob / tokens."""
    advantages = []
    for rollout in rollouts:
        rewards = [other["reward"] for other in rollouts if other["group"] == rollout["group"]]
        advantages.append((rollout["reward"] - fmean(rewards)) / (pstdev(rewards) + 1e-4))
    return weighted_gradient(model, rollouts, advantages, temperature)


def weighted_gradient(
    model: transformers.PreTrainedModel, rollouts: list[JsonObject], factors: list[float], temperature: float = 1.0
) -> Tensors:
    """Of −Σ factor × log-prob / tokens. It leaves out the parameters that have no part in that."""
    tokens = sum(len(_for_loss_tokens(rollout, rollout["response_tokens"])) for rollout in rollouts)
    for rollout, factor in zip(rollouts, factors, strict=True):
        (-factor * logprobs(model, rollout, temperature).sum() / tokens).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@torch.no_grad()
def logprob_gaps(model: transformers.PreTrainedModel, rollouts: list[JsonObject], temperature: float = 1.0) -> Tensor:
    """For each sampled token, how far the sampler's log-prob is from the model's."""
    sampled = torch.tensor([value for each in rollouts for value in _for_loss_tokens(each, each["logprobs"])])
    return (torch.cat([logprobs(model, each, temperature).cpu() for each in rollouts]) - sampled).abs()


def _for_loss_tokens[T](rollout: JsonObject, values: list[T]) -> list[T]:
    return list(itertools.compress(values, rollout.get("loss_mask") or itertools.repeat(1)))


def norm(tensors: Tensors) -> float:
    return math.hypot(*(float(tensor.square().sum().sqrt()) for tensor in tensors.values()))


def worst_tensor(actual: Tensors, expected: Tensors) -> tuple[str, float]:
    """The largest error relative to a tensor's own norm, so that a small tensor cannot hide behind large ones."""
    errors = {name: (actual[name] - tensor).norm() / tensor.norm() for name, tensor in expected.items()}
    return max(((name, float(error.nan_to_num(math.inf))) for name, error in errors.items()), key=lambda e: e[1])


def compare(actual: Tensors, expected: Tensors, what: str, limit: Tolerance, at_least: float = 0) -> Iterator[Measure]:
    name, error = worst_tensor(actual, expected)
    yield Measure(f"worst gradient error against {what}, in {name}", error, at_least, limit.gradient)
    excess = abs(norm(actual) / norm(expected) - 1)
    yield Measure("error in the gradient's norm", excess, at_most=limit.gradient_norm)
