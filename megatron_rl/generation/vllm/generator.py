"""vLLM servers as a Generator. Responses stream in on a thread, also while the trainer trains."""

import asyncio
import contextlib
import itertools
import math
import queue
import resource
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Container, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from megatron_rl.digests import digest
from megatron_rl.errors import Outage
from megatron_rl.generation.loops import Background
from megatron_rl.generation.protocol import Request, Sampling
from megatron_rl.generation.response import Pieces, Response
from megatron_rl.generation.vllm.fleet import UNSEEDED, Fleet, Load, Member, VllmSettings, adapter_in
from megatron_rl.generation.vllm.nccl import NcclTransfer
from megatron_rl.generation.vllm.server import ATTEMPTS, Fault, Sampled, pause_after
from megatron_rl.generation.vllm.transfer import Adapted, AdapterTransfer, Everyone, FolderTransfer, Layers, Transfer
from megatron_rl.rollout import Completion, Image, Rollout

_STEP_SECONDS = 0.5
_MOST_OPEN_FILES = 2**16


@dataclass(frozen=True)
class Probe:
    """A few tokens from one server, and its weights' dtype; or else why it gave none."""

    url: str
    rollout: Rollout | None = None
    dtype: str = ""
    fault: str = ""


class _ProbeResponse(Response):
    """Its tokens are not counted as sampled."""


