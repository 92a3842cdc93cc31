"""Rollouts and trees as a plan sees them: lengths, and no tokens."""

from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    """All that every rank learns about one piece of a rollout. Most rollouts are one piece."""

    group: int
    member: int
    prompt: int
    """Equal for the members of a group that have the same prompt tokens and images."""
    prompt_length: int
    response_length: int
    """The tokens that the model reads after the prompt, on all branches, and one."""
    loss_tokens: int
    has_gradient: bool
    correct: bool = False
    holder: int = 0
    """The rank that has its group."""
    piece: int = 0
    pieces: int = 1
    stem: int = 0
    """Equal for prompts that have the same first `stem_length` tokens, if that is not 0."""
    stem_length: int = 0


SHAPE = np.dtype([(name, np.bool_ if kind is bool else np.int32) for name, kind in Shape.__annotations__.items()])
"""A row in a table of shapes. It takes the same bytes whatever the rollout's length."""

type Tree = list[Shape]
"""Responses that continue one prompt, which is computed once."""


class Forest:
    """All trees of a step, as arrays. An object for each would take seconds, and a rank needs only its own."""

    def __init__(self, shapes: np.ndarray, tree_of: np.ndarray) -> None:
        """`tree_of` has each shape's tree. They are numbered from 0, without gaps."""
        self.shapes, self.tree_of = shapes, tree_of
        # The last response token is predicted but never read, so it takes no place.
        self.branches = shapes["response_length"].astype(np.int64) - 1  # [responses]
        self.sizes = np.bincount(tree_of)  # [trees], like the next two
        self.prompts = np.zeros_like(self.sizes)
        self.prompts[tree_of] = shapes["prompt_length"]
        self.lengths = self.prompts + np.bincount(tree_of, self.branches).astype(np.int64)

    @property
    def attention_pairs(self) -> np.ndarray:
        squares = self.prompts**2 + np.bincount(self.tree_of, self.branches**2)
        return squares / 2 + self.prompts * (self.lengths - self.prompts)
