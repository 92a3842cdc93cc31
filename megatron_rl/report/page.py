"""What the page shows of each run, and the page. Runs' data enters it only as JSON, which its script sets as text."""

import base64
import hashlib
import json
import os
from importlib import resources
from pathlib import Path
from string import Template

import megatron_rl
from megatron_rl.errors import UserError
from megatron_rl.report.findings import shown_findings
from megatron_rl.report.groups import Limits, Shown, sample_files
from megatron_rl.report.history import History, profiled_seconds
from megatron_rl.storage.lines import ALL_STEPS, metrics_file

_SCRIPTS = ("text.js", "charts.js", "groups.js", "page.js")


def run_names(folders: list[Path]) -> list[str]:
    """Each folder's name, with as many of its parents as tell it from the others."""
    for place, folder in enumerate(folders):
        metrics_file(folder)
        if any(map(folder.samefile, folders[:place])):
            raise UserError(f"{folder} is given twice; name each run once")
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]

    def name(parts: tuple[str, ...]) -> str:
        endings = (parts[-depth:] for depth in range(1, len(parts) + 1))
        return str(Path(*next(end for end in endings if sum(path[-len(end) :] == end for path in paths) == 1)))

    return list(map(name, paths))


def describe_run(folder: Path, name: str, limits: Limits) -> Shown:
    notes: list[str] = []
    history = History(folder / "metrics.jsonl", limits.steps, limits.points, notes.append)
    steps, signals = history.diagnosis.steps, history.diagnosis.signals
    if limits.steps != ALL_STEPS and steps:
        notes.append(f"Only steps {steps[0]:,} to {steps[-1]:,} are shown and judged (--steps).")
    if (merged := max((curve.values_per_point for curve in history.curves.values()), default=1)) > 1:
        notes.append(f"A point is the mean of up to {merged:,} steps, with their range shaded (--points, --steps).")
    files = [file for kind in ("rollouts", "eval") for file in sample_files(folder, kind, limits, notes.append)]
    if limits.steps != ALL_STEPS and not (steps or files):
        raise UserError(f"{folder} has no step within --steps; widen it")
    notes += _left_out(files, history, limits)
    last_sampled = max((file["step"] for file in files if file["kind"] == "rollouts"), default=0)
    return {
        "name": name,
        "steps": steps,
        "rolloutBatches": signals.rollout_batches,
        "window": signals.window,
        "reward": history.start_and_end("rl/reward_mean"),
        "sftLoss": history.start_and_end("sft/loss"),
        "teacherKl": history.start_and_end("distill/kl"),
        "needsNoRewards": signals.needs_no_rewards,
        "environments": signals.environments,
        "curves": [[metric, curve.shown()] for metric, curve in history.curves.items()],
        "seconds": list(history.seconds.items()),
        "profile": profiled_seconds(folder, limits.steps, notes.append).most_common(),
        "findings": shown_findings(folder, history, last_sampled),
        "files": files,
        "notes": notes,
    }


def _left_out(files: list[Shown], history: History, limits: Limits) -> list[str]:
    groups = [group for file in files for group in file["groups"]]
    sampled = [file["step"] for file in files if file["kind"] == "rollouts"]
    trained = history.curves["time/step"].ends if "time/step" in history.curves else []
    notes = []
    if trained and not sampled and "time/generate" in history.curves:
        notes.append("There are no rollout files for these steps; --rl-keep-rollouts prunes them.")
    elif trained and sampled and sampled[0] > trained[0][0] and limits.files > 1:
        notes.append(f"The rollout files begin at step {sampled[0]:,}, as after --rl-keep-rollouts or a branch.")
    if (total := sum(file["total"] for file in files)) > len(groups):
        notes.append(f"{len(groups):,} of {total:,} groups read are shown: each environment's first (--groups).")
    if any(group["size"] > limits.responses for group in groups):
        notes.append(f"{limits.responses:,} responses of a group are shown, evenly spaced by reward (--responses).")
    shown = json.dumps(groups)  # a text cannot pass for either mark, since its quotes are escaped
    if '"omitted": ' in shown or ' left out (--characters)"' in shown:
        notes.append(f"Texts of over {limits.characters:,} characters have lost their middle (--characters).")
    return notes


def render(runs: list[Shown]) -> str:
    static = resources.files("megatron_rl.report") / "static"
    template, style, *scripts = ((static / name).read_text("utf-8") for name in ("page.html", "page.css", *_SCRIPTS))
    script = "\n".join(['"use strict";', *scripts])
    # ASCII carries lone surrogates, and with no "<" nothing can close the element or open a comment in it.
    data = json.dumps(runs, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Template(template).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=data,
        version=megatron_rl.__version__,
    )


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
