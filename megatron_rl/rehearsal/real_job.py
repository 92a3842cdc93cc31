"""The checks that come before any shrinking, which could otherwise repair a mistake."""

import re
from collections.abc import Sequence
from pathlib import Path

from megatron_rl.errors import UserError
from megatron_rl.preflight.launching import RunFailed
from megatron_rl.rehearsal.forks import Forks
from megatron_rl.rehearsal.job import Job
from megatron_rl.rehearsal.models import with_real_names
from megatron_rl.rehearsal.report import Report, count
from megatron_rl.rehearsal.stand_ins import teach_with
from megatron_rl.rehearsal.trials import try_environments
from megatron_rl.runtime.children import stated_error
from megatron_rl.storage import hub

_LACKING = re.compile(r"warning: a real run would stop here: (\S+)")


def dry_run(job: Job, folder: Path, forks: Forks, report: Report) -> list[str]:
    """Returns the flags for which this machine lacks something."""
    size = count(job.ranks, "GPU") + ("" if job.has_its_size else ", the fewest that the layout needs")
    report.begin(f"checking the real flags and data, for {size}")
    teachers = {each.env_id: job.models[each.teacher] for each in job.environments if each.teacher in job.models}
    logs, lacking = folder / "output" / "dry-run", list[str]()

    def relay(line: str) -> None:
        """Whether the job fits the fewest ranks that its layout needs says nothing of those that it will get."""
        if found := _LACKING.match(line):
            lacking.append(found[1])
        elif line.startswith("warning: ") and (job.has_its_size or "will not fit" not in line):
            report.warn(with_real_names(line.removeprefix("warning: "), job.models))

    def prepare() -> None:
        teach_with(teachers)
        hub.check_token = lambda repository: None  # a matter of this machine, and so among the job's lacks

    for lack in job.lacks:
        report.warn(f"on this machine, a real run would stop: {lack}")
    words = [*job.checked.words(), f"--rl-dry-run={job.ranks}"]
    if status := forks.train(words, 1, logs, prepare, relay):
        output = (logs / "0.txt").read_text(errors="replace")
        cause = with_real_names(stated_error(output) or output.strip().rpartition("\n")[2], job.models)
        raise UserError(cause) if status == 2 else RunFailed(f"the dry run failed: {cause} (see {logs / '0.txt'})")
    report.add("flags", f"the real command is accepted for {size}")
    return lacking


def try_the_environments(job: Job, rows: int, forms: Sequence[str], folder: Path, forks: Forks, report: Report) -> None:
    if not job.environments:
        return
    report.begin("trying the rewards on gold answers, and the agents on scripted turns")
    trials = forks.call(folder / "output" / "trials", lambda: try_environments(job, rows, forms))
    for check in ("rewards", "episodes"):
        if lines := [f"{env_id}: {trial.summary}" for own, env_id, trial in trials if own == check]:
            report.add(check, *lines)
    for _, env_id, trial in trials:
        if trial.doubt:
            report.warn(f"{env_id}: {trial.doubt}")
    if not rows:
        report.untried.append("the rewards on gold answers: --gold-answers 0")
