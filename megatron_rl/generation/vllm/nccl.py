"""Weights to the servers from device to device, by vLLM's weight-transfer API. Not yet run on a GPU.

The ranks gather one layer, and fill buckets with it on the first rank's device. That rank broadcasts each bucket to
every server, in a group of its own, so that one that dies leaves the others' intact.
"""

import asyncio
import contextlib
import functools
import itertools
import math
import socket
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import httpx
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.device.machine import current_device
from megatron_rl.endpoints import interface_towards
from megatron_rl.generation.loops import Background, DaemonThreads
from megatron_rl.generation.vllm.fleet import Fleet, Load
from megatron_rl.generation.vllm.server import ErrorReply, Fault, Server
from megatron_rl.generation.vllm.transfer import Everyone, Layers
from megatron_rl.models.huggingface import HuggingFaceModel

if TYPE_CHECKING:
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

_BUCKET_BYTES = 2**30  # a larger tensor has a bucket to itself
_ALIGNMENT = 16  # some versions of vLLM pad a tensor to this, so one that they would pad is a bucket's last
# vLLM cuts a call's tensors into broadcasts at this size, which it does not allocate. So each call is one broadcast.
_PACKING = {"packed": True, "packed_buffer_size_bytes": 2**62, "packed_num_buffers": 1}


class _Entry(NamedTuple):
    """A tensor, and the rank that has it."""

    rank: int
    name: str
    shape: list[int]
    dtype: torch.dtype


class _Bucket(NamedTuple):
    entries: list[_Entry]
    values: Tensor
    """Those of all its tensors, end to end."""


class _Link:
    """The first rank's group with one server."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # training's may be busy
        self._group: PyNcclCommunicator | None = None

    async def begin(self, server: Server) -> None:
        if self._group is None:
            self._group = await self._join(server)
            # An update that was cut short is still open, or has left modules half loaded, which would count their
            # first tensors twice. Only finishing one clears those.
            with contextlib.suppress(ErrorReply):
                await server.call("/start_weight_update")
            await server.call("/finish_weight_update", {})
        await server.call("/start_weight_update")

    async def send(self, server: Server, bucket: _Bucket, seconds: float) -> None:
        update = {
            "names": [entry.name for entry in bucket.entries],
            "dtype_names": [str(bucket.values.dtype).removeprefix("torch.")] * len(bucket.entries),
            "shapes": [entry.shape for entry in bucket.entries],
        }
        broadcast = functools.partial(self._broadcast, bucket.values)
        await self._meet(server, "/update_weights", {"update_info": update}, broadcast, seconds)

    def abort(self) -> None:
        """A broadcast that no server receives would stay on the device, and block whatever waits for all of that."""
        if self._group is not None:
            DaemonThreads(thread_name_prefix="vllm-transfer").submit(self._group.destroy)

    async def _join(self, server: Server) -> "PyNcclCommunicator":
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        workers = (await server.call("/get_world_size", method="GET"))["world_size"]
        address, port = _own_address(server.url)
        meeting = {"master_address": address, "master_port": port, "world_size": 1 + workers}
        body, join = {"init_info": {**meeting, "rank_offset": 1, **_PACKING}}, functools.partial(trainer_init, meeting)
        return await self._meet(server, "/init_weight_transfer_engine", body, join, server.timeout)

    def _broadcast(self, values: Tensor) -> None:
        assert self._group is not None
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            self._group.broadcast(values.to(self._device).view(torch.uint8), src=0, stream=self._stream)
        if self._stream is not None:
            self._stream.synchronize()

    async def _meet[T](self, server: Server, path: str, body: object, own_side: Callable[[], T], seconds: float) -> T:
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
            async with asyncio.timeout(seconds):
                return (await asyncio.gather(asyncio.wrap_future(outcome), server.call(path, body)))[0]
        except TimeoutError:
            raise Fault(f"the NCCL transfer to {server.url} did not end in time") from None


@dataclass
class _Feed:
    """One version's buckets. A server that comes before the first takes them live, and a later one needs the copy."""

    live: dict[str, asyncio.Queue[_Bucket | None]] = field(default_factory=dict)
    has_begun: bool = False
    is_over: asyncio.Event = field(default_factory=asyncio.Event)
    copy: list[_Bucket] | None = None
    """In host memory."""

    async def take_live(self, server: Server, link: _Link, on_arrival: Callable[[], Awaitable[None]]) -> None:
        """The servers wait for one another, so beside others each has only a quarter of the timeout for a bucket."""
        queue = self.live[server.url] = asyncio.Queue()
        await on_arrival()
        try:
            while (bucket := await queue.get()) is not None:
                await link.send(server, bucket, server.timeout / (4 if len(self.live) > 1 else 1))
                del bucket  # before the next is filled
                queue.task_done()
        finally:
            del self.live[server.url]
            with contextlib.suppress(ValueError):  # a cancellation may find it with no bucket
                queue.task_done()

    async def give(self, bucket: _Bucket | None) -> None:
        """Returns once each server has taken it or has failed. None ends the version."""
        queues = list(self.live.values())
        for queue in queues:
            queue.put_nowait(bucket)
        for queue in queues:
            await queue.join()

    async def copy_for(self, server: Server) -> list[_Bucket]:
        await self.is_over.wait()
        if self.copy is None:
            raise Fault(f"{server.url} has lost the weights, and must wait for the next push")
        return self.copy


