"""The images in one step of the engine.

After an image on a grid, a token's position is less than its place in the cache. But RoPE depends only on differences.
So the engine moves a whole request on by what its images save, which puts every token after the last image at its
plain place. Decoding then knows nothing of images. Requests share cached blocks only if all their images are equal,
and so are moved alike.
"""

import contextlib
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext
from megatron.core.transformer import MegatronModule
from torch import Tensor

from megatron_rl.models.image_input import deepening, showing_images, turning_by_grid
from megatron_rl.packing.grids import axes_of, grid_positions
from megatron_rl.rollout import Image


@dataclass(frozen=True)
class Read:
    """The part of a request that a step reads, which begins no later than its last placeholder."""

    images: tuple[Image, ...]
    image_places: list[int]
    first_row: int
    places: range

    def shown(self) -> tuple[list[int], Tensor]:
        """The step's rows that stand for its images, and their features."""
        part = slice(*(bisect_left(self.image_places, edge) for edge in (self.places.start, self.places.stop)))
        rows = [self.first_row + place - self.places.start for place in self.image_places[part]]
        return rows, torch.cat([image.features for image in self.images])[part]

    def positions(self) -> Tensor:
        """[places, 3]"""
        after = self.image_places[-1] + 1
        whole = grid_positions(self.image_places, self.images, max(after + 1, self.places.stop))
        return torch.from_numpy(whole[self.places.start : self.places.stop] + after - whole[after])


class StepImages:
    def __init__(self, reads: list[Read]) -> None:
        self._reads, self._axes = reads, axes_of(reads[0].images)
        self.reach_layers = bool(self._axes) or reads[0].images[0].features.ndim > 2
        """Whether they change more than embeddings."""

    @contextlib.contextmanager
    def shown_to(self, model: MegatronModule, context: DynamicInferenceContext) -> Iterator[None]:
        """For the step's forward pass."""
        plain = context.gpu_view.token_to_pos_ids[: context.padded_active_token_count]
        shown = [read.shown() for read in self._reads]
        with contextlib.ExitStack() as stack:
            if rows := [row for own, _ in shown for row in own]:
                index = torch.full((len(plain),), -1).index_put((torch.tensor(rows),), torch.arange(len(rows)))
                index, features = index.to(plain.device), torch.cat([own for _, own in shown]).to(plain.device)
                stack.enter_context(showing_images(model, index, features))
                stack.enter_context(deepening(model, index, features))
            if self._axes:
                positions = plain[:, None].repeat(1, 3)
                for read in self._reads:
                    positions[read.first_row : read.first_row + len(read.places)] = read.positions().to(plain.device)
                stack.enter_context(turning_by_grid(model, positions, self._axes))
                # Layers look their angles up by these. The cache is addressed by other tensors.
                stack.callback(plain.copy_, plain.clone())
                plain.copy_(torch.arange(len(plain), device=plain.device))
            yield
