"""Rollout files as a rehearsal reads and writes them: short, with varied rewards, and with transformers' log-probs."""

import base64
import itertools
import json
import random
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers

from megatron_rl.envs.images import read_images
from megatron_rl.jsonl import JsonObject, read_jsonl
from megatron_rl.preflight import reference
from megatron_rl.rehearsal.small_config import NEW_TOKENS
from megatron_rl.rollout import Group, Image
from megatron_rl.rollout_json import decode_image, decode_line, encode_lines
from megatron_rl.storage.checkpoints import iteration_name
from megatron_rl.storage.files import FORMAT

_LOSS_TOKENS = 2 * NEW_TOKENS
_LONGEST_FOR_EAGER_ATTENTION = 2048


def read(path: Path, groups: int | None = None, group_size: int | None = None) -> list[JsonObject]:
    """The first groups' first rollouts that carry a loss, as a run records them, each with its images' files."""
    by_group, seen = dict[object, list[JsonObject]](), dict[str, Image]()
    for _, line in read_jsonl(path):
        if line["group"] not in by_group and len(by_group) == groups:
            continue
        images = [
            read_images(each, path.parent)[0] if isinstance(each, str) else decode_image(each, seen)
            for each in line.get("images") or ()
        ]
        members = by_group.setdefault(line["group"], [])
        if len(members) != group_size and (rollout := decode_line(line)).loss_tokens:
            files = [{"sha256": each.digest, "base64": base64.b64encode(each.data).decode()} for each in images]
            plain = json.loads(encode_lines(Group(0, [rollout]), FORMAT))
            members.append(plain | {"group": line["group"], "images": files, "routes": line.get("routes")})
    return [*itertools.chain.from_iterable(by_group.values())]


def shortened(rollouts: Iterable[JsonObject], keeps_sets: bool) -> list[JsonObject]:
    """Only the first tokens of each carry a loss. Rewards are drawn at random, so no advantage is 0."""
    rng, result = random.Random(0), []
    for rollout in rollouts:
        mask = rollout["loss_mask"] or [1] * len(rollout["response_tokens"])
        mask = [int(bit and count <= _LOSS_TOKENS) for bit, count in zip(mask, itertools.accumulate(mask), strict=True)]
        reward = rng.random()
        scores = {"reward": reward, "correct": reward > 0.5, "rewards": {"random": reward}, "turn_rewards": []}
        result.append(rollout | scores | {"loss_mask": mask} | ({} if keeps_sets else {"sampling_mask": None}))
    return result


def load_for(folder: Path, rollouts: list[JsonObject]) -> transformers.PreTrainedModel:
    """The plainest attention holds all of a sequence's scores at once, so long ones take another if there is one."""
    model = reference.load(folder)
    longest = max(len(each["prompt_tokens"]) + len(each["response_tokens"]) for each in rollouts)
    return reference.load(folder, "sdpa") if longest > _LONGEST_FOR_EAGER_ATTENTION and model._supports_sdpa else model


@torch.no_grad()
def with_logprobs(rollouts: list[JsonObject], model: Path, temperature: float) -> list[JsonObject]:
    """As if that model had sampled them in transformers."""
    loaded, result = load_for(model, rollouts), []
    for rollout in rollouts:
        values = iter(reference.logprobs(loaded, rollout, temperature).tolist())
        result.append(rollout | {"logprobs": [next(values) if bit else 0.0 for bit in rollout["loss_mask"]]})
    return result


def write(folder: Path, number: int, rollouts: list[JsonObject]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = ({name: value for name, value in each.items() if value is not None} for each in rollouts)
    (folder / f"{iteration_name(number)}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
