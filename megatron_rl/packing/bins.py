"""A bin's tensors: trees of token segments with explicit positions, cut to one context-parallel shard."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_rl.packing.plan import deal_evenly
from megatron_rl.packing.spans import Spans, build_spans
from megatron_rl.rollout import Rollout, image_places

_CHUNKS_PER_SHARD = 8


class Block(NamedTuple):
    """Queries (rows of this shard) that attend to a run of keys (rows of the whole bin)."""

    queries: slice
    keys: slice
    causal: bool
    """A causal block is a square on the diagonal; in the others every query sees every key."""


@dataclass(frozen=True)
class Sharding:
    shards: int = 1
    """The context-parallel size."""
    shard: int = 0
    multiple: int = 1
    """A shard's length is a multiple of this, for sequence parallelism and FP8."""
    fixed: tuple[int, int] | None = None
    """For CUDA graphs: the rows and sequences that every bin is padded to. Needs one shard and no shared prompts."""

    @property
    def chunks(self) -> int:
        return 1 if self.shards == 1 else self.shards * _CHUNKS_PER_SHARD


@dataclass
class Bin:
    """One micro-batch on one rank. `rows` is the shard's length; `targets` counts its loss tokens, and
    `all` those of the whole bin, on all shards."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    blocks: list[Block]
    """Who attends to whom. Each row is a query of exactly one causal block, and those come first."""
    spans: Spans
    """The same, for a variable-length kernel."""
    key_order: Tensor | None
    """Where each row of the whole bin lies once the shards are concatenated; None for one shard."""
    target_rows: Tensor  # [targets]: the row that predicts each target. A prompt's last row recurs.
    targets: Tensor  # [targets]
    own_targets: Tensor | None  # [targets]: their places among all; None for one shard
    owners: Tensor  # [all]: each one's response
    lengths: Tensor  # [responses]
    advantages: Tensor  # [all]
    generator_logprobs: Tensor  # [all], NaN where none was recorded
    notes: dict[str, Tensor]  # [responses] or [responses, longest]
    token_notes: dict[str, Tensor]  # [all]
    routes: Tensor | None = None  # [rows, expert layers, top-k]
    old_logprobs: Tensor | None = None  # [all]
    reference_logprobs: Tensor | None = None  # [all]
    is_fixed: bool = False
    image_index: Tensor | None = None  # [rows]: each one's row of `image_features`, or -1 for text
    image_features: Tensor | None = None  # [placeholders, hidden size]

    def to(self, device: torch.device) -> "Bin":
        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: moved(each) for name, each in value.items()}
            if isinstance(value, Spans):
                return Spans(**moved(vars(value)))
            return value.to(device) if isinstance(value, Tensor) else value

        return Bin(**moved(vars(self)))


def build_bin(
    trees: Sequence[Sequence[Rollout]], sharding: Sharding, route_shape: tuple[int, int] | None = None
) -> Bin:
    """Lay out each tree (rollouts with one prompt) as its prompt followed by its responses."""
    tokens: list[int] = []
    positions: list[int] = []
    segments: list[range] = []
    prompts: list[tuple[range, range]] = []  # (a prompt's rows, the rows of all its responses)
    rows: list[int] = []
    targets: list[int] = []
    mask: list[int] = []
    logprobs: list[float] = []

    def append(segment: Sequence[int], first_position: int) -> range:
        segments.append(range(len(tokens), len(tokens) + len(segment)))
        tokens.extend(segment)
        positions.extend(range(first_position, first_position + len(segment)))
        return segments[-1]

    for tree in trees:
        prompt = append(tree[0].prompt_tokens, 0)
        for rollout in tree:
            count = len(rollout.response_tokens)
            rows += [prompt[-1], *append(rollout.response_tokens[:-1], len(prompt))]
            targets += rollout.response_tokens
            mask += rollout.loss_mask or [1] * count
            logprobs += rollout.logprobs or [math.nan] * count
        prompts.append((prompt, range(prompt.stop, len(tokens))))

    unit = sharding.chunks * sharding.multiple
    least_rows, sequences = sharding.fixed or (1, len(trees))
    padding = -(-max(len(tokens), least_rows) // unit) * unit - len(tokens)
    for piece in np.array_split(range(padding), sequences + 1 - len(trees)):  # short pieces attend to little
        append([0] * len(piece), 0)
    positions[len(tokens) - padding :] = [0] * padding

    all_positions = torch.tensor(positions)
    chunks = _chunks_by_shard(all_positions, sharding)
    order = torch.cat([torch.arange(chunk.start, chunk.stop) for shard in chunks for chunk in shard])
    key_order = order.argsort()
    shard_length = len(tokens) // sharding.shards
    mine = order.view(sharding.shards, shard_length)[sharding.shard]
    target_rows = key_order[torch.tensor(rows, dtype=torch.long)] - sharding.shard * shard_length
    has_loss = torch.tensor(mask, dtype=torch.bool)
    kept = has_loss & (target_rows >= 0) & (target_rows < shard_length)
    rollouts = [rollout for tree in trees for rollout in tree]
    lengths = torch.tensor([rollout.loss_tokens for rollout in rollouts], dtype=torch.long)
    owners = torch.arange(len(rollouts)).repeat_interleave(lengths)
    notes, token_notes = _notes(rollouts)
    advantages = torch.tensor([rollout.advantage for rollout in rollouts], dtype=torch.float32)[owners]
    old = [rollout.old_logprobs for rollout in rollouts if rollout.old_logprobs is not None]
    spans = build_spans(chunks[sharding.shard], list(_branches(segments, prompts)), key_order)
    image_index, image_features = _images(trees, [prompt for prompt, _ in prompts], mine, len(tokens))
    return Bin(
        tokens=torch.tensor(tokens)[mine],
        positions=all_positions[mine],
        blocks=sorted(_blocks(chunks[sharding.shard], segments, prompts), key=lambda block: not block.causal),
        spans=spans.padded_to(sequences + 1) if sharding.fixed else spans,
        key_order=key_order if sharding.shards > 1 else None,
        target_rows=target_rows[kept],
        targets=torch.tensor(targets, dtype=torch.long)[kept],
        own_targets=kept[has_loss].nonzero().squeeze(1) if sharding.shards > 1 else None,
        owners=owners,
        lengths=lengths,
        advantages=token_notes.pop("advantage", advantages),
        generator_logprobs=torch.tensor(logprobs, dtype=torch.float32)[has_loss],
        notes=notes,
        token_notes=token_notes,
        routes=None if route_shape is None else _routes(trees, padding, route_shape)[mine],
        old_logprobs=torch.from_numpy(np.concatenate(old)) if old and len(old) == len(rollouts) else None,
        is_fixed=sharding.fixed is not None,
        image_index=image_index,
        image_features=image_features,
    )


def _images(
    trees: Sequence[Sequence[Rollout]], prompts: list[range], mine: Tensor, length: int
) -> tuple[Tensor | None, Tensor | None]:
    """Of this shard's rows, which are `mine` among the bin's `length`."""
    rows: list[int] = []
    features: list[Tensor] = []
    for (first, *others), prompt in zip(trees, prompts, strict=True):
        assert all(other.images == first.images for other in others)
        if first.images:
            rows += [prompt[place] for place in image_places(first.prompt_tokens, first.images)]
            features += [image.features for image in first.images]
    if not rows:
        return None, None
    index = torch.full((length,), -1).index_put((torch.tensor(rows),), torch.arange(len(rows)))[mine]
    shown = index >= 0
    if not shown.any():
        return None, None
    return torch.where(shown, shown.cumsum(0) - 1, -1), torch.cat(features)[index[shown]]


def _notes(rollouts: Sequence[Rollout]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    notes, token_notes = {}, {}
    for name in rollouts[0].notes if rollouts else ():
        values = [torch.tensor(rollout.notes[name], dtype=torch.float32) for rollout in rollouts]
        notes[name] = pad_sequence(values, True, math.nan) if values[0].ndim else torch.stack(values)
    for name in rollouts[0].token_notes if rollouts else ():
        if any(len(rollout.token_notes[name]) != rollout.loss_tokens for rollout in rollouts):
            raise ValueError(f"the token note {name!r} must have one number for each loss token")
        token_notes[name] = torch.from_numpy(np.concatenate([r.token_notes[name] for r in rollouts])).float()
    return notes, token_notes


def _routes(trees: Sequence[Sequence[Rollout]], padding: int, shape: tuple[int, int]) -> Tensor:
    """In the order of the bin's rows. Padding goes to the first experts."""
    parts = []
    for tree in trees:
        for member, rollout in enumerate(tree):
            assert rollout.routes is not None
            parts.append(torch.from_numpy(rollout.routes[len(rollout.prompt_tokens) if member else 0 :]))
    return torch.cat([*parts, torch.arange(shape[1], dtype=torch.int16).expand(padding, *shape)])


