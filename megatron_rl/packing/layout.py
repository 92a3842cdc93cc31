"""Who attends to whom in a bin, in the two forms that kernels take. Each is built only if it is asked for."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

_WINDOW_BLOCK_QUERIES = 256
"""Under a window, a block has at most this many queries, so each computes at most this many scores in vain."""


class Block(NamedTuple):
    """Queries (rows of this shard) that attend to a run of keys (rows of the whole bin)."""

    queries: slice
    keys: slice
    causal: bool
    """A causal block is a square on the diagonal; in the others every query sees every key."""
    reach: int | None = None
    """Where a window cuts the block, its query i sees its key j only if i − j < reach. Each query still sees a key."""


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
        return self.moved(lambda tensor: tensor.to(device))

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Spans":
        starts = move(self.query_starts), move(self.key_starts)
        optional = self.key_rows, self.copy_places, self.copy_starts
        key_rows, *inverse = (None if each is None else move(each) for each in optional)
        return Spans(*starts, key_rows, self.most_queries, self.most_keys, *inverse)


@dataclass
class Layout:
    """All ranges are rows of the whole bin."""

    chunks: list[range]
    """This shard's."""
    segments: list[range]
    """Runs of tokens with no fork between them, depth first, and then pieces of padding. None is empty."""
    ends: list[int]
    """For each segment, the row after its last descendant's. The rows in between attend to all of it."""
    key_order: Tensor
    """Where each row lies once the shards are concatenated."""
    tokens: int
    """The rows before the padding."""
    fixed_spans: int | None = None
    """For CUDA graphs, the number that the spans are padded to."""
    _blocks_by_window: dict[int, list[Block]] = field(default_factory=dict, init=False, repr=False, compare=False)
    _spans_by_window: dict[int, Spans] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def attended_pairs(self) -> float:
        """Of queries and keys, on all shards and without padding. The diagonal counts half."""
        real = ((rows, end) for rows, end in zip(self.segments, self.ends, strict=True) if rows.start < self.tokens)
        return sum(len(rows) * (len(rows) / 2 + end - rows.stop) for rows, end in real)

    @functools.cached_property
    def parents(self) -> list[int | None]:
        """The segment that each one goes on from."""
        parents, above = list[int | None](), list[int]()
        for number, segment in enumerate(self.segments):
            while above and self.ends[above[-1]] <= segment.start:
                above.pop()
            parents.append(above[-1] if above else None)
            above.append(number)
        return parents

    @functools.cached_property
    def longest_path(self) -> int:
        """The most keys that a row sees without a window."""
        return max(sum(map(len, prefix)) + len(own) for prefix, own in self._branches())

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """Each row is a query of exactly one causal block, and those come first."""
        return sorted(self._blocks(), key=lambda block: not block.causal)

    @functools.cached_property
    def spans(self) -> Spans:
        """One for each branch's part in each of this shard's chunks."""
        return self._spans(None)

    def blocks_within(self, window: int | None) -> list[Block]:
        """The blocks in which each row sees only the last `window` keys of its path."""
        if window is None or window >= self.longest_path:
            return self.blocks
        if window not in self._blocks_by_window:
            runs = (window_blocks(queries, path, window) for queries, path in self._runs())
            self._blocks_by_window[window] = list(itertools.chain.from_iterable(runs))
        return self._blocks_by_window[window]

    def spans_within(self, window: int, move: Callable[[Tensor], Tensor]) -> Spans:
        """Spans without the keys that none of their queries sees. `move` takes each tensor to the device, once."""
        if window not in self._spans_by_window:
            with torch.inference_mode(False):  # a later pass may save them for its gradient
                self._spans_by_window[window] = self._spans(window).moved(move)
        return self._spans_by_window[window]

    def to(self, device: torch.device) -> "Layout":
        """A GPU gets its spans now, since a blocking copy in the middle of a pass would wait for the device."""
        if device.type == "cpu":
            return self
        moved = copy.copy(self)
        moved.spans, moved._spans_by_window = self.spans.to(device), {}
        return moved

    def _runs(self) -> Iterator[tuple[range, list[range]]]:
        """Each branch's part in each chunk: its rows in this shard, and the path of keys that ends with its own."""
        first = 0
        for chunk, (prefix, own) in itertools.product(self.chunks, self._branches()):
            if rows := _overlap(chunk, own):
                yield range(first, first + len(rows)), [*prefix, range(own.start, rows.stop)]
                first += len(rows)

    def _spans(self, window: int | None) -> Spans:
        queries, keys = [], []
        for rows, path in self._runs():
            queries.append(len(rows))
            keys.append(path if window is None else _last(path, len(rows) + window - 1))
        counts = [sum(map(len, runs)) for runs in keys]
        if sum(queries) == sum(counts) == len(self.key_order):
            starts = _starts(queries + [0] * ((self.fixed_spans or len(queries)) - len(queries)))
            return Spans(starts, starts, None, max(queries), max(counts))
        assert self.fixed_spans is None
        key_rows = self.key_order[torch.cat([torch.arange(run.start, run.stop) for runs in keys for run in runs])]
        copies = key_rows.bincount(minlength=len(self.key_order))
        inverse = key_rows.argsort(stable=True), copies.cumsum(0) - copies
        return Spans(_starts(queries), _starts(counts), key_rows, max(queries), max(counts), *inverse)

    def _blocks(self) -> Iterator[Block]:
        for number, chunk in enumerate(self.chunks):
            shift = number * len(chunk) - chunk.start
            for segment in self.segments:
                if own := _overlap(chunk, segment):
                    yield Block(_slice(own, shift), _slice(own), causal=True)
                    if own.start > segment.start:
                        yield Block(_slice(own, shift), slice(segment.start, own.start), causal=False)
            for segment, end in zip(self.segments, self.ends, strict=True):
                if own := _overlap(chunk, range(segment.stop, end)):
                    yield Block(_slice(own, shift), _slice(segment), causal=False)

    def _branches(self) -> list[tuple[list[range], range]]:
        """(The rows before a branch, its own). A segment and its first child lie side by side, and are one branch."""
        branches: list[tuple[list[range], range]] = []
        paths: list[list[range]] = []  # for each segment, the rows up to its end
        for number, (segment, parent) in enumerate(zip(self.segments, self.parents, strict=True)):
            if parent == number - 1:
                prefix, own = branches.pop()
                branches.append((prefix, range(own.start, segment.stop)))
            else:
                branches.append(([] if parent is None else paths[parent], segment))
            paths.append([*branches[-1][0], branches[-1][1]])
        return branches


def window_blocks(queries: range, path: list[range], window: int) -> Iterator[Block]:
    """For queries whose own keys end the last run of `path`. A query's causal block comes before its others."""
    *prefix, own = path
    for start in range(0, len(queries), _WINDOW_BLOCK_QUERIES):
        rows, first = queries[start : start + _WINDOW_BLOCK_QUERIES], own.stop - len(queries) + start
        yield Block(_slice(rows), slice(first, first + len(rows)), True, window if window < len(rows) else None)
        reach = window
        for keys in reversed(_last([*prefix, range(own.start, first)], window - 1)):
            rows = rows[: reach - 1]  # those that see the last of these keys
            reach -= len(keys)
            yield Block(_slice(rows), _slice(keys), False, reach if reach < len(rows) else None)


def _last(path: list[range], count: int) -> list[range]:
    """The last `count` rows of these runs, as runs. None is empty."""
    runs = []
    for run in reversed(path):
        if kept := run[max(0, len(run) - count) :]:
            runs.append(kept)
            count -= len(kept)
    return runs[::-1]


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _slice(rows: range, shift: int = 0) -> slice:
    return slice(rows.start + shift, rows.stop + shift)


def _starts(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
