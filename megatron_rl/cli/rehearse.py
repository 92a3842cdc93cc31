"""`megatron-rl rehearse`. torch is imported late, so that it can be kept from the GPUs."""

import argparse
import contextlib
import functools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from megatron_rl.cli import train
from megatron_rl.cli.preflight import check_packages
from megatron_rl.errors import UserError
from megatron_rl.preflight.launching import RUN_SECONDS, RunFailed, interrupt_on_signals
from megatron_rl.rehearsal.recipes import Call, calls_of
from megatron_rl.runtime.command import Parser, mistakes_exit_2, positive
from megatron_rl.runtime.console import one_line
from megatron_rl.runtime.launch import is_one_of_several, take_turns_on_the_cores


def _parse() -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(
        "megatron-rl rehearse",
        usage="%(prog)s [RECIPE.sh] [options] [train's flags]",
        description="Run a job on CPUs with a shrunken random model, and hold the results against transformers.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--gpus", type=positive, metavar="N", help="of the real job (default: the fewest that its layout needs)"
    )
    parser.add_argument(
        "--gold-answers", type=int, default=32, metavar="N", help="of each environment, on which to try its rewards"
    )
    parser.add_argument(
        "--answer-form",
        action="append",
        metavar="TEXT",
        help="a right response, with ANSWER in the answer's place, if the rewards want an unusual form",
    )
    parser.add_argument(
        "--rehearsal-dir", type=Path, metavar="DIR", help="keep its files here (default: only those of a failure)"
    )
    parser.add_argument(
        "--run-seconds", type=positive, default=RUN_SECONDS, metavar="N", help="a run that takes longer is killed"
    )
    args, words = parser.parse_known_args()
    if not words:
        raise UserError("there is no job to rehearse; give a recipe script, --config FILE, or train's flags")
    if args.gold_answers < 0:
        raise UserError(f"--gold-answers is {args.gold_answers}; it must be 0 or more")
    if form := next((form for form in args.answer_form or () if "ANSWER" not in form), None):
        raise UserError(f"--answer-form {form!r} has no place for the answer; write ANSWER there")
    return args, words


def main() -> None:
    started = time.monotonic()
    with mistakes_exit_2(), contextlib.ExitStack() as cleanup:
        args, words = _parse()
        if is_one_of_several():
            raise UserError("a rehearsal starts its own ranks; run it in one process, with --gpus for the job's size")
        interrupt_on_signals()
        take_turns_on_the_cores()
        folder = cleanup.enter_context(_scratch(args.rehearsal_dir))
        calls = [Call(["train", *words], os.getcwd(), dict(os.environ))]
        if not words[0].startswith("-"):
            calls = cleanup.enter_context(calls_of(Path(words[0]), words[1:], folder, args.run_seconds))
            if not any(call.words[:1] == ["train"] for call in calls):
                raise UserError(f"{words[0]} did not run megatron-rl train; give a script that does, or train's flags")
        if not _rehearse(calls, args, folder, started):
            sys.exit(1)


def _rehearse(calls: list[Call], args: argparse.Namespace, folder: Path, started: float) -> bool:
    """Whether every job passes."""
    from megatron_rl.rehearsal import forks

    jobs = [call for call in calls if call.words[:1] == ["train"]]
    forks.enter(jobs[0].folder, jobs[0].variables)  # libraries read some variables as they are imported
    print(f"{'':8}importing Megatron", flush=True)
    check_packages()
    forks.warm_up()

    from megatron_rl.rehearsal import real_job, shrinking
    from megatron_rl.rehearsal.job import read_job
    from megatron_rl.rehearsal.report import Report
    from megatron_rl.rehearsal.small_job import SmallJob

    processes, exports = forks.Forks(args.run_seconds, train.main), dict[Path, str]()
    for number, call in enumerate(jobs, 1):
        own, report = folder / f"job-{number}" if len(jobs) > 1 else folder, Report(started)
        if len(jobs) > 1:
            report.begin(f"job {number} of {len(jobs)}")
        forks.enter(call.folder, call.variables)
        try:
            read = functools.partial(read_job, call.words[1:], args.gpus, own, exports)
            job = processes.call(own / "output" / "job", read)
            lacking = real_job.dry_run(job, own, processes, report)
            real_job.try_the_environments(job, args.gold_answers, args.answer_form or (), own, processes, report)
            small = shrinking.shrink_job(job, lacking)
            report.changed += shrinking.what_differs(job, small)
            report.untried += shrinking.what_is_not_tried(job, small)
            SmallJob(job, small, own, processes, report).rehearse()
        except RunFailed as failure:
            report.fail("run", str(failure))
        report.untried += [f"the script's megatron-rl {' '.join(each.words)}" for each in calls if each not in jobs]
        report.show()
        if report.has_failed:
            print(f"error: {one_line(report.first_failure)}; the files are in {own}", file=sys.stderr)
            return False
        if job.flags.hf_model and job.flags.rl_output_dir:
            exports[Path(job.flags.rl_output_dir).absolute() / "hf"] = job.flags.hf_model
    return True


@contextlib.contextmanager
def _scratch(kept: Path | None) -> Iterator[Path]:
    """A temporary one stays only if the last line sends the user there."""
    if kept is not None:
        if kept.exists() and any(kept.iterdir()):
            raise UserError(f"{kept} is not empty; give another --rehearsal-dir")
        kept.mkdir(parents=True, exist_ok=True)
        yield kept.resolve()
        return
    folder, stays = Path(tempfile.mkdtemp(prefix="megatron-rl-rehearsal-")).resolve(), False
    try:
        yield folder
    except BaseException as error:
        stays = isinstance(error, SystemExit) or str(folder) in str(error)
        raise
    finally:
        for path in [*folder.glob("**/checkpoints"), *folder.glob("**/*.safetensors")] if stays else [folder]:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
