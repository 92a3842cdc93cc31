"""Making the chosen checks one after another, and saying how each went."""

import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import transformers

from megatron_rl.device.machine import NO_GPU
from megatron_rl.errors import UserError, suggestion
from megatron_rl.preflight.checks import CHECKS, Checks, Inputs, Machine, Skipped
from megatron_rl.preflight.layout import Layout
from megatron_rl.preflight.measures import Measure
from megatron_rl.preflight.runs import Launcher, RunFailed, Runs
from megatron_rl.preflight.workload import SIZES
from megatron_rl.runtime.console import one_line

_FOR_BOTH_KINDS_OF_LAYER = ("gradients", "sampler", "learning", "graphs")


@dataclass(frozen=True)
class Plan:
    folder: Path
    checks: list[str]
    size: str = "0.6b"
    flags: list[str] = field(default_factory=list)
    both_layers: bool = False
    family: str = "qwen3"


@dataclass(frozen=True)
class Result:
    check: str
    layers: str
    outcome: Literal["passed", "FAILED", "skipped"]
    measures: list[Measure]
    reason: str | None


def make_checks(plan: Plan, machine: Machine, launch: Launcher, ranks: int = 1) -> Iterator[Result]:
    """A check that fails does not stop the rest."""
    if unknown := [name for name in plan.checks if name not in CHECKS]:
        raise UserError(f"unknown check {unknown[0]!r}; {suggestion(unknown[0], CHECKS)}")
    if plan.folder.exists() and any(plan.folder.iterdir()):
        raise UserError(f"{plan.folder} is not empty; give another --output-dir")
    layout = Layout.parse(plan.flags)
    size = layout.fit(replace(SIZES[plan.size], family=plan.family))
    inputs, runs = Inputs(plan.folder, size, ranks), Runs(plan.folder, launch)
    first = layout.value("--transformer-impl", "local" if machine.transformer_engine_lack else "transformer_engine")
    wanted = [(name, first) for name in plan.checks]
    if plan.both_layers:
        second = "transformer_engine" if first == "local" else "local"
        wanted += [(name, second) for name in plan.checks if name in _FOR_BOTH_KINDS_OF_LAYER]
    transformers.logging.disable_progress_bar()
    try:
        for name, layers in wanted:
            own = layout | Layout({"--transformer-impl": [layers]})
            measures, reason = list[Measure](), None
            try:
                if plan.size == "0.6b" and not machine.has_gpu:
                    raise Skipped(f"a model of this size {NO_GPU}; try --size tiny")
                for measure in CHECKS[name](Checks(inputs, runs, machine, own, "graphs" in plan.checks)):
                    measures.append(measure)
                reason = None if measures else "it measured nothing"
            except Skipped as skip:
                yield Result(name, layers, "skipped", measures, str(skip))
                continue
            except RunFailed as failure:
                reason = str(failure)
            except UserError:
                raise
            except Exception as error:  # such as the reference's running out of memory
                traceback.print_exc()
                reason = f"{type(error).__name__}: {error}"
            has_passed = reason is None and all(measure.holds for measure in measures)
            yield Result(name, layers, "passed" if has_passed else "FAILED", measures, reason)
    finally:
        runs.remove_weights()


def report(results: Iterator[Result], allows_skips: bool) -> int:
    """Prints each result as it comes, and returns the exit status."""
    outcomes, started = list[str](), time.monotonic()
    for result in results:
        outcomes.append(result.outcome)
        lines = [f"{result.outcome:8}{result.check}, on {result.layers} layers, at {time.monotonic() - started:.0f} s"]
        lines += [f"{'' if measure.holds else '  wrong':10}{measure}" for measure in result.measures]
        if result.reason:
            lines.append(f"{'':10}{one_line(result.reason)}")
        print("\n".join(lines), flush=True)
    passed, failed, skipped = map(outcomes.count, ("passed", "FAILED", "skipped"))
    skips_fail = skipped and not allows_skips
    advice = "; a skipped check is a failure, so name those that your job needs with --checks" if skips_fail else ""
    print(f"{passed} passed, {failed} failed, {skipped} skipped{advice}", flush=True)
    return 1 if failed or skips_fail else 0
