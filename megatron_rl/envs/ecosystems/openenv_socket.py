"""One session with an OpenEnv server, over its WebSocket."""

import asyncio
import contextlib
import functools
import json
import threading
from collections.abc import Coroutine
from typing import TYPE_CHECKING

from megatron_rl.envs.ecosystems.service import MOST_BYTES, Json, json_object
from megatron_rl.errors import Outage

if TYPE_CHECKING:
    import aiohttp

_SECONDS_TO_CLOSE = 2


class ServerError(Outage):
    def __init__(self, url: str, data: Json) -> None:
        self.code, self.errors = data.get("code"), data.get("errors")
        super().__init__(f"{url} answered {self.code!s:.40}: {data.get('message')!s:.200}")


class Socket:
    """It is read on a thread of its own, as a server hangs up if its pings go unanswered while the model trains."""

    def __init__(self, url: str) -> None:
        self._url = f"{url}/ws"
        self._answers: asyncio.Queue[str | Outage] = asyncio.Queue(1)
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._reader: asyncio.Task[None] | None = None
        self._is_connected = asyncio.Event()

    async def ask(self, kind: str, data: Json) -> Json:
        """The data of the answer: `observation`, `reward` and `done`. The first call connects."""
        text = await _in_background(self._exchange(json.dumps({"type": kind, "data": data})))
        answer = json_object(text, self._url)
        if isinstance(found := answer.get("data"), dict):
            if answer.get("type") == "error":
                raise ServerError(self._url, found)
            if isinstance(found.get("observation"), dict):
                return found
        raise Outage(f"{self._url} answered {text!r:.100}, which is no observation")

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), _background_loop())

    async def _exchange(self, text: str) -> str:
        self._reader = self._reader or asyncio.create_task(self._read())
        await self._is_connected.wait()
        if self._socket is not None:
            with contextlib.suppress(ConnectionError):  # the reader says why
                await self._socket.send_str(text)
        if isinstance(answer := await self._answers.get(), Outage):
            self._answers.put_nowait(answer)  # for any later call
            raise answer
        return answer

    async def _read(self) -> None:
        import aiohttp

        problem = "closed the connection"
        try:
            async with (
                aiohttp.ClientSession() as session,
                session.ws_connect(self._url, max_msg_size=MOST_BYTES) as self._socket,
            ):
                self._is_connected.set()
                async for message in self._socket:
                    if message.type != aiohttp.WSMsgType.TEXT:
                        problem = f"sent what cannot be read ({message.data!s:.200})"
                        break
                    await self._answers.put(message.data)
        except (aiohttp.ClientError, OSError) as error:
            problem = f"cannot be reached ({error!s:.200})"
        self._is_connected.set()
        await self._answers.put(Outage(f"{self._url} {problem}"))

    async def _close(self) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                await asyncio.wait_for(self._socket.send_json({"type": "close"}), _SECONDS_TO_CLOSE)
        if self._reader is not None:
            self._reader.cancel()


@functools.cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="openenv", daemon=True).start()
    return loop


async def _in_background[T](work: Coroutine[object, None, T]) -> T:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _background_loop()))
