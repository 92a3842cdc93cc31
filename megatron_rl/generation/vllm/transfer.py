"""Weights to the servers, through a folder that they share with the trainer, or over NCCL.

Every rank calls `publish`. The first rank's result works from any thread, however the policy moves on, and its
`retire` forgets all but the last version.
"""

import asyncio
import contextlib
import functools
import shutil
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import httpx
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.device.machine import current_device
from megatron_rl.generation.loops import DaemonThreads
from megatron_rl.generation.vllm.fleet import Load
from megatron_rl.generation.vllm.server import ErrorReply, Fault, Server
from megatron_rl.models.export import write_export
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.storage.checkpoints import iteration_name

if TYPE_CHECKING:
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

type Tensors = Callable[[], Iterable[tuple[str, Tensor]]]
"""The policy's present weights under their Hugging Face names, each on one rank."""


class Everyone(Protocol):
    """All the ranks of the run."""

    rank: int

    def gather[T](self, value: T) -> list[T]: ...


class FolderTransfer:
    """Each version is an export of its own, which appears only once it is whole."""

    def __init__(
        self, folder: Path, model: HuggingFaceModel, tensors: Tensors, dtype: torch.dtype, everyone: Everyone
    ) -> None:
        self._folder, self._model, self._tensors, self._dtype, self._everyone = folder, model, tensors, dtype, everyone
        self._last: Path | None = None

    def publish(self, version: int) -> Load:
        self._last = self._folder / iteration_name(version)
        write_export(self._model, self._tensors(), self._last, self._dtype, self._everyone.rank, self._everyone.gather)
        return functools.partial(_reload, self._last)

    def retire(self) -> None:
        for path in self._folder.glob("*iter_*"):
            if path != self._last:
                shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


async def _reload(path: Path, server: Server, is_new: bool) -> None:
    await server.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}})


class NcclTransfer:
    """By vLLM's weight-transfer API. Not yet run on a GPU.

    The first rank keeps the last version in host memory, so that it can serve a restarted server while training goes
    on. It has a group with each server, so that one that dies leaves the others' intact.
    """

    def __init__(self, tensors: Tensors, dtype: torch.dtype, everyone: Everyone) -> None:
        self._tensors, self._dtype, self._everyone, self._device = tensors, dtype, everyone, current_device()
        self._groups: dict[str, PyNcclCommunicator] = {}

    def publish(self, version: int) -> Load:
        return functools.partial(self._load, self._on_first_rank())

    def retire(self) -> None:
        """A version lives as long as its `Load`."""

    def close(self) -> None:
        self._groups.clear()

    def _on_first_rank(self) -> dict[str, Tensor]:
        """Through each rank's host memory: gathering is collective, and a send in its midst would block it."""
        own = {name: tensor.to("cpu", self._dtype, copy=True).contiguous() for name, tensor in self._tensors()}
        shapes = self._everyone.gather({name: tensor.shape for name, tensor in own.items()})
        if self._everyone.rank != 0:
            for tensor in own.values():
                dist.send(tensor.to(self._device), dst=0)
            return {}
        for rank, theirs in list(enumerate(shapes))[1:]:
            for name, shape in theirs.items():
                dist.recv(tensor := torch.empty(shape, dtype=self._dtype, device=self._device), src=rank)
                own[name] = tensor.cpu()
        return own

    async def _load(self, weights: dict[str, Tensor], server: Server, is_new: bool) -> None:
        group = self._groups.pop(server.url, None)  # a transfer that fails leaves its group unusable
        if group is None or is_new:
            group = await self._join(server)
        update = {
            "names": list(weights),
            "dtype_names": [str(self._dtype).removeprefix("torch.")] * len(weights),
            "shapes": [list(tensor.shape) for tensor in weights.values()],
        }
        await server.call("/start_weight_update")
        await self._meet(server, "/update_weights", {"update_info": update}, lambda: self._send(group, weights))
        await server.call("/finish_weight_update", {})
        self._groups[server.url] = group

    async def _join(self, server: Server) -> "PyNcclCommunicator":
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        workers = (await server.call("/get_world_size", method="GET"))["world_size"]
        address, port = _own_address(server.url)
        meeting = {"master_address": address, "master_port": port, "world_size": 1 + workers}
        body = {"init_info": {**meeting, "rank_offset": 1, "packed": False}}
        return await self._meet(server, "/init_weight_transfer_engine", body, lambda: trainer_init(meeting))

    def _send(self, group: "PyNcclCommunicator", weights: dict[str, Tensor]) -> None:
        stream = torch.cuda.Stream() if self._device.type == "cuda" else None  # training's may be busy
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            for tensor in weights.values():
                group.broadcast(tensor.to(self._device), src=0, stream=stream)
        if stream is not None:
            stream.synchronize()

    async def _meet[T](self, server: Server, path: str, body: object, own_side: Callable[[], T]) -> T:
        """The call and `own_side` each block until the other has come. If the server dies, NCCL may never return."""

        def work() -> T:
            try:
                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                return own_side()
            except Exception as error:
                raise ErrorReply(f"the NCCL transfer to {server.url} failed ({error!r})") from None

        outcome = DaemonThreads(thread_name_prefix="vllm-transfer").submit(work)
        try:
            async with asyncio.timeout(server.timeout):
                return (await asyncio.gather(asyncio.wrap_future(outcome), server.call(path, body)))[0]
        except TimeoutError:
            raise Fault(f"the NCCL transfer to {server.url} did not end in time") from None


def _own_address(url: str) -> tuple[str, int]:
    """That of the interface which leads to the server, and a free port on it. Nothing is sent."""
    try:
        family, kind, _, _, place = socket.getaddrinfo(httpx.URL(url).host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route, socket.socket(family) as listener:
            route.connect(place)
            listener.bind((route.getsockname()[0], 0))
            return listener.getsockname()[:2]
    except OSError as error:
        raise Fault(f"there is no route to {url} ({error})") from None
