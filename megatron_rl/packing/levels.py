"""A bin's tree as a recurrent layer takes it: one depth after another, each from the states that the last one left."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_rl.packing.layout import Layout


class Level(NamedTuple):
    """The segments of one depth, end to end."""

    starts: Tensor  # [segments + 1]
    starts_on_host: Tensor
    parents: Tensor | None
    """The place of each one's parent in the level before."""


class Levels(NamedTuple):
    """Its rows are those of the concatenated shards."""

    levels: list[Level]
    rows: Tensor
    """Of all the levels, end to end."""
    places: Tensor
    """The inverse: where each row is among those."""
    with_history: Tensor
    """`rows`, with the last few of its ancestors' before each segment, for a convolution. Where there are too few, it
    has the row after the last, which stands for zeros."""
    own: Tensor
    """Where `rows` are in that, counted from the first of them, as a convolution's results are."""


def levels_of(layout: Layout, history: int, to_device: Callable[[Tensor], Tensor]) -> Levels:
    count, segments, parents = len(layout.key_order), layout.segments, layout.parents
    depths, before = list[int](), list[list[int]]()
    for parent in parents:
        depths.append(0 if parent is None else depths[parent] + 1)
        earlier = [count] * history if parent is None else [*before[parent], *segments[parent][-history:]]
        before.append(earlier[len(earlier) - history :])

    order = sorted(range(len(segments)), key=depths.__getitem__)
    levels, place_in_level = list[Level](), dict[int | None, int]()
    for depth, group in itertools.groupby(order, key=depths.__getitem__):
        members = list(group)
        starts = torch.tensor([0, *itertools.accumulate(len(segments[each]) for each in members)])
        above = to_device(torch.tensor([place_in_level[parents[each]] for each in members])) if depth else None
        levels.append(Level(to_device(starts), starts, above))
        place_in_level = {member: place for place, member in enumerate(members)}

    runs = (
        (torch.tensor(before[n], dtype=torch.long), torch.arange(segments[n].start, segments[n].stop)) for n in order
    )
    with_history = torch.cat([layout.key_order, torch.tensor([count])])[torch.cat([*itertools.chain(*runs)])]
    lengths = torch.tensor([len(segments[each]) for each in order])
    own = torch.arange(count) + history * torch.arange(len(order)).repeat_interleave(lengths)
    rows = with_history[own + history]
    return Levels(levels, *map(to_device, (rows, rows.argsort(), with_history, own)))
