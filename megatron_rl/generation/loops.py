"""Event loops: the episodes', which runs between engine steps, and those in the background, for HTTP."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context

_LOOP_ROUNDS = 18  # at most, between two engine steps; an HTTP call in an episode takes several
_POLL_SECONDS = 0.5
EPISODES_THREAD, TOOL_THREAD = "episodes", "tool"
"""The names of the threads that run users' code."""


class DaemonThreads(ThreadPoolExecutor):
    """A stuck call cannot be ended, so neither another call nor the exit waits for it."""

    def submit[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        threading.Thread(target=run, name=self._thread_name_prefix, daemon=True).start()
        return future


class EpisodeLoop(asyncio.SelectorEventLoop):
    """Its clock stands still during training, when no episode runs, so that their timeouts do not run out."""

    def __init__(self) -> None:
        self._behind, self._stopped_at = 0.0, time.monotonic()
        self._has_callbacks = False
        super().__init__()
        self.set_default_executor(DaemonThreads(thread_name_prefix=TOOL_THREAD))

    def call_soon[*Ts](
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> asyncio.Handle:
        self._has_callbacks = True
        return super().call_soon(callback, *args, context=context)

    def run_while_ready(self) -> bool:
        """Run what need not wait, which at most engine steps is nothing. Returns whether any task went on."""
        went_on = self._has_callbacks
        for _ in range(_LOOP_ROUNDS):
            self._has_callbacks = False
            self.stop()  # so the loop polls once, runs what is ready, and returns
            self.run_forever()
            if not self._has_callbacks:
                break
            went_on = True
        return went_on

    def time(self) -> float:
        return time.monotonic() - self._behind

    @contextlib.contextmanager
    def ticking(self) -> Iterator[None]:
        self._behind += time.monotonic() - self._stopped_at
        yield
        self._stopped_at = time.monotonic()


class Background:
    """A loop on a thread of its own, so that requests go on while the main thread trains."""

    def __init__(self, beat: Callable[[], None], name: str = "vllm-client") -> None:
        self._beat = beat
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def start[T](self, work: Coroutine[object, None, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run[T](self, work: Coroutine[object, None, T]) -> T:
        """The wait counts as progress, so `work` needs a time limit of its own."""
        future = self.start(work)
        while not concurrent.futures.wait([future], _POLL_SECONDS).done:
            self._beat()
        return future.result()

    def close(self) -> None:
        async def cancel_the_rest() -> None:
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.wait(others, timeout=_POLL_SECONDS)
            await self._loop.shutdown_asyncgens()

        if self._thread.is_alive():
            self.start(cancel_the_rest()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
