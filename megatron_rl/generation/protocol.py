"""What the scheduler asks of a generator. Tokens in, tokens out."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from megatron_rl.rollout import Completion, Image


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 is off."""
    top_p: float = 0.0
    """0 is off. Applied after top-k."""
    keeps_mask: bool = False
    """Whether a completion comes with the sets that top-k and top-p left, and with log-probs within those."""

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or 0 < self.top_p < 1)

    @property
    def logprob_temperature(self) -> float:
        """What the sampler, the trainer and the reference all divide logits by."""
        return self.temperature or 1.0


@dataclass(eq=False)
class Route:
    """Shared by all the requests of one group, for a generator with several engines."""

    priority: int = -1
    """The lowest waits least."""
    engine: int | None = None
    """The one that has the group's prompt in its cache, once one is chosen."""


@dataclass(frozen=True)
class Request:
    id: int
    prompt_tokens: list[int]
    max_new_tokens: int
    sampling: Sampling
    seed: int
    """With the position, this fixes every draw, whatever else is in the batch."""
    stop: tuple[str, ...] = ()
    """The response ends with the token that completes one of these in its text."""
    images: tuple[Image, ...] = ()
    """From `Generator.prepare`."""
    route: Route = field(default_factory=Route, compare=False, repr=False)


class Generator(Protocol):
    @property
    def tokens_sampled(self) -> int:
        """A running total, unfinished responses included."""

    def take_metrics(self) -> dict[str, float]:
        """Those since the last call."""

    def serving(self, policy_version: int, exactly: bool = False) -> AbstractContextManager[None]:
        """Every rank enters this, and `submit` and `step` are called inside it. The policy has had `policy_version`
        steps; unless `exactly`, older weights may serve. Unfinished requests go on from one entry to the next."""

    def prepare(self, image: Image) -> Image:
        """On a replica's first rank, once for all the requests of a group."""

    def submit(self, request: Request) -> None:
        """Queue a request. Those submitted in a row with one prompt share its prefill."""

    def step(self) -> list[Completion]:
        """Make some progress, and return what finished."""

    def close(self) -> None: ...


class RemoteGenerator(Generator, Protocol):
    """One that samples in other processes, and so outside `serving` too. Another thread may submit and step."""

    has_time_limits: bool
    """Whether it gives up on a request by itself. If not, only the run's watchdog ends a wait for one."""

    def wake(self) -> None:
        """From any thread: make a `step` that is waiting return."""
