"""Who this rank is, and moving Python objects between ranks through host memory."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig

from megatron_rl.models.quantised import alignment
from megatron_rl.packing.bins import Sharding
from megatron_rl.runtime.heartbeat import HEARTBEAT

# Ranks wait here for the slowest replica, however long it generates. The watchdog tells that from a hang.
_PATIENCE = timedelta(days=7)


class ReplicaGroup:
    """The ranks that share one copy of the generating model."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.is_alone = group is None
        self.leads = group is None or group.rank() == 0

    @classmethod
    def among(cls, number: int, host_group: dist.ProcessGroup | None = None) -> "ReplicaGroup":
        """Join the ranks that give the same number. Every rank calls this."""
        numbers = [number] * dist.get_world_size()
        dist.all_gather_object(numbers, number, group=host_group)
        groups = [[rank for rank, own in enumerate(numbers) if own == each] for each in sorted(set(numbers))]
        if len(groups) == len(numbers):
            return cls(None)
        own, _ = dist.new_subgroups_by_enumeration(groups, timeout=_PATIENCE, backend="gloo")
        assert isinstance(own, dist.ProcessGroup)
        return cls(own)

    def broadcast[T](self, value: T) -> T:
        box = [value]
        if self._group is not None:
            dist.broadcast_object_list(box, src=dist.get_global_rank(self._group, 0), group=self._group)
        return box[0]


class Ranks:
    """A replica is one copy of the model. Its first rank reads its share of recorded rollouts."""

    def __init__(self, model_config: TransformerConfig, fixed_bins: tuple[int, int] | None = None) -> None:
        """`fixed_bins` is `Sharding.fixed`."""
        self._group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.replica: int = parallel_state.get_data_parallel_rank()
        self.replicas: int = parallel_state.get_data_parallel_world_size()
        self._replica_of = self.gather(self.replica)
        self.leads_replica = self._replica_of.index(self.replica) == self.rank
        self.sharding = Sharding(
            shards=parallel_state.get_context_parallel_world_size(),
            shard=parallel_state.get_context_parallel_rank(),
            multiple=alignment(model_config)
            * (model_config.tensor_model_parallel_size if model_config.sequence_parallel else 1),
            fixed=fixed_bins,
        )
        self.reports_loss = (
            parallel_state.is_pipeline_last_stage(ignore_virtual=True)
            and parallel_state.get_tensor_model_parallel_rank() == 0
            and self.sharding.shard == 0
        )
        """True on one rank of each replica, among those that compute its loss."""

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank. For summaries, never for tokens."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        HEARTBEAT.beat()
        return values

    def concatenate[T](self, values: Sequence[T]) -> list[T]:
        """Every rank's values in one list, on every rank."""
        return [value for part in self.gather(values) for value in part]

    @contextlib.contextmanager
    def async_barrier(self, is_needed: bool) -> Iterator[Callable[[], bool]]:
        """A barrier that does not block: the first call arrives, and each says whether all have. So does leaving."""
        if not is_needed:
            yield lambda: True
            return
        arrive = functools.cache(lambda: dist.all_reduce(torch.zeros(1), group=self._group, async_op=True))
        yield lambda: arrive().is_completed()
        arrive().wait()

    def replica_group(self, number: int) -> ReplicaGroup:
        """Join the ranks that give the same number. Every rank calls this."""
        return ReplicaGroup.among(number, self._group)

    def exchange[T](self, outgoing: Mapping[int, list[T]]) -> list[T]:
        """Send `outgoing[replica]` to all of that replica's ranks; return what was sent to this one."""
        packed = {replica: pickle.dumps(items) for replica, items in outgoing.items()}
        return self._all_to_all([packed.get(replica, b"") for replica in self._replica_of])

    def deliver[T](self, outgoing: Mapping[int, list[T]]) -> list[T]:
        """Send `outgoing[rank]` to that rank; return what was sent to this one."""
        return self._all_to_all(
            [pickle.dumps(outgoing[rank]) if rank in outgoing else b"" for rank in range(self.size)]
        )

    def _all_to_all(self, parts: list[bytes]) -> list[Any]:
        sizes = [len(part) for part in parts]
        incoming = torch.empty(self.size, dtype=torch.long)
        dist.all_to_all_single(incoming, torch.tensor(sizes), group=self._group)
        payload = bytearray().join(parts)
        sent = torch.frombuffer(payload, dtype=torch.uint8) if payload else torch.empty(0, dtype=torch.uint8)
        received = torch.empty(int(incoming.sum()), dtype=torch.uint8)
        dist.all_to_all_single(received, sent, incoming.tolist(), sizes, group=self._group)
        pieces = received.split(incoming.tolist())
        return [item for piece in pieces if len(piece) for item in pickle.loads(piece.numpy().tobytes())]
