"""What a reward function or an episode may return for one response."""

import math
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
    number = score.score if isinstance(score, Verdict) else score
    try:
        if isinstance(number, str | bytes) or (number is not None and math.isinf(number)):
            raise TypeError
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"returned the score {score!r:.80}; a score is a finite number or None") from None
    if number is None or math.isnan(number):
        return None
    return Verdict(float(number), bool(score.correct)) if isinstance(score, Verdict) else float(number)
