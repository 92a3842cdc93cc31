"""What a first start learns of a dataset, kept for the later ones. It is named for its content, and safe to delete."""

import functools
import hashlib
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from megatron_rl.digests import digest
from megatron_rl.storage.files import appearing_whole

_QUICK_TO_READ_BYTES = 2**24
_SETTLED_SECONDS = 2  # a file system's clock may not tell two edits within this time apart


def cached(key: object, suffix: str, write: Callable[[Path], object]) -> Path:
    """The file for this key. One rank has `write` make it, and it appears only once it is whole."""
    import datasets  # slow, and `megatron-rl score` has no use for it

    target = Path(datasets.config.HF_DATASETS_CACHE) / "megatron_rl" / f"{digest([key, _code()])}{suffix}"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                with appearing_whole(target, has_other_writers=True) as partial:  # locks need not hold between nodes
                    write(partial)
    return target


def stamp(path: Path) -> list[str | int]:
    """What changes with any edit of the file, also one that restores the time of the last modification."""
    status = path.stat()
    return [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def file_digest(path: Path) -> str:
    """A digest of every byte. A large file is read again only after it has been touched."""

    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]

    status = path.stat()
    if status.st_size < _QUICK_TO_READ_BYTES or time.time() - status.st_ctime < _SETTLED_SECONDS:
        return read()
    return cached(stamp(path), ".digest", lambda target: target.write_text(read())).read_text()


@functools.cache
def _code() -> str:
    """Another release may read or check the same file differently."""
    package = Path(__file__).parent.parent
    return digest(
        [path.read_bytes() for part in ("envs/*", "rewards/*", "jsonl") for path in sorted(package.glob(f"{part}.py"))]
    )
