"""A run and its terminal: Ctrl-C before there is anything to save, and printing once nobody reads."""

import contextlib
import errno
import io
import signal
import sys
from collections.abc import Iterator
from typing import Any, TextIO


@contextlib.contextmanager
def quiet_ctrl_c() -> Iterator[None]:
    """It ends the process as SIGTERM does. Raised inside an import or a collective, it would become another error."""
    is_pythons = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_pythons:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if is_pythons and signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
            signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def outliving_the_reader() -> Iterator[None]:
    """A hang-up takes the terminal, and Ctrl-C the `tee` after a pipe, just when the run has a checkpoint to write."""
    with contextlib.ExitStack() as redirects:
        if sys.stdout is sys.__stdout__:
            redirects.enter_context(contextlib.redirect_stdout(_forgiving(sys.stdout)))
        if sys.stderr is sys.__stderr__:
            redirects.enter_context(contextlib.redirect_stderr(_forgiving(sys.stderr)))
        yield


def _forgiving(stream: Any) -> TextIO:
    stream.flush()
    file = io.BufferedWriter(_ForgivingFile(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)


class _ForgivingFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            return len(data)