def _chunks_by_shard(positions: Tensor, sharding: Sharding) -> list[list[range]]:
    """Equally many rows for each shard, balanced by attention work: position p reads p + 1 keys."""
    size = len(positions) // sharding.chunks
    work = positions.view(sharding.chunks, size).sum(dim=1).tolist()
    hands = deal_evenly(work, sharding.shards)
    return [[range(index * size, (index + 1) * size) for index in sorted(hand)] for hand in hands]


def _blocks(chunks: list[range], segments: list[range], prompts: list[tuple[range, range]]) -> Iterator[Block]:
    for number, chunk in enumerate(chunks):
        shift = number * len(chunk) - chunk.start
        for segment in segments:
            if own := _overlap(chunk, segment):
                yield Block(_slice(own, shift), _slice(own), causal=True)
                if own.start > segment.start:
                    yield Block(_slice(own, shift), slice(segment.start, own.start), causal=False)
        for prompt, responses in prompts:
            if own := _overlap(chunk, responses):
                yield Block(_slice(own, shift), _slice(prompt), causal=False)


def _branches(segments: list[range], prompts: list[tuple[range, range]]) -> Iterator[tuple[range, range]]:
    """A prompt and its first response are one sequence. The other responses have the prompt as their prefix."""
    rest = iter(filter(None, segments))
    for prompt, responses in prompts:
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
