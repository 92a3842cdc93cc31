"""Who attends to whom in a bin, in the two forms that kernels take. Each is built only if it is asked for."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.packing.spans import Spans, build_spans


class Block(NamedTuple):
    """Queries (rows of this shard) that attend to a run of keys (rows of the whole bin)."""

    queries: slice
    keys: slice
    causal: bool
    """A causal block is a square on the diagonal; in the others every query sees every key."""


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
        """The form that a variable-length kernel takes."""
        spans = build_spans(self.chunks, list(self._branches()), self.key_order)
        return spans if self.fixed_spans is None else spans.padded_to(self.fixed_spans)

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
        """A prompt and its first response are one sequence. The other responses have the prompt as their prefix."""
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
