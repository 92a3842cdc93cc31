"""Failures in which too large a share of something is bad: groups, tool calls, rewards or responses."""

from statistics import fmean
from typing import ClassVar

from megatron_rl.diagnosis.check import Check
from megatron_rl.diagnosis.finding import Finding
from megatron_rl.diagnosis.series import Rise
from megatron_rl.diagnosis.signals import Metrics, Signals

_FROM_THE_START = 6  # rollout batches
_UNSCORED = 0.5


class Share(Check):
    """It fails if it has surely risen to `limit`, or has surely been there from the start.

    A run may begin with what it then grows out of, such as malformed tool calls. That is no failure.
    """

    limit: ClassVar[float]
    rise_by: ClassVar[float] = 0.25

    def __init__(self, run: Signals, where: str = "") -> None:
        super().__init__(run, where)
        self.rise, self._before = Rise(shortest=3), 0.0

    def read(self, metrics: Metrics) -> float | None:
        raise NotImplementedError

    def is_explained(self, onset: int, is_new: bool) -> bool:
        """Whether a healthy run may be like this. `is_new` is False if it has been so from the start."""
        return False

    def has_turned_healthy(self, onset: int, is_new: bool) -> bool:
        """The same for a failure that lasts. It asks for more, so that noise does not end one."""
        return False

    def explain(self, finding: Finding, share: float, when: str, count: int) -> None:
        """Fill in the evidence, the cause and the remedy, from the last `count` rollout batches."""
        raise NotImplementedError

    def add(self, step: int, metrics: Metrics) -> None:
        if (value := self.read(metrics)) is None:
            return
        series = self.rise.series
        self.rise.add(step, max(0.0, min(value, 1.0)))
        if (finding := self.lasting) is None:
            self._look(step)
            return
        is_new = finding.good_until is not None
        has_fallen = max(series.latest(2), series.latest(6)) < max(0.75 * self.limit, (self._before + self.limit) / 2)
        if has_fallen or self.has_turned_healthy(finding.step or 0, is_new):
            finding.over_at, self.rise = step, Rise(shortest=3)
            if not is_new:
                self.found.pop()

    def _look(self, step: int) -> None:
        series, best = self.rise.series, self.rise.lowest()
        if best is None or series.values[-1] < 0.75 * self.limit:
            return
        is_high = self.rise.is_above(self.limit, 0.9 * self.limit, _FROM_THE_START)
        has_jumped = self.rise.has_risen(best, max(self.rise_by, self.limit - best.mean))
        if not (is_high or has_jumped):
            return
        is_new = has_jumped or best.mean < 0.75 * self.limit
        onset = self.rise.onset(best, self.limit - best.mean) if is_new else series.points()[0].step
        if self.is_explained(onset, is_new):
            return
        finding = self._begin(onset, step, self._weights_that_sampled(series.step_before(onset)))
        self._before = series.before(onset) if is_new else 0.0
        count = max(1, sum(own >= onset for own in series.steps[-3 if has_jumped else -_FROM_THE_START :]))
        self.explain(finding, series.latest(count), f", up from {self._before:.0%}" if is_new else " all along", count)

    def notes(self) -> list[Finding]:
        series, window = self.rise.series, self.run.window
        if self.lasting or not series.count or series.latest(window) < self.limit:
            return []
        note = Finding(self.kind, "", "", self.where)
        self.explain(note, series.latest(window), f" {self.run.lately}", window)
        return [note]

    def _own(self, name: str, count: int) -> float:
        return self.run.latest(self.prefix + name, count) or 0.0

    def _has_rewards(self, metrics: Metrics) -> bool:
        """A group with no rewards counts as constant."""
        return (
            self.run.is_meant_to_be_scored(self.prefix) and metrics.get(f"{self.prefix}unscored_share", 0) <= _UNSCORED
        )


class DeadGroups(Share):
    kind, limit = "dead_groups", 0.8

    def read(self, metrics: Metrics) -> float | None:
        share = metrics.get(f"{self.prefix}constant_group_share")
        return share if share is None or self._has_rewards(metrics) else 0.0

    def is_explained(self, onset: int, is_new: bool) -> bool:
        """Many groups are constant on a hard task and on a solved one, and a filter samples until enough vary."""
        share = self.rise.series.latest(3 if is_new else _FROM_THE_START)
        if share < 0.95 and (self.run.get("rl/sampled_groups") or not is_new):
            return True
        return self.run.is_solved(self.prefix, 0.75) or self.run.has_learned(self.prefix, onset)

    def has_turned_healthy(self, onset: int, is_new: bool) -> bool:
        return self.run.is_solved(self.prefix, 0.9, count=6) or self.run.has_learned(self.prefix, onset, sigmas=4)

    def explain(self, finding: Finding, share: float, when: str, count: int) -> None:
        correct = self.run.latest(f"{self.prefix}correct_share", count)
        right = "" if correct is None else f"; {correct:.0%} of responses were right"
        finding.evidence = f"{share:.0%} of groups had equal rewards{when}{right}."
        finding.cause = "A prompt's responses are too alike, or the reward is too coarse to tell them apart."
        finding.remedy = (
            "Raise --grpo-group-size or --rl-default-temperature, or resample with --rl-filter-groups reward."
        )
        if correct is not None and correct >= 0.9:
            finding.cause = ""
            finding.remedy = (
                "The prompts are too easy now: use harder ones, or resample with --rl-filter-groups reward."
            )
        elif correct is not None and correct <= 0.1:
            finding.cause = "The reward rejects everything, or the prompts are beyond the policy."
            finding.remedy = (
                "Try the rewards with megatron-rl check; then use easier prompts, or raise --grpo-group-size."
            )


