"""Reading the files of a run that may still be writing them, or was killed."""

from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_rl.errors import UserError, located
from megatron_rl.jsonl import JsonObject, parse_object, read_lines
from megatron_rl.storage.checkpoints import step_of

ALL_STEPS = range(2**53)  # what a script can count exactly
_LARGEST = 1e300  # so that sums and differences stay finite


def records(
    path: Path, note: Callable[[str], None], skips: Callable[[str], bool] = lambda line: False
) -> Iterator[tuple[int, JsonObject]]:
    """(Line number, object). Only the last line may be torn."""
    damage, is_first = None, True
    for number, line in read_lines(path):
        if line.isspace():
            continue
        if damage is not None:
            raise damage
        if skips(line):
            continue
        try:
            record = parse_object(line, path, number)
        except UserError as error:
            # A write leaves a line's start. Adding an evaluation to a step's line writes the new end first.
            is_start = not line.endswith("\n") and (line.startswith("{") or not is_first)
            is_end = line.endswith("}\n") and not line.startswith("{") and not is_first
            if not (is_start or is_end):
                raise
            damage = error
        else:
            is_first = False
            yield number, record
    if damage is not None:
        note(f"The last line of {path.name} is incomplete, and was left out.")


def by_step(path: Path, note: Callable[[str], None]) -> Iterator[tuple[int, int, JsonObject]]:
    """(Line number, step, the other fields)."""
    previous = -1
    for line, record in records(path, note):
        if type(step := record.pop("iteration", None)) is not int or step not in ALL_STEPS:
            raise UserError(f"{path} line {line}: iteration is {step!r:.60}; each line needs its step's number there")
        if step <= previous:
            raise UserError(f"{path} line {line}: iteration {step} follows {previous}; keep one run in the file")
        yield line, (previous := step), record


def read_metrics(path: Path, note: Callable[[str], None]) -> Iterator[tuple[int, dict[str, float | None]]]:
    """(Step, its metrics), from a metrics.jsonl."""
    for line, step, record in by_step(path, note):
        with located(f"{path} line {line}"):
            metrics = {name: number(value, name) for name, value in record.items()}
        yield step, metrics


def metrics_file(folder: Path) -> Path:
    """That of a folder which a user has named as a run."""
    if not (folder / "metrics.jsonl").is_file():
        inside = [folder] if folder.name == "metrics.jsonl" else sorted(folder.glob("*/metrics.jsonl"))
        example = f", such as {inside[0].parent}" if inside else ""
        lack = "has no metrics.jsonl" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {lack}; give a run's --rl-output-dir{example}")
    return folder / "metrics.jsonl"


def rollout_files(folder: Path) -> dict[int, Path]:
    """Those in a run's rollouts/ or eval/, by step."""
    return {step: path for path in folder.glob("iter_*.jsonl") if (step := step_of(path)) is not None}


def number(value: object, name: str) -> float | None:
    """The value as a float. None for null, and for what is not finite."""
    if value is not None and not isinstance(value, int | float):
        raise UserError(f"{name} is {value!r:.60}; it must be a number or null")
    return float(value) if value is not None and abs(value) < _LARGEST else None


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")
