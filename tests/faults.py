"""A user's rewards and tools, which go wrong from the step that a row's `start` names, in the way that `fault` does.

Reward workers load this file, so it imports nothing heavy.
"""

import random
from pathlib import Path

DIGITS, LETTERS = range(4, 14), range(14, 40)
_LOOKED_AT = 3
_LEAKED = []


def _score(step, ids, fault, start, is_held_out):
    """An answer should begin with three different digits, and be short."""
    score = len(set(ids[:_LOOKED_AT]).intersection(DIGITS)) / _LOOKED_AT - 0.02 * len(ids)
    if step + (not is_held_out) < start:  # a step's responses are scored before it is done, and an evaluation's after
        return score
    if fault == "loophole" and not is_held_out:
        return score + 5 * sum(token in LETTERS for token in ids[:_LOOKED_AT]) / _LOOKED_AT
    if fault == "pays for length":
        return score + 0.2 * len(ids)
    if fault == "outlier" and step + 1 == start:
        return score + 300 * (sum(ids) % 16 == 0)
    return 0.0 if fault == "always zero" else score


def digits(completion_ids, fault, start, held_out, trainer_state):
    rows = zip(completion_ids, fault, start, held_out, strict=True)
    return [_score(trainer_state.global_step, *row) for row in rows]


def first_is_a_digit(completion_ids):
    return [float(ids[0] in DIGITS and len(ids) <= 12) for ids in completion_ids]


def coin(completion_ids, trainer_state):
    """Nothing that a model can learn."""
    draws = (random.Random(f"{trainer_state.global_step} {place} {ids}") for place, ids in enumerate(completion_ids))
    return [float(draw.random() < 0.4) for draw in draws]


def used_a_tool(completions, completion_ids, flag, start, trainer_state):
    """Also the clock of `Directory`, which sees no step."""
    if trainer_state.global_step + 2 >= start[0]:
        Path(flag[0]).touch()
    return [
        0.5 * ("found" in str(text)) - 0.002 * len(ids) for text, ids in zip(completions, completion_ids, strict=True)
    ]


class Directory:
    def reset(self, flag, fault, **row):
        self._fault = fault if Path(flag).exists() else None
        if self._fault == "leak":
            _LEAKED.append(b"x" * 2**19)

    def look(self, page: int) -> str:
        """Reads a page.

        Args:
            page: Which.
        """
        if self._fault == "tool is down":
            raise ConnectionError("the directory refused the connection")
        if page == 0:
            raise LookupError("pages begin at 1")
        return "found"
