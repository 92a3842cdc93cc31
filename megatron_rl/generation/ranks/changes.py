"""Sending only the weights that have changed. At RL's learning rates, most steps are lost in rounding to 16 bits."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.resharding.copy_services.base import CopyService
from megatron.core.resharding.utils import ReshardPlan, TransferOp
from torch import Tensor

_MOST_SHARE = 0.2
"""Beyond it all weights go. With its index a change takes three times a weight's bytes, and it takes time to find."""
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

type Parcels = dict[tuple[int, str], list[TransferOp]]
"""The transfers by peer and dtype, in an order that both ends know."""


class ChangesService(CopyService):
    """Megatron's plan says which slice goes where, and `whole` carries the bytes. The result is the same bit for bit.

    A sending rank keeps a copy of what it last sent.
    """

    supports_multiple_runs_per_plan = True

    def __init__(self, whole: CopyService, device: torch.device) -> None:
        """`device` is where the tensors of the group's collectives live."""
        super().__init__(whole.group)
        self._whole, self._device = whole, device
        self._sent: dict[str, Tensor] = {}
        self.changed_share: float | None = None
        """Of the weights, at the last push. None if there was nothing to compare with."""

    def submit_send(self, src_tensor: Tensor, dest_rank: int, task_id: int | None = None) -> None:
        self._whole.submit_send(src_tensor, dest_rank, task_id)

    def submit_recv(self, dest_tensor: Tensor, src_rank: int, task_id: int | None = None) -> None:
        self._whole.submit_recv(dest_tensor, src_rank, task_id)

    def run(self) -> None:
        self._whole.run()

    def set_plan(self, plan: object, *, transform: object | None = None) -> None:
        self._whole.set_plan(plan, transform=transform)

    @torch.no_grad()
    def execute_plan(
        self, plan: ReshardPlan, sources: Mapping[str, Tensor], targets: Mapping[str, Tensor], **unused: object
    ) -> bool:
        """False has Megatron send everything."""
        sending = {op.param_name: sources[op.param_name].data for op in plan.send_ops}
        self.changed_share = self._measure(sending)
        sends_changes = self.changed_share is not None and self.changed_share <= _MOST_SHARE
        if sends_changes:
            batches: dict[int, list[TransferOp]] = defaultdict(list)  # Megatron's, which bound what is staged at once
            for op in plan.send_ops + plan.recv_ops:
                batches[op.batch_id].append(op)
            for _, ops in sorted(batches.items()):
                if ops[0].is_send:
                    self._send(ops, sending)
                else:
                    self._receive(ops, targets)
        for name, tensor in sending.items():
            self._sent[name] = self._sent[name].copy_(tensor) if self._has_sent(name, tensor) else tensor.clone()
        return sends_changes

    def _has_sent(self, name: str, tensor: Tensor) -> bool:
        return name in self._sent and self._sent[name].dtype == tensor.dtype

    def _measure(self, sending: dict[str, Tensor]) -> float | None:
        """Every rank gets the same answer."""
        known = {name: tensor for name, tensor in sending.items() if self._has_sent(name, tensor)}
        changed = sum(_differs(tensor, self._sent[name]).count_nonzero() for name, tensor in known.items())
        own = int(changed), sum(tensor.numel() for tensor in known.values()), len(sending) - len(known)
        dist.all_reduce(sums := torch.tensor(own, device=self._device), group=self.group)
        changed, compared, unknown = sums.tolist()
        return None if unknown or not compared else changed / compared

    def _send(self, ops: list[TransferOp], sending: dict[str, Tensor]) -> None:
        """First how many values each transfer has, and then their places and the values."""
        found: dict[tuple[str, str], tuple[Tensor, Tensor]] = {}  # many engines get the same slice

        def changes(op: TransferOp) -> tuple[Tensor, Tensor]:
            if (key := (op.param_name, repr(op.my_slice))) not in found:
                now, before = (own[op.param_name][op.my_slice] for own in (sending, self._sent))
                places = _differs(now, before).flatten().nonzero().squeeze(1)
                found[key] = places.to(_index_type([now])), now.flatten()[places]
            return found[key]

        parcels, packed = _parcels(ops, lambda op: op.wire_dtype), dict[Any, tuple[Tensor, Tensor]]()
        for (peer, _), parcel in parcels.items():
            counts = [len(changes(op)[0]) for op in parcel]
            self.submit_send(torch.tensor(counts, device=sending[parcel[0].param_name].device), peer)
        self.run()
        for (peer, dtype), parcel in parcels.items():
            if (key := (dtype, *((op.param_name, repr(op.my_slice)) for op in parcel))) not in packed:
                places, values = zip(*map(changes, parcel), strict=True)
                packed[key] = torch.cat(places), torch.cat([each.to(parcel[0].wire_dtype) for each in values])
            for tensor in filter(len, packed[key]):
                self.submit_send(tensor, peer)
        self.run()

    def _receive(self, ops: list[TransferOp], targets: Mapping[str, Tensor]) -> None:
        parcels = _parcels(ops, lambda op: targets[op.param_name].dtype)
        views = {key: [targets[op.param_name].data[op.my_slice] for op in own] for key, own in parcels.items()}
        counts = {key: own[0].new_empty(len(own), dtype=torch.int64) for key, own in views.items()}
        for (peer, _), tensor in counts.items():
            self.submit_recv(tensor, peer)
        self.run()
        sizes, packed = {key: tensor.tolist() for key, tensor in counts.items()}, {}
        for key, own in views.items():
            packed[key] = own[0].new_empty(sum(sizes[key]), dtype=_index_type(own)), own[0].new_empty(sum(sizes[key]))
            for tensor in filter(len, packed[key]):
                self.submit_recv(tensor, key[0])
        self.run()
        for key, own in views.items():
            for view, places, values in zip(own, *(each.split(sizes[key]) for each in packed[key]), strict=True):
                if len(places) and view.is_contiguous():
                    view.view(-1)[places] = values
                elif len(places):
                    view[torch.unravel_index(places.long(), view.shape)] = values


def _parcels(ops: list[TransferOp], dtype_of: Callable[[TransferOp], object]) -> Parcels:
    parcels: Parcels = defaultdict(list)
    for op in sorted(ops, key=lambda op: op.task_id):
        parcels[op.peer_rank, str(dtype_of(op))].append(op)
    return dict(sorted(parcels.items()))


def _differs(now: Tensor, before: Tensor) -> Tensor:
    """By their bits, which also tell 0 from -0."""
    return now.view(_BITS[now.element_size()]) != before.view(_BITS[now.element_size()])


def _index_type(slices: Iterable[Tensor]) -> torch.dtype:
    return torch.int32 if all(each.numel() < 2**31 for each in slices) else torch.int64
