"""Telling a hang from a long wait, and passing one rank's stop signal on to the rest."""

import faulthandler
import time
from typing import TYPE_CHECKING, TextIO

from megatron_rl.runtime.heartbeat import HEARTBEAT

if TYPE_CHECKING:
    from torch.distributed import Store

_SHARE_OF_THE_TIMEOUT = 0.9  # NCCL's own timeout ends a process without a word from Python
_LONGEST_TICK_SECONDS = 2.0  # a longer one means that the job was suspended
_TIMER_DELAY_SECONDS = 5.0  # so that another rank names the hang before it sees a broken connection


class Watchdog:
    """The run has hung when no rank has moved for the timeout, or when one's watching thread has not run for so long.

    While any replica generates, the rest may wait.
    """

    def __init__(self, store: "Store", log: TextIO, rank: int, world_size: int) -> None:
        self._store, self._log, self._is_alone = store, log, world_size == 1
        self._own_ticks, self._next_ticks = f"ticks/{rank}", f"ticks/{(rank + 1) % world_size}"
        self._own_beats, self._last_tick = 0, time.monotonic()
        self._counts, self._idle = [0, 0], [0.0, 0.0]  # of all ranks' beats, and of the next rank's ticks
        HEARTBEAT.on_new_timeout = self._wind_the_timer

    def has_hung(self) -> bool:
        """Call this often, from a thread."""
        if HEARTBEAT.stopping:
            self._store.set("stop", "")
        elif self._store.check(["stop"]):
            HEARTBEAT.stopping = True
        moved, self._own_beats = self._own_beats != HEARTBEAT.beats, HEARTBEAT.beats
        self._store.add(self._own_ticks, 1)
        before, self._counts = (
            self._counts,
            [self._store.add("beats", int(moved)), self._store.add(self._next_ticks, 0)],
        )
        tick, self._last_tick = min(time.monotonic() - self._last_tick, _LONGEST_TICK_SECONDS), time.monotonic()
        if HEARTBEAT.timeout is None:
            return False
        self._idle = [
            idle + tick if now == then else 0.0
            for idle, now, then in zip(self._idle, self._counts, before, strict=True)
        ]
        self._wind_the_timer()
        return max(self._idle) > HEARTBEAT.timeout * _SHARE_OF_THE_TIMEOUT

    def rest(self) -> None:
        faulthandler.cancel_dump_traceback_later()

    def dump_stacks(self) -> None:
        faulthandler.dump_traceback(self._log)

    def _wind_the_timer(self) -> None:
        """No Python thread runs while native code hangs on to the interpreter, but this timer does.

        It also runs out during a Ctrl-Z, so it ends a process only where other ranks would be waiting.
        """
        seconds = (HEARTBEAT.timeout or 0) * _SHARE_OF_THE_TIMEOUT + _TIMER_DELAY_SECONDS
        faulthandler.dump_traceback_later(seconds, exit=not self._is_alone, file=self._log)
