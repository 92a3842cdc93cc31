"""Failures of the optimizer's steps and of the process: gradient spikes, values that are not finite, and leaks."""

import itertools
import math
from collections import deque
from statistics import fmean

from megatron_rl.diagnosis.check import Check
from megatron_rl.diagnosis.series import Series, first_of_a_rise
from megatron_rl.diagnosis.signals import Metrics, Signals

_CALM_STEPS = 10
_BLOCKS, _SIZES = 6, 14


class GradientSpike(Check):
    """Spikes that lie close together are one finding."""

    kind = "gradient_spike"

    def __init__(self, run: Signals) -> None:
        super().__init__(run)
        self._logs = deque[float](maxlen=50)
        self._spikes, self._last_spike, self._usual, self._largest = 0, 0, 0.0, 0.0

    def add(self, step: int, metrics: Metrics) -> None:
        if (finding := self.lasting) is not None and step - self._last_spike >= _CALM_STEPS:
            finding.over_at = self._last_spike + 1
        # Without advantages, only a KL term's far smaller gradient is left, which is no measure of the others.
        if (norm := metrics.get("grad_norm", 0)) <= 0 or metrics.get("rl/constant_group_share") == 1:
            return
        if (self.lasting and norm >= 5 * self._usual) or self._is_a_spike(math.log(norm)):
            self._note_spike(step, norm)
        self._logs.append(math.log(norm))

    def _is_a_spike(self, value: float) -> bool:
        if len(self._logs) < 5 or value < min(self._logs) + math.log(5):
            return False
        logs = sorted(self._logs)
        middle, high = logs[len(logs) // 2], logs[len(logs) * 9 // 10]
        # The upper half's spread, since steps with little to learn from stretch the lower one.
        spread = (high - middle) / 1.28 * (1 + 5 / len(logs))
        if is_a_spike := value >= max(middle + math.log(5), high + math.log(4), middle + 6 * spread):
            self._usual = self._usual if self.lasting else math.exp(middle)
        return is_a_spike

    def _note_spike(self, step: int, norm: float) -> None:
        if (finding := self.lasting) is None:
            finding, self._spikes, self._largest = self._begin(step, step, step - 1), 0, 0.0
            spread = self.run.get("rl/reward_std")
            if spread is not None and spread.values[-1] > 3 * spread.before(spread.steps[-1]) > 0:
                finding.cause = f"A few rewards were far out: their standard deviation was {spread.values[-1]:.3g}."
                finding.remedy = "Bound the reward, or scale advantages with --rl-advantage grpo."
            else:
                finding.cause = "A few unlikely tokens had large advantages or ratios."
                finding.remedy = "--clip-grad bounds the update. If spikes recur, lower --lr or add --rl-dual-clip 3."
        self._spikes, self._last_spike, self._largest = self._spikes + 1, step, max(self._largest, norm)
        times = f" at {self._spikes} steps up to {step:,}" if self._spikes > 1 else ""
        finding.evidence = f"The gradient's norm leapt from about {self._usual:.3g} to {self._largest:.3g}{times}."


class NotFinite(Check):
    kind = "not_finite"

    def __init__(self, run: Signals) -> None:
        super().__init__(run)
        self._steps, self._last = 0, -1

    def note(self, step: int, names: list[str]) -> None:
        """`names` are the metrics that are NaN or infinite. There is one finding for all such steps."""
        if names and step > self._last:
            self._steps, self._last = self._steps + 1, step
            if not self.found:
                self._begin(step, step, max(0, step - 1)).where = ", ".join(names[:3])
        for finding in self.found:
            more = f", and at {self._steps - 1:,} more." if self._steps > 1 else "."
            finding.evidence = f"NaN or infinity at step {finding.step:,}{more}"
            finding.cause = "An update was too large, or a 16-bit value overflowed."
            finding.remedy = "Branch from an earlier checkpoint with --load and --ckpt-step, at a lower --lr."
            finding.over_at = self._last + 1 if step - self._last >= _CALM_STEPS else None


class GrowingMemory(Check):
    """A leak grows steadily. Caches level off, and a first save or a longer batch is one jump.

    So it cuts the latest values into six blocks, of 1, 2, 4, … values, and asks each block's least to exceed the last.
    `where` is the metric.
    """

    kind = "growing_memory"

    def __init__(self, run: Signals, where: str) -> None:
        super().__init__(run, where)
        self._peak = self._before = self._rate = 0.0
        self._restart()

    def _restart(self) -> None:
        self._series = Series()
        self._blocks = [deque[tuple[int, float]](maxlen=_BLOCKS) for _ in range(_SIZES)]

    def add(self, step: int, metrics: Metrics) -> None:
        if (value := metrics.get(self.where)) is None:
            return
        is_another_process, self._peak = metrics.get("memory/peak_gb", 0) < self._peak, metrics.get("memory/peak_gb", 0)
        if is_another_process:
            if (finding := self.lasting) is not None:
                finding.over_at = step
            self._restart()
        series = self._series
        series.add(step, value)
        growing = [blocks for blocks in self._add_to_blocks(step, value) if self._is_a_leak(blocks)]
        if self.lasting is None and growing:
            points = series.points()
            points = points[max(0, sum(point.step < growing[0][0][0] for point in points) - 2 * _BLOCKS) :]
            onset = points[first_of_a_rise(points, series.noise())].step
            self._begin(onset, step, onset - 1)
            self._before = series.before(onset, 1)
            self._rate = (value - self._before) / (step - onset + 1)
        if (finding := self.lasting) is not None:
            what = {"memory/host_gb": "host memory", "memory/held_gb": "GPU memory between steps"}
            rate = (value - self._before) / (step - (finding.step or 0) + 1)
            if rate < self._rate / 2:
                finding.over_at = step
                self._restart()
                return
            finding.evidence = (
                f"The fullest rank's {what.get(self.where, 'peak memory')} grew from {self._before:.3g} to "
                f"{value:.3g} GB, by {1000 * rate:,.3g} MB a step."
            )
            finding.cause = "Something keeps an object from each step: an agent, a tool or your own algorithm."
            finding.remedy = "Free it there. Until then, --exit-interval and a requeue start each process afresh."

    def _add_to_blocks(self, step: int, value: float) -> list[deque[tuple[int, float]]]:
        """Returns the blocks of each size that has just gained one. A block is its first step and its least value."""
        block, gained = (step, value), []
        for size, blocks in enumerate(self._blocks):
            blocks.append(block)
            gained.append(blocks)
            if self._series.count % 2 ** (size + 1):
                break
            block = blocks[-2][0], min(blocks[-2][1], blocks[-1][1])
        return gained

    def _is_left_to_others(self, step: int, first: float, growth: float) -> bool:
        """A peak never falls, so noise looks like growth. It counts if it is large, and not kept between steps."""
        kept = self.run.get("memory/held_gb") or self.run.get("memory/host_gb")
        return kept is not None and (growth < 0.2 * first or max(kept.values) - kept.before(step, 1) >= growth / 2)

    def _is_a_leak(self, blocks: deque[tuple[int, float]]) -> bool:
        first_step, first = blocks[0]
        growth = blocks[-1][1] - first
        if len(blocks) < _BLOCKS or growth < max(0.05, 0.05 * first):
            return False
        gains = [later - earlier for (_, earlier), (_, later) in itertools.pairwise(blocks)]
        if min(gains) < 0.4 * fmean(gains) or fmean(gains[-2:]) < 0.8 * fmean(gains):
            return False
        if self.where == "memory/peak_gb" and self._is_left_to_others(first_step + 1, first, growth):
            return False
        shorter, longer = self.run.change("rl/length_mean", first_step + 1)
        return not (shorter and first and longer / shorter - 1 >= 2 * growth / first)  # longer responses need more
