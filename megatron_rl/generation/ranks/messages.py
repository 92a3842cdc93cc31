"""What a client, which is the first rank of a training replica, and an engine's first rank send each other."""

from dataclasses import dataclass

from megatron_rl.generation.protocol import Request
from megatron_rl.rollout import Completion


@dataclass(frozen=True)
class Work:
    requests: list[Request]


@dataclass(frozen=True)
class Update:
    """New weights follow. Like the next two, this comes from the one client that owns the engine."""

    version: int


@dataclass(frozen=True)
class Report:
    """Asks for `Statistics`."""


@dataclass(frozen=True)
class Stop:
    """The run is over."""


@dataclass(frozen=True)
class News:
    completions: list[Completion]
    load: int
    """The engine's unfinished requests, of all clients."""
    received: int
    """How many requests it has had from this client. Any more are still on their way, and not in `load`."""


@dataclass(frozen=True)
class Statistics:
    metrics: dict[str, float]


@dataclass(frozen=True)
class Joined:
    """A client's first message, so that it hears of room before it has sent any work."""


@dataclass(frozen=True)
class Lost:
    """Never sent: a channel delivers it when the other end has gone."""


type Message = Work | Update | Report | Stop | News | Statistics | Joined | Lost
