"""The program that a worker process runs: reward calls in, scores out, as pickles on its standard streams."""

import asyncio
import functools
import inspect
import os
import pickle
import signal
import sys
from collections.abc import Awaitable
from pathlib import Path
from typing import BinaryIO

from megatron_rl.errors import describe
from megatron_rl.loading import load_object
from megatron_rl.rewards.call import Call, Result
from megatron_rl.rewards.verdict import Failure

HEADER_BYTES = 8
STARTED, WAITING = "started", "waiting"
"""What a worker says of a call before its result: the function is imported; it awaits, so another call may come."""
_SECONDS_TO_SETTLE = 0.005  # tasks that a call starts may block as soon as they run

type Message = str | list[Result] | Failure


def framed(message: object) -> bytes:
    payload = pickle.dumps(message)
    return len(payload).to_bytes(HEADER_BYTES) + payload


def main() -> None:
    _outlast_the_warning_signal()
    _end_with_the_run(lifeline=int(sys.argv.pop()))
    # The streams become private, so that what a reward prints goes to the console and not down the pipe.
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    _Server(calls, replies).serve()


class _Server:
    def __init__(self, calls: BinaryIO, replies: BinaryIO) -> None:
        self._calls, self._replies = calls, replies
        self._runner = asyncio.Runner()
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self) -> None:
        """An ordinary function is called with no event loop running, so it may start its own."""
        while True:
            self._take_a_call()
            if self._tasks:
                self._runner.run(self._overlap())

    async def _overlap(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._calls, self._take_a_call)
        while self._tasks:
            done, _ = await asyncio.wait(self._tasks)
            self._tasks -= done
        loop.remove_reader(self._calls)

    def _take_a_call(self) -> None:
        if not (header := self._calls.read(HEADER_BYTES)):
            os._exit(0)  # a thread that a reward left running must not keep the process
        number, call = pickle.loads(self._calls.read(int.from_bytes(header)))
        try:
            function = load_object(call.path, Path(call.folder))
            self._send(number, STARTED)
            if inspect.isawaitable(returned := call.start(function)):
                self._tasks.add(self._runner.get_loop().create_task(self._finish(number, call, returned)))
            else:
                self._send(number, call.results(returned))
        except Exception as error:
            self._send(number, Failure(describe(error)))

    async def _finish(self, number: int, call: Call, returned: Awaitable[object]) -> None:
        notice = asyncio.get_running_loop().call_later(_SECONDS_TO_SETTLE, self._send, number, WAITING)
        try:
            self._send(number, call.results(await returned))
        except (Exception, asyncio.CancelledError) as error:
            self._send(number, Failure(describe(error)))
        notice.cancel()

    def _send(self, number: int, message: Message) -> None:
        try:
            self._replies.write(framed((number, message)))
            self._replies.flush()
        except BrokenPipeError:
            os._exit(1)


def _outlast_the_warning_signal() -> None:
    """SLURM signals every process of a job. The trainer stops in its own time, and a worker ends with its pipe."""
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, not passed on to the programs that a reward runs
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, signal.SIG_DFL))


def _end_with_the_run(lifeline: int) -> None:
    """A killed run ends nobody, and a hung call may hold the GIL. So a second process waits for the pipe to close."""
    if os.fork() == 0:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.closerange(0, 3)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)
