"""Worker processes for reward calls. One that hangs or dies is killed, and the next call starts another.

The standard pools cannot end one task, and would import the training script again in every worker.
"""

import asyncio
import contextlib
import itertools
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Awaitable, Callable

from megatron_rl.loading import own_search_path
from megatron_rl.rewards.call import Call, Result
from megatron_rl.rewards.verdict import Failure
from megatron_rl.rewards.worker import HEADER_BYTES, STARTED, WAITING, Message, framed

_IMPORT_SECONDS = 600


class Lost(Failure):
    """The call hung, or took its worker with it."""


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._slots = asyncio.Semaphore(size)
        # Calls that await share workers, which no other call may block.
        self._free: dict[bool, list[_Worker]] = {False: [], True: []}
        self._workers: list[_Worker] = []

    async def call(self, call: Call, timeout: float, shares: bool = False) -> list[Result] | Failure:
        """The time limit starts once a worker is free and has imported the function.

        If it `shares`, the worker takes further calls while this one awaits.
        """
        async with contextlib.AsyncExitStack() as holding:
            await holding.enter_async_context(self._slots)
            worker = await self._take(shares)
            holding.callback(self._free[shares].append, worker)
            reply, had_company = await worker.call(call, timeout, holding.aclose if shares else None)
        # Another call may be to blame.
        return await self.call(call, timeout) if isinstance(reply, Lost) and had_company else reply

    async def close(self) -> None:
        while self._workers:
            await self._workers.pop().kill()

    async def _take(self, shares: bool) -> "_Worker":
        free = self._free[shares]
        while free:
            if (worker := free.pop(0 if shares else -1)).is_sound:
                return worker
        worker = await _Worker.start()
        self._workers = [*(each for each in self._workers if not each.is_killed), worker]
        return worker


class _Worker:
    def __init__(self, process: Process, lifeline: int) -> None:
        self._process, self._lifeline = process, lifeline
        self.is_sound, self.is_killed = True, False
        self._numbers, self._latest = itertools.count(), -1
        self._inboxes: dict[int, asyncio.Queue[Message]] = {}
        self._unstarted: set[int] = set()
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def start(cls) -> "_Worker":
        theirs, ours = os.pipe()
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", "from megatron_rl.rewards.worker import main; main()", str(theirs)),
                stdin=PIPE,
                stdout=PIPE,
                pass_fds=[theirs],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, own_search_path()))},
                start_new_session=True,  # so that whatever the reward starts is killed with it
            )
        finally:
            os.close(theirs)
        return cls(process, ours)

    async def call(
        self, call: Call, timeout: float, when_waiting: Callable[[], Awaitable[None]] | None
    ) -> tuple[list[Result] | Failure, bool]:
        """The reply, and whether other calls ran here meanwhile."""
        assert self._process.stdin is not None
        came_second, number = bool(self._inboxes), next(self._numbers)
        self._latest, inbox = number, self._inboxes.setdefault(number, asyncio.Queue())
        self._unstarted.add(number)
        late = f"was not imported within {_IMPORT_SECONDS} s"
        reply: Message | None = None
        try:
            self._process.stdin.write(framed((number, call)))
            async with asyncio.timeout(_IMPORT_SECONDS) as clock:
                while isinstance(reply := await inbox.get(), str):
                    if reply == STARTED:
                        self._unstarted.discard(number)
                        late = f"did not finish within its timeout of {timeout:g} s"
                        clock.reschedule(asyncio.get_running_loop().time() + timeout)
                    elif reply == WAITING and when_waiting is not None:
                        await when_waiting()
        except TimeoutError:
            reply = Lost(late)
        finally:
            del self._inboxes[number]
            self._unstarted.discard(number)
            if isinstance(reply, Lost) or not isinstance(reply, list | Failure):
                self.is_sound = False
            # Calls that are under way may finish. One that has not started may never.
            if not self.is_sound and (self._unstarted or not self._inboxes):
                await self.kill()
        return reply, came_second or self._latest != number

    async def kill(self) -> None:
        if not self.is_killed:
            self.is_sound, self.is_killed = False, True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            os.close(self._lifeline)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), 5)

    async def _read(self) -> None:
        replies = self._process.stdout
        assert replies is not None
        with contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                size = int.from_bytes(await replies.readexactly(HEADER_BYTES))
                number, message = pickle.loads(await replies.readexactly(size))
                if number in self._inboxes:
                    self._inboxes[number].put_nowait(message)
        self.is_sound = False
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), 1)
        await self.kill()
        for inbox in self._inboxes.values():
            inbox.put_nowait(Lost(f"ended its process, with status {self._process.returncode}"))
