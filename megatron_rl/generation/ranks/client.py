"""The engines on generator ranks as one Generator, on a training rank."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator

from megatron_rl.errors import RankLost
from megatron_rl.generation.protocol import Request
from megatron_rl.generation.ranks.channel import Deliver, Peer
from megatron_rl.generation.ranks.dispatch import Dispatcher, Reach
from megatron_rl.generation.ranks.messages import Joined, Lost, Message, News, Report, Statistics, Stop, Update, Work
from megatron_rl.generation.totals import combined
from megatron_rl.rollout import Completion, Image

_STEP_SECONDS = 0.5


class RankGenerator:
    """Its waits never count as progress, since the engines' own steps do. So a stalled engine is seen as a hang."""

    has_time_limits = False

    def __init__(
        self,
        reach: Reach,
        slots: int,
        connect: Callable[[int, Deliver], Peer],
        push: Callable[[], dict[str, float]],
        rank_of: Callable[[int], int] = int,
    ) -> None:
        """Every training rank makes one. `push` sends its part of the weights, and `rank_of` names an engine."""
        self.tokens_sampled, self.reach = 0, reach
        self._push, self._rank_of = push, rank_of
        self._version: int | None = None
        self._pushed: dict[str, float] = {}
        self._dispatcher, self._dispatching = Dispatcher(reach.engines, slots, reach.owned), threading.Lock()
        self._submitted: list[Request] = []
        self._finished: queue.SimpleQueue[list[Completion]] = queue.SimpleQueue()
        self._statistics: queue.SimpleQueue[dict[str, float]] = queue.SimpleQueue()
        self._lost: int | None = None
        self._peers = {engine: connect(engine, functools.partial(self._receive, engine)) for engine in reach.engines}
        for peer in self._peers.values():
            peer.send(Joined())

    def take_metrics(self) -> dict[str, float]:
        self._tell_own(Report())
        reports = []
        for _ in self.reach.owned:
            self._raise_any_loss()
            reports.append(self._statistics.get())
        self._raise_any_loss()
        metrics, self._pushed = {"time/push_weights": 0.0} | self._pushed, {}
        return metrics | combined(reports)

    @contextlib.contextmanager
    def serving(self, policy_version: int, exactly: bool = False) -> Iterator[None]:
        """A push ends only once every engine has the weights, so no request after it meets older ones."""
        if policy_version != self._version:
            self._raise_any_loss()
            started, self._version = time.perf_counter(), policy_version
            self._tell_own(Update(policy_version))
            self._pushed = self._push() | {"time/push_weights": time.perf_counter() - started}
        yield

    def prepare(self, image: Image) -> Image:
        """The engine's rank encodes it."""
        return image

    def submit(self, request: Request) -> None:
        """It leaves at the next `step`, together with the rest of its group."""
        self._submitted.append(request)

    def step(self, seconds: float = _STEP_SECONDS) -> list[Completion]:
        with self._dispatching:
            for request in self._submitted:
                self._dispatcher.add(request)
            self._submitted.clear()
            self._send_work()
        finished: list[Completion] = []
        with contextlib.suppress(queue.Empty):
            finished += self._finished.get(timeout=seconds)
            while True:
                finished += self._finished.get_nowait()
        self._raise_any_loss()
        self.tokens_sampled += sum(len(completion.tokens) for completion in finished)
        return finished

    def wake(self) -> None:
        self._finished.put([])

    def close(self) -> None:
        self._tell_own(Stop())

    def _tell_own(self, message: Message) -> None:
        for engine in self.reach.owned:
            self._peers[engine].send(message)

    def _receive(self, engine: int, peer: Peer, message: Message) -> None:
        """On the channel's thread."""
        match message:
            case News():
                with self._dispatching:
                    self._dispatcher.hear(engine, message)
                    self._send_work()
                if message.completions:
                    self._finished.put(message.completions)
            case Statistics():
                self._statistics.put(message.metrics)
            case Lost():
                self._lost = engine if self._lost is None else self._lost
                self._statistics.put({})
                self.wake()

    def _send_work(self) -> None:
        for engine, requests in self._dispatcher.release().items():
            self._peers[engine].send(Work(requests))

    def _raise_any_loss(self) -> None:
        if self._lost is not None:
            raise RankLost(f"generator rank {self._rank_of(self._lost)} has gone, without a message")
