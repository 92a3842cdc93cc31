"""What a rehearsal prints: a line as each part begins, and at the end a table."""

import re
import textwrap
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from megatron_rl.preflight.measures import Measure
from megatron_rl.runtime.command import warn
from megatron_rl.runtime.console import one_line

_WIDTH = 120
_UNBROKEN = re.compile(r"--\S+ [\d.e-]+( → \S+)?|\S+ \(at [^)]*\)")
"""A flag with its values, and a figure with its limits."""


@dataclass
class Row:
    check: str
    outcome: Literal["passed", "FAILED", "skipped"]
    lines: list[str]


@dataclass
class Report:
    started: float
    rows: list[Row] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)
    _warnings: set[str] = field(default_factory=set)

    def begin(self, what: str) -> None:
        print(f"{time.monotonic() - self.started:4.0f} s  {one_line(what)}", flush=True)

    def note(self, progress: str) -> None:
        print(f"{'':8}{progress}", flush=True)

    def warn(self, line: str) -> None:
        if line not in self._warnings:
            self._warnings.add(line)
            warn(line)

    def add(self, check: str, *lines: str, measures: Iterable[Measure] = (), skipped: str | None = None) -> None:
        """With `skipped` and no measures, that is the reason."""
        measures = list(measures)
        shown = [*lines, *(f"{'' if each.holds else 'wrong: '}{each}" for each in measures), *filter(None, [skipped])]
        is_skipped = skipped and not measures
        holds = all(each.holds for each in measures)
        self.rows.append(Row(check, "skipped" if is_skipped else "passed" if holds else "FAILED", shown))

    def fail(self, check: str, reason: str) -> None:
        self.rows.append(Row(check, "FAILED", [reason]))

    @property
    def has_failed(self) -> bool:
        return any(row.outcome == "FAILED" for row in self.rows)

    @property
    def first_failure(self) -> str:
        row = next(row for row in self.rows if row.outcome == "FAILED")
        cause = next((line for line in row.lines if line.startswith("wrong: ")), row.lines[0])
        return f"{row.check}: {cause.removeprefix('wrong: ')}"

    def show(self) -> None:
        print()
        for row in self.rows:
            _show(f"{row.outcome:9}{row.check:12}", row.lines)
        _show(f"{'changed':21}", self.changed)
        _show(f"{'not tried':21}", self.untried)
        outcomes: list[str] = [row.outcome for row in self.rows]
        passed, failed, skipped = map(outcomes.count, ("passed", "FAILED", "skipped"))
        warnings = f", with {count(len(self._warnings), 'warning')}" if self._warnings else ""
        seconds = time.monotonic() - self.started
        print(f"{passed} passed, {failed} failed, {skipped} skipped{warnings}, in {seconds:.0f} s", flush=True)


def count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"


def _show(heading: str, lines: list[str]) -> None:
    wrapper = textwrap.TextWrapper(_WIDTH, heading, " " * (len(heading) + 2), break_on_hyphens=False)
    wrapper.break_long_words = False
    for line in lines:
        joined = _UNBROKEN.sub(lambda found: found[0].replace(" ", "\0"), one_line(line))
        print(wrapper.fill(joined).replace("\0", " "))
        wrapper.initial_indent = " " * len(heading)