class NothingKept(Share):
    kind, limit = "nothing_to_train_on", 1.0

    def read(self, metrics: Metrics) -> float | None:
        kept = metrics.get(f"{self.prefix}kept_share")
        is_dead = metrics.get(f"{self.prefix}constant_group_share", 0) >= DeadGroups.limit
        return None if kept is None else float(not kept and not is_dead and self._has_rewards(metrics))

    def is_explained(self, onset: int, is_new: bool) -> bool:
        """Small rollout batches may be empty by chance."""
        return self.rise.series.latest(4) < 1 or self.run.is_solved(self.prefix, 0.75)

    def explain(self, finding: Finding, share: float, when: str, count: int) -> None:
        finding.evidence = f"The filter kept no response; {self._own('correct_share', count):.0%} were right."
        finding.remedy = "Use prompts that it solves some of the time."


class FailingTools(Share):
    kind, limit = "failing_tools", 0.3

    def read(self, metrics: Metrics) -> float | None:
        """A malformed call is an error, and no call."""
        calls, errors = (metrics.get(f"{self.prefix}tool_{name}_mean") for name in ("calls", "errors"))
        return errors / max(calls or 1, errors) if errors else 0.0 if calls else None

    def is_explained(self, onset: int, is_new: bool) -> bool:
        """A policy that is still learning its tools, or that tries code until it runs, errs often."""
        series = self.rise.series
        return not is_new and (series.latest(6) < 0.8 or series.latest(3) < fmean(series.first) - 0.1)

    def has_turned_healthy(self, onset: int, is_new: bool) -> bool:
        return not is_new and self.rise.series.latest(6) < 0.6

    def explain(self, finding: Finding, share: float, when: str, count: int) -> None:
        finding.evidence = f"{share:.0%} of tool calls failed or were malformed{when}."
        finding.cause = "If the errors are alike, a tool is broken or down; if not, the policy writes bad calls."
        finding.remedy = "Mend the tool. One that raises megatron_rl.errors.Outage leaves its episodes unscored."


class Unscored(Share):
    kind, limit, rise_by = "unscored_responses", 0.1, 0.1

    def read(self, metrics: Metrics) -> float | None:
        """A reward may pass over some responses on purpose, so those count only when they are most."""
        failed, unscored = (metrics.get(f"{self.prefix}{name}_share") for name in ("failed", "unscored"))
        is_most = unscored is not None and unscored > _UNSCORED and self.run.is_meant_to_be_scored(self.prefix)
        return unscored if is_most else failed

    def explain(self, finding: Finding, share: float, when: str, count: int) -> None:
        unscored, failed = self._own("unscored_share", count), self._own("failed_share", count)
        finding.evidence = f"{unscored:.0%} of responses had no reward{when}, and {failed:.0%} failed."
        finding.cause = "A reward, a judge or a tool raises errors or times out." if failed else "Rewards return None."
        finding.remedy = (
            "Try the rewards with megatron-rl score --details; a lower --rl-max-failed-share stops such a run."
        )


class MostlyCutOff(Share):
    """Only ever a note: where responses have grown into the limit, the failure is their length."""

    kind, limit = "mostly_cut_off", 0.501

    def read(self, metrics: Metrics) -> float | None:
        return metrics.get(f"{self.prefix}cut_off_share")

    def add(self, step: int, metrics: Metrics) -> None:
        if (value := self.read(metrics)) is not None:
            self.rise.series.add(step, value)

    def explain(self, finding: Finding, share: float, when: str, count: int) -> None:
        finding.evidence = f"{share:.0%} of responses hit the length limit{when}."
        finding.remedy = "Raise --rl-max-new-tokens and --inference-max-seq-length"
        finding.remedy += ", or add --rl-overlong-penalty." if self.run.is_meant_to_be_scored(self.prefix) else "."
        if self._own("turns_mean", count) > 1:
            finding.evidence = f"{share:.0%} of episodes ran out of tokens or turns{when}."
            finding.remedy += " For more turns, raise the environment's max_turns."
