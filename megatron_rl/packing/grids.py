"""Positions on three axes, for a sequence whose images lie on grids."""

from collections.abc import Iterable, Sequence

import numpy as np

from megatron_rl.rollout import Image


def axes_of(images: Iterable[Image]) -> tuple[int, ...]:
    """Their model's `Grid.axes`. Empty if none has a grid."""
    return next((image.grid.axes for image in images if image.grid is not None), ())


def grid_positions(places: Sequence[int], images: Sequence[Image], length: int) -> np.ndarray:
    """[length, 3]: each token's time, row and column. `places` are those of the images' placeholders.

    Text has one number on all three. An image begins where text would have gone on, and the text after it goes on from
    its largest position + 1.
    """
    positions, first = np.arange(length).repeat(3).reshape(length, 3), 0
    for image in images:
        start, count = places[first], len(image.features)
        if (grid := image.grid) is not None:
            cells = np.indices((1, grid.rows, grid.columns)).reshape(3, count).T
            positions[start : start + count] = positions[start] + cells
            positions[start + count :] -= count - max(grid.rows, grid.columns)
        first += count
    return positions
