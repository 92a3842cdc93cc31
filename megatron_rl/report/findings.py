"""A run's failures and notes, as the page shows them."""

from pathlib import Path

from megatron_rl.diagnosis.described import described
from megatron_rl.diagnosis.finding import Finding
from megatron_rl.report.groups import Shown
from megatron_rl.report.history import History


def findings(history: History, last_sampled: int = 0) -> list[Finding]:
    """`last_sampled` is the step of the last rollout file."""
    return [*history.diagnosis.failures(), *history.diagnosis.notes(last_sampled)]


def shown_findings(folder: Path, history: History, last_sampled: int) -> list[Shown]:
    return [described(folder, each) | {"span": each.span} for each in findings(history, last_sampled)]
