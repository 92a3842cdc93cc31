"""The endpoint as the scheduler holds it. No server runs, or is imported, until an episode asks for its address."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from megatron_rl.envs.episode import Episode, Session
from megatron_rl.envs.prompting import Prompting
from megatron_rl.generation.protocol import Sampling

if TYPE_CHECKING:
    from megatron_rl.generation.server.app import Server


@dataclass
class Endpoint:
    host: str = "127.0.0.1"
    port: int = 0
    """0 is any that is free."""
    warn: Callable[[str], None] = print
    _server: "Server | None" = field(default=None, init=False)
    _starting: threading.Lock = field(default_factory=threading.Lock, init=False)

    def open(
        self, prompting: Prompting, sampling: Sampling, episode: Episode, loop: asyncio.AbstractEventLoop
    ) -> Session:
        from megatron_rl.generation.server.app import Server

        assert prompting.tokenizer is not None
        with self._starting:
            self._server = self._server or Server(self.host, self.port, prompting.max_length, self.warn)
        return self._server.open(episode, loop, prompting.tokenizer, sampling)

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
