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
from megatron_rl.packing.grids import axes_of, grid_positions
from megatron_rl.packing.layout import Layout
from megatron_rl.packing.pieces import Piece, work_keys
from megatron_rl.packing.sampling_sets import SamplingSets, sets_of
from megatron_rl.packing.trie import Trie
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
class Split:
    """For a bin with pieces of rollouts whose other pieces lie elsewhere. A loss still gets those rollouts whole."""

    computed: Tensor
    """The places among all the bin's loss tokens of those that it computes, on any shard."""
    first_responses: Tensor
    """The responses whose first piece is here. What is reported for a whole response is reported by that bin."""
    first_tokens: Tensor
    """The places of their loss tokens."""
    outputs: Tensor | None = None  # […, all]
    """The head's outputs from an earlier pass over all bins, which stand in for the tokens that are elsewhere."""


@dataclass
class Bin:
    """One micro-batch on one rank. `rows` is the shard's length; `targets` counts the loss tokens that it computes, and
    `all` every loss token of the bin's responses."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    layout: Layout
    key_order: Tensor | None
    """Where each row of the whole bin lies once the shards are concatenated; None for one shard."""
    target_rows: Tensor  # [targets]: the row that predicts each target. A prompt's last row recurs.
    targets: Tensor  # [targets]
    own_targets: Tensor | None  # [targets]: their places among all; None if they are all
    owners: Tensor  # [all]: each one's response
    lengths: Tensor  # [responses]
    advantages: Tensor  # [all]
    generator_logprobs: Tensor  # [all], NaN where none was recorded
    notes: dict[str, Tensor]  # [responses] or [responses, longest]
    token_notes: dict[str, Tensor]  # [all]
    routes: Tensor | None = None  # [rows, expert layers, top-k]
    sampling_sets: SamplingSets | None = None  # of the targets, if any has one; they stay on the host
    old_logprobs: Tensor | None = None  # [all]
    reference_logprobs: Tensor | None = None  # [all]
    image_index: Tensor | None = None  # [rows]: each one's row of `image_features`, or -1 for text
    image_features: Tensor | None = None  # [placeholders, hidden size], or as `Image.features`
    split: Split | None = None
    grid_positions: Tensor | None = None  # [rows, 3]: for RoPE, if any image in the whole bin has a grid
    axes: tuple[int, ...] = ()  # as `Grid.axes`
    teacher_logprobs: Tensor | None = None  # [all]
    teacher_states: tuple[Tensor, Tensor] | None = None
    """The teacher's last hidden state for each target, in host memory, and this rank's rows of its output layer."""

    def to(self, device: torch.device) -> "Bin":
        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: moved(each) for name, each in value.items()}
            if isinstance(value, Split):
                return Split(**moved(vars(value)))
            return value.to(device) if isinstance(value, Tensor | Layout) else value

        return Bin(**moved(vars(self)))

    def computed(self, values: Tensor) -> Tensor:
        """Of a value for each of the responses' loss tokens, those of the tokens that this bin computes."""
        return values if self.split is None else values.index_select(-1, self.split.computed)


