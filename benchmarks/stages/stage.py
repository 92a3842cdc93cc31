"""What every stage has: a model's size, a way to start runs within its time, and its results."""

import contextlib
import os
import platform
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import transformers

from benchmarks.stages.plan import Plan
from benchmarks.stages.results import Results
from megatron_rl.device import machine
from megatron_rl.errors import UserError, suggestion
from megatron_rl.preflight.checks import CHECKS
from megatron_rl.preflight.launching import killed, running
from megatron_rl.preflight.layout import Layout
from megatron_rl.preflight.runs import Launcher, RunFailed
from megatron_rl.preflight.workload import SIZES

_SECONDS_TO_REPORT = 20  # so that a run is killed, and its failure recorded, before the whole stage is
_PACKAGES = ("torch", "triton", "transformers", "megatron-core", "trl", "transformer-engine", "flash-attn")


class Stage:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.folder, self.results = plan, Path(plan.scratch), Results(Path(plan.output), plan.name)
        self.size_name = "tiny" if plan.rehearses else "0.6b"
        self.size = SIZES[self.size_name]
        self.flags = ["--bf16", *plan.flags] if plan.rehearses else plan.flags  # a GPU's default
        transformers.logging.disable_progress_bar()

    def check_the_plan(self) -> None:
        if Layout.parse(self.flags).fit(self.size) != self.size:
            raise UserError("the stages' figures are for one dense model; remove the flags that change its shape")
        for name in self.plan.checks:
            if name not in CHECKS:
                raise UserError(f"unknown check {name!r}; {suggestion(name, CHECKS)}")
        if not (self.plan.rehearses or machine.has_gpu()):
            raise UserError(f"a model of this size {machine.NO_GPU}; try --rehearse")

    def describe(self) -> None:
        versions = {"python": platform.python_version()}
        for name in _PACKAGES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        self.results.note(device=machine.describe(), model=self.size_name, flags=self.flags, versions=versions)

    def python(self, words: Sequence[str | Path], log: Path, cwd: Path, seconds: float | None = None) -> int:
        """Runs this Python for at most `seconds`, by default a run's, and returns its status."""
        seconds = min(seconds or self.plan.run_seconds, self.plan.deadline - _SECONDS_TO_REPORT - time.time())
        if seconds <= 0:
            log.write_text("error: not started, as the stage's time was up\n")
            return 1
        with (
            contextlib.suppress(subprocess.TimeoutExpired),
            running([sys.executable, *words], log, os.environ, cwd) as process,
        ):
            return process.wait(seconds)
        return killed(log, f"the run took over {seconds:.0f} s")

    def launcher(self, *watching: str) -> Launcher:
        """Starts `megatron-rl`; through `watched`, with these options, if it has to measure or to stand in."""
        options = [*watching, *["--stand-ins"] * self.plan.rehearses]
        program = ["-m", "benchmarks.stages.watched", *options] if options else ["-m", "megatron_rl"]
        return lambda words, logs: self.python([*program, *words], logs / "0.txt", cwd=logs)

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[dict[str, Any]]:
        """Records the figures that the block puts in the dictionary, even if it then fails. The stage goes on."""
        figures: dict[str, Any] = {}
        try:
            yield figures
        except RunFailed as failure:
            self.results.add(name, "FAILED", str(failure), **figures)
        except Exception as error:
            traceback.print_exc()
            self.results.add(name, "FAILED", f"{type(error).__name__}: {error}", **figures)
        else:
            self.results.add(name, "passed", **figures)
