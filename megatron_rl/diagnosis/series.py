"""A noisy metric in bounded memory: whether it has surely moved, and where that began."""

import bisect
import itertools
import math
from collections import deque
from dataclasses import dataclass, replace
from statistics import fmean, linear_regression, median
from typing import NamedTuple

_RECENT, _OLDER = 64, 64  # values that are kept as they are, and points into which all earlier ones merge
_DIFFERENCES = 40
_WINDOWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_LEAD_IN = 8


class Point(NamedTuple):
    step: int
    """That of its first value."""
    value: float
    weight: int = 1
    """How many values it is the mean of."""


class Series:
    """The latest values as they came, and the earlier ones as means of ever more neighbours."""

    def __init__(self) -> None:
        self.count = 0
        self.steps, self.values = list[int](), list[float]()
        self.first: list[float] = []
        """The first three values."""
        # Columns, since an object for each point would slow every garbage collection of the run.
        self._older_steps, self._older_means = list[int](), list[float]()
        self._values_per_point = self._values_in_last = 1
        self._differences = deque[float](maxlen=_DIFFERENCES)

    def add(self, step: int, value: float) -> None:
        if self.values:
            self._differences.append(value - self.values[-1])
        if len(self.first) < 3:
            self.first.append(value)
        self.count += 1
        self.steps.append(step)
        self.values.append(value)
        if len(self.values) > _RECENT:
            self._retire(self.steps.pop(0), self.values.pop(0))

    def _retire(self, step: int, value: float) -> None:
        steps, means = self._older_steps, self._older_means
        if self._values_in_last < self._values_per_point:
            self._values_in_last += 1
            means[-1] += (value - means[-1]) / self._values_in_last
            return
        if len(means) == _OLDER:
            steps[:], means[:] = steps[::2], map(fmean, itertools.batched(means, 2))
            self._values_per_point *= 2
        steps.append(step)
        means.append(value)
        self._values_in_last = 1

    def points(self) -> list[Point]:
        weights = [*[self._values_per_point] * (len(self._older_steps) - 1), self._values_in_last]
        return [*map(Point, self._older_steps, self._older_means, weights), *map(Point, self.steps, self.values)]

    def latest(self, count: int) -> float:
        """The mean of the last values."""
        values = self.values[-count:]
        return sum(values) / len(values)

    def noise(self) -> float:
        """One value's standard deviation, from the differences of neighbours, so that a trend adds nothing to it.

        The largest difference is left out, since it may be the failure. Few differences give a larger figure.
        """
        differences = sorted(self._differences, key=abs)[:-1]
        if len(differences) > 8 and abs(differences[-1]) > 5 * abs(differences[-2]) > 0:  # an outlier makes two
            differences.pop()
        if (count := len(differences)) < 4:
            return math.inf
        spread = math.sumprod(differences, differences) - sum(differences) ** 2 / count
        return math.sqrt(max(spread, 0) / (count - 1) / 2) * (1 + 3 / count + 12 / count**2)

    def roughness(self) -> float:
        """As `noise`, but from second differences without the largest, so that one turn of the trend adds nothing."""
        slopes = [later - earlier for earlier, later in itertools.pairwise(self.values)]
        bends = sorted(abs(later - earlier) for earlier, later in itertools.pairwise(slopes))[:-1]
        if (count := len(bends)) < 3:
            return math.inf
        return math.sqrt(math.sumprod(bends, bends) / count / 6) * (1 + 3 / count + 24 / count**2)

    def before(self, step: int, count: int = _LEAD_IN) -> float:
        """The mean of the last points before a step. Where there are too few, that of the first values."""
        values = [point.value for point in self.points() if point.step < step][-count:]
        return fmean(values if len(values) >= min(count, 2) else self.first)

    def step_before(self, step: int) -> int | None:
        return max((point.step for point in self.points() if point.step < step), default=None)

    def since(self, step: int, most: int = 5) -> float:
        """The mean of the last values, as far as they are from this step on."""
        return self.latest(max(1, sum(own >= step for own in self.steps[-most:])))

    def gain(self, step: int) -> tuple[float, float]:
        """How far the latest values lie above those before this step, and the standard error of that."""
        later = sum(own >= step for own in self.steps)
        count = max(later // 2, min(later, 4), 1)
        earlier = min(max(sum(point.step < step for point in self.points()), 3), max(count, 3))
        return self.latest(count) - self.before(step, earlier), self.noise() * math.sqrt(1 / count + 1 / earlier)

    def take_off(self, after: int, sigmas: float = 4) -> int | None:
        """The step, later than `after`, from which the values lie surely above the course that they had until then."""
        points, noise = self.points(), self.noise()
        points = points[max(sum(point.step <= after for point in points) - _LEAD_IN, 0) :]
        at = first_of_a_rise(points, noise, after)
        earlier, later = points[:at][-2 * _LEAD_IN :], points[at:]
        if len(earlier) < 4:
            return None
        steps, values = [point.step for point in earlier], [point.value for point in earlier]
        middle = fmean(steps)
        distance = fmean(point.step for point in later) - middle
        expected = fmean(values) + max(linear_regression(steps, values).slope, 0) * distance
        variance = 1 / len(earlier) + 1 / len(later) + distance**2 / sum((step - middle) ** 2 for step in steps)
        is_sure = fmean(point.value for point in later) - expected > sigmas * noise * math.sqrt(variance)
        return later[0].step if is_sure else None

    def is_recent(self, step: int) -> bool:
        """Whether few values have come since this step, and enough before it to know what was usual."""
        later = sum(own >= step for own in self.steps)
        return later <= _LEAD_IN and self.count - later >= 5


@dataclass(frozen=True)
class Level:
    """The mean of neighbouring values."""

    mean: float
    error: float
    """Its standard error, as it was known then."""
    count: int
    step: int
    """That of the first value."""


class Rise:
    """Tells when a series has surely risen above the lowest level that it ever held, whether at once or slowly.

    It compares confidence bounds: the lowest upper one of any earlier window, and the highest lower one of the windows
    that end now. They widen with the series' length, since a long run has more chances of a rare value.
    """

    def __init__(self, shortest: int = 2) -> None:
        """A level is made of more than `shortest` values, and a rise of at least that many."""
        self.series, self.shortest = Series(), shortest
        self._lowest = [Level(math.inf, 0.0, count, 0) for count in _WINDOWS]
        self._noise = math.inf

    def add(self, step: int, value: float, noise: float | None = None) -> None:
        """`noise` is the value's standard error, if that is known. Such a value is a level by itself."""
        series = self.series
        series.add(step, value)
        self._noise = series.noise() if noise is None else noise
        for place, count in list(enumerate(_WINDOWS))[self.shortest if noise is None else 0 :]:
            if count > len(series.values):
                break
            mean = series.latest(count)
            lowest = self._lowest[place].mean
            if mean <= lowest and (mean := max(mean, median(series.values[-count:]))) <= lowest:  # not by one outlier
                error = self._noise / math.sqrt(count) if self._noise < math.inf else 0.0
                self._lowest[place] = Level(mean, error, count, series.steps[-count])

    def forget_before(self, step: int) -> None:
        self._lowest = [each if each.step >= step else replace(each, mean=math.inf) for each in self._lowest]

    @property
    def _sigmas(self) -> float:
        return math.sqrt(2 * math.log(self.series.count + 1))

    def _upper_bound(self, level: Level) -> float:
        return level.mean + self._sigmas * max(level.error, self._noise / math.sqrt(level.count))

    def lowest(self) -> Level | None:
        lowest = min(self._lowest, key=self._upper_bound)
        return lowest if self._upper_bound(lowest) < math.inf else None

    def is_above(self, mean: float, surely: float, shortest: int, after: int = -1) -> bool:
        """Whether a window from after that step until now has that mean, with a lower bound that reaches `surely`."""
        series, margin = self.series, self._sigmas * self._noise
        longest = len(series.steps) - bisect.bisect_right(series.steps, after)
        counts = (count for count in _WINDOWS if shortest <= count <= longest)
        # The mean of two or three values has heavier tails than the normal distribution.
        widths = ((count, margin / math.sqrt(count - 0.9 if count > 1 else 1)) for count in counts)
        return any(series.latest(count) >= max(mean, surely + width) for count, width in widths)

    def has_risen(self, lowest: Level, by: float) -> bool:
        """A single outlier is no rise, so each of the last values must be halfway there."""
        if min(self.series.values[-self.shortest :]) <= lowest.mean + by / 2:
            return False
        return self.is_above(lowest.mean + by, self._upper_bound(lowest) + by / 3, self.shortest, lowest.step)

    def onset(self, lowest: Level, by: float) -> int:
        """The first step of a rise of that much."""
        points = self.series.points()
        start = max(sum(point.step <= lowest.step for point in points) - 1 - _LEAD_IN, 0)
        onset = points[start + first_of_a_rise(points[start:], self._noise, lowest.step)].step
        while len(rest := [point for point in points if point.step >= onset]) > _LEAD_IN:  # an earlier, milder rise?
            later = rest[index := first_of_a_rise(rest, self._noise)].step
            if index < 4 or self._rise_since(later) < by:
                break
            onset = later
        if self._rise_since(onset) >= by / 2:
            return onset
        # That was a bump on a longer climb.
        return next(point.step for point in points if point.step > lowest.step)

    def _rise_since(self, step: int) -> float:
        return self.series.since(step, 3) - self.series.before(step, 3)


def first_of_a_rise(points: list[Point], noise: float, after: int = 0) -> int:
    """The index at which a jump or a bend upwards fits best by least squares, after a flat or a sloping stretch."""
    total = sum(point.weight for point in points)
    middle = sum(point.weight * point.step for point in points) / total
    mean = sum(point.weight * point.value for point in points) / total
    rows = [(point.weight, point.step - middle, point.value - mean) for point in points]
    xx, xy = sum(w * x * x for w, x, _ in rows), sum(w * x * y for w, x, y in rows)
    best, index = -math.inf, len(points) - 1
    for slopes in (False, True) if len(points) > 4 else (False,):
        slope = xy / xx if slopes else 0.0
        explained = slope * xy * (1 - 1e-9) - 6 * noise**2 if slopes else 0.0  # a slope must earn its place
        s0 = s1 = s2 = r0 = r1 = 0.0  # over the points from `at` on: sums of 1, x, x², the residual r, and x r
        for at in range(len(rows) - 1, 0, -1):
            (w, x, y), h = rows[at], rows[at - 1][1]
            if points[at].step <= after:
                break
            r = y - slope * x
            s0, s1, s2, r0, r1 = s0 + w, s1 + w * x, s2 + w * x * x, r0 + w * r, r1 + w * x * r
            jump = s0, s1, s0, r0  # sums of z, z x, z² and z r, for z = 1
            bend = s1 - h * s0, s2 - h * s1, s2 - 2 * h * s1 + h * h * s0, r1 - h * r0  # and for z = x - h
            for z, zx, zz, zr in (jump, bend):
                own = zz - z * z / total - (zx * zx / xx if slopes else 0.0)
                if zr > 0 and own > 1e-9 * zz and explained + zr * zr / own > best:
                    best, index = explained + zr * zr / own, at
    return index
