"""A finding with all that the run's folder adds to it, as `--json` prints it."""

import dataclasses
from pathlib import Path

from megatron_rl.diagnosis.branch import branch_before
from megatron_rl.diagnosis.examples import examples
from megatron_rl.diagnosis.finding import Finding
from megatron_rl.jsonl import JsonObject


def described(folder: Path, finding: Finding) -> JsonObject:
    is_failure = finding.step is not None
    return {
        "kind": finding.kind,
        "step": finding.step,
        "message": str(finding),
        **{name: getattr(finding, name) for name in ("title", "where", "evidence", "cause", "remedy")},
        "noticed_at": finding.noticed_at if is_failure else None,
        "over_at": finding.over_at,
        "examples": list(map(dataclasses.asdict, examples(folder, finding))) if is_failure else [],
        "branch": dataclasses.asdict(branch_before(folder, finding.good_until)) if is_failure else None,
    }
