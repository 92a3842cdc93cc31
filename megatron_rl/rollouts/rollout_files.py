"""Rollout files: one collection a file, one rollout a line."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.envs.images import Vision, read_images, required
from megatron_rl.errors import UserError
from megatron_rl.jsonl import read_jsonl
from megatron_rl.rollout import Group, Image, Rollout
from megatron_rl.storage.checkpoints import iteration_name
from megatron_rl.storage.files import FORMAT, check_format
from megatron_rl.storage.groups import restored_image, stand_in, stored_images

PATTERN = "iter_*.jsonl"
_NOT_RECORDED = ("routes", "notes", "token_notes", "old_logprobs", "images", "logged")


def file_name(iteration: int) -> str:
    return f"{iteration_name(iteration)}.jsonl"


def format_group(group: Group) -> str:
    written: set[Image] = set()
    records = (
        {name: value for name, value in vars(r).items() if name not in _NOT_RECORDED}
        | stored_images(r.images, written)
        | ({"logged": r.logged} if r.logged else {})
        for r in group.rollouts
    )
    # Escaping all but ASCII keeps a line a line, whatever separators the model wrote.
    return "".join(
        json.dumps({"format": FORMAT, "group": group.index, **record}, default=stand_in) + "\n" for record in records
    )


def find_files(folder: Path) -> list[Path]:
    """The rollout files in a folder, or in a run's `rollouts`, in the order they were recorded."""
    files = list(folder.glob(PATTERN)) or list(folder.glob(f"rollouts/{PATTERN}"))
    if not files:
        raise UserError(f"{folder} has no {PATTERN} files; point --rl-replay-rollouts at a run's rollouts folder")
    return sorted(files, key=lambda path: (len(path.name), path.name))


@dataclass(frozen=True)
class RolloutReader:
    vocab_size: int
    max_length: int
    vision: Vision | None = None

    def rollouts(self, path: Path) -> Iterator[tuple[int, Rollout]]:
        """Each rollout with its group's index. Groups are numbered as they first appear."""
        indices: dict[int | str, int] = {}
        images = _Images(self.vision, path.parent)
        for line, record in read_jsonl(path):
            try:
                rollout = self._rollout(record)
                rollout.images = images.of(record.get("images") or [], rollout.prompt_tokens)
            except UserError as error:
                raise UserError(f"{path} line {line}: {error}") from error
            yield indices.setdefault(record["group"], len(indices)), rollout

    def groups(self, path: Path, wanted: Callable[[int], bool]) -> list[Group]:
        groups: dict[int, Group] = {}
        for index, rollout in self.rollouts(path):
            if wanted(index):
                groups.setdefault(index, Group(index, [])).rollouts.append(rollout)
        return list(groups.values())

    def _rollout(self, record: dict[str, Any]) -> Rollout:
        check_format(record, "it")
        for key in _REQUIRED:
            if key not in record:
                raise UserError(f"{key} is missing; a rollout needs {', '.join(_REQUIRED)}")
        given = {key: record[key] for key in _FIELDS if record.get(key) is not None or key in _REQUIRED}
        if isinstance(given["reward"], float) and math.isnan(given["reward"]):
            given["reward"] = None
        for key, value in given.items():
            is_valid, wanted = _FIELDS[key]
            if not is_valid(value):
                raise UserError(f"{key} is {value!r:.60}; it must be {wanted}")
        del given["group"]
        rollout = Rollout(**given)
        tokens = rollout.prompt_tokens + rollout.response_tokens
        if max(tokens) >= self.vocab_size:
            raise UserError(
                f"token {max(tokens)} is outside the vocabulary of {self.vocab_size}; use the model that sampled it"
            )
        if len(tokens) > self.max_length:
            raise UserError(
                f"its {len(tokens)} tokens exceed the limit of {self.max_length}; "
                "raise --seq-length and --inference-max-seq-length"
            )
        for key in ("loss_mask", "logprobs"):
            if key in given and len(given[key]) != len(rollout.response_tokens):
                raise UserError(
                    f"{key} has {len(given[key])} entries for {len(rollout.response_tokens)} response tokens; "
                    "give one for each"
                )
        if "correct" not in record and rollout.reward is not None:
            rollout.correct = rollout.reward > 0
        return rollout


class _Images:
    """Those of one file, each read once."""

    def __init__(self, vision: Vision | None, folder: Path) -> None:
        self._vision, self._folder = vision, folder
        self._stored: dict[str, Image] = {}
        self._read: dict[str | bytes, Image] = {}

    def of(self, records: Any, prompt: list[int]) -> tuple[Image, ...]:
        if not _list_of(lambda record: record and isinstance(record, str | dict))(records):
            raise UserError(f"images is {records!r:.60}; it must be a list of paths, or as a run records it")
        images = tuple(map(self._image, records))
        if self._vision is not None and not _has_tokens_of(prompt, images, self._vision.placeholder):
            raise UserError(
                f"the placeholders in its prompt_tokens are not those of its {len(images)} images; "
                "give the images, and the --rl-image-* flags, that it was sampled with"
            )
        return images

    def _image(self, record: str | dict[str, str]) -> Image:
        vision = required(self._vision)
        try:
            source = record if isinstance(record, str) else restored_image(record, self._stored).data
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"an image is damaged or missing ({error}); keep its group's first line whole") from None
        if source not in self._read:
            self._read[source] = vision.place(*read_images(source, self._folder))
        return self._read[source]


def _has_tokens_of(prompt: list[int], images: tuple[Image, ...], placeholder: int) -> bool:
    """Whether the prompt has each image's tokens, in order, and no other placeholder."""
    end = 0
    for image in images:
        if placeholder not in prompt[end:]:
            return False
        start = prompt.index(placeholder, end) - image.tokens.index(placeholder)
        if start < end or tuple(prompt[start : (end := start + len(image.tokens))]) != image.tokens:
            return False
    return placeholder not in prompt[end:]


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < math.inf


def _is_score(value: Any) -> bool:
    return value is None or _is_number(value)


def _list_of(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_valid, value))


_REQUIRED = ("group", "prompt_tokens", "response_tokens", "reward")
# `advantage` and `kept` are not read: the replaying run's algorithm works out its own.
_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "group": (lambda value: isinstance(value, int | str), "a number or a name"),
    "prompt_tokens": (lambda value: value != [] and _list_of(_is_count)(value), "one or more token ids"),
    "response_tokens": (_list_of(_is_count), "a list of token ids"),
    "reward": (_is_score, "a finite number or null"),
    "loss_mask": (_list_of(lambda entry: entry in (0, 1)), "a list of 0 and 1"),
    "logprobs": (_list_of(_is_number), "a list of finite numbers"),
    "finish_reason": (lambda value: value in ("stop", "length"), "stop or length"),
    "correct": (lambda value: value in (False, True), "true or false"),
    **dict.fromkeys(("env_id", "failure"), (lambda value: isinstance(value, str), "text")),
    "turns": (_list_of(lambda turn: isinstance(turn, dict) and "role" in turn), "a list of messages"),
    "rewards": (
        lambda value: isinstance(value, dict) and all(map(_is_score, value.values())),
        "scores by name",
    ),
    "policy_versions": (
        _list_of(lambda run: _list_of(_is_count)(run) and len(run) == 2),
        "[token, version] pairs",
    ),
    **dict.fromkeys(("row", "columns", "prompt", "response"), (lambda value: True, "anything")),
}
