"""The list of a checkpoint's files, with the size and a digest of each."""

import hashlib
import os
from pathlib import Path

from megatron_rl.storage.files import reading

MANIFEST = "manifest.json"
_SELF_CHECKING = (".distcp", ".pt")
_SAMPLES, _SAMPLE_BYTES = 4, 2**14


def describe_file(path: Path) -> tuple[int, str]:
    """Tensors carry their own checksums, so of their files a few samples are enough to tell another step's."""
    with reading(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if path.suffix in _SELF_CHECKING and size > _SAMPLES * _SAMPLE_BYTES:
            digest = hashlib.sha256()
            for sample in range(_SAMPLES):
                file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
        else:
            digest = hashlib.file_digest(file, "sha256")
    return size, digest.hexdigest()[:16]


def describe_folder(folder: Path) -> dict[str, tuple[int, str]]:
    """Each file by its path in the folder. Hidden ones but torch's index are a file system's, such as `.nfs0001`."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    kept = (path for path in files if path.name == ".metadata" or not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): describe_file(path) for path in kept}
