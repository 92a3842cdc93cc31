"""The HTTP server. It has a thread of its own, so that it keeps clients waiting politely while the model trains."""

import asyncio
import contextlib
import functools
import hashlib
import json
import resource
import secrets
import socket
import time
from collections.abc import Awaitable, Callable

from aiohttp import web
from pydantic import ValidationError

from megatron_rl.envs.command import MODEL_NAME
from megatron_rl.envs.episode import Episode, Reply
from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.errors import UserError
from megatron_rl.generation.loops import Background
from megatron_rl.generation.protocol import Sampling
from megatron_rl.generation.server.anthropic_messages import AnthropicMessage
from megatron_rl.generation.server.dialect import Dialect, Event
from megatron_rl.generation.server.openai_chat import ChatCompletion
from megatron_rl.generation.server.session import Attempt, EpisodeSession, Refusal, Result, settle
from megatron_rl.generation.server.token_route import Generate

MOST_BYTES = 32 * 2**20
"""In a request's body."""
_SECONDS_FOR_A_BODY = 60
_POLL_SECONDS, _KEEP_ALIVE_SECONDS = 0.25, 5
_SECONDS_TO_CALL_IT_BLOCKED = 10
_MOST_WARNINGS = 32
_BLOCKED = (
    "the episode waits for this answer without await, which stops generation too; "
    "use the client's async class, or run the agent in asyncio.to_thread"
)

type Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Server:
    def __init__(self, host: str, port: int, max_length: int, warn: Callable[[str], None]) -> None:
        self._max_length, self._warn, self._warned = max_length, warn, set[str]()
        self._sessions: dict[str, EpisodeSession] = {}
        self._patience: float = _SECONDS_TO_CALL_IT_BLOCKED
        _allow_many_connections()
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except (OSError, OverflowError) as error:
            raise UserError(
                f"cannot listen on {host} port {port} ({error}); change --rl-endpoint-host or --rl-endpoint-port"
            ) from None
        name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self._base_url = f"http://{name}:{listener.getsockname()[1]}/v1"
        self._background = Background(lambda: None, "endpoint")
        self._runner = self._background.run(self._start(listener))

    def open(
        self, episode: Episode, loop: asyncio.AbstractEventLoop, tokenizer: Tokenizer, sampling: Sampling
    ) -> EpisodeSession:
        session = EpisodeSession(episode, loop, tokenizer, sampling, self._base_url, self._sessions.pop)
        self._sessions[session.api_key] = session
        return session

    def close(self) -> None:
        self._background.run(self._runner.cleanup())
        self._background.close()

    async def _start(self, listener: socket.socket) -> web.AppRunner:
        app = web.Application(client_max_size=MOST_BYTES, middlewares=[_refusals])
        # A client adds its own part of the path to the base URL, or to the root. Some can be given no key but in a URL.
        for root in ("", "/v1", "/sessions/{key}"):
            for path, dialect in (("/v1/messages", AnthropicMessage), ("/inference/v1/generate", Generate)):
                app.router.add_post(root + path, functools.partial(self._answer, dialect))
            app.router.add_post(f"{root}/v1/chat/completions", functools.partial(self._answer, ChatCompletion))
            app.router.add_post(f"{root}/v1/messages/count_tokens", self._count_tokens)
            app.router.add_get(f"{root}/v1/models", self._models)
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, auto_decompress=False, shutdown_timeout=_POLL_SECONDS
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        return runner

    def _session(self, request: web.Request) -> EpisodeSession:
        headers = request.headers
        bearer = headers.get("Authorization", "").partition(" ")[2].strip()
        for key in (request.match_info.get("key"), bearer, headers.get("X-Api-Key"), headers.get("X-Session-ID")):
            if key and (session := self._sessions.get(key)):
                return session
        raise Refusal(401, "invalid_api_key", "the key is not that of a running episode; pass episode.api_key")

    async def _models(self, request: web.Request) -> web.StreamResponse:
        self._session(request)
        card = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "", "max_model_len": self._max_length}
        return web.json_response({"object": "list", "data": [card]})

    async def _count_tokens(self, request: web.Request) -> web.StreamResponse:
        session = self._session(request)
        asked = _validated(AnthropicMessage, await _body(request))

        async def count() -> int:  # the episode's conversation belongs to its own thread
            return session.episode.count_tokens(asked.chat(), asked.schemas())

        attempt = session.attempt(secrets.token_bytes(), False, count)
        attempt.is_delivered = True
        if isinstance(result := await self._wait(session, attempt, None), Refusal):
            raise Refusal(result.status, result.code, str(result))
        return web.json_response({"input_tokens": result})

    async def _answer(self, dialect: type[Dialect], request: web.Request) -> web.StreamResponse:
        session, body = self._session(request), await _body(request)
        asked = _validated(dialect, body)
        self._warn_of_unused(asked, session.sampling)
        named = request.headers.get("Idempotency-Key", "")
        is_retry = bool(named) or request.headers.get("X-Stainless-Retry-Count", "0") != "0"
        digest = hashlib.blake2b(ascii((dialect.__name__, named)).encode() + body).digest()
        attempt = session.attempt(digest, is_retry, lambda: asked.call(session.episode, session.tokenizer))
        attempt.waiting += 1
        try:
            # A refusal comes at once, unless the model is training, and can then have its own status.
            result = await self._wait(session, attempt, _KEEP_ALIVE_SECONDS if asked.stream else None)
            if isinstance(result, Refusal):
                raise Refusal(result.status, result.code, str(result))
            if asked.stream:
                return await self._stream(request, asked, session, attempt)
            assert isinstance(result, Reply)
            attempt.is_delivered = True
            return web.json_response(asked.body(result, session.tokenizer, attempt.name))
        finally:
            attempt.waiting -= 1

    async def _stream(
        self, request: web.Request, asked: Dialect, session: EpisodeSession, attempt: Attempt
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            while not attempt.result.done():
                await response.write(b": waiting\n\n")
                await self._wait(session, attempt, _KEEP_ALIVE_SECONDS)
            result = attempt.result.result()
            if isinstance(result, Refusal):
                events: list[Event] = [("error", Dialect.error(result.status, result.code, str(result)))]
            else:
                assert isinstance(result, Reply)
                events = list(asked.events(asked.body(result, session.tokenizer, attempt.name)))
            attempt.is_delivered = True
            await response.write_eof("".join(map(_event_text, events)).encode())
        return response

    async def _wait(self, session: EpisodeSession, attempt: Attempt, seconds: float | None) -> Result | None:
        """None if the time is up first."""
        result, started, blocked = asyncio.wrap_future(attempt.result), time.monotonic(), 0.0
        while not (attempt.has_started or result.done()):
            await asyncio.wait([result], timeout=_POLL_SECONDS)
            blocked = blocked + _POLL_SECONDS if not attempt.has_started and session.blocks_the_loop() else 0.0
            if blocked > self._patience:
                self._patience = _POLL_SECONDS  # the other episodes run the same code
                settle(attempt, Refusal(400, "blocked", _BLOCKED))
            elif seconds and not blocked and time.monotonic() - started > seconds:
                return None
        await asyncio.wait([result], timeout=seconds)
        return attempt.result.result() if attempt.result.done() else None

    def _warn_of_unused(self, asked: Dialect, sampling: Sampling) -> None:
        own: dict[str, list[float]] = {"temperature": [sampling.temperature], "top_p": [sampling.top_p or 1]}
        own["top_k"] = [sampling.top_k, sampling.top_k or -1]
        for name, value in asked.unused().items():
            if value not in own.get(name, ()) and name not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(name)
                reason = "the run's own sampling settings apply" if name in own else "the endpoint does not use it"
                self._warn(f"an agent's requests set {name!r:.60}, which has no effect: {reason}")


@web.middleware
async def _refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Every error has one form, which both OpenAI's and Anthropic's clients read."""
    try:
        return await handler(request)
    except Refusal as refusal:
        status, code, message = refusal.status, refusal.code, str(refusal)
    except web.HTTPException as error:
        status, code, message = error.status, "invalid_request", f"{request.path!r:.100}: {error.text}"
    return web.json_response(Dialect.error(status, code, message), status=status)


async def _body(request: web.Request) -> bytes:
    if (request.content_length or 0) > MOST_BYTES:
        raise Refusal(413, "request_too_large", f"a request may have {MOST_BYTES:,} bytes")
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            return await request.read()
    except TimeoutError:
        raise Refusal(408, "invalid_request", f"the body did not arrive within {_SECONDS_FOR_A_BODY} s") from None
    except web.RequestPayloadError as error:
        raise Refusal(400, "invalid_request", f"the body cannot be read: {error!s:.200}") from None


def _validated[T: Dialect](dialect: type[T], body: bytes) -> T:
    try:
        return dialect.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "the body"
        message = f"{place:.100}: {first['msg'].removeprefix('Value error, '):.300}"
        raise Refusal(400, "invalid_request", message) from None


def _event_text(event: Event) -> str:
    name, data = event
    return (f"event: {name}\n" if name else "") + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"


def _allow_many_connections() -> None:
    """An agent in this process takes two descriptors for each, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
