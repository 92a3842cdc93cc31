"""Saying a run's failures on its console, as they happen."""

import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

from megatron_rl.diagnosis.branch import branch_before
from megatron_rl.diagnosis.finding import Finding
from megatron_rl.diagnosis.run import Diagnosis
from megatron_rl.storage.lines import read_metrics


class Watch:
    """For one rank. It reads no rollout file, and an error of its own ends only the watching."""

    def __init__(self, folder: Path, warn: Callable[[str], None], say: Callable[[str], None]) -> None:
        """A continued run has said what its metrics.jsonl holds."""
        self._folder, self._warn, self._say = folder, warn, say
        self._diagnosis: Diagnosis | None = Diagnosis()
        self._advised: int | None = None
        self._lasting: set[tuple[str, str, int]] = set()
        try:
            for step, metrics in read_metrics(folder / "metrics.jsonl", lambda note: None):
                self._diagnosis.add(step, metrics)
            self._lasting = {_name(each) for each in self._diagnosis.failures() if each.over_at is None}
        except Exception as error:
            self._give_up(error)

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._diagnosis is None:
            return
        try:
            self._diagnosis.add(step, metrics)
            failures = self._diagnosis.failures()
            for finding in failures:
                if finding.over_at is None and _name(finding) not in self._lasting:
                    self._announce(finding)
                elif finding.over_at is not None and _name(finding) in self._lasting:
                    self._say(f"{finding.heading}.")
            self._lasting = {_name(each) for each in failures if each.over_at is None}
        except Exception as error:
            self._give_up(error)

    def _announce(self, finding: Finding) -> None:
        """A warning may get a note on config files at its end, so the command has a line of its own."""
        self._warn(f"{finding} For more, run: megatron-rl diagnose {shlex.quote(str(self._folder))}")
        branch = branch_before(self._folder, finding.good_until)
        if branch.checkpoint not in (None, self._advised):
            self._advised = branch.checkpoint
            self._say(f"{branch.advice} {branch.command or ''}")

    def _give_up(self, error: Exception) -> None:
        self._diagnosis = None
        self._warn(f"the run goes on, but is no longer watched for failures: {type(error).__name__}: {error}")


def _name(finding: Finding) -> tuple[str, str, int]:
    return finding.kind, finding.where, finding.noticed_at