class NcclTransfer:
    """Gathering takes every rank, so a server that needs the weights between two pushes can get them only from a copy
    in the first rank's host memory. That is made if there is no second server to go on with, or one misses the push.
    """

    def __init__(
        self,
        model: HuggingFaceModel,
        layers: Layers,
        dtype: torch.dtype,
        everyone: Everyone,
        fleet: Fleet,
        background: Background,
        gives_up: Callable[[], bool],
    ) -> None:
        self._model, self._layers, self._dtype, self._everyone = model, layers, dtype, everyone
        self._fleet, self._run, self._gives_up = fleet, background.run, gives_up
        self._device, self._leads = current_device(), everyone.rank == 0
        self._links: dict[str, _Link] = {}
        self._feed = _Feed()

    def publish(self, version: int) -> Load:
        self._feed = _Feed()
        return functools.partial(self._load, self._feed)

    def stream(self) -> None:
        self._pass(keeps_copy=self._leads and self._run(self._begin()))
        if self._everyone.gather(self._leads and self._run(self._is_copy_missing()))[0]:
            self._pass(keeps_copy=True)
        self._run(self._end())

    def retire(self) -> None:
        """A copy lives as long as its `Load`."""

    def close(self) -> None:
        self._links.clear()

    async def _load(self, feed: _Feed, server: Server, is_new: bool) -> None:
        if is_new and server.url in self._links:
            self._links.pop(server.url).abort()
        if feed.has_begun:
            await feed.copy_for(server)  # or it would be left with an open update
        link = self._links.pop(server.url, None) or _Link(self._device)
        try:
            await link.begin(server)
            if feed.has_begun:
                for bucket in await feed.copy_for(server):
                    await link.send(server, bucket, server.timeout)
            else:
                await feed.take_live(server, link, self._fleet.look_again)
            await server.call("/finish_weight_update", {})
        except Fault:
            link.abort()
            raise
        self._links[server.url] = link

    async def _begin(self) -> bool:
        """Wait for the servers to come. Returns whether the copy is needed."""
        feed = self._feed
        await self._fleet.until_tried(lambda member: member.server.url in feed.live or self._gives_up())
        feed.has_begun = True
        return len(feed.live) < max(2, len(self._fleet.members))

    async def _is_copy_missing(self) -> bool:
        """Let the servers finish. Returns whether one has failed to, with no copy to fall back on."""
        await self._feed.give(None)
        if self._feed.copy is not None:
            return False
        await self._fleet.until_tried(lambda member: self._gives_up())
        return any(member.label is None for member in self._fleet.members) and not self._gives_up()

    async def _end(self) -> None:
        self._feed.is_over.set()

    def _pass(self, keeps_copy: bool) -> None:
        """Ranks wait for the servers only in `gather`, on the host. In a send or a collective they would time out."""
        copy = []
        self._everyone.gather(None)
        for layer in self._layers():
            own = dict(self._model.as_stored(layer, self._device))
            shapes = self._everyone.gather({name: list(tensor.shape) for name, tensor in own.items()})
            for entries in _in_buckets(shapes, self._dtype, self._model.family.float32_tensors):
                values = self._fill(entries, own)
                if self._leads:
                    self._wait_for_the_device()
                    if keeps_copy:  # into pinned memory, while the servers take it
                        copy.append(_Bucket(entries, values.to("cpu", non_blocking=True)))
                    self._run(self._feed.give(_Bucket(entries, values)))
                del values
                self._everyone.gather(None)
        if self._leads and keeps_copy:
            self._wait_for_the_device()
            self._feed.copy = copy

    def _fill(self, entries: list[_Entry], own: dict[str, Tensor]) -> Tensor:
        """On the first rank, the whole bucket. Each other rank sends its stretch of that."""
        dtype, entries = entries[0].dtype, [each for each in entries if self._leads or each.rank == self._everyone.rank]
        values = torch.empty(sum(math.prod(entry.shape) for entry in entries), dtype=dtype, device=self._device)
        end = 0
        for rank, theirs in itertools.groupby(entries, key=lambda entry: entry.rank):
            start = end
            for entry in theirs:
                place = values[end : end + math.prod(entry.shape)]
                end += len(place)
                if rank == self._everyone.rank:
                    place.view(entry.shape).copy_(own.pop(entry.name).detach())
            if not self._leads:
                dist.send(values, dst=0)
            elif rank != 0:
                dist.recv(values[start:end], src=rank)
        return values

    def _wait_for_the_device(self) -> None:
        """For this thread's stream alone: another may hold a broadcast to a server that has died."""
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()


def _in_buckets(
    shapes: list[dict[str, list[int]]], dtype: torch.dtype, in_float32: tuple[str, ...]
) -> Iterator[list[_Entry]]:
    """From each rank's tensors of one layer. A bucket has one dtype, which is float32 for names with those endings."""
    tensors = [
        _Entry(rank, name, shape, torch.float32 if name.endswith(in_float32) else dtype)
        for rank, theirs in enumerate(shapes)
        for name, shape in theirs.items()
    ]
    entries: list[_Entry] = []
    size = 0
    for entry in sorted(tensors, key=lambda entry: entry.dtype != dtype):
        more = math.prod(entry.shape) * entry.dtype.itemsize
        if entries and (size + more > _BUCKET_BYTES or size % _ALIGNMENT or entry.dtype != entries[0].dtype):
            yield entries
            entries, size = [], 0
        entries.append(entry)
        size += more
    if entries:
        yield entries


def _own_address(url: str) -> tuple[str, int]:
    """That of the interface which leads to the server, and a free port on it. Nothing is sent."""
    try:
        family, host = interface_towards(httpx.URL(url).host)
        with socket.socket(family) as listener:
            listener.bind((host, 0))
            return listener.getsockname()[:2]
    except OSError as error:
        raise Fault(f"there is no route to {url} ({error})") from None
