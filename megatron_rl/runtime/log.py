"""Where a run prints: Megatron's output goes to a log file, and the rest to a terminal that may go away."""

import contextlib
import errno
import io
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Buffer, Iterator
from pathlib import Path
from typing import Self, TextIO

from megatron_rl.errors import UserError


def log_no_requests() -> None:
    """Each would be logged with its reply's status line, in which a server can echo a key."""
    for library in ("httpx", "httpcore"):
        logging.getLogger(library).setLevel(logging.WARNING)


class Log:
    """Output waits in a nameless file until the run has a folder, so a refused run leaves nothing behind.

    Only Python's streams are redirected: a crash in native code still reaches the console.
    """

    def __init__(self, verbose: bool) -> None:
        self.out, self.err = sys.stdout, sys.stderr
        self.path: Path | None = None
        self._verbose = verbose
        self._redirects = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if isinstance(self.out, io.TextIOWrapper):
            self.out.reconfigure(errors="backslashreplace")  # batch jobs often run in an ASCII locale
        if not self._verbose:
            # Never closed: logging handlers made by imports keep it, and may write as Python exits.
            self._file = tempfile.TemporaryFile("a+", buffering=1, encoding="utf-8", errors="replace")
            self._redirects.enter_context(contextlib.redirect_stdout(self._file))
            self._redirects.enter_context(contextlib.redirect_stderr(self._file))
        logging.basicConfig(stream=sys.stderr, level=logging.INFO, force=True)
        log_no_requests()
        return self

    def __exit__(self, *exception: object) -> None:
        self._redirects.close()

    def move_to(self, path: Path) -> None:
        if self._verbose:
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as target:
                self._file.seek(0)
                shutil.copyfileobj(self._file, target)
                target.flush()
                os.dup2(target.fileno(), self._file.fileno())
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}; choose another --rl-output-dir") from None
        self.path = path


@contextlib.contextmanager
def outliving_the_reader() -> Iterator[None]:
    """A hang-up takes the terminal, and Ctrl-C the `tee` after a pipe, just when the run has a checkpoint to write."""
    with contextlib.ExitStack() as redirects:
        if sys.__stdout__ and sys.stdout is sys.__stdout__:
            redirects.enter_context(contextlib.redirect_stdout(_forgiving(sys.stdout)))
        if sys.__stderr__ and sys.stderr is sys.__stderr__:
            redirects.enter_context(contextlib.redirect_stderr(_forgiving(sys.stderr)))
        yield


def _forgiving(stream: TextIO) -> TextIO:
    stream.flush()
    file = io.BufferedWriter(_ForgivingFile(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)


class _ForgivingFile(io.FileIO):
    def write(self, data: Buffer) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            return memoryview(data).nbytes
