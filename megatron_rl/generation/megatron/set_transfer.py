"""Bringing a step's sampling sets to the host, under the event that covers its tokens."""

from collections.abc import Iterator

import torch

from megatron_rl.generation.megatron.sampler import KeptSets

_LEAST_ROOM = 2**16
_SHRINKING = 0.99  # a step


class SetTransfer:
    """The host cannot know the sets' sizes without a wait, so it copies twice as many ids as recent steps have had at
    most. Only a step with more waits for the device again."""

    def __init__(self, max_rows: int) -> None:
        self._logprobs = torch.empty(max_rows, dtype=torch.float32, device="cpu", pin_memory=True)
        self._sizes = torch.empty(max_rows, dtype=torch.int32, device="cpu", pin_memory=True)
        self._ids = torch.empty(0, dtype=torch.int32, device="cpu")
        self._room = _LEAST_ROOM
        self._sets: KeptSets | None = None

    def start(self, sets: KeptSets) -> None:
        self._sets, rows, ids = sets, len(sets.sizes), sets.first_ids(self._room)
        if len(self._ids) < len(ids):
            self._ids = torch.empty(2 * len(ids), dtype=torch.int32, device="cpu", pin_memory=True)
        self._logprobs[:rows].copy_(sets.logprobs, non_blocking=True)
        self._sizes[:rows].copy_(sets.sizes, non_blocking=True)
        self._ids[: len(ids)].copy_(ids, non_blocking=True)

    def finish(self) -> Iterator[tuple[float, int, memoryview]]:
        """After the event: each row's log-prob, and its set's size and ids. Those last until the next `start`."""
        assert self._sets is not None
        sets, self._sets = self._sets, None
        sizes = self._sizes[: len(sets.sizes)].tolist()
        total, start = sum(sizes), 0
        ids = (self._ids if total <= self._room else sets.first_ids(total).cpu()).numpy().data
        self._room = max(_LEAST_ROOM, 2 * total, int(self._room * _SHRINKING))
        for logprob, size in zip(self._logprobs[: len(sizes)].tolist(), sizes, strict=True):
            yield logprob, size, ids[start : start + size]
            start += size
