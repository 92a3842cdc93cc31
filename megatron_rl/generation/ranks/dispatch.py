"""Which engine takes a group, and when. Each client decides for its own groups, so no rank sees all the traffic."""

import heapq
import itertools
from collections import defaultdict
from dataclasses import dataclass

from megatron_rl.generation.protocol import Request, Route
from megatron_rl.generation.ranks.messages import News

_OVERLAP = 2
"""A client reaches this many times its share of the engines, so that work can flow to its neighbours'."""
_SPARE_BELOW = 0.75
"""The share of its slots below which an engine takes groups from clients that do not own it."""


@dataclass(frozen=True)
class Reach:
    """A client's engines. They lie on a ring, on which the clients are spaced evenly."""

    engines: tuple[int, ...] = ()
    owned: tuple[int, ...] = ()
    """Those that it tells of updates. Each engine has one owner."""

    @classmethod
    def of(cls, client: int, clients: int, engines: int) -> "Reach":
        """`clients` counts those that have prompts to train on. Any further one only evaluates, and owns none."""
        first, end = ((client % clients + more) * engines // clients for more in (0, 1))
        count = min(engines, _OVERLAP * -(-engines // clients))
        owned = range(first, end) if client < clients else ()
        return cls(tuple((first + step) % engines for step in range(count)), tuple(owned))


class Dispatcher:
    """A new group waits here until an engine has room. Its later turns go straight to that engine's cache.

    A client fills its own engines first. A neighbour's gets one group each time it reports room to spare. If clients
    went by the loads that they last heard, they would all choose the same engines at once.
    """

    def __init__(self, engines: tuple[int, ...], slots: int, owned: tuple[int, ...] = ()) -> None:
        """An engine runs `slots` requests at once. A client that owns none treats all alike."""
        self._slots, self._own = slots, owned or engines
        self._spare: int | None = None
        self._loads, self._sent = dict.fromkeys(engines, 0), dict.fromkeys(engines, 0)
        self._held: dict[Route, list[Request]] = {}
        self._queue: list[tuple[int, int, Route]] = []
        self._arrivals = itertools.count()
        self._ready: dict[int, list[Request]] = defaultdict(list)

    def add(self, request: Request) -> None:
        route = request.route
        if route.engine is not None:
            self._assign(route.engine, [request])
        elif route in self._held:
            self._held[route].append(request)
        else:
            self._held[route] = [request]
            heapq.heappush(self._queue, (route.priority, next(self._arrivals), route))

    def hear(self, engine: int, news: News) -> None:
        self._loads[engine] = news.load + self._sent[engine] - news.received
        if engine not in self._own and self._loads[engine] < _SPARE_BELOW * self._slots:
            self._spare = engine

    def release(self) -> dict[int, list[Request]]:
        """What to send now, by engine."""
        spare, self._spare = self._spare, None
        while self._queue:
            engine = min(self._own, key=self._loads.__getitem__)
            if self._loads[engine] >= self._slots:
                if spare is None:
                    break
                engine, spare = spare, None
            route = heapq.heappop(self._queue)[-1]
            route.engine = engine
            self._assign(engine, self._held.pop(route))
        ready, self._ready = self._ready, defaultdict(list)
        return ready

    def _assign(self, engine: int, requests: list[Request]) -> None:
        self._ready[engine] += requests
        self._loads[engine] += len(requests)
        self._sent[engine] += len(requests)
