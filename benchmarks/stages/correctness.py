"""The preflight's checks, and beside them the kernels' tests. Nothing is timed, so they can share the GPU."""

import dataclasses
import math
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.stages.plan import ROOT
from benchmarks.stages.stage import Stage
from megatron_rl.preflight.checks import Machine
from megatron_rl.preflight.launching import last_error
from megatron_rl.preflight.report import Plan, make_checks
from megatron_rl.preflight.runs import RunFailed

KERNEL_TESTS = "tests/test_*kernel*.py"
_TEST_OUTCOME = re.compile(r"^(\S+::.+?) (PASSED|FAILED|ERROR|SKIPPED)\b", re.MULTILINE)
_FAILURES_NAMED = 10


def perform(stage: Stage) -> None:
    files = sorted(ROOT.glob(KERNEL_TESTS))
    # A process for each file, since a fault on the GPU spoils all that a process does afterwards.
    with ThreadPoolExecutor(len(files)) as pool:
        for file in files:
            pool.submit(run_tests, stage, file)
        _make_checks(stage)


def run_tests(stage: Stage, file: Path) -> None:
    """The counts come from pytest's line for each test, so a process that is killed still has them."""
    with stage.part(file.name) as figures:
        (logs := stage.folder / file.stem / "output").mkdir(parents=True)
        options = ["--verbose", "--color=no", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={logs.parent}/tmp"]
        status = stage.python(["-m", "pytest", *options, file], logs / "pytest.txt", ROOT, seconds=math.inf)
        output = (logs / "pytest.txt").read_text(errors="replace")
        outcomes = _TEST_OUTCOME.findall(output)
        failures = [test for test, outcome in outcomes if outcome in ("FAILED", "ERROR")]
        passed = sum(outcome == "PASSED" for _, outcome in outcomes)
        figures |= {
            "tests": f"{passed} passed, {len(failures)} failed, {len(outcomes) - passed - len(failures)} skipped"
        }
        if failures:
            figures["failed"] = failures[:_FAILURES_NAMED]
        if status:
            reason = last_error(output) or output.strip().rpartition("\n")[2]
            raise RunFailed(f"pytest ended with status {status}: {reason}")
        if not passed:
            raise RunFailed("every test was skipped")


def _make_checks(stage: Stage) -> None:
    machine = Machine.here()
    if stage.plan.rehearses:
        machine = dataclasses.replace(machine, graphs_lack=None)
    plan = Plan(stage.folder / "checks", stage.plan.checks, stage.size_name, stage.flags)
    for result in make_checks(plan, machine, stage.launcher()):
        wrong = [str(measure) for measure in result.measures if not measure.holds]
        measures = {str(measure): measure.holds for measure in result.measures}
        reason = "; ".join(filter(None, [*wrong, result.reason]))
        stage.results.add(result.check, result.outcome, reason, **({"holds": measures} if measures else {}))
