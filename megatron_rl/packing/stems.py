"""Finding the prompts of different groups that begin alike, from a few digests of each: tokens stay with their rank.

Such a beginning, often a system prompt and a list of tools, is a *stem*.
"""

import hashlib
import itertools
from collections.abc import Iterator

import numpy as np

MARK = np.dtype([("group", np.int32), ("prompt", np.int32), ("length", np.int32), ("digest", np.uint64)])
"""The digest of a prompt's first `length` tokens."""
_SHORTEST, _MARKS_A_DOUBLING = 32, 8  # so the plan sees all but 8% of a stem. A bin then shares the whole of it.


def marks_of(keys: np.ndarray) -> Iterator[tuple[int, int]]:
    """(length, digest) for some beginnings of a prompt."""
    running, done = hashlib.blake2b(digest_size=8), 0
    for step in itertools.count():
        if (length := round(_SHORTEST * 2 ** (step / _MARKS_A_DOUBLING))) > len(keys):
            return
        running.update(keys[done:length].tobytes())
        done = length
        yield length, int.from_bytes(running.digest())


def note_stems(shapes: np.ndarray, marks: np.ndarray) -> None:
    """Fill in `stem` and `stem_length`. A prompt takes the beginning that saves it the most tokens."""
    _, stems, counts = np.unique(marks["digest"], return_inverse=True, return_counts=True)
    savings = marks["length"] * (1 - 1 / counts[stems])
    best_first = np.argsort(-savings, kind="stable")[: np.count_nonzero(savings)]
    prompts, places = np.unique(prompt_names(marks)[best_first], return_index=True)
    has_stem = np.isin(prompt_names(shapes), prompts)
    chosen = best_first[places[prompts.searchsorted(prompt_names(shapes)[has_stem])]]
    shapes["stem"][has_stem], shapes["stem_length"][has_stem] = stems[chosen], marks["length"][chosen]


def prompt_names(table: np.ndarray) -> np.ndarray:
    """One number for each row's group and prompt."""
    return table["group"].astype(np.int64) << 32 | table["prompt"]
