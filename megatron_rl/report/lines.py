"""Reading the files of a run that may still be writing them, or was killed."""

from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_rl.errors import UserError
from megatron_rl.jsonl import JsonObject, parse_object, read_lines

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


def number(value: object, name: str) -> float | None:
    """The value as a float. None for null, and for what is not finite."""
    if value is not None and not isinstance(value, int | float):
        raise UserError(f"{name} is {value!r:.60}; it must be a number or null")
    return float(value) if value is not None and abs(value) < _LARGEST else None


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")
