"""What a reward function or an episode may return for one response."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_rl.errors import UserError


@dataclass(frozen=True)
class Verdict:
    """A score that says for itself whether the answer is right, as partial credit must."""

    score: float
    correct: bool


@dataclass(frozen=True)
class Failure:
    """The score could not be had. Unlike None, which means "does not apply", it voids the whole reward."""

    cause: str


type Score = float | Verdict | None


def checked_score(score: Any) -> Score:
    """A mapping is verl's: `score`, and perhaps `acc`, which says whether the answer is right."""
    if isinstance(score, Mapping) and "score" in score:
        right = checked_score(score.get("acc"))
        score = Verdict(score["score"], right >= 1) if isinstance(right, float) else score["score"]
    number = score.score if isinstance(score, Verdict) else score
    try:
        if isinstance(number, str | bytes) or (number is not None and math.isinf(number)):
            raise TypeError
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"returned the score {score!r:.80}; a score is a finite number or None") from None
    if number is None or math.isnan(number):
        return None
    return Verdict(float(number), bool(score.correct)) if isinstance(score, Verdict) else float(number)
