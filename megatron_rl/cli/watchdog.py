"""Telling a hang from a long wait, and passing one rank's stop signal on to the rest."""

import faulthandler
import time
from typing import Any, TextIO

from megatron_rl.training.vitals import VITALS

_SHARE_OF_THE_TIMEOUT = 0.9  # NCCL's own timeout ends a process without a word from Python
_LONGEST_TICK_SECONDS = 2.0  # a longer one means that the job was suspended


class Watchdog:
    """The run has hung when no rank has moved for the timeout. While any replica generates, the rest may wait."""

    def __init__(self, store: Any, log: TextIO, is_alone: bool) -> None:
        self._store, self._log, self._is_alone = store, log, is_alone
        self._own_beats = self._all_beats = 0
        self._idle, self._last_tick = 0.0, time.monotonic()
        VITALS.on_new_timeout = self._wind_the_timer

    def has_hung(self) -> bool:
        """Call this often, from a thread."""
        if VITALS.stopping:
            self._store.set("stop", "")
        elif self._store.check(["stop"]):
            VITALS.stopping = True
        moved, self._own_beats = self._own_beats != VITALS.beats, VITALS.beats
        before, self._all_beats = self._all_beats, self._store.add("beats", int(moved))
        tick, self._last_tick = time.monotonic() - self._last_tick, time.monotonic()
        self._idle = 0.0 if self._all_beats != before else self._idle + min(tick, _LONGEST_TICK_SECONDS)
        if VITALS.timeout is None:
            self._idle = 0.0
            return False
        self._wind_the_timer()
        return self._idle > VITALS.timeout * _SHARE_OF_THE_TIMEOUT

    def rest(self) -> None:
        faulthandler.cancel_dump_traceback_later()

    def dump_stacks(self) -> None:
        faulthandler.dump_traceback(self._log)

    def _wind_the_timer(self) -> None:
        """No Python thread runs while native code hangs on to the interpreter, but this timer does.

        It also runs out during a Ctrl-Z, so it ends a process only where other ranks would be waiting.
        """
        faulthandler.dump_traceback_later(VITALS.timeout or 0, exit=not self._is_alone, file=self._log)
