"""Several engines' metrics as one set."""

from collections.abc import Sequence
from statistics import fmean

COUNTS = ("inference/evictions", "inference/tokens_read_again")
_SUMMED = (*COUNTS, "throughput/generated_tokens_per_s")


def combined(reports: Sequence[dict[str, float]]) -> dict[str, float]:
    """Counts and rates are summed. All others are means, over the reports that have them."""
    names = sorted({name for report in reports for name in report})
    values = {name: [report[name] for report in reports if name in report] for name in names}
    return {name: sum(each) if name in _SUMMED else fmean(each) for name, each in values.items()}
