"""Keeping a memory-mapped dataset out of the resident set, which job schedulers count against every rank."""

import ctypes
import mmap
from pathlib import Path
from typing import Any

_MAPS = Path("/proc/self/maps")
_SMALL_BYTES = 2**24


class MappedFiles:
    """Linux maps megabytes around each row that is read, so a few hundred prompts would take in a whole file."""

    def __init__(self, dataset: Any) -> None:
        self._table = dataset.data  # its mappings last as long as it does
        self._regions: list[tuple[int, int]] = []
        if _MAPS.exists() and sum(Path(file["filename"]).stat().st_size for file in dataset.cache_files) > _SMALL_BYTES:
            ours = [buffer.address for chunk in self._table.column(0).chunks for buffer in chunk.buffers() if buffer]
            for line in _MAPS.read_text(errors="replace").splitlines():
                span, permissions, _, _, inode, *_ = line.split()
                start, stop = (int(address, 16) for address in span.split("-"))
                # Only a read-only mapping of a file: any other would lose its content.
                if "w" not in permissions and inode != "0" and any(start <= address < stop for address in ours):
                    self._regions.append((start, stop - start))
            self._madvise = ctypes.CDLL(None).madvise

    def release(self) -> None:
        """The pages stay in the system's cache, and come back when they are read."""
        for start, size in self._regions:
            self._madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
