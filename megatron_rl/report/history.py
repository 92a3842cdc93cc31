"""A run's metrics and profile, read in one pass, into memory that does not grow with the run."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from megatron_rl.diagnosis.run import Diagnosis
from megatron_rl.diagnosis.signals import LARGEST_WINDOW
from megatron_rl.errors import UserError
from megatron_rl.storage.lines import by_step, number, read_metrics, rounded

type Metrics = dict[str, float | None]


@dataclass(slots=True)
class _Span:
    """Neighbouring values of a metric, which make one point."""

    step: int
    """The step of the last value, which also gives `seconds`."""
    seconds: float
    count: int
    total: float
    low: float
    high: float

    def absorb(self, later: "_Span") -> None:
        self.step, self.seconds = later.step, later.seconds
        self.count, self.total = self.count + later.count, self.total + later.total
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)

    def point(self) -> list[float | None]:
        point = [self.step, rounded(self.seconds), rounded(self.total / self.count)]
        return point if self.count == 1 else [*point, rounded(self.low), rounded(self.high)]


class Curve:
    """At most `limit` points. When they run out, neighbours merge, and keep their extremes so that no spike is lost."""

    def __init__(self, limit: int) -> None:
        self._limit, self._spans = limit, list[_Span]()
        self.values_per_point = 1
        self.ends: list[tuple[int, float]] = []
        """The first and the last (step, value), unmerged."""
        self.first_not_finite: tuple[int, float] | None = None
        """The (step, seconds) of the first value that is not finite."""

    def add(self, step: int, seconds: float, value: float | None) -> None:
        if value is None:
            self.first_not_finite = self.first_not_finite or (step, seconds)
            return
        self.ends[1:] = [(step, value)]
        spans, span = self._spans, _Span(step, seconds, 1, value, value, value)
        if len(spans) == self._limit and spans[-1].count == self.values_per_point:
            for earlier, later in zip(spans[::2], spans[1::2], strict=False):
                earlier.absorb(later)
            del spans[1::2]
            self.values_per_point *= 2
        if spans and spans[-1].count < self.values_per_point:
            spans[-1].absorb(span)
        else:
            spans.append(span)

    def shown(self) -> dict[str, object]:
        return {"points": [span.point() for span in self._spans], "ends": self.ends, "broken": self.first_not_finite}


class History:
    def __init__(self, path: Path, steps: range, points: int, note: Callable[[str], None]) -> None:
        self.curves: dict[str, Curve] = {}
        self.diagnosis = Diagnosis()
        self.seconds = Counter[str]()
        self._first, self._last = defaultdict[str, list[float]](list), deque[Metrics](maxlen=LARGEST_WINDOW)
        clock = 0.0
        for step, metrics in read_metrics(path, note):
            clock += metrics.get("time/step") or 0.0
            if step in steps:
                for name, value in metrics.items():
                    if name not in self.curves:
                        self.curves[name] = Curve(points)
                    self.curves[name].add(step, clock, value)
                self._count(step, metrics)

    def _count(self, step: int, metrics: Metrics) -> None:
        earlier_batches = self.diagnosis.signals.rollout_batches
        self.diagnosis.add(step, metrics)
        if self.diagnosis.signals.rollout_batches > earlier_batches:
            self._last.append(metrics)
            for name, value in metrics.items():  # one may start late, as while OREAL's policy is frozen
                if value is not None and len(self._first[name]) < LARGEST_WINDOW:
                    self._first[name].append(value)
        if (whole := metrics.get("time/step")) is None:  # an evaluation alone
            return
        generating = metrics.get("time/generate")
        remainder = "train" if "time/train" in metrics else "rest"
        phases = {remainder: whole} if generating is None else {"generate": generating, remainder: whole - generating}
        self.seconds.update(phases)

    def start_and_end(self, name: str) -> list[float]:
        """A metric's means over the first and the last rollout batches. A run of one has only the last."""
        signals = self.diagnosis.signals
        early = self._first[name][: signals.window]
        late = [value for metrics in list(self._last)[-signals.window :] if (value := metrics.get(name)) is not None]
        return [fmean(own) for own in ([early, late] if late and signals.rollout_batches > 1 else [late]) if own]


def profiled_seconds(folder: Path, steps: range, note: Callable[[str], None]) -> Counter[str]:
    """Seconds by phase, from where `--rl-profile` writes by default. Means over ranks, which add up to the whole."""
    seconds = Counter[str]()
    places = (folder / save / "profiles" / "profile.jsonl" for save in (".", "checkpoints"))
    if (path := next(filter(Path.is_file, places), None)) is None:
        return seconds
    for line, step, record in by_step(path, note):
        try:
            phases = {name: number(fmean(ranks), name) or 0.0 for name, ranks in record["seconds"].items()}
        except (KeyError, AttributeError, TypeError, ValueError, OverflowError):
            raise UserError(f"{path} line {line} has no seconds by phase and rank; remove the line") from None
        if step in steps:
            seconds.update(phases)
    return seconds
