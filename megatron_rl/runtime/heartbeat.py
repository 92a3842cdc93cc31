"""What the outside knows of this process, and asks of it: that it is alive, how far it has saved, and to stop."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Literal

from megatron_rl.storage.files import write_atomically

_ECHO_SECONDS = 0.1


class Heartbeat:
    def __init__(self) -> None:
        self.beats = 0
        self.timeout: float | None = None
        """Seconds without a beat on any rank after which the run has hung."""
        self.on_new_timeout: Callable[[], None] = lambda: None
        self.stopping = False
        self.checkpoint: int | None = None
        self.status_file: Path | None = None

    def expect_beats(self, timeout: float) -> None:
        self.timeout = timeout
        self.on_new_timeout()

    def beat(self) -> None:
        self.beats += 1

    def beating[T](self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self.beat()
            yield item

    def stop_on(self, number: signal.Signals, on_ctrl_c: Callable[[], None]) -> None:
        """Save and stop on this signal, on Ctrl-C and on a hang-up. A second Ctrl-C ends the process at once.

        Megatron's handler, which stays, acts at the end of a step. That may be an hour of generation away.
        """
        megatrons = signal.getsignal(number)

        def handler(received: int, frame: FrameType | None) -> None:
            self.stopping = True
            if callable(megatrons):
                megatrons(number, frame)
            if received == signal.SIGINT:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                time.sleep(_ECHO_SECONDS)  # a launcher may pass on the signal that the terminal has sent already
                signal.signal(signal.SIGINT, signal.SIG_DFL)  # which needs no Python to run
                on_ctrl_c()

        signal.signal(number, handler)
        for other in (signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(other) != signal.SIG_IGN:  # as under nohup, or after a script's `&`
                signal.signal(other, handler)

    def report(self, state: Literal["running", "stopped", "finished", "refused", "failed"]) -> None:
        """For a batch script, to which torchrun and srun give no reliable exit status."""
        if self.status_file is not None:
            with contextlib.suppress(OSError):
                write_atomically(self.status_file, [f"{state} {'-' if self.checkpoint is None else self.checkpoint}\n"])


HEARTBEAT = Heartbeat()
"""One for the process, as its signals are."""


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
