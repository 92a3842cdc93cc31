"""One file that all ranks write, each its own pieces, so that none has to take in the others'."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from megatron_rl.errors import UserError
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.files import partial_path, publish

_EDGE = 64  # bytes at each end of a piece that are read back
_REMEDY = "put --rl-output-dir on a file system that all nodes share, such as Lustre or NFS"


def write_together(path: Path, pieces: dict[int, bytes], ranks: Ranks) -> None:
    """Every rank calls this, with numbers of its own. The file has all pieces in order of number, or is absent."""
    partial = partial_path(path)
    mine = np.array([(number, len(piece)) for number, piece in pieces.items()], np.int64).reshape(-1, 2)
    table = np.concatenate(ranks.gather(mine))
    numbers, sizes = table[table[:, 0].argsort()].T
    assert (np.diff(numbers) > 0).all()
    starts = (sizes.cumsum() - sizes)[numbers.searchsorted(mine[:, 0])]
    placed = list(zip(starts.tolist(), pieces.values(), strict=True))

    def on_each(takes_part: bool, action: Callable[[], None]) -> None:
        """Waits for all ranks. They fail alike, or the removal of the file would hide the first cause."""
        failure = None
        try:
            if takes_part:
                action()
        except (OSError, UserError) as error:
            failure = error
        if failure := next(filter(None, ranks.gather(failure)), None):
            raise failure

    try:
        on_each(ranks.rank == 0, lambda: _create(partial, int(sizes.sum())))
        on_each(bool(placed), lambda: _write(partial, placed))
        on_each(bool(placed), lambda: _check(partial, placed))
        on_each(ranks.rank == 0, lambda: publish(partial, path))
    finally:
        if ranks.rank == 0:
            partial.unlink(missing_ok=True)


def _create(path: Path, size: int) -> None:
    """At its full size: an NFS client would fill a page beyond the end with zeros, over another node's bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)


def _write(path: Path, placed: list[tuple[int, bytes]]) -> None:
    """Write-only, or an NFS client would read whole pages and write them back."""
    try:
        descriptor = os.open(path, os.O_WRONLY)
    except FileNotFoundError:
        raise UserError(f"a rank cannot see what rank 0 wrote in {path.parent}; {_REMEDY}") from None
    with open(descriptor, "wb") as file:
        for start, piece in placed:
            file.seek(start)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())


def _check(path: Path, placed: list[tuple[int, bytes]]) -> None:
    """A file system that stores whole pages or whole files for each writer loses the ends of pieces."""
    with path.open("rb", buffering=0) as file:
        for start, piece in placed:
            for offset in (0, max(0, len(piece) - _EDGE)):
                edge = piece[offset : offset + _EDGE]
                if os.pread(file.fileno(), len(edge), start + offset) != edge:
                    raise UserError(f"in {path.parent}, one rank's write replaced another's; {_REMEDY}")
