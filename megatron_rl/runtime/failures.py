"""Ending a run that fails or hangs: every rank stops, with the error and status of the first one that failed."""

import contextlib
import errno
import faulthandler
import json
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from megatron_rl.errors import Outage, RankLost, UserError
from megatron_rl.runtime.console import one_line
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.out_of_memory import lack_of_memory

if TYPE_CHECKING:
    from torch.distributed import Store

_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 10
_HUNG = (
    "error: the run has hung: a rank has not moved for most of the {:g} s timeout; each one's stacks end its file in "
    "logs/; if it was only slow, raise --distributed-timeout-minutes or -seconds-after-init"
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SHARE_OF_THE_TIMEOUT = 0.9  # NCCL's own timeout ends a process without a word from Python
_LONGEST_TICK_SECONDS = 2.0  # a longer one means that the job was suspended
_TIMER_DELAY_SECONDS = 5.0  # so that another rank names the hang before it sees a broken connection


class Failures:
    def __init__(self, err: TextIO, with_sources: Callable[[str], str] = str) -> None:
        """`with_sources` adds to a mistake which config file sets the flags that it names."""
        self._err, self._with_sources = err, with_sources
        self._store: Any = None
        self._world_size = 1
        self._finished = threading.Event()
        self._announcing = threading.Lock()

    def watch(self, store: "Store", rank: int, world_size: int) -> None:
        """A rank that waits in a collective cannot look for errors or hangs, so a thread looks for it."""
        # Its own connection, since the main thread may be blocked on the first.
        self._store, self._rank, self._world_size = store.clone() if world_size > 1 else store, rank, world_size
        self._watchdog = Watchdog(self._store, sys.stderr, rank, world_size)
        self._thread = threading.Thread(target=self._poll, name="failure-watch", daemon=True)
        self._thread.start()

    def stop_watching(self) -> None:
        self._finished.set()
        if self._store is not None:
            self._thread.join()
            self._watchdog.rest()

    def report(self, error: BaseException, log: Path | None) -> int:
        """Print the run's first error, and return the exit status. Later errors are only its echoes."""
        cause = _users_mistake(error)
        status = 2 if cause else 1
        if isinstance(error, Outage):
            cause = f"{error}; once it serves again, the same command continues from its last checkpoint"
        elif lost := None if cause else _lost_rank(error):
            cause = f"{lost}; the same command continues from its last checkpoint"
        text = one_line(self._with_sources(cause)) if cause else "".join(traceback.format_exception(error)).rstrip()
        if not cause and log is not None:
            text += f"\nMegatron's output is in {log}"
        if self._world_size == 1:
            HEARTBEAT.report("refused" if status == 2 else "failed")
            print(f"error: {text}" if cause else text, file=self._err, flush=True)
            return status
        self._fail(status, f"error: rank {self._rank}: {text}")
        return status

    def _fail(self, status: int, text: str) -> None:
        failure = json.dumps([status, text])
        with contextlib.suppress(RuntimeError):  # the store goes with the rank that hosts it
            failure = self._store.compare_set("failure", "", failure)
        self._end_process(*json.loads(failure))

    def _poll(self) -> None:
        while not self._finished.wait(_POLL_SECONDS):
            try:
                if self._store.check(["failure"]):
                    self._end_process(*json.loads(self._store.get("failure")))
                if self._watchdog.has_hung():
                    self._fail(1, _HUNG.format(HEARTBEAT.timeout))
            except RuntimeError:
                self._end_process(1, "error: rank 0 or its launcher has gone, without a message; see its log")

    def _end_process(self, status: int, text: str) -> None:
        with self._announcing:
            HEARTBEAT.report("refused" if status == 2 else "failed")
            with contextlib.suppress(OSError):
                if status == 1:  # the rank that is to blame may not be the one that noticed
                    self._watchdog.dump_stacks()
                self._err.write(text + "\n")
                self._err.flush()
            # A launcher kills the rest once one rank exits, so wait until they have all had their say.
            deadline = time.monotonic() + _PATIENCE_SECONDS
            with contextlib.suppress(RuntimeError):
                self._store.add("failure/heard", 1)
                while self._store.add("failure/heard", 0) < self._world_size and time.monotonic() < deadline:
                    time.sleep(0.1)
                if self._rank == 0:  # it may host the store, which the others are still reading
                    time.sleep(_POLL_SECONDS)
            os._exit(status)  # a normal exit would wait for collectives that will never finish


def _users_mistake(error: BaseException) -> str | None:
    """The line to print for our own errors, and for those of Megatron's that only loading a checkpoint finds."""
    if isinstance(error, UserError):
        return str(error)
    if cause := _lack_of_room(error):
        return f"cannot write ({cause}); make room, and the same command continues from its last checkpoint"
    if cause := lack_of_memory(error):
        return cause
    if isinstance(error, AssertionError) and str(error).startswith("OptimizerParamScheduler"):
        return (
            f"the checkpoint has another learning-rate schedule ({error}); pass "
            "--override-opt-param-scheduler to continue with the new one, or choose a new --rl-output-dir"
        )
    if found := re.search(r"Global shape mismatch for loaded \(.*|[\w.]+ from model not in state dict", str(error)):
        return (
            f"the checkpoint does not fit the model ({found[0]}); give the architecture flags it was saved with, "
            "or if it holds LoRA adapters, use the result of megatron-rl export --merge"
        )
    return None


def _lost_rank(error: BaseException) -> str | None:
    if isinstance(error, RankLost):
        return str(error)
    if isinstance(error, RuntimeError) and re.search(
        "gloo.*(Connection (closed|reset) by peer|Broken pipe)", str(error)
    ):
        return "another rank has gone, without a message"
    return None


def _lack_of_room(error: BaseException | None) -> str | None:
    """torch and safetensors wrap the system's error, or keep only its text."""
    if error is None:
        return None
    if found := [text for text in map(os.strerror, _NO_ROOM) if text in str(error)]:
        return found[0]
    if re.search("PytorchStreamWriter failed writing|unexpected pos |iostream error", str(error)):
        return "torch could not finish a file; the disk may be full"
    return _lack_of_room(error.__cause__ or error.__context__)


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
