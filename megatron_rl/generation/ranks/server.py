"""A generator rank's loop: take requests from any client, step the engine, and take new weights between two steps."""

import contextlib
import dataclasses
import itertools
import queue
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from megatron_rl.generation.protocol import Generator, Request
from megatron_rl.generation.ranks.channel import Peer
from megatron_rl.generation.ranks.messages import Joined, Lost, Message, News, Report, Statistics, Stop, Update, Work
from megatron_rl.generation.scheduler import Replica
from megatron_rl.rollout import Completion

_STEPS_BETWEEN_TALKS = 4  # among an engine's ranks, for whom each talk is a broadcast
_POLL_SECONDS, _LOCKSTEP_POLL_SECONDS = 0.5, 0.005


class LocalEngine(Generator, Protocol):
    @property
    def is_in_lockstep(self) -> bool:
        """Whether other replicas need this one for each of their steps."""

    def rest(self) -> bool:
        """In place of `step`, with nothing to do. Returns whether another replica needed a step of this one."""


class Clients:
    """Whose each request is, and who must hear what. On an engine's first rank."""

    def __init__(self, slots: int) -> None:
        self._slots, self._ids = slots, itertools.count()
        self._received: dict[Peer, int] = {}
        self._askers: dict[int, tuple[Peer, int]] = {}

    def join(self, peer: Peer) -> None:
        self._received[peer] = 0

    def leave(self, peer: Peer) -> None:
        self._received.pop(peer, None)

    def accept(self, peer: Peer, request: Request) -> Request:
        """With an id that no other client's request has."""
        own = dataclasses.replace(request, id=next(self._ids))
        self._askers[own.id] = peer, request.id
        self._received[peer] += 1
        return own

    def tell(self, completions: list[Completion]) -> None:
        """Each client gets its own. The others hear of them only if that leaves room, which they may be waiting for."""
        answers: dict[Peer, list[Completion]] = defaultdict(list)
        for completion in completions:
            peer, its_id = self._askers.pop(completion.id)
            answers[peer].append(dataclasses.replace(completion, id=its_id))
        load = len(self._askers)
        for peer, received in self._received.items():
            if peer in answers or load < self._slots:
                peer.send(News(answers[peer], load, received))


class EngineServer:
    """Every rank of an engine runs one. Only the first gets messages, and tells the rest."""

    def __init__(
        self,
        engine: LocalEngine,
        slots: int,
        replica: Replica,
        is_alone: bool,
        receive_weights: Callable[[], object],
        beat: Callable[[], None] = lambda: None,
    ) -> None:
        """`is_alone` says that the engine has only this rank."""
        self._engine, self._replica, self._receive_weights, self._beat = engine, replica, receive_weights, beat
        self._talk_interval = 1 if is_alone else _STEPS_BETWEEN_TALKS
        self._inbox: queue.SimpleQueue[tuple[Peer, Message]] = queue.SimpleQueue()
        self._clients, self._running = Clients(slots), 0
        self._reported_at, self._reported_tokens, self._busy_seconds = time.perf_counter(), 0, 0.0

    def deliver(self, peer: Peer, message: Message) -> None:
        """From any thread."""
        self._inbox.put((peer, message))

    def run(self) -> None:
        """Until the run is over."""
        order = None
        while order is None:  # no client sends work before the first weights
            order = self._talk(_POLL_SECONDS)
        self._reported_at = time.perf_counter()
        while isinstance(order, Update):
            self._receive_weights()
            self._beat()
            with self._engine.serving(order.version):
                order = self._serve()

    def _serve(self) -> Update | Stop:
        poll = _LOCKSTEP_POLL_SECONDS if self._engine.is_in_lockstep else _POLL_SECONDS
        is_needed, turns = False, itertools.count()
        while True:
            talks = not self._running or next(turns) % self._talk_interval == 0
            if talks and (order := self._talk(0 if self._running or is_needed else poll)):
                return order
            if self._running:
                self._step()
            else:
                is_needed = self._engine.rest()

    def _step(self) -> None:
        started, before = time.perf_counter(), self._engine.tokens_sampled
        completions = self._engine.step()
        self._running -= len(completions)
        self._busy_seconds += time.perf_counter() - started
        if self._engine.tokens_sampled > before:
            self._beat()
        if completions and self._replica.leads:
            self._clients.tell(completions)

    def _talk(self, seconds: float) -> Update | Stop | None:
        requests, order = self._replica.broadcast(self._read(seconds) if self._replica.leads else ([], None))
        for request in requests:
            self._engine.submit(request)
        self._running += len(requests)
        return order

    def _read(self, seconds: float) -> tuple[list[Request], Update | Stop | None]:
        """Wait so long for a first message. Any after an order stay in the inbox."""
        requests: list[Request] = []
        with contextlib.suppress(queue.Empty):
            while True:
                peer, message = self._inbox.get(timeout=seconds) if seconds else self._inbox.get_nowait()
                seconds = 0
                match message:
                    case Update() | Stop():
                        return requests, message
                    case Work():
                        requests += (self._prepared(self._clients.accept(peer, each)) for each in message.requests)
                    case Report():
                        peer.send(Statistics(self._take_metrics()))
                    case Joined():
                        self._clients.join(peer)
                    case Lost():  # a training rank's failure is for the training ranks to name
                        self._clients.leave(peer)
        return requests, None

    def _prepared(self, request: Request) -> Request:
        if not request.images:
            return request
        self._beat()
        return dataclasses.replace(request, images=tuple(map(self._engine.prepare, request.images)))

    def _take_metrics(self) -> dict[str, float]:
        now, tokens = time.perf_counter(), self._engine.tokens_sampled
        seconds = now - self._reported_at
        metrics = {
            "throughput/generator_idle_share": 1 - self._busy_seconds / seconds,
            "throughput/generated_tokens_per_s": (tokens - self._reported_tokens) / seconds,
        }
        self._reported_at, self._reported_tokens, self._busy_seconds = now, tokens, 0.0
        return self._engine.take_metrics() | metrics
