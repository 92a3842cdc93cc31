"""Rollouts, trees and bins as a plan sees them: lengths, and no tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    """All that every rank learns about one rollout."""

    group: int
    member: int
    prompt: int
    """Equal for the members of a group that have the same prompt tokens and images."""
    prompt_length: int
    response_length: int
    loss_tokens: int
    has_gradient: bool
    correct: bool = False
    holder: int = 0
    """The rank that has its group."""

    @property
    def branch_length(self) -> int:
        """The last response token is predicted but never read, so it takes no place."""
        return self.response_length - 1


SHAPE = np.dtype([(name, np.bool_ if kind is bool else np.int32) for name, kind in Shape.__annotations__.items()])
"""A row in a table of shapes. It takes the same bytes whatever the rollout's length."""


@dataclass(frozen=True)
class Tree:
    """A prompt, computed once, and the responses that continue it."""

    shapes: list[Shape]

    @property
    def length(self) -> int:
        return self.shapes[0].prompt_length + sum(shape.branch_length for shape in self.shapes)

    @property
    def attention_pairs(self) -> int:
        prompt = self.shapes[0].prompt_length
        branches = [shape.branch_length for shape in self.shapes]
        return prompt * prompt // 2 + sum(prompt * length + length * length // 2 for length in branches)


@dataclass(frozen=True)
class PlannedBin:
    """A bin with no trees is a filler, which keeps its rank in step with the others."""

    trees: list[Tree]

    @property
    def length(self) -> int:
        return sum(tree.length for tree in self.trees)


class Forest:
    """All trees of a step, as arrays. An object for each would take seconds, and a rank needs only its own."""

    def __init__(self, shapes: np.ndarray, tree_of: np.ndarray) -> None:
        """`tree_of` has each shape's tree. They are numbered from 0, without gaps."""
        self.shapes, self.tree_of = shapes, tree_of
        self.branches = shapes["response_length"].astype(np.int64) - 1  # [responses]
        self.sizes = np.bincount(tree_of)  # [trees], like the next two
        self.prompts = np.zeros_like(self.sizes)
        self.prompts[tree_of] = shapes["prompt_length"]
        self.lengths = self.prompts + np.bincount(tree_of, self.branches).astype(np.int64)

    @property
    def attention_pairs(self) -> np.ndarray:
        squares = self.prompts**2 + np.bincount(self.tree_of, self.branches**2)
        return squares / 2 + self.prompts * (self.lengths - self.prompts)
