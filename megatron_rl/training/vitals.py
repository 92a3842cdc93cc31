"""What the outside knows of this process, and asks of it: that it is alive, how far it has saved, and to stop."""

import contextlib
import signal
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from megatron_rl.storage.files import write_atomically


class Vitals:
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

    def stop_on(self, number: signal.Signals) -> None:
        """Megatron's handler, which stays, acts at the end of a step. That may be an hour of generation away."""
        megatrons = signal.getsignal(number)

        def handler(*args: Any) -> None:
            self.stopping = True
            if callable(megatrons):
                megatrons(*args)

        signal.signal(number, handler)

    def report(self, state: Literal["running", "stopped", "finished", "refused", "failed"]) -> None:
        """For a batch script, to which torchrun and srun give no reliable exit status."""
        if self.status_file is not None:
            with contextlib.suppress(OSError):
                write_atomically(self.status_file, [f"{state} {'-' if self.checkpoint is None else self.checkpoint}\n"])


VITALS = Vitals()
"""One for the process, as its signals are."""
