"""A bin's tensors: trees of token segments with explicit positions, cut to one context-parallel shard."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_rl.packing.balancing import partition
from megatron_rl.packing.layout import Layout
from megatron_rl.rollout import Rollout, image_places

_CHUNKS_PER_SHARD = 8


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
    layout: Layout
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
    image_index: Tensor | None = None  # [rows]: each one's row of `image_features`, or -1 for text
    image_features: Tensor | None = None  # [placeholders, hidden size]

    def to(self, device: torch.device) -> "Bin":
        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: moved(each) for name, each in value.items()}
            return value.to(device) if isinstance(value, Tensor | Layout) else value

        return Bin(**moved(vars(self)))


def build_bin(
    trees: Sequence[Sequence[Rollout]], sharding: Sharding, route_shape: tuple[int, int] | None = None
) -> Bin:
    """Lay out each tree (rollouts with one prompt) as its prompt followed by its responses."""
    rollouts = [rollout for tree in trees for rollout in tree]
    responses = [_array(rollout.response_tokens, np.int64) for rollout in rollouts]
    rows = _Rows()
    predictors, unplaced = [], iter(responses)
    for tree in trees:
        predictors += rows.add_tree(_array(tree[0].prompt_tokens, np.int64), [next(unplaced) for _ in tree])
    unit = sharding.chunks * sharding.multiple
    least_rows, sequences = sharding.fixed or (1, len(trees))
    padding = -(-max(rows.count, least_rows) // unit) * unit - rows.count
    for piece in np.array_split(np.zeros(padding, np.int64), sequences + 1 - len(trees)):
        rows.add(piece, piece)  # short pieces attend to little

    positions = _joined(rows.positions, np.int64)
    chunks = _chunks_by_shard(positions, sharding)
    order = torch.cat([torch.arange(chunk.start, chunk.stop) for shard in chunks for chunk in shard])
    key_order = torch.empty_like(order).index_put_((order,), torch.arange(rows.count))
    shard_length = rows.count // sharding.shards
    mine = order.view(sharding.shards, shard_length)[sharding.shard]
    target_rows = key_order[_joined(predictors, np.int64)] - sharding.shard * shard_length
    has_loss = _by_token(rollouts, [rollout.loss_mask for rollout in rollouts], np.bool_, True)
    logprobs = _by_token(rollouts, [rollout.logprobs for rollout in rollouts], np.float32, math.nan)
    kept = has_loss & (target_rows >= 0) & (target_rows < shard_length)
    lengths = torch.tensor([rollout.loss_tokens for rollout in rollouts], dtype=torch.long)
    owners = torch.arange(len(rollouts)).repeat_interleave(lengths)
    notes, token_notes = _notes(rollouts)
    advantages = torch.tensor([rollout.advantage for rollout in rollouts], dtype=torch.float32)[owners]
    old = [rollout.old_logprobs for rollout in rollouts if rollout.old_logprobs is not None]
    image_index, image_features = _images(trees, [prompt for prompt, _ in rows.prompts], mine, rows.count)
    fixed_spans = sequences + 1 if sharding.fixed else None
    return Bin(
        tokens=_joined(rows.tokens, np.int64)[mine],
        positions=positions[mine],
        layout=Layout(chunks[sharding.shard], rows.segments, rows.prompts, key_order, fixed_spans),
        key_order=key_order if sharding.shards > 1 else None,
        target_rows=target_rows[kept],
        targets=_joined(responses, np.int64)[kept],
        own_targets=kept[has_loss].nonzero().squeeze(1) if sharding.shards > 1 else None,
        owners=owners,
        lengths=lengths,
        advantages=token_notes.pop("advantage", advantages),
        generator_logprobs=logprobs[has_loss],
        notes=notes,
        token_notes=token_notes,
        routes=None if route_shape is None else _routes(trees, padding, route_shape)[mine],
        old_logprobs=torch.from_numpy(np.concatenate(old)) if old and len(old) == len(rollouts) else None,
        image_index=image_index,
        image_features=image_features,
    )


class _Rows:
    """The whole bin's, as they are laid out."""

    def __init__(self) -> None:
        self.count = 0
        self.tokens: list[np.ndarray] = []
        self.positions: list[np.ndarray] = []
        self.segments: list[range] = []
        self.prompts: list[tuple[range, range]] = []

    def add_tree(self, prompt: np.ndarray, responses: list[np.ndarray]) -> list[np.ndarray]:
        """Returns the row that predicts each token of each response."""
        first, predictors = self.add(prompt, np.arange(len(prompt))), []
        for response in responses:
            own = self.add(response[:-1], len(prompt) + np.arange(len(response) - 1))
            predictors.append(np.append(first[-1], np.arange(own.start, own.stop)))
        self.prompts.append((first, range(first.stop, self.count)))
        return predictors

    def add(self, tokens: np.ndarray, positions: np.ndarray) -> range:
        self.tokens.append(tokens)
        self.positions.append(positions)
        self.segments.append(range(self.count, self.count + len(tokens)))
        self.count += len(tokens)
        return self.segments[-1]


def _array(values: Sequence[float], dtype: type) -> np.ndarray:
    return np.fromiter(values, dtype, len(values))


def _joined(parts: Iterable[np.ndarray], dtype: type) -> Tensor:
    return torch.from_numpy(np.concatenate([np.empty(0, dtype), *parts]))


def _by_token(rollouts: list[Rollout], given: list[Any], dtype: type, default: float) -> Tensor:
    """A value for each response token, from each rollout's list of them or None."""
    parts = (
        _array(own, dtype) if own else np.full(len(rollout.response_tokens), default, dtype)
        for rollout, own in zip(rollouts, given, strict=True)
    )
    return _joined(parts, dtype)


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
    parts = partition(work, sharding.shards)
    return [[range(index * size, (index + 1) * size) for index in sorted(part)] for part in parts]