class VllmGenerator:
    """One other thread may use `submit`, `step`, `prepare` and `tokens_sampled`, also outside `serving`."""

    has_time_limits = True

    def __init__(
        self,
        settings: VllmSettings,
        layers: Layers,
        dtype: torch.dtype,
        everyone: Everyone,
        beat: Callable[[], None] = lambda: None,
        warn: Callable[[str], None] = lambda line: None,
        must_stop: Callable[[], bool] = lambda: False,
        after_push: Callable[["VllmGenerator"], None] = lambda generator: None,
        adapted: Adapted | None = None,
    ) -> None:
        """Every rank makes one. With `adapted`, the adapters go alone for as long as the servers take them."""
        self.tokens_sampled = 0
        self._settings, self._everyone, self._warn = settings, everyone, warn
        self._beat, self._must_stop, self._after_push = beat, must_stop, after_push
        self._fleet = Fleet(settings, everyone.gather(uuid.uuid4().hex)[0], everyone.rank, warn)
        self._retries, self._push_seconds = 0, 0.0
        self._finished: queue.SimpleQueue[Completion | None] = queue.SimpleQueue()
        self._error: Exception | None = None
        self._connections = asyncio.Semaphore(_allow_open_files() // 2)
        self._background = Background(beat)
        self._main_thread = threading.current_thread()
        self._is_watching = self._only_merged = False
        self._pieces = Pieces(settings.tokenizer)
        self._transfer: Transfer = (
            NcclTransfer(settings.model, layers, dtype, everyone, self._fleet, self._background, self._gives_up)
            if settings.weights_dir is None
            else FolderTransfer(settings.weights_dir, settings.model, layers, dtype, everyone)
        )
        self._adapters = AdapterTransfer(settings, adapted, dtype, everyone) if adapted else None

    def take_metrics(self) -> dict[str, float]:
        metrics = {
            "vllm/servers_ready": sum(member.label is not None for member in self._fleet.members),
            "vllm/retries": self._retries,
            "time/push_weights": self._push_seconds,
        }
        self._retries, self._push_seconds = 0, 0.0
        return metrics

    @contextlib.contextmanager
    def serving(self, policy_version: int, exactly: bool = False) -> Iterator[None]:
        served, interval = self._fleet.version, 1 if exactly else self._settings.push_interval
        if served is None or not 0 <= policy_version - served < interval:
            self._push(policy_version, is_first=served is None)
            self._after_push(self)
        yield

    def prepare(self, image: Image) -> Image:
        """The servers have a vision tower of their own."""
        return image

    def submit(self, request: Request) -> None:
        async def respond() -> None:
            self._watch()
            async with self._connections:
                completion = await self._complete(request)
            # A server that returns masks gives log-probs within them, also to a request that keeps none.
            if not self._settings.logprobs_modes or self._settings.returns_masks != request.sampling.keeps_mask:
                completion.logprobs[:] = [math.nan] * len(completion.tokens)
            self._finished.put(completion)

        self._background.start(self._guarded(respond()))

    def step(self) -> list[Completion]:
        if threading.current_thread() is self._main_thread:  # another thread's beats would hide a hung trainer
            self._beat()  # every wait in the background has a limit of its own
        finished = []
        with contextlib.suppress(queue.Empty):
            finished.append(self._finished.get(timeout=_STEP_SECONDS))
            while True:
                finished.append(self._finished.get_nowait())
        self._raise_any_error()
        return list(filter(None, finished))

    def wake(self) -> None:
        """From any thread: the `step` that is waiting, or else the next one, returns at once."""
        self._finished.put(None)

    def probe(self, request: Request, seconds: float, urls: Container[str], insists: bool) -> list[Probe]:
        """On the first rank: what each of these servers samples within `seconds`. If it `insists`, a round in which
        none samples anything is repeated, since a server may be restarting."""
        fleet = self._fleet

        async def ask(member: Member) -> Probe:
            url, response = member.server.url, _ProbeResponse(request, self._pieces.watch(request.stop))
            try:
                async with asyncio.timeout(seconds):
                    fault = member.fault if member.label is None else await self._stream(response, member)
            except TimeoutError:
                fault = f"{url} sent no token for {seconds:g} s"
            if not (response.tokens and member.description):
                return Probe(url, fault=fault or member.fault)
            rollout = Rollout(request.prompt_tokens, response.tokens, logprobs=response.logprobs, images=request.images)
            rollout.sampling_mask = response.sampling_mask()
            return Probe(url, rollout, member.description.dtype)

        async def ask_all() -> list[Probe]:
            members = [member for member in fleet.members if member.server.url in urls]
            deadline = time.monotonic() + seconds
            for attempt in itertools.count(1):
                probes = await asyncio.gather(*map(ask, members))
                is_last = not insists or attempt == ATTEMPTS or time.monotonic() > deadline or self._must_stop()
                if is_last or any(probe.rollout for probe in probes):
                    break
                for member, probe in zip(members, probes, strict=True):
                    member.doubt(probe.fault)
                await asyncio.sleep(pause_after(attempt, self._settings.timeout))
                await fleet.until_usable()
            return probes

        return self._background.run(ask_all())

    def distrust_adapters(self, reason: str) -> bool:
        """If adapters have gone alone, merged weights take their place at once. Every rank calls this."""
        if self._adapters is None or self._fleet.version is None:
            return False
        self._adapters.obstacle, self._only_merged = reason, True
        self._push(self._fleet.version, is_first=False)
        return True

    def close(self) -> None:
        self._background.close()
        if self._everyone.rank == 0:
            self._transfer.close()

    def _push(self, version: int, is_first: bool) -> None:
        started, adapters, leads = time.perf_counter(), self._adapters, self._everyone.rank == 0
        if adapters is not None and is_first and leads:
            self._background.run(adapters.survey(member.server for member in self._fleet.members))
        self._drop_unfit_adapters()
        if self._adapters is not None:
            self._push_by(self._adapters, version, is_first)
            self._drop_unfit_adapters()
        if self._adapters is None:
            self._push_by(self._transfer, version, is_first)
            if adapters is not None and leads:  # only now, as a server may have been reading its files
                adapters.close()
        self._push_seconds += time.perf_counter() - started

    def _drop_unfit_adapters(self) -> None:
        if self._adapters is not None and (obstacle := self._everyone.gather(self._adapters.obstacle)[0]):
            self._adapters = None
            if self._everyone.rank == 0:
                self._warn(f"vLLM gets merged weights, since {obstacle}")

    def _push_by(self, transfer: Transfer, version: int, is_first: bool) -> None:
        """Generation goes on while a folder is written, and rests only while the servers take the weights."""
        fleet, leads = self._fleet, self._everyone.rank == 0
        load = transfer.publish(version)
        if not leads:
            self._background.run(fleet.want(version, None, self._only_merged))
        self._everyone.gather(None)
        if leads:
            self._background.run(self._lead(version, load))
        transfer.stream()
        if leads:
            self._background.run(fleet.settle(is_first, self._gives_up))
            self._raise_any_error()
            transfer.retire()
        self._everyone.gather(None)
        self._background.run(fleet.look_again())

    async def _lead(self, version: int, load: Load) -> None:
        await self._fleet.want(version, load, self._only_merged)
        self._watch()

    def _gives_up(self) -> bool:
        """Whether a push should wait no longer."""
        is_unfit = self._adapters is not None and self._adapters.obstacle is not None
        return self._must_stop() or self._error is not None or is_unfit

    def _watch(self) -> None:
        """On the background loop. Ranks that have no requests leave the servers alone."""
        if not self._is_watching:
            for member in self._fleet.members:
                self._background.start(self._guarded(self._fleet.watch(member)))
        self._is_watching = True

    async def _guarded(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Exception as error:
            self._error = self._error or error
            self._finished.put(None)
            await self._fleet.look_again()

    def _raise_any_error(self) -> None:
        if self._error is not None:
            raise self._error

    async def _complete(self, request: Request) -> Completion:
        """However often its stream is cut, by a push or by a fault, a response goes on from its tokens so far."""
        response, fleet, failed_on = Response(request, self._pieces.watch(request.stop)), self._fleet, list[Member]()
        while response.finish_reason is None:
            member, engine = await fleet.choose(request, failed_on)
            had, version = len(response.tokens), fleet.version
            fault = await self._stream(response, member, engine)
            if len(response.tokens) > had:
                failed_on.clear()
            if fault is not None and response.finish_reason is None and version == fleet.version:
                self._retries += 1
                failed_on.append(member)
                member.doubt(fault)
                if len(failed_on) >= ATTEMPTS:
                    raise Outage(f"a request to vLLM failed {ATTEMPTS} times in a row; last, {fault}")
                await asyncio.sleep(pause_after(len(failed_on), self._settings.timeout))
        return response.completion(response.finish_reason)

    async def _stream(self, response: Response, member: Member, engine: int | None = None) -> str | None:
        """What went wrong, if anything. The reading is a task of its own, which the fleet may cancel."""
        assert member.label is not None and self._fleet.version is not None
        if not member.streams:
            member.heard_at = time.monotonic()
        named = engine if member.engines > 1 else None
        # Labels come only if the server ends the response, and a request is bound to its adapter.
        is_kept = self._settings.keeps_cache and not (response.request.stop or adapter_in(member.label))
        task = asyncio.create_task(self._read(response, member, named, member.label, self._fleet.version, is_kept))
        member.streams.add(task)
        if is_kept:
            member.kept_streams.add(task)
        member.streams_by_engine[engine] += 1
        try:
            await asyncio.wait([task])
            return member.fault if task.cancelled() else task.result()
        except Fault as fault:
            return str(fault)
        finally:
            task.cancel()
            member.streams.remove(task)
            member.kept_streams.discard(task)
            member.streams_by_engine[engine] -= 1

    async def _read(
        self, response: Response, member: Member, engine: int | None, label: str, version: int, is_kept: bool
    ) -> str | None:
        request, had = response.request, len(response.tokens)
        response.versions[had] = version
        prompt = request.prompt_tokens + response.tokens
        # vLLM may begin a seed's draws anew with each request, and a continuation must not repeat them.
        seed = int(np.random.SeedSequence([request.seed, len(prompt)]).generate_state(1, np.uint64)[0]) >> 1
        stops = sorted(self._settings.tokenizer.stop_tokens)
        count, is_seeded = request.max_new_tokens - had, not label.endswith(UNSEEDED)
        sampling = request.sampling
        if self._settings.returns_masks and not sampling.temperature:  # such a server refuses temperature 0
            sampling = Sampling(top_k=1)
        labels: dict[int, str] = {}
        since_a_push: list[Sampled] = []
        stream = member.server.sample(
            prompt,
            count,
            sampling,
            seed if is_seeded else None,
            stops,
            request.images,
            engine,
            adapter_in(label),
            cache_salt=digest(label) if self._settings.keeps_cache else None,
            on_labels=labels.update if is_kept else None,
        )
        async with contextlib.aclosing(stream):
            async for sampled in stream:
                if len(response.tokens) == had and not since_a_push and await member.fresh_label() != label:
                    return f"{member.server.url} no longer had the weights that were pushed"
                if member.label != label and not is_kept:  # httpx can lose a cancellation
                    return member.fault
                member.heard_at = time.monotonic()
                if member.label != label or since_a_push:
                    since_a_push += sampled
                    continue
                for each in sampled:
                    self._append(response, each)
                    if response.finish_reason is not None:
                        return None
        self._append_labelled(response, since_a_push, {had + start: each for start, each in labels.items()})
        return None if response.finish_reason else f"{member.server.url} ended a response early"

    def _append_labelled(self, response: Response, tokens: list[Sampled], labels: dict[int, str]) -> None:
        """The labels are by the response's token at which each begins. Tokens of no known version are left out."""
        for each in tokens:
            place = len(response.tokens)
            start = max((start for start in labels if start <= place), default=None)
            version = None if start is None else self._fleet.version_in(labels[start])
            if version is None or response.finish_reason is not None:
                return
            response.versions[place] = version
            self._append(response, each)

    def _append(self, response: Response, sampled: Sampled) -> None:
        token, logprob, kept = sampled
        if logprob is None or not math.isfinite(logprob):
            raise RuntimeError("vLLM's logits are NaN or infinite, so the policy's weights are damaged or diverged")
        response.tokens.append(token)
        response.logprobs.append(logprob)
        if kept is not None:
            response.add_set(len(kept), kept.data)
        if not isinstance(response, _ProbeResponse):
            self.tokens_sampled += 1
        words = response.stop_words
        if token in self._settings.tokenizer.stop_tokens or (words is not None and words.end(response.tokens)):
            response.finish_reason = "stop"
        elif len(response.tokens) == response.request.max_new_tokens:
            response.finish_reason = "length"


def _allow_open_files() -> int:
    """Each stream is a connection, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    except (OSError, ValueError):
        return soft
    return wanted
