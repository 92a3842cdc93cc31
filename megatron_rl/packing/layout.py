"""Who attends to whom in a bin, in the two forms that kernels take. Each is built only if it is asked for."""

import copy
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    """Queries (rows of this shard) that attend to a run of keys (rows of the whole bin)."""

    queries: slice
    keys: slice
    causal: bool
    """A causal block is a square on the diagonal; in the others every query sees every key."""


@dataclass(frozen=True)
class Spans:
    """A bin's attention as one variable-length call, which is the form that fused GPU kernels take.

    A span is a run of queries whose list of keys ends with their own, so its mask is causal, from the bottom right.
    """

    query_starts: Tensor  # [spans + 1], int32
    key_starts: Tensor  # [spans + 1], int32
    key_rows: Tensor | None
    """The lists, end to end, as rows of the concatenated shards. None if that is every row, in order."""
    most_queries: int
    most_keys: int
    copy_places: Tensor | None = None
    """The inverse of `key_rows`: for one row after another, the places in the lists at which it stands."""
    copy_starts: Tensor | None = None  # [rows], into `copy_places`

    def to(self, device: torch.device) -> "Spans":
        starts = self.query_starts.to(device), self.key_starts.to(device)
        optional = self.key_rows, self.copy_places, self.copy_starts
        key_rows, *inverse = (None if each is None else each.to(device) for each in optional)
        return Spans(*starts, key_rows, self.most_queries, self.most_keys, *inverse)


@dataclass
class Layout:
    """All ranges are rows of the whole bin."""

    chunks: list[range]
    """This shard's."""
    segments: list[range]
    """Prompts, responses and pieces of padding, in order."""
    prompts: list[tuple[range, range]]
    """(A prompt, all of its responses)."""
    key_order: Tensor
    """Where each row lies once the shards are concatenated."""
    fixed_spans: int | None = None
    """For CUDA graphs, the number that the spans are padded to."""

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """Each row is a query of exactly one causal block, and those come first."""
        return sorted(self._blocks(), key=lambda block: not block.causal)

    @functools.cached_property
    def spans(self) -> Spans:
        """One for each branch's part in each of this shard's chunks."""
        queries, keys = [], []
        for chunk, (prefix, own) in itertools.product(self.chunks, self._branches()):
            if rows := _overlap(chunk, own):
                queries.append(len(rows))
                keys.append((prefix, range(own.start, rows.stop)))
        counts = [len(prefix) + len(own) for prefix, own in keys]
        if sum(queries) == sum(counts) == len(self.key_order):
            starts = _starts(queries + [0] * ((self.fixed_spans or len(queries)) - len(queries)))
            return Spans(starts, starts, None, max(queries), max(counts))
        assert self.fixed_spans is None
        key_rows = self.key_order[torch.cat([torch.arange(run.start, run.stop) for runs in keys for run in runs])]
        copies = key_rows.bincount(minlength=len(self.key_order))
        inverse = key_rows.argsort(stable=True), copies.cumsum(0) - copies
        return Spans(_starts(queries), _starts(counts), key_rows, max(queries), max(counts), *inverse)

    def to(self, device: torch.device) -> "Layout":
        """A GPU gets its spans now, since a copy in the middle of a pass would wait for the device."""
        if device.type == "cpu":
            return self
        moved = copy.copy(self)
        moved.spans = self.spans.to(device)
        return moved

    def _blocks(self) -> Iterator[Block]:
        for number, chunk in enumerate(self.chunks):
            shift = number * len(chunk) - chunk.start
            for segment in self.segments:
                if own := _overlap(chunk, segment):
                    yield Block(_slice(own, shift), _slice(own), causal=True)
                    if own.start > segment.start:
                        yield Block(_slice(own, shift), slice(segment.start, own.start), causal=False)
            for prompt, responses in self.prompts:
                if own := _overlap(chunk, responses):
                    yield Block(_slice(own, shift), _slice(prompt), causal=False)

    def _branches(self) -> Iterator[tuple[range, range]]:
        """(A prefix's rows, the branch's own). A prompt and its first response are one; it is the others' prefix."""
        rest = iter(filter(None, self.segments))
        for prompt, responses in self.prompts:
            next(rest)
            own = next(rest) if responses else prompt
            yield range(0), range(prompt.start, own.stop)
            while own.stop < responses.stop:
                yield prompt, (own := next(rest))
        yield from ((range(0), padding) for padding in rest)


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _slice(rows: range, shift: int = 0) -> slice:
    return slice(rows.start + shift, rows.stop + shift)


def _starts(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
