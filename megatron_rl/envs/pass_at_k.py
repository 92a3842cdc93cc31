"""Held-out scores: unbiased pass@k, with an interval."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

_Z = NormalDist().inv_cdf(0.975)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def interval(mean: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval over prompts. It takes each score for 0 or 1, so for fractions it errs on the wide side."""
    pull = _Z**2 / count
    centre = (mean + pull / 2) / (1 + pull)
    radius = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return max(0.0, min(mean, centre - radius)), min(1.0, max(mean, centre + radius))


def held_out_scores(correct: Sequence[int], samples: int) -> dict[str, float]:
    """From each prompt's number of correct samples: pass@k at the powers of two, and at `samples`."""
    scores = {}
    for k in sorted({2**power for power in range(samples.bit_length())} | {samples}):
        mean = scores[f"pass@{k}"] = fmean(pass_at_k(samples, count, k) for count in correct)
        scores[f"pass@{k}_low"], scores[f"pass@{k}_high"] = interval(mean, len(correct))
    return scores
