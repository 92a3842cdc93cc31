"""Starting runs that may hang. Each process has a group of its own, and says where it was before it is killed."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from megatron_rl.runtime.launch import FirstRank, Launch

RUN_SECONDS = 1200
_SECONDS_AFTER_A_FAILURE = 30
_SECONDS_TO_DUMP_STACKS = 3
_SECONDS_TO_DIE = 10
# With the first, a run would meet in torchrun's store among the last run's keys. The second is the batch script's.
_NOT_INHERITED = ("TORCHELASTIC_USE_AGENT_STORE", "MEGATRON_RL_STATUS_FILE")


class RunFailed(Exception):
    pass


class Processes:
    """Starts one run on every rank. Rank 0 leads, and the others start what it tells them to."""

    def __init__(self, run_seconds: float = RUN_SECONDS) -> None:
        self._run_seconds = run_seconds
        launch = Launch.from_environment()
        self.rank, self.ranks, self._store = launch.rank, launch.world_size, launch.connect()
        self._from_the_leader = FirstRank(self._store, self.rank)

    def launch(self, words: list[str], logs: Path) -> int:
        """A `Launcher`. The status is that of the first rank to fail."""
        with socket.socket() as probe:  # for a port of the run's own
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        return self._run(*self._from_the_leader(lambda: (words, logs, port)))

    def follow(self) -> int:
        """Returns the status with which rank 0 ends."""
        while not isinstance(order := self._from_the_leader(lambda: 0), int):
            self._run(*order)
        self._store.add("left", 1)
        return order

    def dismiss(self, status: int) -> None:
        self._from_the_leader(lambda: status)
        deadline = time.monotonic() + _SECONDS_AFTER_A_FAILURE
        while self._store.add("left", 0) < self.ranks - 1 and time.monotonic() < deadline:  # this rank hosts the store
            time.sleep(0.05)

    def _run(self, words: list[str], logs: Path, port: int) -> int:
        env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        env |= {"MASTER_PORT": str(port), "HF_HUB_OFFLINE": "1"}
        failure, ended, deadline = f"{logs}/failure", f"{logs}/ended", time.monotonic() + self._run_seconds
        log = logs / f"{self.rank}.txt"
        with running([sys.executable, "-m", "megatron_rl", *words], log, env) as process:
            while process.poll() is None and time.monotonic() < deadline:
                if self._store.check([failure]):  # the rest may be waiting for a rank that has gone
                    deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_FAILURE)
                time.sleep(0.1)
            status = process.returncode
        if status is None:
            status = killed(log, "the run took too long or another rank had failed")
        if status:
            self._store.compare_set(failure, "", str(status))
        self._store.add(ended, 1)
        while self._store.add(ended, 0) < self.ranks:
            time.sleep(0.1)
        return int(self._store.get(failure)) if self._store.check([failure]) else 0


@contextlib.contextmanager
def running(
    command: Sequence[str | Path], log: Path, env: Mapping[str, str], cwd: Path | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Adds the command's output to `log`. Nothing of its process group outlives the block."""
    with log.open("ab") as file:
        process = subprocess.Popen(
            command, cwd=cwd, env=dumping(env), stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0
        )
    try:
        yield process
    finally:
        end(process, lambda: [process.pid])


def dumping(env: Mapping[str, str]) -> dict[str, str]:
    """The environment for a process that `end` may have to stop.

    Python then answers SIGABRT with every thread's stack, even while native code holds the interpreter.
    """
    # SIGABRT would also write a core file, as large as the model.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    return {**env, "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}


def end(process: subprocess.Popen[bytes], groups: Callable[[], Iterable[int]]) -> None:
    """Kills the process groups, which include that of `process`. If it is still running, they dump stacks first."""
    if process.poll() is None:
        _signal(groups(), signal.SIGABRT)
        deadline = time.monotonic() + _SECONDS_TO_DUMP_STACKS
        while time.monotonic() < deadline and (process.poll() is None or _signal(groups(), 0)):
            time.sleep(0.05)
    _signal(groups(), signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver ignores even that
        process.wait(_SECONDS_TO_DIE)


def killed(log: Path, reason: str) -> int:
    """Notes below the stacks why the process was killed, and returns a status for it."""
    with log.open("a") as file:
        print(f"\nerror: killed, as {reason}; its stacks are in its log", file=file)
    return -signal.SIGKILL


def last_error(output: str) -> str | None:
    lines = [line for line in output.splitlines() if line.startswith("error:") or "Error: " in line]
    return lines[-1] if lines else None


def interrupt_on_signals() -> None:
    """A signal to this process's group misses the groups that it started, so it must live to end them."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def _signal(groups: Iterable[int], number: int) -> bool:
    """Whether any of the groups still exists."""
    exists = False
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
            exists = True
    return exists
