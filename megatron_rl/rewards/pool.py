"""Worker processes for reward calls. One that hangs or dies is killed, and the next call starts another.

The standard pools cannot end one task, and would import the training script again in every worker.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from typing import Any

from megatron_rl.loading import own_search_path
from megatron_rl.rewards.reward import Reward
from megatron_rl.rewards.verdict import Failure, Score
from megatron_rl.rewards.worker import HEADER_BYTES, framed

_IMPORT_SECONDS = 600


class Pool:
    def __init__(self, size: int) -> None:
        self._slots = asyncio.Semaphore(size)
        self._idle: list[Process] = []

    async def call(self, reward: Reward, arguments: dict[str, Any], count: int) -> list[Score] | Failure:
        """The reward's time limit starts once a worker is free and has imported the function."""
        async with self._slots:
            self._idle = [worker for worker in self._idle if worker.returncode is None]
            worker = self._idle.pop() if self._idle else await _start()
            assert worker.stdin is not None
            late, healthy = f"was not imported within {_IMPORT_SECONDS} s", False
            try:
                worker.stdin.write(framed((reward.path, str(reward.folder), arguments, count, reward.timeout)))
                reply = await asyncio.wait_for(_receive(worker), _IMPORT_SECONDS)
                if reply == "started":
                    late = f"did not finish within its timeout of {reward.timeout:g} s"
                    reply = await asyncio.wait_for(_receive(worker), reward.timeout)
                healthy = True
                return reply
            except TimeoutError:
                return Failure(late)
            except asyncio.IncompleteReadError:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(worker.wait(), 1)
                return Failure(f"ended its process, with status {worker.returncode}")
            finally:
                if healthy:
                    self._idle.append(worker)
                else:
                    await _kill(worker)

    async def close(self) -> None:
        while self._idle:
            await _kill(self._idle.pop())


async def _start() -> Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-c", "from megatron_rl.rewards.worker import main; main()"),
        stdin=PIPE,
        stdout=PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, own_search_path()))},
        start_new_session=True,  # so that whatever the reward starts is killed with it
    )


async def _receive(worker: Process) -> Any:
    assert worker.stdout is not None
    size = int.from_bytes(await worker.stdout.readexactly(HEADER_BYTES))
    return pickle.loads(await worker.stdout.readexactly(size))


async def _kill(worker: Process) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(worker.wait(), 5)
