"""`--async-save` with pip packages alone: Megatron's synchronous save, with its file writes moved to a thread.

Megatron's own asynchronous save needs nvidia-resiliency-ext, which has wheels for the newest Linux systems only.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedStateDict, is_main_replica
from megatron.core.fp8_utils import is_float8tensor

from megatron_rl.device.patching import intercept


class BackgroundWrites:
    def __init__(self, timeout: timedelta) -> None:
        self._group = dist.new_group(backend="gloo", timeout=timeout)  # the others belong to the training thread
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._unchecked: list[Future[None]] = []
        self._defers = False
        intercept(
            "megatron.core.dist_checkpointing.strategies.torch:TorchDistSaveShardedStrategy.save", self._from_a_copy
        )
        intercept("torch.distributed.checkpoint:save", self._deferred)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        self._defers = True
        try:
            yield
        finally:
            self._defers = False

    def afterwards(self, action: Callable[[], object]) -> None:
        """Run `action` once all earlier writes have succeeded. On rank 0, that means on every rank."""
        earlier = list(self._unchecked)

        def run() -> None:
            for write in earlier:
                write.result()
            action()

        self._unchecked.append(self._thread.submit(run))

    def check(self, wait: bool) -> None:
        while self._unchecked and (wait or self._unchecked[0].done()):
            self._unchecked.pop(0).result()

    def _from_a_copy(
        self, save: Callable[..., None], strategy: object, sharded_state_dict: ShardedStateDict, folder: object
    ) -> None:
        for shard in nested_values(sharded_state_dict) if self._defers else ():
            # Other objects are pickled before the write is deferred, and other replicas' tensors are dropped.
            if isinstance(shard, ShardedTensor) and is_main_replica(shard.replica_id):
                data = shard.data.detach()
                shard.data = (data.dequantize() if is_float8tensor(data) else data).to("cpu", copy=True)
        save(strategy, sharded_state_dict, folder)

    def _deferred(self, save: Callable[..., object], state_dict: object, **options: Any) -> object:
        if not self._defers:
            return save(state_dict, **options)
        options["storage_writer"].per_thread_copy_ahead = 0  # or the thread would open a CUDA stream
        self.afterwards(functools.partial(save, state_dict, process_group=self._group, **options))
        return None
