"""Rollouts from recorded files: one rollout batch a file, one rollout a line."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.calls import TokenTree
from megatron_rl.envs.images import Vision, read_images, refuse_video, required
from megatron_rl.errors import UserError, located
from megatron_rl.jsonl import JsonObject, read_jsonl
from megatron_rl.rollout import Group, Image, Rollout
from megatron_rl.rollout_json import decode_image, decode_line
from megatron_rl.rollouts.routes import RouteReader
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.files import check_format
from megatron_rl.storage.state import Backlog

_PATTERN = "iter_*.jsonl"


def find_files(folder: Path) -> list[Path]:
    """The rollout files in a folder, or in a run's `rollouts`, in the order they were recorded."""
    files = list(folder.glob(_PATTERN)) or list(folder.glob(f"rollouts/{_PATTERN}"))
    if not files:
        raise UserError(f"{folder} has no {_PATTERN} files; point --rl-replay-rollouts at a run's rollouts folder")
    return sorted(files, key=lambda path: (len(path.name), path.name))


@dataclass(frozen=True)
class RolloutReader:
    vocab_size: int
    max_length: int
    vision: Vision | None = None
    routes: RouteReader | None = None
    """None without router replay: routes in the files are then not read."""
    keeps_sampling_mask: bool = False
    """If not, the sets in the files are dropped."""

    def rollouts(self, path: Path) -> Iterator[tuple[int, Rollout]]:
        """Each rollout with its group's index."""
        return ((index, rollout) for index, rollout, _ in self.lines(path))

    def lines(
        self, path: Path, wanted: Callable[[int], bool] = lambda index: True
    ) -> Iterator[tuple[int, Rollout, JsonObject]]:
        """(Its group's index, the rollout, its line) for the wanted groups, which are numbered as they first appear."""
        indices: dict[int | str, int] = {}
        images = _Images(self.vision, path.parent)
        for line, record in read_jsonl(path):
            with located(f"{path} line {line}"):
                check_format(record, "it")
                rollout = decode_line(record)
                if not self.keeps_sampling_mask:
                    rollout.sampling_mask = None
                self._check_fit(rollout)
                rollout.images = images.of(record.get("images") or [], rollout.prompt_tokens)
                _check_forks_keep_images(rollout)
                if not wanted(index := indices.setdefault(record["group"], len(indices))):
                    continue
                if self.routes is not None:
                    rollout.routes = self.routes.read(record, rollout)
            yield index, rollout, record

    def groups(self, path: Path, wanted: Callable[[int], bool]) -> list[Group]:
        groups: dict[int, Group] = {}
        for index, rollout, _ in self.lines(path, wanted):
            groups.setdefault(index, Group(index, [])).rollouts.append(rollout)
        return list(groups.values())

    def _check_fit(self, rollout: Rollout) -> None:
        tokens, longest = rollout.prompt_tokens + rollout.response_tokens, TokenTree(rollout).longest
        if max(tokens) >= self.vocab_size:
            raise UserError(
                f"token {max(tokens)} is outside the vocabulary of {self.vocab_size}; use the model that sampled it"
            )
        if rollout.sampling_mask and (largest := rollout.sampling_mask.ids.max(initial=0)) >= self.vocab_size:
            raise UserError(
                f"sampling_mask has token {largest}, outside the vocabulary of {self.vocab_size}; "
                "use the model that sampled it"
            )
        if longest > self.max_length:
            raise UserError(
                f"its {longest} tokens{' in one call' if rollout.forks else ''} exceed the limit of {self.max_length}; "
                "raise --seq-length and --inference-max-seq-length"
            )


def _check_forks_keep_images(rollout: Rollout) -> None:
    if rollout.images and rollout.forks:
        placeholder = rollout.images[0].placeholder
        last = max(place for place, token in enumerate(rollout.prompt_tokens) if token == placeholder)
        if any(parent < last for _, parent in rollout.forks):
            raise UserError("a call leaves the first call's prompt before its last image; keep that much in all calls")


class _Images:
    """The images of one rollout file, each read once."""

    def __init__(self, vision: Vision | None, folder: Path) -> None:
        self._vision, self._folder = vision, folder
        self._stored: dict[str, Image] = {}
        self._read: dict[str | bytes, Image] = {}

    def of(self, records: list[str | dict[str, str]], prompt: list[int]) -> tuple[Image, ...]:
        images = tuple(map(self._image, records))
        if self._vision is not None:
            refuse_video(prompt, self._vision)
        if self._vision is not None and not _has_tokens_of(prompt, images, self._vision.placeholder):
            raise UserError(
                f"the placeholders in its prompt_tokens are not those of its {len(images)} images; "
                "give the images, and the --rl-image-* flags, that it was sampled with"
            )
        return images

    def _image(self, record: str | dict[str, str]) -> Image:
        vision = required(self._vision)
        try:
            source = record if isinstance(record, str) else decode_image(record, self._stored).data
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


@dataclass(frozen=True)
class Replay:
    files: list[Path]
    reader: RolloutReader


class ReplaySource:
    """Each replica's first rank reads its share of a file's groups."""

    is_live = False

    def __init__(self, replay: Replay, ranks: Ranks) -> None:
        self._replay, self._ranks = replay, ranks

    def sample(self, number: int, round: int, iteration: int, backlog: Backlog) -> tuple[list[Group], Backlog]:
        ranks, path = self._ranks, self._replay.files[number]
        if not ranks.leads_replica:
            return [], backlog
        return self._replay.reader.groups(path, lambda index: index % ranks.replicas == ranks.replica), backlog

    def take_metrics(self) -> dict[str, float]:
        return {}
