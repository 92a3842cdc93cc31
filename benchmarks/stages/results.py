"""results.json, which is written whole after each part, and how its figures are shown."""

import math
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from megatron_rl.errors import UserError
from megatron_rl.storage.files import read_json, write_json

type Outcome = Literal["passed", "FAILED", "skipped"]

_LONGEST_REASON = 600
_WRITING = threading.Lock()


class Results:
    """One stage's entry. Other stages' entries stay, so that several commands can fill one file."""

    def __init__(self, folder: Path, stage: str) -> None:
        self._path, self._stage = folder / "results.json", stage

    def read(self) -> dict[str, Any]:
        return self._stages()[self._stage]

    def begin(self) -> None:
        """A stage that is killed outright stays unfinished."""
        self._write({"outcome": "unfinished", "parts": {}})

    def note(self, **facts: Any) -> None:
        with _WRITING:
            entry = self.read() | facts
            parts = entry.pop("parts")  # last, since it is long
            self._write(entry | {"parts": parts})

    def add(self, part: str, outcome: Outcome, reason: str | None = None, **figures: Any) -> None:
        record = {"outcome": outcome, **({"reason": reason[:_LONGEST_REASON]} if reason else {}), **_rounded(figures)}
        with _WRITING:
            entry = self.read()
            entry["parts"][part] = record
            self._write(entry)
            print(f"{outcome:8}{self._stage}: {part}", flush=True)

    def summary(self) -> str:
        entry = self.read()
        lines = [f"{self._stage}: {entry['outcome']} in {entry['seconds']} s"]
        lines += [f"  {entry['reason']}"] if "reason" in entry else []
        for name, part in entry["parts"].items():
            lines += [f"  {part['outcome']:8}{name}", *(f"{'':10}{line}" for line in _lines(part))]
        return "\n".join(lines)

    def _stages(self) -> dict[str, Any]:
        record = read_json(self._path)
        if record is not None and record.keys() != {"stages"}:
            raise UserError(f"{self._path} was not written by this command; give another --output-dir")
        return record["stages"] if record else {}

    def _write(self, entry: dict[str, Any]) -> None:
        write_json(self._path, {"stages": self._stages() | {self._stage: entry}})


def against(value: float, target: float) -> dict[str, float]:
    """A figure with its target. Missing the target fails nothing."""
    return {"value": value, "target": target}


def _rounded(figure: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(figure, float):
        return float(f"{figure:.4g}") if math.isfinite(figure) else None
    if isinstance(figure, dict):
        return {name: _rounded(each) for name, each in figure.items()}
    return list(map(_rounded, figure)) if isinstance(figure, list) else figure


def _lines(part: dict[str, Any]) -> Iterator[str]:
    """Short enough for the end of a terminal: a list shows its first entries, and a table stays in the file."""
    for name, figure in part.items():
        if isinstance(figure, dict) and "target" in figure:
            yield f"{name}: {figure['value']} (target {figure['target']})"
        elif isinstance(figure, list):
            yield from (f"{name}: {each}" for each in figure[:5] if isinstance(each, str))
        elif name != "outcome" and not isinstance(figure, dict):
            yield f"{name}: {figure}"
