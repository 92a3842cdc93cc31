"""Finding damage in a checkpoint before any of it is loaded.

Each item in a `.distcp` file, and each `.pt` file, is a zip archive from `torch.save`. Those carry CRC-32s, which
`torch.load` does not check. So a save has nothing to compute for the tensors, and a manifest covers the other files.
"""

import contextlib
import io
import itertools
import json
import os
import pickle
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import yaml

from megatron_rl.errors import UserError
from megatron_rl.jsonl import JsonObject
from megatron_rl.rollout_json import decode_group
from megatron_rl.storage.checkpoints import (
    AUXILIARY,
    MANIFEST,
    REWARD_MODEL,
    RUN_CONFIG,
    STATE,
    TRAIN_STATE,
    CheckpointFolder,
    describe_file,
    step_of,
)
from megatron_rl.storage.files import Damaged, read_json, reading
from megatron_rl.storage.state import RunState

YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_INDEX = ".metadata"
_THREADS, _CHUNK_BYTES = 4, 2**20
_PLAIN_PICKLE = b"\x80\x02"  # how `torch.save` began a file before it used zip archives


class _Archive(NamedTuple):
    path: Path
    offset: int
    length: int


def find_damage(
    folder: Path, whole_run: bool, rank: int = 0, ranks: int = 1, largest_item: int | None = None
) -> str | None:
    """What is wrong with this rank's share of an `iter_N`, if anything.

    `whole_run` adds what only a run that continues needs: its own state and its auxiliary models.
    """
    roots = CheckpointFolder(folder.parent).auxiliary_roots() if whole_run else []
    models = [folder, *(root / folder.name for root in roots if (root / folder.name).is_dir())]
    try:
        if rank == 0:
            _check_files(folder, models, whole_run)
        archives = [archive for model in models for archive in _archives(model)]
        archives = [archive for archive in archives if largest_item is None or archive.length <= largest_item]
        with ThreadPoolExecutor(_THREADS, "verify") as pool:
            list(pool.map(_check_archives, _split(_split(archives, ranks)[rank], _THREADS)))
    except Damaged as damage:
        return str(damage)
    return None


def refusal(folder: Path, damage: str) -> UserError:
    """For a checkpoint that was asked for by name, and so has no substitute."""
    others = [step for step in CheckpointFolder(folder.parent).steps() if step != step_of(folder)]
    instead = f", or use another of its folder's steps ({', '.join(map(str, others[-5:]))})" if others else ""
    return UserError(f"a checkpoint is damaged: {damage}; restore it from a copy{instead}")


def _check_files(folder: Path, models: list[Path], whole_run: bool) -> None:
    is_ours = (folder / STATE).is_dir()
    if whole_run and not is_ours and any(each.parent.name < folder.name for each in folder.parent.glob(f"*/{STATE}")):
        raise Damaged(f"{folder / STATE} is missing")
    state = RunState.read(folder / STATE) if whole_run else None  # first, as it may be of a later format
    if (manifest := read_json(folder / STATE / MANIFEST)) is not None:
        _check_manifest(folder, manifest, whole_run)
        return
    for model in models:
        _check_megatrons_files(model, is_ours)
    for number, count in enumerate(state.collection_files if state else ()):
        with _parsing(folder / STATE / f"collection_{number}.jsonl") as file:
            if (found := len(list(map(decode_group, file)))) != count:
                raise ValueError(f"it has {found} groups of {count}")


