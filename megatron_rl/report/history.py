"""A run's metrics and profile, read in one pass, into memory that does not grow with the run."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from megatron_rl.errors import UserError, located
from megatron_rl.jsonl import JsonObject
from megatron_rl.report.lines import ALL_STEPS, number, records, rounded

type Metrics = dict[str, float | None]

_LARGEST_WINDOW = 20
_OF_AN_ENVIRONMENT = re.compile(r"env/(.*)/(?:constant_group|cut_off)_share", re.DOTALL)
_WITHOUT_REWARDS = re.compile(r"sft/loss|distill/kl|eval/.*/(?:loss|kl)", re.DOTALL)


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
        self.steps: list[int] = []
        """The first step and the last."""
        self.seconds = Counter[str]()
        self.not_finite_steps = self.rollout_batches = 0
        self._first, self._last = defaultdict[str, list[float]](list), deque[Metrics](maxlen=_LARGEST_WINDOW)
        clock = 0.0
        for line, step, record in _by_step(path, note):
            with located(f"{path} line {line}"):
                metrics = {name: number(value, name) for name, value in record.items()}
            clock += metrics.get("time/step") or 0.0
            if step in steps:
                for name, value in metrics.items():
                    if name not in self.curves:
                        self.curves[name] = Curve(points)
                    self.curves[name].add(step, clock, value)
                self._count(step, metrics)

    def _count(self, step: int, metrics: Metrics) -> None:
        self.steps[1:] = [step]
        if None in metrics.values():
            self.not_finite_steps += 1
        if (whole := metrics.get("time/step")) is None:  # an evaluation alone
            return
        generating = metrics.get("time/generate")
        remainder = "train" if "time/train" in metrics else "rest"
        phases = {remainder: whole} if generating is None else {"generate": generating, remainder: whole - generating}
        self.seconds.update(phases)
        if generating != 0 or not self.rollout_batches:  # a rollout batch's later steps repeat its figures
            self.rollout_batches += 1
            self._last.append(metrics)
            for name, value in metrics.items():  # one may start late, as while OREAL's policy is frozen
                if value is not None and len(self._first[name]) < _LARGEST_WINDOW:
                    self._first[name].append(value)

    @property
    def window(self) -> int:
        """How many rollout batches stand for the run's start, and its end: a fifth, but 3 to 20 if there are 6."""
        return min(max(self.rollout_batches // 5, 3), _LARGEST_WINDOW, max(self.rollout_batches // 2, 1))

    def early(self, name: str) -> list[float]:
        return self._first[name][: self.window]

    def late(self, name: str) -> list[float]:
        return [value for metrics in list(self._last)[-self.window :] if (value := metrics.get(name)) is not None]

    @property
    def environments(self) -> list[str]:
        return list(dict.fromkeys(found[1] for name in self.curves if (found := _OF_AN_ENVIRONMENT.fullmatch(name))))

    @property
    def needs_no_rewards(self) -> bool:
        """Whether the run learns from conversations or from a teacher, perhaps beside rewards."""
        return any(map(_WITHOUT_REWARDS.fullmatch, self.curves))

    def is_meant_to_be_scored(self, prefix: str) -> bool:
        """Whether all responses under `rl/`, or under an environment's prefix, should have rewards."""
        parts = [f"env/{env_id}/" for env_id in self.environments] if prefix == "rl/" else []
        return not self.needs_no_rewards or all(f"{each}reward_mean" in self.curves for each in (prefix, *parts))


def profiled_seconds(folder: Path, steps: range, note: Callable[[str], None]) -> Counter[str]:
    """Seconds by phase, from where `--rl-profile` writes by default. Means over ranks, which add up to the whole."""
    seconds = Counter[str]()
    places = (folder / save / "profiles" / "profile.jsonl" for save in (".", "checkpoints"))
    if (path := next(filter(Path.is_file, places), None)) is None:
        return seconds
    for line, step, record in _by_step(path, note):
        try:
            phases = {name: number(fmean(ranks), name) or 0.0 for name, ranks in record["seconds"].items()}
        except (KeyError, AttributeError, TypeError, ValueError, OverflowError):
            raise UserError(f"{path} line {line} has no seconds by phase and rank; remove the line") from None
        if step in steps:
            seconds.update(phases)
    return seconds


def _by_step(path: Path, note: Callable[[str], None]) -> Iterator[tuple[int, int, JsonObject]]:
    """(Line number, step, the other fields)."""
    previous = -1
    for line, record in records(path, note):
        if type(step := record.pop("iteration", None)) is not int or step not in ALL_STEPS:
            raise UserError(f"{path} line {line}: iteration is {step!r:.60}; each line needs its step's number there")
        if step <= previous:
            raise UserError(f"{path} line {line}: iteration {step} follows {previous}; keep one run in the file")
        yield line, (previous := step), record
