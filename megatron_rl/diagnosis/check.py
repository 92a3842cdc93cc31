"""What every check has in common: it reads one metric, and a failure begins, lasts and may end."""

import math
from typing import ClassVar

from megatron_rl.diagnosis.finding import Finding
from megatron_rl.diagnosis.series import Level, Rise
from megatron_rl.diagnosis.signals import Metrics, Signals, prefix_of

_MOST_FINDINGS = 5


class Check:
    kind: ClassVar[str]

    def __init__(self, run: Signals, where: str = "") -> None:
        self.run, self.where, self.prefix = run, where, prefix_of(where)
        self.found: list[Finding] = []
        """The first failure and the latest few."""

    @property
    def lasting(self) -> Finding | None:
        return self.found[-1] if self.found and self.found[-1].over_at is None else None

    def add(self, step: int, metrics: Metrics) -> None:
        raise NotImplementedError

    def notes(self) -> list[Finding]:
        """What the last rollout batches show that is no failure, or not yet surely one."""
        return []

    def _begin(self, onset: int, step: int, good_until: int | None) -> Finding:
        finding = Finding(self.kind, "", "", self.where, step=onset, noticed_at=step, good_until=good_until)
        self._show_at(finding, step)
        self.found.append(finding)
        del self.found[1 : -_MOST_FINDINGS + 1]
        return finding

    def _show_at(self, finding: Finding, step: int) -> None:
        finding.shown_at, finding.rollout_batch = step, self.run.rollout_batch

    def _weights_that_sampled(self, step: int | None) -> int | None:
        """The steps that had been done when this step's rollout batch began to be sampled."""
        return None if step is None else max(0, step - 1 - math.ceil(self.run.latest("rl/staleness_max", 8) or 0))


class Trend(Check):
    """A metric that has moved far from the best level that it held."""

    metric: ClassVar[str]
    """After `rl/` or an environment's prefix."""
    falls: ClassVar[bool] = False
    floor: ClassVar[float | None] = None
    """If there is one, the metric is read on a log scale, down to this."""
    shortest: ClassVar[int] = 2
    """How many values make a change."""

    def __init__(self, run: Signals, where: str = "") -> None:
        super().__init__(run, where)
        self._restart()
        self._before = self._worst = self._enough = 0.0

    def _restart(self) -> None:
        self.rise = Rise(self.shortest)
        self._explained = 0, -math.inf
        """The number of values, and their level, when a change was last found to be healthy."""

    def read(self, metrics: Metrics) -> float | None:
        return metrics.get(self.prefix + self.metric)

    def enough(self, best: float) -> float:
        """The change from that level which is a failure; on a log scale, the factor."""
        raise NotImplementedError

    def is_bad(self, best: float, now: float) -> bool:
        """Whether the level itself is worth an alarm."""
        return True

    def is_explained(self, onset: int) -> bool:
        """Whether a healthy run would have moved like this."""
        return False

    def explain(self, finding: Finding, before: float, now: float) -> None:
        """Fill in the evidence, the cause and the remedy."""
        raise NotImplementedError

    def add(self, step: int, metrics: Metrics) -> None:
        if (value := self.read(metrics)) is not None:
            self.rise.add(step, self._scaled(value))
            self._judge(step)

    def _judge(self, step: int) -> None:
        if (finding := self.lasting) is not None:
            self._follow(finding, step)
        elif (best := self.rise.lowest()) is not None:
            self._look(best, step)

    def _look(self, best: Level, step: int) -> None:
        enough = self.enough(self._plain(best.mean))
        enough = enough if self.floor is None else math.log(enough)
        if not (self.rise.has_risen(best, enough) and self.is_bad(self._plain(best.mean), self._now(2))):
            return
        now, count = self.rise.series.latest(2), self.rise.series.count
        if count < self._explained[0] + count // 32 and now < self._explained[1] + enough / 4:
            return  # a healthy run may stay here for thousands of steps, and an onset is costly to find
        onset = self._onset(best, enough)
        if onset == step and self.shortest > 1:  # it may be an outlier
            return
        if self.is_explained(onset):
            self._explained = count, now
        else:
            self._open(onset, step, self._level_before(onset, best), enough)

    def _open(self, onset: int, step: int, before: float, enough: float) -> None:
        finding = self._begin(onset, step, self._last_good(onset))
        self._before, self._worst, self._enough = before, -math.inf, enough
        self._follow(finding, step)

    def _onset(self, best: Level, enough: float) -> int:
        return self.rise.onset(best, enough)

    def _level_before(self, onset: int, best: Level) -> float:
        return self.rise.series.before(onset, 4)

    def _last_good(self, onset: int) -> int | None:
        return self._weights_that_sampled(self.rise.series.step_before(onset))

    def _follow(self, finding: Finding, step: int) -> None:
        now = self.rise.series.since(finding.step or 0, self.rise.shortest * (1 if step == finding.noticed_at else 2))
        if now > self._worst:
            self._worst = now
            self._show_at(finding, step)
            self.explain(finding, self._plain(self._before), self._plain(now))
        if step > finding.noticed_at and self._is_over(finding):
            finding.over_at = step
            self._restart()

    def _is_over(self, finding: Finding) -> bool:
        series = self.rise.series
        limit = self._before + min(self._enough, self._worst - self._before) / 2
        return max(series.latest(2), series.latest(6) + series.noise() / 2) < limit

    def _bought_nothing(self, onset: int) -> bool:
        """Whether the reward has gained nothing by the change. A slow one gets the benefit of the doubt."""
        is_sudden = self.rise.series.is_recent(onset)
        return self.run.has_stalled(self.prefix, onset) or (is_sudden and not self.run.has_learned(self.prefix, onset))

    def _now(self, count: int) -> float:
        return self._plain(self.rise.series.latest(count))

    def _scaled(self, value: float) -> float:
        """As `Rise` wants it: higher is worse."""
        value = value if self.floor is None else math.log(max(value, self.floor))
        return -value if self.falls else value

    def _plain(self, scaled: float) -> float:
        value = 0.0 - scaled if self.falls else scaled
        return value if self.floor is None else math.exp(value)
