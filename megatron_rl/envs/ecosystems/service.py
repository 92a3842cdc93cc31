"""What the agents share whose episodes are played with a server: its address, its sessions, and JSON over HTTP."""

import asyncio
import contextlib
import json
import random
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import ArrayLike

from megatron_rl.digests import digest
from megatron_rl.endpoints import is_plain_url
from megatron_rl.envs.agent import Agent, Context
from megatron_rl.envs.dataset import DatasetAgent
from megatron_rl.envs.episode import Episode, holding
from megatron_rl.errors import Outage, UserError
from megatron_rl.rewards.verdict import Score, checked_score
from megatron_rl.rollout import Prompt

if TYPE_CHECKING:
    import aiohttp

type Json = dict[str, Any]

MOST_BYTES = 32 * 2**20
"""In a server's answer."""
MOST_HELD_OUT = 10_000
_MOST_SESSIONS, _SEEDS = 4096, 2**31


class ServiceAgent(Agent):
    """A subclass writes `play`, which runs for at most `max_sessions` episodes at once."""

    max_sessions: int = 64
    """On each replica."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(**keys)
        self._given = set(keys)

    def configure(self, folder: Path) -> None:
        self.refuse(["tools", "environment_factory"], "the environment brings its own tools")
        if not 1 <= self.max_sessions <= _MOST_SESSIONS:
            raise UserError(f"max_sessions must be from 1 to {_MOST_SESSIONS:,}")
        self._slots = asyncio.Semaphore(self.max_sessions)
        super().configure(folder)

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        for key in keys:
            if key in self._given:
                raise UserError(f"{key} cannot be used, as {reason}; remove it")

    def check_chats(self, has_tools: bool) -> None:
        if self.prompting.tokenizer is None:
            return
        if not self.prompting.is_chat:
            raise UserError(f"{type(self).__name__} needs a chat template; set chat_template, and not raw_prompts")
        if has_tools:
            self._chat_style.format  # noqa: B018  (refuses a template whose calls cannot be read)

    async def episode(self, episode: Episode) -> Score:
        async with holding(self._slots, episode):
            return await self.play(episode)

    async def play(self, episode: Episode) -> Score:
        raise NotImplementedError


class SeededAgent(ServiceAgent, DatasetAgent):
    """Its tasks are a dataset's rows. With no dataset they are endless seeds, from which the server makes them."""

    @property
    def has_rows(self) -> bool:
        return bool(self.dataset or self.eval_dataset)

    def seeded_prompt(self, seed: int) -> Prompt:
        """Its row is the seed. The text stands in until the episode's first call, which replaces it."""
        return self.prompt("?", row=seed)

    def configure(self, folder: Path) -> None:
        if not self.has_rows:
            self.refuse(sorted(DatasetAgent.keys().keys() - Agent.keys().keys() - {"hold_out"}), "there is no dataset")
            if (self.hold_out or 0) > MOST_HELD_OUT:
                raise UserError(f"with no dataset, hold_out must be from 0 to {MOST_HELD_OUT:,}")
        super().configure(folder)

    def open(self, context: Context, trains: bool) -> None:
        if self.has_rows:
            super().open(context, trains)
            return
        Agent.open(self, context, trains)
        self.training, self.held_out, self.holds_out = None, None, True
        for reward in self.rubric.rewards.values():
            reward.check_columns([])

    def train_prompt(self, position: int, seed: int) -> Prompt:
        if self.has_rows:
            return super().train_prompt(position, seed)
        return self.seeded_prompt(random.Random(f"{seed} {position}").randrange(MOST_HELD_OUT, _SEEDS))

    def epoch_order(self, epoch: int, seed: int) -> ArrayLike | None:
        return super().epoch_order(epoch, seed) if self.has_rows else None

    def eval_prompts(self, limit: int) -> list[Prompt]:
        if self.has_rows:
            return super().eval_prompts(limit)
        return list(map(self.seeded_prompt, range(min(limit, self.hold_out or 0))))

    def facts(self) -> dict[str, str]:
        if self.has_rows:
            return super().facts()
        return {"rows": f"endless seeds to train on, {self.hold_out or 0:,} held out"}

    def fingerprint(self) -> str:
        return super().fingerprint() if self.has_rows else digest([self.seeded_prompt(0).content])


def checked_url(url: str | None, key: str = "url") -> str:
    if not url:
        raise UserError(f"{key} is missing; add the server's address")
    if not is_plain_url(url):
        raise UserError(f"{key} must be an address such as http://localhost:8000, with no user, password or query")
    return url.rstrip("/")


class Answer(NamedTuple):
    source: str
    status: int
    text: str

    @property
    def summary(self) -> str:
        return f"{self.source} answered {self.status}: {' '.join(self.text[:300].split())}"

    def json(self) -> Json:
        if self.status != 200:
            raise Outage(self.summary)
        return json_object(self.text, self.source)


class Client:
    """One episode's requests, which share cookies. They have no time limit but the episode's."""

    def __init__(self, session: "aiohttp.ClientSession", url: str, name: str) -> None:
        self._session, self._url, self._name = session, url, name

    async def post(self, route: str, body: object) -> Answer:
        import aiohttp

        source, data = f"{self._name}/{route}", json.dumps(body, default=str).encode()
        try:
            async with self._session.post(f"{self._url}/{route}", data=data, allow_redirects=False) as response:
                content = bytearray()
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > MOST_BYTES:
                        raise Outage(f"{source} answered with more than {MOST_BYTES:,} bytes")
        except (aiohttp.ClientError, OSError) as error:
            raise Outage(f"{source} cannot be reached ({error!s:.200})") from None
        return Answer(source, response.status, content.decode(errors="replace"))


@contextlib.asynccontextmanager
async def connect(url: str, name: str | None = None) -> AsyncIterator[Client]:
    """`name` stands for the address in messages."""
    import aiohttp

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(force_close=True),  # servers drop a connection that idles through a long turn
        cookie_jar=aiohttp.CookieJar(unsafe=True),  # or a host that is named by its IP address could set none
        headers={"Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(),
    ) as session:
        yield Client(session, url, name or url)


def json_object(text: str, source: str) -> Json:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise Outage(f"{source} answered {text!r:.100}, which is no JSON object")


def checked_reward(value: object, source: str) -> float:
    with contextlib.suppress(UserError):
        if isinstance(reward := checked_score(value), float):
            return reward
    raise Outage(f"{source} gave the reward {value!r:.60}, which is no finite number")