def build_bin(
    trees: Sequence[Sequence[Rollout | Piece]], sharding: Sharding, route_shape: tuple[int, int] | None = None
) -> Bin:
    """Lay out each tree's branches so that whatever they begin with in common is computed once."""
    forest = [[each if isinstance(each, Piece) else Piece.whole(each) for each in tree] for tree in trees]
    pieces = [piece for tree in forest for piece in tree]
    rollouts = [piece.rollout for piece in pieces]
    rows = _Rows(forest)
    unit = sharding.chunks * sharding.multiple
    least_rows, sequences = sharding.fixed or (1, len(trees))
    unpadded = rows.count
    rows.pad(-(-max(rows.count, least_rows) // unit) * unit, pieces=sequences + 1 - len(trees))

    positions = torch.from_numpy(rows.positions())
    chunks = _chunks_by_shard(positions, sharding)
    order = torch.cat([torch.arange(chunk.start, chunk.stop) for shard in chunks for chunk in shard])
    key_order = torch.empty_like(order).index_put_((order,), torch.arange(rows.count))
    shard_length = rows.count // sharding.shards
    mine = order.view(sharding.shards, shard_length)[sharding.shard]
    has_loss = _by_token(rollouts, [rollout.loss_mask for rollout in rollouts], np.bool_, True)
    predictors = _joined((each.predictors() for each in rows.placed), np.int64)[has_loss]
    target_rows = key_order[predictors] - sharding.shard * shard_length
    kept = (predictors >= 0) & (target_rows >= 0) & (target_rows < shard_length)
    lengths = torch.tensor([rollout.loss_tokens for rollout in rollouts], dtype=torch.long)
    owners = torch.arange(len(rollouts)).repeat_interleave(lengths)
    split = None
    if any(piece.count > 1 for piece in pieces):
        is_first = torch.tensor([piece.number == 0 for piece in pieces])
        split = Split(*(each.nonzero().squeeze(1) for each in (predictors >= 0, is_first, is_first[owners])))
    notes, token_notes = _notes(rollouts)
    advantages = torch.tensor([rollout.advantage for rollout in rollouts], dtype=torch.float32)[owners]
    logprobs = _by_token(rollouts, [rollout.logprobs for rollout in rollouts], np.float32, math.nan)
    old = [rollout.old_logprobs for rollout in rollouts if rollout.old_logprobs is not None]
    image_index, image_features = _images(rows, mine)
    axes = axes_of(image for rollout in rollouts for image in rollout.images)
    fixed_spans = sequences + 1 if sharding.fixed else None
    return Bin(
        tokens=torch.from_numpy(rows.spread([each.tokens for each in rows.placed], np.zeros((), np.int64)))[mine],
        positions=positions[mine],
        layout=Layout(chunks[sharding.shard], rows.segments, rows.ends, key_order, unpadded, fixed_spans),
        key_order=key_order if sharding.shards > 1 else None,
        target_rows=target_rows[kept],
        targets=_joined((each.response for each in rows.placed), np.int64)[has_loss][kept],
        own_targets=kept.nonzero().squeeze(1) if sharding.shards > 1 or split else None,
        owners=owners,
        lengths=lengths,
        advantages=token_notes.pop("advantage", advantages),
        generator_logprobs=logprobs[has_loss],
        notes=notes,
        token_notes=token_notes,
        routes=None if route_shape is None else _routes(rows, route_shape)[mine],
        sampling_sets=sets_of(rollouts, has_loss.numpy(), kept.numpy()),
        old_logprobs=torch.from_numpy(np.concatenate(old)) if old and len(old) == len(rollouts) else None,
        image_index=image_index,
        image_features=image_features,
        split=split,
        grid_positions=torch.from_numpy(rows.grid_positions())[mine] if axes else None,
        axes=axes,
    )


class _Placed:
    """A piece in a bin. Its arrays have an entry for each place of the rollout."""

    def __init__(self, piece: Piece) -> None:
        self.piece, rollout = piece, piece.rollout
        self.tokens = _array(rollout.prompt_tokens + rollout.response_tokens, np.int64)
        self.response = self.tokens[len(rollout.prompt_tokens) :]
        self.paths = [branch.places() for branch in piece.branches]
        self.rows = np.full(len(self.tokens), -1)
        """The row at which each token is read; -1 if this piece does not read it."""

    def predictors(self) -> np.ndarray:
        """For each response token, the row that predicts it; -1 if this piece does not."""
        before, rows = np.zeros_like(self.rows), np.full_like(self.rows, -1)
        for path, branch in zip(self.paths, self.piece.branches, strict=True):
            before[path[1:]] = path[:-1]
            for places in branch.owned:
                rows[places.start : places.stop] = self.rows[before[places.start : places.stop]]
        return rows[len(rows) - len(self.response) :]


class _Rows:
    """The whole bin's, as they are laid out."""

    def __init__(self, forest: list[list[Piece]]) -> None:
        self.count = 0
        self.placed: list[_Placed] = []
        self.segments: list[range] = []
        self.ends: list[int] = []
        for tree in forest:
            self._add_tree([_Placed(piece) for piece in tree])

    def _add_tree(self, tree: list[_Placed]) -> None:
        reads = [(each, path[:-1]) for each in tree for path in each.paths]
        keys = {each: work_keys(each.piece.rollout, each.tokens) for each in tree}
        trie = Trie([keys[each][places] for each, places in reads], self.count)
        for (each, places), rows in zip(reads, trie.rows_by_sequence(), strict=True):
            each.rows[places] = rows
        self.placed += tree
        self.segments += [node.rows for node in trie.nodes]
        self.ends += [node.end for node in trie.nodes]
        self.count += sum(len(node.rows) for node in trie.nodes)

    def pad(self, count: int, pieces: int) -> None:
        """Up to `count` rows. Short pieces attend to little."""
        for piece in filter(len, np.array_split(np.arange(self.count, count), pieces)):
            self.segments.append(range(self.count, self.count + len(piece)))
            self.count += len(piece)
            self.ends.append(self.count)

    def positions(self) -> np.ndarray:
        positions = np.zeros(self.count, np.int64)
        for each in self.placed:
            for path in each.paths:
                positions[each.rows[path[:-1]]] = np.arange(len(path) - 1)
        return positions

    def grid_positions(self) -> np.ndarray:
        """Every branch holds its rollout's prompt up to the last image, so a token's depth gives its position."""
        positions = np.zeros((self.count, 3), np.int64)
        for each in self.placed:
            prompt, images = each.piece.rollout.prompt_tokens, each.piece.rollout.images
            by_depth = grid_positions(image_places(prompt, images) if images else [], images, len(each.tokens))
            for path in each.paths:
                positions[each.rows[path[:-1]]] = by_depth[: len(path) - 1]
        return positions

    def spread(self, values: list[np.ndarray], padding: np.ndarray) -> np.ndarray:
        """From each piece's values by place, to a value for each row."""
        by_row = np.tile(padding, (self.count, *[1] * padding.ndim))
        for each, own in zip(self.placed, values, strict=True):
            places = np.flatnonzero(each.rows >= 0)
            by_row[each.rows[places]] = own[places]
        return by_row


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


def _images(bin: _Rows, mine: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Of this shard's rows, which are `mine` among the bin's."""
    by_last_row: dict[int, tuple[list[int], Tensor]] = {}
    for each in bin.placed:
        rollout = each.piece.rollout
        places = image_places(rollout.prompt_tokens, rollout.images) if rollout.images and each.paths else []
        for image in rollout.images if places else ():
            own, places = each.rows[places[: len(image.features)]].tolist(), places[len(image.features) :]
            by_last_row[own[-1]] = own, image.features
    rows = [row for own, _ in by_last_row.values() for row in own]
    features, length = [own for _, own in by_last_row.values()], bin.count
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


def _routes(rows: _Rows, shape: tuple[int, int]) -> Tensor:
    """In the order of the bin's rows. Padding goes to the first experts."""
    routes = [each.piece.rollout.routes for each in rows.placed]
    known = [own for own in routes if own is not None]
    return torch.from_numpy(rows.spread(known, np.broadcast_to(np.arange(shape[1], dtype=np.int16), shape)))


def _chunks_by_shard(positions: Tensor, sharding: Sharding) -> list[list[range]]:
    """Equally many rows for each shard, balanced by attention work: position p reads p + 1 keys."""
    size = len(positions) // sharding.chunks
    work = positions.view(sharding.chunks, size).sum(dim=1).tolist()
    parts = partition(work, sharding.shards)
    return [[range(index * size, (index + 1) * size) for index in sorted(part)] for part in parts]
