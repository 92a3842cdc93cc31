"""Weights to the servers through a folder that they share with the trainer: whole, or as an adapter."""

import asyncio
import contextlib
import functools
import shutil
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from megatron_rl.generation.vllm.fleet import Load, VllmSettings
from megatron_rl.generation.vllm.server import LOADS_ADAPTERS, ErrorReply, Fault, Server, Unfit
from megatron_rl.models.export import write_in_parts
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.lora import write_adapter
from megatron_rl.storage.checkpoints import iteration_name

type Layers = Callable[[], Iterable[Iterable[tuple[str, Tensor]]]]
"""The policy's present weights under their Hugging Face names, a layer at a time. Every rank gets as many layers, and
each tensor is on one rank. vLLM holds back what it has of a module until all of it has come, so the order matters."""

_OUR_ADAPTERS = "megatron_rl-"
_MAX_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # vLLM takes no others


class Everyone(Protocol):
    """All the ranks of the run."""

    rank: int

    def gather[T](self, value: T) -> list[T]: ...


class Transfer(Protocol):
    def publish(self, version: int) -> Load:
        """On every rank. The first rank's result works from any thread, however the policy moves on."""

    def stream(self) -> None:
        """On every rank, once the fleet has that result: whatever the servers cannot fetch by themselves."""

    def retire(self) -> None:
        """On the first rank: forget all but the last version."""

    def close(self) -> None:
        """On the first rank."""


class FolderTransfer:
    """Each version is an export of its own, which appears only once it is whole."""

    def __init__(
        self, folder: Path, model: HuggingFaceModel, layers: Layers, dtype: torch.dtype, everyone: Everyone
    ) -> None:
        self._folder, self._model, self._layers, self._dtype, self._everyone = folder, model, layers, dtype, everyone
        self._last: Path | None = None

    def publish(self, version: int) -> Load:
        self._last, everyone = self._folder / iteration_name(version), self._everyone
        write_in_parts(self._model, self._layers(), self._last, self._dtype, everyone.rank, everyone.gather)
        return functools.partial(_reload, self._last)

    def stream(self) -> None:
        """The servers read the folder."""

    def retire(self) -> None:
        _remove_versions(self._folder, but=self._last)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


@dataclass(frozen=True)
class Adapted:
    """A policy under LoRA. Every rank calls both."""

    frozen: Layers
    adapters: Callable[[], dict[str, Tensor]]
    """All of them, on the first rank."""


class AdapterTransfer:
    """Each version is an adapter, under a name that is never used again.

    A server's process gets the frozen weights once, since it may hold any others, such as an earlier run's.
    """

    def __init__(self, settings: VllmSettings, policy: Adapted, dtype: torch.dtype, everyone: Everyone) -> None:
        assert settings.weights_dir is not None and settings.lora is not None
        self.obstacle: str | None = None
        """Why some server cannot be served in this way. Only the first rank's counts."""
        self._model, self._lora, self._folder = settings.model, settings.lora, settings.weights_dir / "adapters"
        self._adapters, self._dtype, self._leads = policy.adapters, dtype, everyone.rank == 0
        self._frozen = FolderTransfer(settings.weights_dir / "frozen", settings.model, policy.frozen, dtype, everyone)
        self._load_frozen: Load | None = None
        self._last: Path | None = None
        self._prefix = f"{_OUR_ADAPTERS}{uuid.uuid4().hex}-"
        self._has_taken_one: set[str] = set()
        self._refusals: dict[str, str] = {}

    async def survey(self, servers: Iterable[Server]) -> None:
        """Find an obstacle before anything is written. A server that is not up yet is asked when it is."""

        async def ask(server: Server) -> None:
            with contextlib.suppress(Fault):
                await self._check(Server(server.url, server.timeout / 4))

        await asyncio.gather(*map(ask, servers))

    def publish(self, version: int) -> Load:
        self._load_frozen = self._load_frozen or self._frozen.publish(version)
        self._last, adapters = self._folder / iteration_name(version), self._adapters()
        if self._leads:
            write_adapter(self._lora, self._model, adapters, self._last, self._dtype)
        return functools.partial(self._load, self._last, self._load_frozen)

    def stream(self) -> None:
        """The servers read the folder."""

    def retire(self) -> None:
        _remove_versions(self._folder, but=self._last)

    def close(self) -> None:
        """The last adapter stays, as a server may be using it."""
        self._frozen.close()

    async def _load(self, folder: Path, load_frozen: Load, server: Server, is_new: bool) -> str:
        if not is_new and server.url in self._refusals:
            raise Unfit(self._refusals[server.url])
        self._refusals.pop(server.url, None)
        earlier = [name for name in await server.models() if name.startswith(_OUR_ADAPTERS)]
        if is_new or not any(name.startswith(self._prefix) for name in earlier):
            await self._check(server)
            await load_frozen(server, is_new)
        try:
            await server.load_adapter(name := self._prefix + uuid.uuid4().hex, folder)
        except ErrorReply as refusal:
            if server.url in self._has_taken_one:
                raise
            raise self._unfit(server, str(refusal)) from None
        self._has_taken_one.add(server.url)
        for each in earlier:
            await server.unload_adapter(each)
        return name

    async def _check(self, server: Server) -> None:
        rank = self._lora.rank
        if (await server.describe()).max_adapter_rank < rank:
            allowed = next((each for each in _MAX_LORA_RANKS if each >= rank), None)
            flags = f"{LOADS_ADAPTERS}=1 and --enable-lora --max-lora-rank {allowed}, and no --lora-target-modules"
            advice = f"; to send those alone, start it with {flags}" if allowed else ""
            raise self._unfit(server, f"{server.url} takes no adapters of rank {rank}{advice}")

    def _unfit(self, server: Server, reason: str) -> Unfit:
        self.obstacle = self._refusals[server.url] = reason
        return Unfit(reason)


async def _reload(path: Path, server: Server, is_new: bool) -> None:
    await server.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}})


def _remove_versions(folder: Path, but: Path | None) -> None:
    for path in folder.glob("*iter_*"):
        if path != but:
            shutil.rmtree(path, ignore_errors=True)
