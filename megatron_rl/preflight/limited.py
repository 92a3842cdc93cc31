"""Processes that may hang: each has a process group of its own, and says where it was before it is killed."""

import contextlib
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

_SECONDS_TO_DUMP_STACKS = 3
_SECONDS_TO_DIE = 10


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
