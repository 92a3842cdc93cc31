"""`megatron-rl diagnose`: how a run failed, from which step, and how to go on."""

import json
from collections.abc import Iterator
from pathlib import Path

from megatron_rl.diagnosis.described import described
from megatron_rl.diagnosis.finding import Finding
from megatron_rl.diagnosis.run import Diagnosis
from megatron_rl.runtime.command import Parser, mistakes_exit_2
from megatron_rl.runtime.console import one_line
from megatron_rl.storage.lines import metrics_file, read_metrics, rollout_files


def _lines(folder: Path, finding: Finding) -> Iterator[str]:
    whole = described(folder, finding)
    yield finding.heading + (", and not over" if finding.over_at is None else "")
    yield f"  {finding.evidence}"
    for example in whole["examples"]:
        yield f"  {example['file']}:{example['line']}: {example['shows']}"
        yield f"      {example['text']!r}"
    if finding.cause:
        yield f"  Likely cause: {finding.cause}"
    yield f"  Remedy: {finding.remedy}"
    yield f"  {whole['branch']['advice']}"
    if whole["branch"]["command"]:
        yield f"      {whole['branch']['command']}"
    yield ""


def _text(folder: Path, diagnosis: Diagnosis) -> Iterator[str]:
    failures, notes = diagnosis.failures(), diagnosis.notes(max(rollout_files(folder / "rollouts"), default=0))
    for finding in failures:
        yield from _lines(folder, finding)
    count = f"{len(failures) or 'no'} failure{'s' * (len(failures) > 1)}"
    has_steps = diagnosis.signals.rollout_batches
    outcome = f"{count} up to step {diagnosis.steps[-1]:,}." if has_steps or failures else "no training steps yet."
    yield " ".join([f"{folder}: {outcome}", *(f"Note: {note.heading}: {note.evidence}" for note in notes)])


def main() -> None:
    with mistakes_exit_2():
        parser = Parser("megatron-rl diagnose", description="Say how a run failed, from which step, and how to go on.")
        parser.add_argument("run", type=Path, metavar="RUN", help="a run's --rl-output-dir; it may be running")
        parser.add_argument("--json", action="store_true", help="print a list of {kind, step, message, ...}")
        args = parser.parse_args()
        diagnosis = Diagnosis()
        for step, metrics in read_metrics(metrics_file(args.run), lambda note: None):
            diagnosis.add(step, metrics)
        if args.json:
            print(json.dumps([described(args.run, finding) for finding in diagnosis.failures()], indent=1))
            return
        for line in _text(args.run, diagnosis):
            print(" " * (len(line) - len(line.lstrip(" "))) + one_line(line))
