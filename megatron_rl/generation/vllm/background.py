"""An event loop on a thread of its own, so that requests go on while the main thread trains."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine

_POLL_SECONDS = 0.5


class Background:
    def __init__(self, beat: Callable[[], None]) -> None:
        self._beat = beat
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="vllm-client", daemon=True)
        self._thread.start()

    def start[T](self, work: Coroutine[object, None, T]) -> concurrent.futures.Future[T]:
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
