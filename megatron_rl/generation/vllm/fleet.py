"""The servers as one rank sees them: which have the weights that it wants, and bringing the others there.

Each load of weights ends with a label that is never used again. A server that gives the same label before a request
and after its first token is the same process with the same weights, and the next load begins by aborting the request.
A request that is kept across loads learns from the server, at its end, under which label each token was sampled.
"""

import asyncio
import contextlib
import re
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.envs.prompting import Tokenizer
from megatron_rl.errors import Outage, UserError
from megatron_rl.generation.protocol import Request, Sampling
from megatron_rl.generation.vllm.server import (
    ATTEMPTS,
    OLDEST_VERSION,
    Description,
    ErrorReply,
    Fault,
    Server,
    Unfit,
    pause_after,
)
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.lora import Lora

type Load = Callable[[Server, bool], Awaitable[str | None]]
"""Puts one version's weights into a paused server, and returns the name of the adapter that requests must ask for, if
any. The flag says that its process is new to this run."""

RAW, PROCESSED = "raw_logprobs", "processed_logprobs"
_OURS = "megatron_rl"
UNSEEDED = ":unseeded"
"""A label ends with this to tell every rank that the server must get no seeds."""
_ENGINES = ":engines="
"""In a label, this tells every rank how many data-parallel engines the server has."""
_ADAPTER = ":adapter="
"""In a label, this tells every rank which adapter to ask for."""
_LEAD_FOR_A_SHARED_PROMPT = 16  # how many more requests an engine may have, and still get one whose prompt it knows
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples spread evenly, however many ranks have requests


def fitting_modes(sampling: Sampling, temperature: float) -> tuple[str, ...]:
    """The `--logprobs-mode`s that give a trainer's log-probs at `temperature`, which know of top-k and top-p only
    through the sampling mask."""
    fits = {
        PROCESSED: (sampling.keeps_mask or not sampling.truncates) and temperature == sampling.logprob_temperature,
        RAW: temperature == 1 and not sampling.keeps_mask,
    }
    return tuple(mode for mode in fits if fits[mode])


@dataclass(frozen=True)
class VllmSettings:
    urls: tuple[str, ...]
    model: HuggingFaceModel
    tokenizer: Tokenizer
    max_length: int
    logprobs_modes: tuple[str, ...]
    """Those that fit. With none, the servers' log-probs are dropped."""
    weights_dir: Path | None
    """None if the weights go by NCCL."""
    push_interval: int = 1
    timeout: float = 600.0
    returns_masks: bool = False
    """Whether the servers must have `--return-sampling-mask`."""
    wants_float32_head: bool = False
    lora: Lora | None = None
    """Set if servers that take adapters can be sent those alone."""
    keeps_cache: bool = False
    """Whether requests go on across a push, with the keys and values that older weights computed."""


def adapter_in(label: str) -> str | None:
    found = re.search(rf"{_ADAPTER}([^:]+)", label)
    return found[1] if found else None


class Member:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.label: str | None = None
        """Set while it is known to have the wanted weights."""
        self.description: Description | None = None
        self.fault = self.lacks_weights = f"{server.url} has not got the current weights"
        self.has_served = self.is_missed = self.is_unfit = False
        self.is_doubted = False
        """A request has failed on it, and it has not answered since."""
        self.refusals = 0
        self.streams: set[asyncio.Task[str | None]] = set()
        self.kept_streams: set[asyncio.Task[str | None]] = set()
        """Those of them that go on across a push."""
        self.streams_by_engine: Counter[int | None] = Counter()
        self.heard_at = time.monotonic()
        self.looked_for: int | None = None
        """The version wanted when it was last found ready, or could not be made so."""
        self.wake = asyncio.Event()
        self._asking = asyncio.Lock()
        self._next_answer: asyncio.Task[str | None] | None = None

    @property
    def takes_requests(self) -> bool:
        return self.label is not None and not self.is_doubted

    @property
    def engines(self) -> int:
        found = re.search(rf"{_ENGINES}(\d+)", self.label or "")
        return int(found[1]) if found else 1

    def doubt(self, fault: str) -> None:
        """A dying server can refuse requests while a question to it hangs. That must not use up their attempts."""
        self.is_doubted, self.fault = True, fault
        self.wake.set()

    async def fresh_label(self) -> str | None:
        """From a question put after this call began. Callers that arrive together share one."""
        if self._next_answer is None:
            self._next_answer = asyncio.create_task(self._ask())
        return await asyncio.shield(self._next_answer)

    def withdraw(self, fault: str | None = None, is_for_a_push: bool = False) -> None:
        self.label, self.fault = None, fault or self.fault
        for stream in self.streams - self.kept_streams if is_for_a_push else self.streams:
            stream.cancel()

    async def _ask(self) -> str | None:
        async with self._asking:
            self._next_answer = None
            try:
                return await self.server.label(self.server.timeout / 4)
            except Fault as fault:
                self.fault = str(fault)
                return None


