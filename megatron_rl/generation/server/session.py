"""One episode's calls over HTTP: handing each to the episodes' loop, and knowing a retry from a new call."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

from megatron_rl.envs.episode import PLAYING, BudgetSpent, ContextTooLong, Episode, Reply
from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.errors import UserError
from megatron_rl.generation.protocol import Sampling

_MOST_CALLS_AT_ONCE = 256
_ANSWERS_KEPT = 64  # of those that were read, for a retry that comes late


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


type Result = Reply | int | Refusal
"""A number is a count of tokens."""


@dataclass(eq=False)
class Attempt:
    """A model call. Several requests wait for it if the client tried again."""

    digest: bytes
    name: str = field(default_factory=lambda: secrets.token_hex(12))
    result: Future[Result] = field(default_factory=Future)
    has_started: bool = False
    waiting: int = 0
    is_delivered: bool = False


class EpisodeSession:
    """It is closed on the episodes' thread, and asked for calls on the server's."""

    def __init__(
        self,
        episode: Episode,
        loop: asyncio.AbstractEventLoop,
        tokenizer: Tokenizer,
        sampling: Sampling,
        base_url: str,
        forget: Callable[[str], object],
    ) -> None:
        self.episode, self.tokenizer, self.sampling, self._forget = episode, tokenizer, sampling, forget
        self.base_url, self.api_key = base_url, f"mrl-{secrets.token_urlsafe(24)}"
        self._loop = loop
        self._attempts: list[Attempt] = []
        self._running: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def attempt(self, digest: bytes, is_retry: bool, call: Callable[[], Awaitable[Reply | int]]) -> Attempt:
        """An equal request is the same call if its client gave up on that one, or says that it is trying again."""
        equal = [each for each in self._attempts if each.digest == digest and not _was_refused(each)]
        if abandoned := [each for each in equal if not (each.waiting or each.is_delivered)]:
            return abandoned[0]
        if equal and is_retry:
            return equal[-1]
        if sum(not each.result.done() for each in self._attempts) >= _MOST_CALLS_AT_ONCE:
            raise Refusal(429, "rate_limit_exceeded", f"an episode may have {_MOST_CALLS_AT_ONCE} calls at once")
        old = [each for each in self._attempts if each.is_delivered or _was_refused(each)][:-_ANSWERS_KEPT]
        attempt = Attempt(digest)
        self._attempts = [*(each for each in self._attempts if each not in old), attempt]
        self._loop.call_soon_threadsafe(self._start, attempt, call)
        return attempt

    def blocks_the_loop(self) -> bool:
        """Whether the episode's own code is running at this moment, and so nothing else on its thread."""
        task = asyncio.current_task(self._loop)
        return task is not None and task.get_context().get(PLAYING) is self.episode

    def close(self) -> None:
        self._is_closed = True
        self._forget(self.api_key)
        for task in self._running:
            task.cancel()
        for attempt in self._attempts:
            if not attempt.result.done():
                settle(attempt, _ended())
            elif not attempt.is_delivered and isinstance(reply := attempt.result.result(), Reply):
                self.episode.discard(reply.number)

    def _start(self, attempt: Attempt, call: Callable[[], Awaitable[Reply | int]]) -> None:
        attempt.has_started = True
        if self._is_closed or attempt.result.done():
            settle(attempt, _ended())
            return
        self._running.add(task := self._loop.create_task(self._run(attempt, call)))
        task.add_done_callback(self._running.discard)

    async def _run(self, attempt: Attempt, call: Callable[[], Awaitable[Reply | int]]) -> None:
        try:
            settle(attempt, await call())
        except ContextTooLong as error:
            settle(attempt, Refusal(400, "context_length_exceeded", str(error)))
        except BudgetSpent as error:
            settle(attempt, Refusal(400, "budget_spent", str(error)))
        except UserError as error:
            settle(attempt, Refusal(400, "invalid_request", str(error)))
        except Exception as error:  # a fault of this package's, which must not leave the client waiting
            settle(attempt, Refusal(500, "internal_error", f"{type(error).__name__}: {error}"))


def settle(attempt: Attempt, result: Result) -> None:
    """The first result stands."""
    with contextlib.suppress(InvalidStateError):
        attempt.result.set_result(result)


def _was_refused(attempt: Attempt) -> bool:
    return attempt.result.done() and isinstance(attempt.result.result(), Refusal)


def _ended() -> Refusal:
    return Refusal(401, "invalid_api_key", "the episode has ended")
