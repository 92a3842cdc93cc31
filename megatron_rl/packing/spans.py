"""A bin's attention as one variable-length call, which is the form that fused GPU kernels take."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Spans:
    """Runs of consecutive queries. Each has its own list of keys, which ends with the queries' own.

    So the mask of every span is causal, aligned at the bottom right.
    """

    query_starts: Tensor  # [spans + 1], int32
    key_starts: Tensor  # [spans + 1], int32
    key_rows: Tensor | None
    """The lists, end to end, as rows of the concatenated shards. None if that is every row, in order."""
    most_queries: int
    most_keys: int

    def to(self, device: torch.device) -> "Spans":
        starts = self.query_starts.to(device), self.key_starts.to(device)
        key_rows = None if self.key_rows is None else self.key_rows.to(device)
        return Spans(*starts, key_rows, self.most_queries, self.most_keys)

    def padded_to(self, count: int) -> "Spans":
        """With empty spans at the end."""
        assert self.key_rows is None
        starts = torch.cat([self.query_starts, self.query_starts[-1:].expand(count + 1 - len(self.query_starts))])
        return Spans(starts, starts, None, self.most_queries, self.most_keys)


def build_spans(chunks: Sequence[range], branches: Sequence[tuple[range, range]], key_order: Tensor) -> Spans:
    """`chunks` are a shard's rows. A branch is (its prefix's rows, its own); together the branches cover the bin."""
    queries, keys = [], []
    for chunk, (prefix, own) in itertools.product(chunks, branches):
        if rows := range(max(chunk.start, own.start), min(chunk.stop, own.stop)):
            queries.append(len(rows))
            keys.append((prefix, range(own.start, rows.stop)))
    counts = [len(prefix) + len(own) for prefix, own in keys]
    key_rows = None
    if not sum(queries) == sum(counts) == len(key_order):
        key_rows = key_order[torch.cat([torch.arange(run.start, run.stop) for runs in keys for run in runs])]
    return Spans(_starts(queries), _starts(counts), key_rows, max(queries), max(counts))


def _starts(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