class Fleet:
    """Lives on the background loop. Only the rank that is given a `Load` changes the servers."""

    def __init__(self, settings: VllmSettings, run: str, rank: int, warn: Callable[[str], None]) -> None:
        members = [Member(Server(url, settings.timeout)) for url in settings.urls]
        first = rank % len(members)  # so that ranks break ties differently
        self.members = members[first:] + members[:first]
        self.version: int | None = None
        self._settings, self._run, self._warn = settings, run, warn
        self._load: Load | None = None
        self._changed = asyncio.Event()
        self._engine_offset = rank // len(members) * _GOLDEN_RATIO % 1
        self._only_merged = False
        self._homes: dict[int, tuple[Member, int]] = {}
        """By a prompt's hash, the server and engine that were last sent it."""

    async def want(self, version: int, load: Load | None, only_merged: bool = False) -> None:
        """With `only_merged`, a server that has this version as an adapter does not count as having it."""
        self.version, self._load, self._only_merged = version, load, only_merged
        self._homes.clear()  # as the prefix caches will be
        for member in self.members:
            member.withdraw(member.lacks_weights, is_for_a_push=True)
        await self.look_again()

    async def look_again(self) -> None:
        self._changed.set()
        for member in self.members:
            member.wake.set()

    async def settle(self, needs_all: bool, must_stop: Callable[[], bool]) -> None:
        """Until each server has the weights or has failed to take them, and one has them. One that was missed before
        is not waited for: a lost node gives no refusal, and would cost every push a timeout."""

        def is_settled() -> bool:
            ready = [member.label is not None for member in self.members]
            tried = all(member.looked_for == self.version or member.is_missed for member in self.members)
            return must_stop() or all(ready) or (not needs_all and tried and any(ready))

        if await self._until(is_settled):
            return
        if needs_all:
            raise UserError(f"after {self._settings.timeout:g} s, {self._faults()}; start it, or correct --rl-vllm-url")
        if not any(member.label for member in self.members):
            raise self._outage()

    async def until_tried(self, is_excused: Callable[[Member], bool]) -> None:
        """Until each server has the weights, has failed to take them, was missed before or `is_excused`. The others
        may be paused meanwhile, so this gives up after a quarter of the timeout."""

        def is_tried(member: Member) -> bool:
            return member.looked_for == self.version or member.is_missed or is_excused(member)

        await self._until(lambda: all(map(is_tried, self.members)), self._settings.timeout / 4)

    async def until_usable(self) -> None:
        if not await self._until(lambda: any(member.takes_requests for member in self.members)):
            raise self._outage()

    async def choose(self, request: Request, avoided: Container[Member]) -> tuple[Member, int]:
        """The least busy engine and its server, except that a group stays together, for the prefix cache."""
        await self.until_usable()
        ready = [member for member in self.members if member.takes_requests]
        ready = [member for member in ready if member not in avoided] or ready
        streams = {
            (member, engine): member.streams_by_engine[engine]
            for member in ready
            for engine in self._engines_of(member)
        }
        best = min(streams, key=lambda place: (streams[place], len(place[0].streams)))
        prompt = hash((*request.prompt_tokens, *(image.data for image in request.images)))
        home = self._homes.get(prompt, best)
        if home not in streams or streams[home] >= streams[best] + _LEAD_FOR_A_SHARED_PROMPT:
            home = best
        self._homes[prompt] = home
        return home

    async def watch(self, member: Member) -> None:
        """Poll a server, and push the wanted weights whenever it lacks them, for as long as the run lasts."""
        while True:
            member.wake.clear()
            timeout = member.server.timeout
            label, version, load = await member.fresh_label(), self.version, self._load
            if member.streams and time.monotonic() - member.heard_at > timeout:
                member.withdraw(f"{member.server.url} sent no token for {timeout:g} s")
            is_barred = self._only_merged and adapter_in(label or "")
            if label is not None and label.startswith(f"{_OURS}:{self._run}:{version}:") and not is_barred:
                if label != member.label:
                    member.withdraw(is_for_a_push=True)
                member.label, member.has_served = label, True
                member.is_missed = member.is_doubted = member.is_unfit = False
            else:
                is_ours = label is not None and self.version_in(label) is not None
                member.withdraw(None if label is None else member.lacks_weights, is_for_a_push=is_ours)
                if load is not None and label is not None and await self._try_push(member, label, version, load):
                    continue
                if load is not None and not (member.is_missed or member.is_unfit):
                    member.is_missed = True
                    self._warn(f"{member.fault}; trying again")
            member.looked_for = version
            self._changed.set()
            pause = pause_after(member.refusals, timeout) if member.refusals else min(1, timeout / 100)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(member.wake.wait(), pause)

    def version_in(self, label: str) -> int | None:
        """Of the tokens that are sampled under it. None if it is not this run's."""
        found = re.match(rf"{_OURS}:{self._run}:(?:loading:)?(\d+)", label)
        return int(found[1]) if found else None

    def _engines_of(self, member: Member) -> list[int]:
        """In this rank's own order, so that ranks break ties differently."""
        count = member.engines
        first = int(self._engine_offset * count)
        return [*range(first, count), *range(first)]

    async def _try_push(self, member: Member, label: str, version: int | None, load: Load) -> bool:
        server, ours = member.server, f"{_OURS}:{self._run}"
        is_new, member.is_unfit = not label.startswith(ours), False
        if is_new and member.has_served and label.startswith(f"{_OURS}:"):
            raise UserError(f"another run has put its weights into {server.url}; give each run its own servers")
        try:
            if is_new:
                member.description = await server.describe()
                self._check(member, member.description)
            keeps = self._settings.keeps_cache and not is_new
            await server.call("/pause?mode=keep&clear_cache=false" if keeps else "/pause?mode=abort")
            await server.set_label(loading := f"{ours}:loading:{version}")
            adapter = await load(server, is_new)
            # Kept requests hold their blocks, so no reset can succeed. Each label's requests have a salt instead.
            if not keeps and not (await server.call("/reset_prefix_cache")).get("success"):
                raise ErrorReply(f"{server.url} could not reset its prefix cache")
            await server.call("/resume")
            if await server.label(server.timeout) != loading:
                raise Fault(f"{server.url} restarted while it took the weights")
            ending = f"{_ENGINES}{member.description.engines}" if member.description else ""
            ending += f"{_ADAPTER}{adapter}" if adapter else ""
            ending += "" if member.description and member.description.takes_seeds else UNSEEDED
            await server.set_label(f"{ours}:{version}:{uuid.uuid4().hex}{ending}")
        except Fault as fault:
            member.fault, member.is_unfit = str(fault), isinstance(fault, Unfit)
            member.refusals += isinstance(fault, ErrorReply)
            if member.refusals < ATTEMPTS:
                return False
            failure = f"{ATTEMPTS} pushes in a row failed; last, {member.fault}"
            folder = f", and that it can read {self._settings.weights_dir}" if self._settings.weights_dir else ""
            advice = f"check that it serves the architecture of {self._settings.model.name}{folder}"
            raise (Outage(failure) if member.has_served else UserError(f"{failure}; {advice}")) from None
        member.refusals = 0
        if is_new and member.has_served:
            self._warn(f"{server.url} was restarted, and has been given the weights of step {version} again")
        return True

    def _check(self, member: Member, server: Description) -> None:
        url, settings = member.server.url, self._settings
        if server.is_too_old and not (member.has_served or member.refusals):
            self._warn(f"{url} runs vLLM {server.version}, which is not supported; start {OLDEST_VERSION} or later")
        if settings.wants_float32_head and not (server.has_float32_head or member.has_served or member.refusals):
            self._warn(
                f"--rl-fp32-logits does not reach {url}, which rounds its logits to {server.dtype}; "
                """start it with --hf-overrides '{"head_dtype": "float32"}'"""
            )
        if settings.returns_masks and not server.returns_masks:
            raise UserError(
                f"{url} does not return the sets of --rl-keep-sampling-mask; start it with --return-sampling-mask "
                f"--logprobs-mode {PROCESSED} --enable-scale-out"
            )
        modes = settings.logprobs_modes or (PROCESSED, RAW)
        if server.logprobs_mode not in modes:
            raise UserError(
                f"{url} reports {server.logprobs_mode}, which with these sampling settings are not the trainer's "
                f"log-probs; start it with --logprobs-mode {modes[0]}"
            )
        if server.max_length < settings.max_length:
            raise UserError(
                f"{url} takes {server.max_length} tokens, and sequences may reach {settings.max_length}; raise its "
                f"--max-model-len, or pass --inference-max-seq-length {server.max_length}"
            )
        if settings.weights_dir is None and server.transfer_backend != "nccl":
            raise UserError(
                f"""{url} cannot receive weights by NCCL; start it with --weight-transfer-config '{{"backend": """
                """"nccl"}', or pass --rl-vllm-push folder"""
            )

    async def _until(self, holds: Callable[[], bool], seconds: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds or self._settings.timeout):
                while not holds():
                    self._changed.clear()
                    await self._changed.wait()
        return holds()

    def _faults(self) -> str:
        return "; ".join(member.fault for member in self.members if not member.takes_requests)

    def _outage(self) -> Outage:
        return Outage(
            f"no vLLM server has been usable for {self._settings.timeout:g} s (--rl-vllm-timeout): {self._faults()}"
        )
