"""Holding a stage to its time, and keeping its evidence however it ends. Linux only."""

import contextlib
import os
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from benchmarks.stages.plan import Plan
from benchmarks.stages.results import Results
from megatron_rl.errors import UserError
from megatron_rl.preflight.launching import dumping, end, last_error

_EVIDENCE = ("output/*", "metrics.jsonl", "logs/*.log")
_BYTES_FROM_EACH_END = 100_000


def supervise(command: list[str], env: Mapping[str, str], plan: Plan) -> None:
    """Runs the stage's process, which adds its parts to the results, and then gives the stage its outcome."""
    results, log, started = Results(Path(plan.output), plan.name), Path(plan.output, f"{plan.name}.log"), time.time()
    results.begin()
    log.unlink(missing_ok=True)
    with log.open("ab") as file:
        process = subprocess.Popen(
            command, env=dumping(env), stdin=subprocess.DEVNULL, stderr=file, start_new_session=True
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(plan.deadline - time.time())
        status = process.returncode
    finally:
        end(process, lambda: _groups_in(process.pid))
        error = last_error(log.read_text(errors="replace"))
        _add_the_runs_logs(Path(plan.scratch), log)
    reason = None
    if status is None:
        reason = f"killed, as the stage took too long; its stacks are in {log.name}"
    elif status:
        reason = error or f"the stage ended with status {status}"
    outcomes = {part["outcome"] for part in results.read()["parts"].values()}
    has_passed = not reason and "passed" in outcomes and "FAILED" not in outcomes
    results.note(outcome="passed" if has_passed else "FAILED", seconds=round(time.time() - started))
    if reason:
        results.note(reason=reason)
    if status == 2:  # a mistake in the command or the machine, which every stage would meet
        raise UserError(str(reason).removeprefix("error: "))


def _groups_in(session: int) -> set[int]:
    """The stage's own process group, and one for each run that it has started."""
    groups = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) == session:
                groups.add(os.getpgid(pid))
    return groups


def _add_the_runs_logs(scratch: Path, log: Path) -> None:
    runs = sorted(each.parent for each in scratch.rglob("output"))
    paths = (path for run in runs for pattern in _EVIDENCE for path in sorted(run.glob(pattern)))
    with log.open("ab") as file:
        for path in filter(Path.is_file, paths):
            text = path.read_bytes()
            if len(text) > 2 * _BYTES_FROM_EACH_END:
                text = text[:_BYTES_FROM_EACH_END] + b"\n[...]\n" + text[-_BYTES_FROM_EACH_END:]
            file.write(f"\n==> {path.relative_to(scratch)} <==\n".encode() + text)
