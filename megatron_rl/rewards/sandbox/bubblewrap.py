"""A sandbox on this machine: bubblewrap's namespaces, resource limits, and a deadline."""

import contextlib
import functools
import os
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from megatron_rl.errors import Outage, UserError
from megatron_rl.rewards.sandbox.base import Limits, Outcome, encoded, require_within

_NOBODY = 65534
_SECONDS_TO_START, _SECONDS_TO_DIE = 60, 10
_PROGRAM = "/program/main.py"
# Not all of /usr or of a Python's prefix: users keep their own files there too, as in /usr/src/app.
_SYSTEM = ("/etc/ld.so.cache", "/etc/alternatives", "/usr/share/zoneinfo")
_PREFIXES, _IN_A_PREFIX = ("/", "/usr", "/usr/local"), ("bin", "lib", "lib64", "pyvenv.cfg")
_VARIABLES = {
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONINTMAXSTRDIGITS": "0",
    # Threads count as processes, and each reserves address space.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
_FORKS_TRIED = 4
_PROBE = f"""
import os, signal
forks = 0
try:
    while forks < {_FORKS_TRIED}:
        if os.fork() == 0:
            signal.pause()
        forks += 1
except OSError:
    pass
print(forks)
"""


@dataclass(frozen=True)
class Bubblewrap:
    processes: int = 16
    """Threads count too."""
    temp_mb: int = 64

    def __post_init__(self) -> None:
        require_within("processes", self.processes, 2, 4096)
        require_within("temp_mb", self.temp_mb, 1, 2**16)

    def __str__(self) -> str:
        return "bubblewrap"

    def check(self, limits: Limits) -> None:
        if lack := self.lack(limits):
            raise UserError(f"there is no sandbox for the model's code: {lack}, or set sandbox_url (docs/sandbox.md)")

    def lack(self, limits: Limits) -> str | None:
        """Why it does not work here, and what to do."""
        if shutil.which("bwrap") is None:
            return "bwrap is not installed; run: apt-get install bubblewrap"
        try:
            outcome = Bubblewrap(2, self.temp_mb).run(_PROBE, "", Limits(_SECONDS_TO_START, limits.memory_mb))
        except Outage as error:
            return f"{error}; it needs version 0.8 or later, and the right to make namespaces"
        if outcome.status != 0:
            return f"Python fails inside bubblewrap ({_last_line(outcome.stderr)}); let every user read its files"
        if not 0 < int(outcome.stdout) < _FORKS_TRIED:
            return "this kernel cannot limit the processes of one sandbox; use Linux 5.14 or later"
        return None

    def run(self, program: str, stdin: str, limits: Limits) -> Outcome:
        try:
            with contextlib.ExitStack() as stack:
                # Standard input is a file, since some programs read as many bytes as its size says.
                source, given = (stack.enter_context(_file_with(text)) for text in (program, stdin))
                started, theirs = os.pipe()
                stack.callback(os.close, started)
                try:
                    process = subprocess.Popen(
                        self._command(source.fileno(), theirs, limits),
                        stdin=given,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.PIPE,
                        pass_fds=[source.fileno(), theirs],
                        env={},
                        start_new_session=True,
                    )
                finally:
                    os.close(theirs)
                stack.enter_context(process)
                stack.callback(_kill, process)
                return _watch(process, started, limits)
        except OSError as error:
            raise Outage(f"bubblewrap could not be run ({error})") from error

    def _command(self, source: int, started: int, limits: Limits) -> list[str]:
        if (bwrap := shutil.which("bwrap")) is None:
            raise Outage("bwrap is not installed")
        temp_bytes = self.temp_mb * 2**20
        if _is_root():  # no limit on processes binds root, so the launcher becomes another user
            user, processes = _NOBODY, self.processes
            identity = ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        else:  # bubblewrap's own first process counts too
            user, processes = 0, self.processes + 1
            identity = ["--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
        variables = _VARIABLES | {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        words = [
            *(bwrap, "--die-with-parent", *identity),
            *("--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
            *("--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"),
            *("--perms", "1777", "--size", 2**20, "--tmpfs", "/dev/shm"),  # for multiprocessing's locks
            *("--perms", "1777", "--size", temp_bytes, "--tmpfs", "/tmp"),
            *_read_only_mounts(),
            *("--dir", Path(_PROGRAM).parent, "--perms", "0444", "--file", source, _PROGRAM),
            *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"),
            *(word for pair in variables.items() for word in ("--setenv", *pair)),
            *("--", sys.executable, "-I", "-S", "-c", _launcher()),
            *(started, user, processes, limits.memory_mb * 2**20, temp_bytes),
            *(sys.executable, "-s", _PROGRAM),
        ]
        return list(map(str, words))


def _watch(process: subprocess.Popen[bytes], started: int, limits: Limits) -> Outcome:
    """Read until the streams close. Bubblewrap holds them too, so that is when the sandbox is gone."""
    assert process.stdout is not None and process.stderr is not None
    streams = {stream.fileno(): bytearray() for stream in (process.stdout, process.stderr)}
    start, deadline = None, time.monotonic() + _SECONDS_TO_START
    exceeded: Literal["time", "output"] | None = None
    with selectors.PollSelector() as selector:
        for descriptor in (started, *streams):
            selector.register(descriptor, selectors.EVENT_READ)
        while selector.get_map() and not (exceeded and time.monotonic() > deadline):
            for key, _ in selector.select(deadline - time.monotonic()):
                if not (data := os.read(key.fd, 2**16)):
                    selector.unregister(key.fd)
                elif key.fd == started:
                    start = start or time.monotonic()
                    deadline = start + limits.seconds
                elif len(streams[key.fd]) <= limits.output_bytes:
                    streams[key.fd] += data
            is_too_long = max(map(len, streams.values())) > limits.output_bytes
            if not exceeded and (is_too_long or (selector.get_map() and time.monotonic() > deadline)):
                exceeded, deadline = "output" if is_too_long else "time", time.monotonic() + _SECONDS_TO_DIE
                _kill(process)
    status = process.wait()
    stdout, stderr = (data[: limits.output_bytes].decode(errors="replace") for data in streams.values())
    if start is None:
        raise Outage(f"bubblewrap did not start ({_last_line(stderr)})")
    # The program cannot signal bubblewrap, which reports the program's own signals as 128 and up.
    if status < 0 and not exceeded:
        raise Outage(f"bubblewrap was ended from outside, by signal {-status}")
    return Outcome(None if exceeded else status, stdout, stderr, time.monotonic() - start, exceeded)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """The group holds the sandbox's first process, and the kernel ends all others with that one."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def _file_with(text: str) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write(encoded(text))
        file.seek(0)
        os.fchmod(file.fileno(), 0o444)
        yield file


def _is_root() -> bool:
    """A rootless container's root has no other user to become, and the limits bind it as they bind its owner."""
    if os.geteuid() != 0:
        return False
    ranges = (map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines())
    return any(first <= _NOBODY < first + count for first, _, count in ranges)


@functools.cache
def _read_only_mounts() -> list[str]:
    """The system's programs and libraries, and this Python with its packages."""
    links = [Path(sys.executable)]
    while links[-1].is_symlink():
        links.append(Path(os.path.normpath(links[-1].parent / links[-1].readlink())))
    prefixes = {*_PREFIXES, sys.prefix, sys.base_prefix, *(str(link.parent.parent) for link in links[1:])}
    paths = {*map(Path, _SYSTEM), *(Path(prefix, name) for prefix in prefixes for name in _IN_A_PREFIX)}
    words = []
    for path in sorted(path for path in paths if path.exists() and paths.isdisjoint(path.parents)):
        words += ["--dir", str(path.parent), "--ro-bind", str(path), str(path)]
    return words


@functools.cache
def _launcher() -> str:
    return Path(__file__).with_name("launcher.py").read_text()


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200] or "it gave no reason"
