"""The program that a worker process runs: reward calls in, scores out, as pickles on its standard streams."""

import asyncio
import faulthandler
import functools
import inspect
import os
import pickle
import signal
import sys
from pathlib import Path
from typing import Any, BinaryIO

from megatron_rl.errors import UserError, describe
from megatron_rl.loading import load_object
from megatron_rl.rewards.verdict import Failure, Score, checked_score

HEADER_BYTES = 8
_GRACE_SECONDS = 10


def framed(message: Any) -> bytes:
    payload = pickle.dumps(message)
    return len(payload).to_bytes(HEADER_BYTES) + payload


def main() -> None:
    # The streams become private, so that what a reward prints goes to the console and not down the pipe.
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    _outlast_the_warning_signal()
    with asyncio.Runner() as runner:
        while header := calls.read(HEADER_BYTES):
            path, folder, arguments, count, timeout = pickle.loads(calls.read(int.from_bytes(header)))
            try:
                function = load_object(path, Path(folder))
                _send(replies, "started")
                # If the parent is killed, nobody else ends a hung call. This needs neither signals nor the GIL.
                faulthandler.dump_traceback_later(min(timeout, 1e6) + _GRACE_SECONDS, exit=True, file=nowhere)
                scores = function(**arguments)
                _send(replies, _checked(runner.run(scores) if inspect.iscoroutine(scores) else scores, count))
            except BrokenPipeError:
                os._exit(1)
            except Exception as error:
                _send(replies, Failure(describe(error)))
            faulthandler.cancel_dump_traceback_later()
    os._exit(0)  # a thread that a reward left running must not keep the process


def _outlast_the_warning_signal() -> None:
    """SLURM signals every process of a job. The trainer stops in its own time, and a worker ends with its pipe."""
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, not passed on to the programs that a reward runs
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, signal.SIG_DFL))


def _send(replies: BinaryIO, message: Any) -> None:
    replies.write(framed(message))
    replies.flush()


def _checked(scores: Any, count: int) -> list[Score]:
    if hasattr(scores, "tolist"):
        scores = scores.tolist()
    if not isinstance(scores, list | tuple) or len(scores) != count:
        raise UserError(f"returned {scores!r:.80}; it must return a list of {count}, one score for each completion")
    return [checked_score(score) for score in scores]
