"""What `simulated_cluster.py` models: the clock, the network, the lengths of responses and an engine's speed."""

import heapq
import itertools
import math
import pickle
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from megatron_rl.generation.protocol import Request
from megatron_rl.generation.ranks.channel import Deliver, Peer
from megatron_rl.generation.ranks.messages import Joined, Message, News, Update, Work
from megatron_rl.generation.ranks.server import Clients
from megatron_rl.rollout import Completion

GRAIN = 64
"""A completion holds one token for this many, to save memory. Time and bytes are counted for all of them."""
TOKEN, _LOGPROB = 100_000, -0.5
_BYTES_A_TOKEN = 5 + 9  # pickled: an id above 65,535 and a float
_NORMAL = NormalDist()


@dataclass(frozen=True)
class Assumptions:
    """A dense 32B model in bf16 on H100s. The rates come from arithmetic, and none was measured."""

    replica_ranks: int = 4
    """Of an engine, and of a training replica."""
    slots: int = 32
    step_seconds: float = 0.012
    """Reading 16 GB of weights a GPU at 3 TB/s, and as long again for collectives and launches."""
    request_seconds: float = 0.00018
    """A step's part for each running request: 7,000 cached tokens of 262 kB, and its matrix products."""
    trained_tokens_per_s: float = 2000.0
    """A GPU's: 6 FLOPs a weight, at 40% of peak."""
    push_seconds: float = 7.0
    """What verl reports for the changes of a 30B model."""
    latency_seconds: float = 0.001
    reading_seconds: float = 0.035
    """Until an engine reads a message, which it does at every fourth step."""
    prompts_a_replica: int = 20
    group_size: int = 8
    prompt_tokens: int = 500
    median_tokens: int = 4000
    row_sigma: float = 0.7
    response_sigma: float = 0.6
    most_tokens: int = 16384
    batches_an_epoch: int = 8

    @property
    def generated_tokens_per_s(self) -> float:
        """A GPU's, with every slot full."""
        return self.slots / (self.step_seconds + self.slots * self.request_seconds) / self.replica_ranks

    @property
    def training_share(self) -> float:
        """Of the ranks, at which both sides have the same rate. In sixteenths, so that every size has one split."""
        return round(16 / (1 + self.trained_tokens_per_s / self.generated_tokens_per_s)) / 16


class Lengths:
    """Log-normal and capped. A part of the spread is the row's own, and is the same in every epoch."""

    def __init__(self, assumed: Assumptions, rows: int, seed: int) -> None:
        self._assumed = assumed
        spread = np.random.default_rng(seed).lognormal(0, assumed.row_sigma, rows)
        self._medians: list[float] = (assumed.median_tokens * spread).tolist()

    def of(self, row: int, seed: int) -> int:
        """`seed` is a request's, of which 50 bits make the draw."""
        draw = _NORMAL.inv_cdf((seed % 2**50 + 0.5) / 2**50)
        tokens = math.ceil(self._medians[row] * math.exp(self._assumed.response_sigma * draw))
        return min(tokens, self._assumed.most_tokens)


class Clock:
    def __init__(self) -> None:
        self.now, self._order = 0.0, itertools.count()
        self._events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []

    def after[*Ts](self, seconds: float, event: Callable[[*Ts], None], *args: *Ts) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event, args))

    def wait(self, seconds: float) -> None:
        """Let everything happen that is due in this time."""
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, event, args = heapq.heappop(self._events)
            event(*args)
        self.now = end


class Network:
    """Counts each message at both of its ends."""

    def __init__(self, clock: Clock, assumed: Assumptions) -> None:
        self.clock, self._assumed = clock, assumed
        self.messages, self.bytes = Counter[str](), Counter[str]()

    def connect(self, client: int, engines: list["Engine"], engine: int, deliver: Deliver) -> Peer:
        ends, latency = (f"client {client}", f"engine {engine}"), self._assumed.latency_seconds
        there = _Wire(self, ends, latency + self._assumed.reading_seconds, engines[engine].deliver)
        back = _Wire(self, ends, latency, deliver)
        there.back, back.back = back, there
        return there


@dataclass(eq=False)
class _Wire:
    network: Network
    ends: tuple[str, str]
    seconds: float
    deliver: Deliver

    def __post_init__(self) -> None:
        self.back = self

    def send(self, message: Message) -> None:
        size = len(pickle.dumps(message))
        if isinstance(message, News) and message.completions:
            size += sum(len(each.tokens) for each in message.completions) * (GRAIN - 1) * _BYTES_A_TOKEN
        for end in self.ends:
            self.network.messages[end] += 1
            self.network.bytes[end] += size
        self.network.clock.after(self.seconds, self.deliver, self.back, message)


class Engine:
    """The real `Clients` around a model of decoding. Requests beyond its slots wait in their order of arrival."""

    def __init__(self, clock: Clock, assumed: Assumptions, lengths: Lengths) -> None:
        self._clock, self._assumed, self._lengths = clock, assumed, lengths
        self._clients, self._version, self._is_updating = Clients(assumed.slots), 0, False
        self._waiting: deque[Request] = deque()
        self._running: list[tuple[float, int, int, int]] = []
        """A heap of (the step at which it ends, its id, its tokens, its first token's version)."""
        self._steps = self._counted_at = 0.0
        self._plan = 0
        """Numbers the forecasts of the next end. Only the latest holds."""
        self.busy_seconds = self.slot_seconds = self.waiting_seconds = 0.0

    def deliver(self, peer: Peer, message: Message) -> None:
        self.catch_up()
        match message:
            case Joined():
                self._clients.join(peer)
            case Work():
                self._waiting += (self._clients.accept(peer, each) for each in message.requests)
            case Update():
                self._version, self._is_updating = message.version, True
                self._clock.after(self._assumed.push_seconds, self._resume)
        self._go_on()

    def catch_up(self) -> None:
        """Count the steps since the last event."""
        seconds, self._counted_at = self._clock.now - self._counted_at, self._clock.now
        self.waiting_seconds += seconds * len(self._waiting)
        if self._running and not self._is_updating:
            self._steps += seconds / self._step_seconds()
            self.busy_seconds += seconds
            self.slot_seconds += seconds * len(self._running)

    def _step_seconds(self) -> float:
        return self._assumed.step_seconds + len(self._running) * self._assumed.request_seconds

    def _resume(self) -> None:
        self.catch_up()
        self._is_updating = False
        self._go_on()

    def _go_on(self) -> None:
        self._plan += 1
        if self._is_updating:
            return
        while self._waiting and len(self._running) < self._assumed.slots:
            request = self._waiting.popleft()
            tokens = self._lengths.of(request.prompt_tokens[0], request.seed)
            heapq.heappush(self._running, (self._steps + tokens, request.id, tokens, self._version))
        if self._running:
            steps = max(0.0, self._running[0][0] - self._steps)
            self._clock.after(steps * self._step_seconds(), self._finish, self._plan)

    def _finish(self, plan: int) -> None:
        if plan != self._plan:
            return
        self.catch_up()
        self._steps, completions = self._running[0][0], []
        while self._running and self._running[0][0] <= self._steps:
            _, request_id, tokens, version = heapq.heappop(self._running)
            count = max(1, round(tokens / GRAIN))
            completions.append(Completion(request_id, [TOKEN] * count, [_LOGPROB] * count, "stop", version))
        self._clients.tell(completions)
        self._go_on()
