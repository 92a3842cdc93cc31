"""Contestants in processes of their own, which take turns so that each has the machine to itself."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks.speed.job import Job

ROOT = Path(__file__).resolve().parents[2]
THREADS = int(os.environ.get("OMP_NUM_THREADS") or psutil.cpu_count(logical=False) or 1)


@dataclass(frozen=True)
class Entry:
    module: str
    job: Job
    python: str = sys.executable
    package: Path = ROOT
    """The folder whose `megatron_rl` and `benchmarks` it imports."""


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    facts: list[dict[str, Any]] = field(default_factory=list)
    """Both are by turn, without the warm-up."""
    peak_gb: float = 0.0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def fact(self, name: str) -> float:
        return statistics.median(facts[name] for facts in self.facts)

    def __str__(self) -> str:
        return f"{self.median:.1f} s ({min(self.seconds):.1f} to {max(self.seconds):.1f})"


@contextlib.contextmanager
def running(
    command: Sequence[Any], log: Path, package: Path = ROOT, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Ends the process and its children afterwards. A failure shows the end of its log."""
    env = os.environ | {
        "OMP_NUM_THREADS": str(THREADS),
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": f"{package}{os.pathsep}{ROOT}",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=env, process_group=0, **options)
    try:
        yield process
    except ChildProcessError as error:
        if error.args != (process.pid,):
            raise
        sys.exit(f"{log.read_text(errors='replace')[-3000:]}\nerror: {' '.join(map(str, command[:3]))} ended early")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class _Contestant:
    def __init__(self, entry: Entry, stack: contextlib.ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "job.json").write_text(json.dumps(dataclasses.asdict(entry.job)))
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._channel = stack.enter_context(ours.makefile("rwb"))
            command = [entry.python, "-m", f"benchmarks.speed.{entry.module}", "job.json", str(theirs.fileno())]
            self._process = stack.enter_context(
                running(command, folder / "log", entry.package, cwd=folder, pass_fds=[theirs.fileno()])
            )
        self._report()

    def turn(self) -> tuple[float, dict[str, Any]]:
        started = time.perf_counter()
        self._channel.write(b"\n")
        self._channel.flush()
        facts = self._report()
        return time.perf_counter() - started, facts

    def peak_gb(self) -> float:
        """The peak resident sets of the process and of its helpers, such as reward workers, added up."""
        process = psutil.Process(self._process.pid)
        return sum(resident_gb("VmHWM", each.pid) for each in (process, *process.children(recursive=True)))

    def _report(self) -> dict[str, Any]:
        if not (line := self._channel.readline()):
            raise ChildProcessError(self._process.pid)
        return json.loads(line)


def resident_gb(name: str, pid: int | str = "self") -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024 / 1e9


def contest(
    entries: dict[str, Entry], runs: int, warm_ups: int = 1, between: Callable[[], None] = lambda: None
) -> dict[str, Result]:
    results = {name: Result() for name in entries}
    with contextlib.ExitStack() as stack:
        contestants = {name: _Contestant(entry, stack) for name, entry in entries.items()}
        for run in range(-warm_ups, runs):
            for name, contestant in contestants.items():
                seconds, facts = contestant.turn()
                print(f"  {name}: {seconds:.1f} s{' (warm-up)' * (run < 0)}", file=sys.stderr)
                if run >= 0:
                    results[name].seconds.append(seconds)
                    results[name].facts.append(facts)
            between()
        for name, contestant in contestants.items():
            results[name].peak_gb = contestant.peak_gb()
    return results


def time_to_score(command: Sequence[Any], folder: Path, key: str, goal: float) -> tuple[float, int | None]:
    """Seconds from starting a command until its metrics.jsonl reaches the goal, and at which step, if at all."""
    started, metrics = time.perf_counter(), folder / "metrics.jsonl"
    with running(command, folder / "log", cwd=folder) as process:
        while True:
            status = process.poll()
            for line in map(json.loads, metrics.read_text().split("\n")[:-1] if metrics.exists() else ()):
                if line.get(key, 0) >= goal:
                    return time.perf_counter() - started, line["iteration"]
            if status:
                raise ChildProcessError(process.pid)
            if status == 0:
                return time.perf_counter() - started, None
            time.sleep(0.1)
