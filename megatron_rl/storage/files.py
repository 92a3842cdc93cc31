"""Files that are whole or absent after a crash, and the version of their formats."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from megatron_rl.errors import Outage, UserError
from megatron_rl.jsonl import JsonObject

FORMAT = 2
"""The version of checkpoints, rollout files and the bank. A release must still read every earlier one."""


class Damaged(UserError):
    """A stored file is missing, or is not what was written."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Tell a file that is gone from one that cannot be read just now."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise Damaged(f"{path} is missing") from None
    except PermissionError as error:
        raise UserError(f"cannot read {path} ({error.strerror}); change its permissions") from None
    except OSError as error:
        raise Outage(f"the file system cannot read {path} ({error.strerror})") from None


def check_format(record: Mapping[str, object], name: object) -> None:
    if (version := record.get("format", 1)) not in range(1, FORMAT + 1):
        raise UserError(
            f"{name} has format {version!r:.40}, and this release reads up to {FORMAT}; upgrade megatron_rl"
        )


def partial_path(path: Path) -> Path:
    """Where a file or folder is written, out of its readers' sight."""
    return path.with_name(f".{path.name}.partial")


def publish(partial: Path, path: Path) -> None:
    """Give what was written its name, in one step that a crash cannot split."""
    partial.replace(path)
    sync(path.parent)


@contextlib.contextmanager
def appearing_whole(path: Path, has_other_writers: bool = False) -> Iterator[Path]:
    """Yields the file to write, which then becomes `path`.

    A sole writer always takes the same name, and so replaces what a killed one left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path.with_name(f"{path.name}.{os.urandom(4).hex()}") if has_other_writers else path)
    try:
        yield partial
        sync(partial)
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, pieces: Iterable[str] | bytes, has_other_writers: bool = False) -> None:
    with appearing_whole(path, has_other_writers) as partial, partial.open("wb") as file:
        file.writelines([pieces] if isinstance(pieces, bytes) else (piece.encode() for piece in pieces))


def sync(path: Path) -> None:
    """A file survives the loss of the node only once it is on disk, and a new name only once its folder is."""
    if not path.exists():
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems sync no folders
            raise
    finally:
        os.close(descriptor)


def write_json(path: Path, record: Mapping[str, object]) -> None:
    write_atomically(path, [json.dumps({"format": FORMAT, **record}, indent=1), "\n"])


def read_json(path: Path) -> JsonObject | None:
    try:
        with reading(path):
            content = path.read_bytes()
    except Damaged:
        return None
    try:
        record = dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise Damaged(f"cannot read {path} ({error})") from None
    check_format(record, path)
    record.pop("format", None)
    return record
