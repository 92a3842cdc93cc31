"""Servers that rewards ask over HTTP: their keys, turns, retries and outages."""

import asyncio
import itertools
import json
import os
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import httpx

from megatron_rl.endpoints import is_plain_url
from megatron_rl.errors import UserError
from megatron_rl.rewards.verdict import Failure

MAX_REPLY_BYTES = 2**20
NOT_AS_EXPECTED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What reading a reply of another form raises."""
_OPENAI = "api.openai.com"
_LONGEST_PAUSE_SECONDS = 60


@dataclass(frozen=True)
class Servers:
    """The key itself is never held: it is read from the environment for each request."""

    urls: list[str]
    model: str
    api_key_env: str | None = None
    timeout: float = 60.0
    attempts: int = 3
    pause: float = 1.0
    concurrency: int = 32

    def check(self) -> None:
        if not self.urls or not all(map(is_plain_url, self.urls)):
            raise UserError("urls must be like http://127.0.0.1:8000/v1, with no password or query")
        if min(self.timeout, self.attempts, self.concurrency) <= 0 or self.pause < 0:
            raise UserError("timeout, attempts and concurrency must be positive, and pause 0 or more")
        if self.api_key_env is not None and not self.api_key(self.urls[0]):
            raise UserError("the variable that api_key_env names is not set; export it")
        if not all(re.fullmatch(r"[!-~]*", self.api_key(url)) for url in self.urls):
            raise UserError("the API key holds spaces or characters outside ASCII; export it again")

    def api_key(self, url: str) -> str:
        """OpenAI's key goes to OpenAI alone, unless `api_key_env` names it."""
        is_openai = httpx.URL(url).scheme == "https" and httpx.URL(url).host == _OPENAI
        variable = self.api_key_env or ("OPENAI_API_KEY" if is_openai else "")
        return os.environ.get(variable, "").strip()


def refuse_a_written_key(mapping: dict[str, object]) -> None:
    if "api_key" in mapping:
        raise UserError("a key does not belong in a file; export it, and name the variable in api_key_env")


@dataclass(frozen=True)
class Problem:
    """Why one request gave no answer."""

    text: str
    """It follows the server's address in a message."""
    retry_after: float = 0
    cause: str = ""
    """The server's own words. They may hold the key, so they are never shown."""


class Queue:
    """Requests wait here for their turn, and learn of an outage: a long queue must not time out one by one."""

    def __init__(self, concurrency: int, failures_for_an_outage: int) -> None:
        self._slots, self._limit = asyncio.Semaphore(concurrency), failures_for_an_outage
        self._failures_in_a_row = 0
        self._outage: Failure | None = None

    async def run[T](self, request: Callable[[], Awaitable[T | Failure]]) -> T | Failure:
        known_outage = self._outage
        async with self._slots:
            if self._outage is not known_outage and self._outage is not None:
                return self._outage
            outcome = await request()
        if not isinstance(outcome, Failure):
            self._failures_in_a_row, self._outage = 0, None
            return outcome
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= self._limit:
            self._outage = outcome
        return outcome


class Client:
    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._http = httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None))
        self._queue = Queue(servers.concurrency, max(32, 2 * servers.concurrency))
        self._turn = itertools.count()

    async def ask[T](self, request: Callable[[str], Awaitable[T | Problem]], wanted: str) -> T | Failure:
        """Make the `request` of one URL after another. `wanted` is for the message, as in "verdict from its judge"."""
        servers = self._servers

        async def attempts() -> T | Failure:
            first = next(self._turn)
            for attempt in range(servers.attempts):
                url = servers.urls[(first + attempt) % len(servers.urls)]
                if not isinstance(outcome := await request(url), Problem):
                    return outcome
                last = f"{url} {outcome.text}"
                if attempt + 1 < servers.attempts:
                    asked = min(outcome.retry_after, _LONGEST_PAUSE_SECONDS)
                    await asyncio.sleep(max(servers.pause * 2**attempt, asked))
            return Failure(f"got no {wanted} in {servers.attempts} attempts; last, {last}")

        return await self._queue.run(attempts)

    async def post(self, endpoint: str, body: dict[str, object]) -> bytearray | Problem:
        key = self._servers.api_key(endpoint)
        headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {})
        content = bytearray()
        try:
            async with (
                asyncio.timeout(self._servers.timeout),
                self._http.stream("POST", endpoint, json=body, headers=headers) as reply,
            ):
                async for piece in reply.aiter_bytes():
                    if len(content) + len(piece) > MAX_REPLY_BYTES:
                        return Problem(f"sent more than {MAX_REPLY_BYTES >> 20} MiB")
                    content += piece
        except TimeoutError:
            return Problem(f"did not answer within {self._servers.timeout:g} s")
        except (httpx.HTTPError, UnicodeError) as error:
            return Problem(f"could not be reached ({type(error).__name__})")
        return content if reply.is_success else _refusal(reply, content, key)

    async def close(self) -> None:
        await self._http.aclose()


def _refusal(reply: httpx.Response, content: bytearray, key: str) -> Problem:
    cause = _cause_in(content) if reply.status_code in (400, 404, 422) else ""
    if reply.status_code in (401, 403) and not key:
        cause = "it was sent no key; name the variable that holds one in api_key_env"
    status = f"{reply.status_code} {httpx.codes.get_reason_phrase(reply.status_code)}"
    wait = re.fullmatch(r"[0-9]{1,9}", reply.headers.get("Retry-After", ""))
    shown = f" ({_without(key, cause[:300])})" if cause else ""
    return Problem(f"answered {status}{shown}", int(wait[0]) if wait else 0, cause)


def _cause_in(content: bytearray) -> str:
    """The message of an error in OpenAI's or vLLM's form."""
    try:
        error = json.loads(content)
        return str(error.get("error", error)["message"])
    except NOT_AS_EXPECTED:
        return ""


def _without(key: str, text: str) -> str:
    """The text without the key, which a server may echo in whole or in part."""
    parts = {key[start : start + 4] for start in range(len(key) - 3)} or {key} - {""}
    return " ".join("…" if any(part in word for part in parts) else word for word in text.split())
