"""Log-probs of given tokens, from vLLM servers that hold a frozen model."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np

from megatron_rl.calls import branches_of
from megatron_rl.errors import Outage
from megatron_rl.generation.loops import Background
from megatron_rl.generation.vllm.server import ATTEMPTS, ErrorReply, Fault, Server, pause_after
from megatron_rl.rollout import Image, Rollout

_REQUESTS_FOR_A_SERVER = 16  # scoring is all prefill, so a few keep it busy


class RemoteScorer:
    def __init__(self, urls: Sequence[str], model: str | None, timeout: float, beat: Callable[[], None]) -> None:
        """`model`, if given, is the name under which they must serve it."""
        self.servers = [Server(url, timeout) for url in urls]
        self._model, self._timeout, self._turn = model, timeout, itertools.count()
        self._background = Background(beat)

    def logprobs(self, rollouts: Sequence[Rollout], only: Server | None = None) -> list[np.ndarray]:
        """The log-probs of each rollout's loss tokens, at temperature 1."""

        async def score_all() -> list[np.ndarray]:
            servers = [only] if only else self.servers
            slots = asyncio.Semaphore(_REQUESTS_FOR_A_SERVER * len(servers))
            return await asyncio.gather(*(self._score(rollout, servers, slots) for rollout in rollouts))

        return self._background.run(score_all())

    def close(self) -> None:
        self._background.close()

    async def _score(self, rollout: Rollout, servers: list[Server], slots: asyncio.Semaphore) -> np.ndarray:
        tokens = np.array(rollout.prompt_tokens + rollout.response_tokens)
        by_place = np.zeros(len(tokens), np.float32)
        for branch in branches_of(rollout):
            places = branch.places()
            async with slots:
                # The last token is scored as part of the prompt, and vLLM insists on room for one more.
                by_place[places[1:]] = await self._ask(tokens[places].tolist(), rollout.images, servers)
        response = by_place[len(rollout.prompt_tokens) :]
        return response if rollout.loss_mask is None else response[np.array(rollout.loss_mask, dtype=bool)]

    async def _ask(self, tokens: list[int], images: Sequence[Image], servers: list[Server]) -> list[float]:
        """Each server in turn. One that is down may be restarting, and gets the whole timeout."""
        first, deadline, refusals = next(self._turn), time.monotonic() + self._timeout, 0
        for attempt in itertools.count(1):
            try:
                return await servers[(first + attempt) % len(servers)].score(tokens, self._model, images)
            except Fault as fault:
                refusals += isinstance(fault, ErrorReply)
                if attempt % len(servers):
                    continue
                if refusals >= ATTEMPTS * len(servers) or time.monotonic() > deadline:
                    raise Outage(f"the reference gave no log-probs in {attempt} attempts; last, {fault}") from None
            await asyncio.sleep(pause_after(min(attempt // len(servers), 3), self._timeout))
        raise AssertionError
