"""Running a command's ranks as child processes of a script or a notebook, which shows what they print."""

import codecs
import collections
import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Sequence
from typing import TextIO

from megatron_rl.errors import UserError
from megatron_rl.runtime.launch import listen_on_loopback

_PROGRAM = """\
from megatron_rl.runtime.children import start_rank
start_rank({caller})
from megatron_rl.cli.main import main
main()
"""
_POLL_SECONDS = 0.2
_SECONDS_AFTER_A_FAILURE = 15  # ranks tell one another of an error within that
_SECONDS_FOR_AN_ORPHAN = 120  # to save
_CHUNKS_KEPT = 200
_ERROR = re.compile(r"^error: (?:rank \d+: )?(.*)\n\Z", re.MULTILINE)


def run_ranks(words: Sequence[str], ranks: int, reword: Callable[[str], str]) -> None:
    """Run `megatron-rl WORDS` to its end. An interrupt has it save first; a second one kills it."""
    with contextlib.ExitStack() as cleanup:
        children = []
        for env in environments(ranks):
            children.append(_Child(words, env, reword))
            cleanup.callback(children[-1].kill)
        try:
            first_to_fail = _relay(children)
        except KeyboardInterrupt:
            for child in children:
                child.process.send_signal(signal.SIGINT)
            _relay(children)
            for child in children:
                child.errors.show_held()
            raise
    if first_to_fail is not None:
        raise first_to_fail.failure()


def start_rank(caller: int) -> None:
    """The first thing that a child does."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # also where the caller ignores it
    listen_on_loopback()
    threading.Thread(target=_end_with, args=(caller,), name="caller-watch", daemon=True).start()


def _end_with(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_SECONDS_FOR_AN_ORPHAN)
    os._exit(1)


def environments(ranks: int) -> list[dict[str, str]]:
    """For each of a new launch's ranks on this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [_environment(rank, ranks, port) for rank in range(ranks)]


def stated_error(output: str) -> str | None:
    """What the last `error:` line in a rank's output says."""
    lines = re.findall(r"^error: (?:rank \d+: )?(.*)", output, re.MULTILINE)
    return lines[-1] if lines else None


def _environment(rank: int, ranks: int, port: int) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
    env |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "PYTHONIOENCODING": "utf-8"}
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if ranks > 1:
        env.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    return env


def _relay(children: list["_Child"]) -> "_Child | None":
    """Until all have ended, or have had their time after a failure. Returns the first that failed."""
    failed, deadline = None, float("inf")
    while True:
        statuses = [child.process.poll() for child in children]
        is_over = None not in statuses or time.monotonic() > deadline
        if failed is None and (failed := next((child for child in children if child.process.returncode), None)):
            deadline = time.monotonic() + _SECONDS_AFTER_A_FAILURE
        streams = [stream for child in children for stream in child.streams if stream.is_open]
        ready, _, _ = select.select(streams, [], [], 0 if is_over else _POLL_SECONDS)
        for stream in ready:
            stream.relay()
        if is_over and not ready:
            return failed


class _Stream:
    """One of a child's outputs. A last line with an error is held back, since the exception will say it."""

    def __init__(self, target: TextIO, reword: Callable[[str], str], is_terminal: bool = False) -> None:
        self.ours, self.theirs = os.openpty() if is_terminal else os.pipe()
        if is_terminal:
            tty.setraw(self.theirs)
            termios.tcsetwinsize(self.theirs, (24, 100))
        self._target, self._reword, self.is_open = target, reword, True
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self.held, self.recent = "", collections.deque[str](maxlen=_CHUNKS_KEPT)

    def fileno(self) -> int:
        return self.ours

    def relay(self) -> None:
        try:
            data = os.read(self.ours, 2**16)
        except OSError:  # how a terminal ends
            data = b""
        self.is_open = bool(data)
        if text := self._reword(self._decode(data)):
            self.recent.append(text)
            text = self.held + text
            end = found.start() if (found := _ERROR.search(text)) else len(text)
            self.held = text[end:]
            self._show(text[:end])

    def show_held(self) -> None:
        self._show(self.held)

    def _show(self, text: str) -> None:
        encoding = getattr(self._target, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError):  # the run outlives its reader
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="", file=self._target, flush=True)


class _Child:
    def __init__(self, words: Sequence[str], env: dict[str, str], reword: Callable[[str], str]) -> None:
        if (sys.stdout and sys.stdout.isatty()) or "ipykernel" in sys.modules:  # then a rank draws its progress bars
            self.streams = [_Stream(sys.stdout, reword, is_terminal=True)]
        else:
            self.streams = [_Stream(sys.stdout, reword), _Stream(sys.stderr, reword)]
        self.errors = self.streams[-1]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM.format(caller=os.getpid()), *words],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self.streams[0].theirs,
            stderr=self.errors.theirs,
            start_new_session=True,  # or a terminal's Ctrl-C would reach it twice
        )
        for stream in self.streams:
            os.close(stream.theirs)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        for stream in self.streams:
            os.close(stream.ours)

    def failure(self) -> Exception:
        status, text = self.process.returncode, "".join(self.errors.recent)
        stated = stated_error(text)
        if status == 2 and stated is not None:
            return UserError(stated)
        if status < 0:
            return RuntimeError(f"a rank was killed by {signal.Signals(-status).name}")
        _, start, trace = text.rpartition("Traceback (most recent call last):")
        cause = (stated or "") if self.errors.held else start + trace if start else text[-2000:]
        return RuntimeError(f"the run failed with status {status}: {cause.strip()}")
