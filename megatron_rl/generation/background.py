"""The scheduler for a generator that samples elsewhere: episodes, their tools and rewards go on during training."""

import asyncio
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from megatron_rl.generation.loops import EPISODES_THREAD
from megatron_rl.generation.protocol import RemoteGenerator, Request
from megatron_rl.generation.scheduler import Gates, Limits, Play, Scheduler
from megatron_rl.generation.server.endpoint import Endpoint
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.rollout import Group

_POLL_SECONDS = 0.5
_CLOSING_SECONDS = 5.0  # for cancelled episodes to release what they hold


class _Alone:
    """A replica's other ranks have no engine to step."""

    leads = True

    def broadcast[T](self, value: T) -> T:
        return value


class BackgroundScheduler(Scheduler):
    """Three threads beside the caller's: one plays the episodes, one feeds the generator, and one takes the scored
    groups. The caller only starts jobs and waits for them, and gets the first error of any of the three."""

    def __init__(
        self,
        generator: RemoteGenerator,
        limits: Limits,
        scorer: Scorer,
        around_episodes: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
        beat: Callable[[], None] = lambda: None,
        must_stop: Callable[[], bool] = lambda: False,
        endpoint: Endpoint | None = None,
        before_episodes: Callable[[], None] = lambda: None,
    ) -> None:
        """`around_episodes` lasts until `close`. `before_episodes` is called once, on their thread."""
        super().__init__(generator, limits, _Alone(), scorer, beat=beat, must_stop=must_stop, endpoint=endpoint)
        self._wake, self._has_time_limits = generator.wake, generator.has_time_limits
        self._unstarted: list[Callable[[], None]] = []
        self._outgoing: queue.SimpleQueue[list[Request]] = queue.SimpleQueue()
        self._has_changed, self._taking = threading.Event(), threading.Lock()
        self._error: BaseException | None = None
        self._is_closed = False
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(around_episodes())
        self._loop.call_soon(before_episodes)
        work = {EPISODES_THREAD: self._loop.run_forever, "requests": self._feed, "scored": self._take_all_scored}
        self._threads = [
            threading.Thread(target=self._guarded, args=(each,), name=name, daemon=True) for name, each in work.items()
        ]
        for thread in self._threads:
            thread.start()

    def serve(
        self,
        policy_version: int,
        count: Callable[[], tuple[int, int]],
        progress: Callable[[int, int], None],
        others_are_done: Callable[[], bool] = lambda: True,
        exactly: bool = False,
    ) -> None:
        with self._generator.serving(policy_version, exactly):
            # Only now, with the weights pushed: a group that started sooner could sample from weights too old for it.
            unstarted, self._unstarted = self._unstarted, []
            self._loop.call_soon_threadsafe(self._guarded, *unstarted)

            def has_enough() -> bool:
                played, wanted = count()
                progress(played, wanted)
                # Tools have time limits of their own, which a blocked loop could not enforce.
                if self._has_time_limits or not self._answers:
                    self._loop.call_soon_threadsafe(self._beat)
                return played >= wanted

            self._wait_until(has_enough)

    def scores(self, plays: Sequence[Play]) -> list[Group]:
        def are_scored() -> bool:
            self._beat()
            return all(play.group is not None for play in plays)

        self._wait_until(are_scored)
        with self._taking:  # the bank has a group before the caller may change it
            return [play.group for play in plays if play.group is not None]

    def close(self) -> None:
        async def cancel() -> None:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(cancel(), self._loop).result(_CLOSING_SECONDS)
        self._is_closed = True
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._outgoing.put([])
        self._wake()
        self._scored.put(lambda: None)
        for thread in self._threads:
            thread.join(_POLL_SECONDS)
        self._endpoint.close()
        self._cleanup.close()

    def _wait_until(self, holds: Callable[[], bool]) -> None:
        """Or until the run must stop."""
        while True:
            self._has_changed.clear()
            if self._error is not None:
                raise self._error
            if holds() or self._must_stop():
                return
            self._has_changed.wait(_POLL_SECONDS)

    def _guarded(self, *work: Callable[[], object]) -> None:
        try:
            for each in work:
                each()
        except BaseException as error:
            self._error = self._error or error
            self._has_changed.set()

    def _begin(self, play: Play, scored: Callable[[Play], None], gates: Gates | None) -> None:
        def begin() -> None:
            task = self._loop.create_task(self._play_group(play, scored, gates or Gates()))
            self._tasks[task] = True
            task.add_done_callback(self._after_playing)

        self._unstarted.append(begin)

    def _after_playing(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        if not task.cancelled():
            self._guarded(task.result)
        self._has_changed.set()

    def _ask(self, request: Request) -> None:
        """Requests leave after this round of the loop, so that a group's go together and share their prefill."""
        if not self._requests:
            self._loop.call_soon(self._send_requests)
        self._requests.append(request)

    def _send_requests(self) -> None:
        requests, self._requests = self._requests, []
        self._outgoing.put(requests)
        self._wake()

    def _feed(self) -> None:
        while not self._is_closed:
            if self._running and self._outgoing.empty():
                if completions := self._generator.step():
                    self._running -= len(completions)
                    self._loop.call_soon_threadsafe(self._guarded, functools.partial(self._answer, completions))
                continue
            for request in self._outgoing.get():
                self._generator.submit(request)
                self._running += 1

    def _take_all_scored(self) -> None:
        while not self._is_closed:
            take = self._scored.get()
            with self._taking:
                take()
            self._has_changed.set()