def _check_manifest(folder: Path, manifest: JsonObject, whole_run: bool) -> None:
    try:
        files = {folder / name: (size, digest) for name, (size, digest) in manifest["policy"].items()}
        if whole_run:
            others = {folder / STATE: manifest["state"]}
            for root in [REWARD_MODEL, *(key for key in manifest if key.startswith(f"{AUXILIARY}/"))]:
                others[folder.parent / root / folder.name] = manifest[root]
            files |= {root / name: (size, digest) for root in others for name, (size, digest) in others[root].items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise Damaged(f"{folder / STATE / MANIFEST} is not a list of files") from None
    for path, (saved_size, saved_digest) in files.items():
        size, digest = describe_file(path)
        if not whole_run and path.parent.name.startswith("mp_rank_"):
            continue  # people edit such weights with `torch.save` to start from, and its checksums cover the whole file
        if size != saved_size:
            raise Damaged(f"{path} has {size} bytes, and was saved with {saved_size}")
        if digest != saved_digest:
            raise Damaged(f"{path} differs from what was saved")


def _check_megatrons_files(folder: Path, is_ours: bool) -> None:
    """Without a manifest, each file must at least be there and parse. Older Megatrons wrote fewer of them."""
    parsers: dict[str, Callable[[io.BytesIO], object]] = {
        RUN_CONFIG: lambda file: _parse_run_config(file, is_ours),
        TRAIN_STATE: lambda file: None,
    }
    if not (legacy := list(folder.glob("mp_rank_*"))):
        parsers["metadata.json"] = json.load
    for name, parse in parsers.items():
        if is_ours or (folder / name).exists():
            with _parsing(folder / name) as file:
                parse(file)
    for rank in legacy:
        if not any(rank.glob("model*.pt")):
            raise Damaged(f"the weights in {rank} are missing")


def _parse_run_config(file: io.BytesIO, is_ours: bool) -> None:
    """A YAML file that is cut short still parses. Megatron sorts the sections, so that this one is the last."""
    if "validation" not in (yaml.load(file, YAML_LOADER) or ()) and is_ours:
        raise ValueError("it is cut short")


def _archives(folder: Path) -> list[_Archive]:
    """The folder's archives, in the order in which they lie on disk."""
    archives = []
    for path in sorted([*folder.glob("*.pt"), *folder.glob("mp_rank_*/*.pt")]):
        with reading(path):
            archives.append(_Archive(path, 0, path.stat().st_size))
    if not any(folder.glob("mp_rank_*")):
        with _parsing(folder / _INDEX) as file:
            items = [vars(item) for item in _IndexReader(file).load().storage_data.values()]
            plain = (item for item in items if not item.get("transform_descriptors"))  # such as compression
            places = sorted((item["relative_path"], item["offset"], item["length"]) for item in plain)
        paths = {name: folder / name for name in {name for name, _, _ in places}}
        archives += [_Archive(paths[name], offset, length) for name, offset, length in places]
    return archives


def _split(archives: list[_Archive], parts: int) -> list[list[_Archive]]:
    """Cut the list into runs of about equal bytes, so that each reader goes straight through its files."""
    shares: list[list[_Archive]] = [[] for _ in range(parts)]
    total, before = sum(archive.length for archive in archives) + 1, 0
    for archive in archives:
        shares[(before + archive.length // 2) * parts // total].append(archive)
        before += archive.length
    return shares


def _check_archives(archives: list[_Archive]) -> None:
    for path, own in itertools.groupby(archives, lambda archive: archive.path):
        with reading(path), path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            for archive in own:
                if (end := archive.offset + archive.length) > size:
                    raise Damaged(f"{path} is cut short, at {size} bytes")
                if not _is_sound(_Window(file.fileno(), archive)):
                    raise Damaged(f"{path} fails its checksum in bytes {archive.offset} to {end}")


def _is_sound(window: "_Window") -> bool:
    if window.read(len(_PLAIN_PICKLE)) == _PLAIN_PICKLE:
        return True
    try:
        with zipfile.ZipFile(window) as archive:
            for member in archive.infolist():
                with archive.open(member) as content:
                    while member.CRC and content.read(_CHUNK_BYTES):  # torch can be told to write none
                        pass
            is_sound = bool(archive.infolist())
    except MemoryError:
        raise
    except Exception:  # a damaged header can raise nearly anything
        is_sound = False
    if window.error is not None:
        raise window.error
    return is_sound


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, descriptor: int, archive: _Archive) -> None:
        self._descriptor, self._archive, self._position = descriptor, archive, 0
        self.error: OSError | None = None
        """The system's own error, which `zipfile` would report as a bad archive."""

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._archive.length}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        if (left := self._archive.length - self._position) <= 0:
            return b""
        try:
            data = os.pread(
                self._descriptor, left if size < 0 else min(size, left), self._archive.offset + self._position
            )
        except OSError as error:
            self.error = error
            raise
        self._position += len(data)
        return data


@contextlib.contextmanager
def _parsing(path: Path) -> Iterator[io.BytesIO]:
    with reading(path):
        content = path.read_bytes()
    try:
        yield io.BytesIO(content)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each parser has its own
        raise Damaged(f"cannot read {path} ({error!s:.100})") from None


class _Anything:
    """Takes the place of every class and function that the index names."""

    def _ignore(self, *args: object, **kwargs: object) -> None:
        pass

    __init__ = __setitem__ = extend = _ignore

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)

    def __call__(self, *args: object) -> "_Anything":
        return _Anything()


class _IndexReader(pickle.Unpickler):
    """Reads torch's `.metadata` without importing or running anything that it names."""

    def find_class(self, module: str, name: str) -> type:
        return _Anything
