"""Failures in which a curve leaves its level: the reward, the entropy, the mismatch, the length and held-out scores."""

import dataclasses
import itertools
import math
from statistics import fmean

from megatron_rl.diagnosis.check import Trend
from megatron_rl.diagnosis.finding import Finding
from megatron_rl.diagnosis.series import Level, first_of_a_rise
from megatron_rl.diagnosis.signals import OVERALL, Metrics, Signals

_SOLVED = 0.8
_SURELY = 2.5  # standard errors
_EARLY = 16  # rollout batches


class RewardCollapse(Trend):
    kind, metric, falls = "reward_collapse", "reward_mean", True

    def add(self, step: int, metrics: Metrics) -> None:
        steps = self.rise.series.steps
        if metrics.get(f"{self.prefix}retired_rows") and len(steps) > 8:  # the easy prompts leave, so rewards slide
            self.rise.forget_before(steps[-8])
        super().add(step, metrics)

    def _judge(self, step: int) -> None:
        super()._judge(step)
        if not self.found and self.rise.series.count <= _EARLY and not self._has_retired():
            self._look_from_the_peak(step)

    def _look_from_the_peak(self, step: int) -> None:
        """A run may fall before it has held any level: at its first update, or straight from a short climb."""
        series = self.rise.series
        values = series.values
        at = values.index(peak := min(values))
        now, enough = min(values[-2 if at else -4 :]), self.enough(-peak)
        is_outlier = at > 0 and now - min(values[at - 1 : at + 2 : 2]) < enough
        if not is_outlier and now - peak >= max(self._plain_fall(-peak), 7 * series.roughness()):
            points = series.points()[at:]
            self._open(points[first_of_a_rise(points, series.roughness())].step, step, peak, enough)

    def _plain_fall(self, best: float) -> float:
        """One that is large enough to count on few values."""
        return max(2 * self.enough(best), self.run.reward_spread(self.prefix) or 0)

    def _has_retired(self) -> bool:
        return bool(self.run.latest(f"{self.prefix}retired_rows", 1))

    def notes(self) -> list[Finding]:
        """A run may end, or be looked at, before a fall is sure."""
        series, window = self.rise.series, self.run.window
        if self.lasting or series.count < 2 or self._has_retired():
            return []
        noise = series.noise() if series.noise() < math.inf else 0.0
        falls = [(series.before(series.steps[-1], 4), 1, "in the last rollout batch", 5 * noise)]
        if not self.found and series.count <= _EARLY:
            falls.insert(0, (fmean(series.values[:window]), window, self.run.lately, 2 * noise))
        for before, count, when, least in falls:
            if series.latest(count) - before >= max(self._plain_fall(-before), least):
                evidence = f"The mean reward fell from {self._plain(before):.3g} to {self._now(count):.3g} {when}."
                remedy = "It may still be noise. If the next steps are as low, lower --lr."
                return [Finding("falling_reward", evidence, remedy, self.where)]
        return []

    def enough(self, best: float) -> float:
        """A reward may have any scale and any offset, so this goes by its size, its gain and its spread."""
        gain = best + fmean(self.rise.series.first)  # the series holds negated values
        size = max(abs(best), abs(best - gain))
        spread = self.run.reward_spread(self.prefix)
        least = 0.1 * size if spread is None else 0.3 * spread
        measures = [0.3 * size, *([gain / 2] if gain > 2 * least else []), *([spread] if spread else [])]
        return max(min(measures), least, 1e-9)

    def explain(self, finding: Finding, before: float, now: float) -> None:
        onset = finding.step or 0
        finding.evidence = f"The mean reward fell from {before:.3g} to {now:.3g}."
        parts = {
            name.removeprefix(f"{self._environment}rewards/"): self.run.change(name, onset)
            for name in self.run.series
            if self._environment and name.startswith(f"{self._environment}rewards/")
        }
        if len(parts) > 1:
            name = min(parts, key=lambda name: parts[name][1] - parts[name][0])
            finding.evidence += f" Of its parts, {name} fell most, from {parts[name][0]:.3g} to {parts[name][1]:.3g}."
        cut_off_before, cut_off = self.run.change(f"{self.prefix}cut_off_share", onset)
        if cut_off - cut_off_before >= 0.25:
            finding.cause = f"Responses no longer end: {cut_off:.0%} are cut off, up from {cut_off_before:.0%}."
            finding.remedy = "Lower --lr, and add --rl-overlong-penalty or --rl-mask-cut-off."
        else:
            finding.cause = "Most often the updates were too large. If the responses look right, the reward has broken."
            finding.remedy = "Lower --lr or raise --grpo-kl-beta; megatron-rl check tries the rewards."

    @property
    def _environment(self) -> str:
        """The prefix of this environment, or of the only one."""
        known = self.run.environments
        return self.prefix if self.where else f"env/{known[0]}/" if len(known) == 1 else ""


class _Entropy(Trend):
    metric, floor = "entropy", 1e-3
    opposite: "_Entropy"

    def _look(self, best: Level, step: int) -> None:
        """Coming back from a collapse is no blow-up, nor the reverse: the level from before that counts."""
        for other in self.opposite.found[-1:]:
            if best.step < (other.over_at or math.inf) and best.mean < -self.opposite._before:
                best = dataclasses.replace(best, mean=-self.opposite._before)
        super()._look(best, step)

    def read(self, metrics: Metrics) -> float | None:
        """A teacher or conversations set the entropy, whatever the rewards do."""
        return None if self.run.needs_no_rewards else super().read(metrics)


class EntropyCollapse(_Entropy):
    """Entropy falls in every run that learns. It has collapsed if the fall bought nothing, or left nothing."""

    kind, falls = "entropy_collapse", True

    def enough(self, best: float) -> float:
        return 5

    def is_bad(self, best: float, now: float) -> bool:
        if self.run.is_solved(OVERALL, _SOLVED, count=6):
            self._restart()  # or a later fall of the reward would be dated from here
            return False
        return not self.run.is_solved(OVERALL, _SOLVED)

    def is_explained(self, onset: int) -> bool:
        steps = self.rise.series.steps
        is_spent = self._now(4) < min(0.1, self._plain(fmean(self.rise.series.first)) / 10)
        is_stuck = is_spent and len(steps) >= 32 and not self.run.has_learned(OVERALL, steps[-24], sigmas=0)
        return not (is_stuck or self._bought_nothing(onset))

    def _is_over(self, finding: Finding) -> bool:
        return super()._is_over(finding) or self.run.is_solved(OVERALL, 0.9, count=6)

    def explain(self, finding: Finding, before: float, now: float) -> None:
        correct = self.run.latest("rl/correct_share")
        unsolved = f"{correct:.0%} of responses right" if correct is not None and correct < _SOLVED else "no gain"
        finding.evidence = f"Entropy fell from {before:.2g} to {now:.2g}, with {unsolved}."
        finding.cause = "The policy has settled on a few responses, and no longer explores."
        finding.remedy = "Lower --lr, or raise --grpo-clamp-eps-upper, --grpo-kl-beta or --grpo-entropy-term-weight."


class EntropyBlowUp(_Entropy):
    kind = "entropy_blow_up"

    def enough(self, best: float) -> float:
        """Twice as much and 0.3 more; or 1.5 more, since the vocabulary's size bounds it."""
        return min(max(2, 1 + 0.3 / best), 1 + 1.5 / best)

    def is_explained(self, onset: int) -> bool:
        return not self._bought_nothing(onset)

    def _open(self, onset: int, step: int, before: float, enough: float) -> None:
        """A milder rise before the steep one is no part of the failure, if the reward gained meanwhile."""
        steep = self.rise.onset(best, enough / 2) if (best := self.rise.lowest()) else onset
        if steep > onset and self.run.learned_between(OVERALL, onset, steep):
            onset, before = steep, self.rise.series.before(steep, 4)
        super()._open(onset, step, before, enough)

    def explain(self, finding: Finding, before: float, now: float) -> None:
        finding.evidence = f"Entropy rose from {before:.2g} to {now:.2g}, and the reward did not rise with it."
        finding.cause = "The policy is turning to noise, as under too large an entropy bonus or too large updates."
        finding.remedy = "Lower --grpo-entropy-term-weight, --grpo-clamp-eps-upper or --lr."


def entropy_checks(run: Signals) -> list[Trend]:
    collapse, blow_up = EntropyCollapse(run), EntropyBlowUp(run)
    collapse.opposite, blow_up.opposite = blow_up, collapse
    return [collapse, blow_up]


class GrowingMismatch(Trend):
    kind, metric, floor = "growing_mismatch", "logprob_mismatch_mean", 1e-4

    def __init__(self, run: Signals) -> None:
        super().__init__(run)
        self._stalest, self._updates = 0.0, 0
        self._worst_token: tuple[float, float] | None = None

    def add(self, step: int, metrics: Metrics) -> None:
        """Under a lag the gap holds the latest updates, so it rightly grows as the lag fills and the rate warms up."""
        staleness = metrics.get("rl/staleness_max", 0)
        self._stalest = max(self._stalest, staleness)
        self._updates += metrics.get("grad_norm") != 0  # a policy may begin frozen
        if staleness and (self._updates <= self._stalest + 2 or self.run.is_warming_up) and not self.lasting:
            self._restart()
        if self._stalest and not staleness:  # an evaluation or a restart has emptied the lag
            return
        trainer, generator = (metrics.get(f"rl/logprob_mismatch_worst_{side}") for side in ("trainer", "generator"))
        self._worst_token = None if trainer is None or generator is None else (trainer, generator)
        super().add(step, metrics)

    def enough(self, best: float) -> float:
        return max(3, 0.02 / best)

    def explain(self, finding: Finding, before: float, now: float) -> None:
        was = f"{before:.2g}" if before > 1.01 * self.floor else "next to nothing"
        finding.evidence = f"Trainer and generator differ by {now:.2g} in a token's log-prob, up from {was}."
        finding.worst_token = self._worst_token
        finding.cause, finding.remedy = self._cause_and_remedy()

    def _cause_and_remedy(self) -> tuple[str, str]:
        remedy = "Weight tokens with --rl-inference-logprobs-is-correction and lower --lr"
        if staleness := self.run.latest("rl/staleness_max"):
            cause = f"Responses are up to {staleness:.2g} steps old, and the policy moves far in that time."
            return cause, f"{remedy} or --rl-generation-lag."
        cause = "Rounding or routing differs ever more between the two, or the generator lacks the latest weights."
        return cause, f"{remedy}; megatron-rl preflight tests the sampler."

    def notes(self) -> list[Finding]:
        """A median, since under a generation lag single rollout batches swing between fresh and stale."""
        gaps = self.run.get("rl/logprob_mismatch_mean")
        late = sorted(gaps.values[-self.run.window :]) if gaps else [0.0]
        if self.lasting or (gap := late[len(late) // 2]) < 0.2:
            return []
        evidence = f"Trainer and generator differ by {gap:.2g} in a token's log-prob {self.run.lately}."
        return [Finding("large_mismatch", evidence, self._cause_and_remedy()[1])]


class RunawayLength(Trend):
    """Responses may grow while the reward does, and while they fit."""

    kind, metric, floor = "runaway_length", "length_mean", 1.0

    def read(self, metrics: Metrics) -> float | None:
        is_read_from_data = "sft/loss" in metrics and "time/generate" not in metrics
        return None if is_read_from_data else super().read(metrics)

    def enough(self, best: float) -> float:
        """Responses that were near the limit have little room to grow."""
        cut_off = self.run.get(f"{self.prefix}cut_off_share")
        is_at_limit = cut_off and min(cut_off.values[-3:]) - max(cut_off.first) >= max(0.5, 3 * cut_off.noise())
        return 1.1 if is_at_limit else 1.5

    def is_explained(self, onset: int) -> bool:
        cut_off = f"{self.prefix}cut_off_share"
        meets_the_limit = self.run.has_risen(cut_off, onset, 3, by=0.2)
        if meets_the_limit and (self.run.latest(cut_off) or 0) >= 1 / 3:
            return False
        growth = self._now(3) / self._plain(self.rise.series.before(onset))
        is_far = meets_the_limit or (growth >= 2.5 and self._now(3) >= 2 * self._plain(fmean(self.rise.series.first)))
        return not (is_far and self.run.is_meant_to_be_scored(self.prefix) and self._bought_nothing(onset))

    def explain(self, finding: Finding, before: float, now: float) -> None:
        finding.evidence = f"The mean response grew from {before:,.0f} to {now:,.0f} tokens"
        cut_off_before, cut_off = self.run.change(f"{self.prefix}cut_off_share", finding.step or 0)
        finding.evidence += f", and {cut_off:.0%} are cut off, up from {cut_off_before:.0%}." if cut_off else "."
        if self.run.has_learned(self.prefix, finding.step or 0):
            finding.cause = "The reward rose with it, so it pays for length, or the task needs more room."
            finding.remedy = (
                "Add --rl-overlong-penalty; or, if the long responses are sound, raise --rl-max-new-tokens."
            )
        else:
            finding.cause = "The policy is losing its stop token, often in a loop that nothing penalises."
            finding.remedy = "Add --rl-overlong-penalty, and lower --lr."


class LossBlowUp(Trend):
    """For a run without rewards. `where` is the metric."""

    kind, floor = "loss_blow_up", 1e-4

    def read(self, metrics: Metrics) -> float | None:
        return metrics.get(self.where)

    def enough(self, best: float) -> float:
        return max(2, 1 + 0.1 / best)

    def explain(self, finding: Finding, before: float, now: float) -> None:
        finding.evidence = f"The loss rose from {before:.3g} to {now:.3g}."
        finding.cause = "The updates were too large, or the data has changed in kind."
        finding.remedy = "Lower --lr, or lengthen --lr-warmup-iters."


class HeldOutDecline(Trend):
    """An evaluation comes with its own interval, so one may be enough. With a rising reward, a decline is hacking."""

    kind, falls, shortest = "held_out_decline", True, 1

    def add(self, step: int, metrics: Metrics) -> None:
        name = f"eval/{self.where}/pass@1"
        if name not in metrics:
            return
        has_interval = f"{name}_low" in metrics and f"{name}_high" in metrics
        # The interval is over prompts, which are the same each time, so two scores differ by less than it says.
        noise = (metrics[f"{name}_high"] - metrics[f"{name}_low"]) / 3.92 if has_interval else 0.03
        series = self.rise.series
        self.rise.add(step, -metrics[name], max(0.6 * noise, series.noise() if series.count >= 12 else 0))
        self._judge(step)

    def enough(self, best: float) -> float:
        return max(0.05, 0.2 * best)

    def is_bad(self, best: float, now: float) -> bool:
        """Scores wander with the weights too. So one evaluation must have lost more than two, and more than ever."""
        *earlier, last = losses = [best + value for value in self.rise.series.values[-8:]]
        swing = max((abs(a - b) for a, b in itertools.pairwise(earlier)), default=0)
        return last >= max(2 * self.enough(best), 0.15, 1.5 * swing) or min(losses[-2:]) >= 0.75 * self.enough(best)

    def is_explained(self, onset: int) -> bool:
        """Without a rising reward, only a loss of most of the score is a failure."""
        best, is_hacked = self.rise.lowest(), self._is_hacked(self._last_good(onset))
        return not is_hacked and best is not None and -min(self.rise.series.values[-2:]) > -0.4 * best.mean

    def _is_hacked(self, last_good: int | None) -> bool:
        """With a teacher, a score may fall for the teacher's sake, and the rewards may only be reported."""
        return not self.run.needs_no_rewards and self.run.has_learned(self._trained, (last_good or 0) + 1, _SURELY)

    @property
    def _trained(self) -> str:
        """The prefix of the training reward: an environment may be held out as a whole."""
        return self.prefix if self.run.get(f"{self.prefix}reward_mean") else OVERALL

    def _onset(self, best: Level, enough: float) -> int:
        """The first of the evaluations that have all been clearly below the best."""
        points = self.rise.series.points()
        good = [point.step for point in points if point.value <= best.mean + enough / 2]
        return next(point.step for point in points if point.step > max(good, default=best.step))

    def _level_before(self, onset: int, best: Level) -> float:
        return best.mean

    def _last_good(self, onset: int) -> int | None:
        return self.rise.series.step_before(onset)

    def _open(self, onset: int, step: int, before: float, enough: float) -> None:
        """A score falls some time after the policy has found a loophole, which the training reward shows at once."""
        super()._open(onset, step, before, enough)
        finding, rewards = self.found[-1], self.run.get(f"{self._trained}reward_mean")
        if finding.kind != "reward_hacking" or rewards is None:
            return
        scores = self.rise.series
        first_good = min((point.step for point in scores.points() if point.value <= before + enough / 2), default=onset)
        take_off = rewards.take_off(after=scores.step_before(first_good) or 0)
        if take_off is not None and take_off < onset:
            good_until = self._weights_that_sampled(rewards.step_before(take_off))
            self.found[-1] = dataclasses.replace(finding, step=take_off, good_until=good_until)
            self.explain(self.found[-1], self._plain(before), self._plain(self._worst))

    def _is_over(self, finding: Finding) -> bool:
        return self.rise.series.latest(2) < self._before + self._enough / 2

    def explain(self, finding: Finding, before: float, now: float) -> None:
        finding.evidence = f"Held-out pass@1 fell from {before:.0%} to {now:.0%}"
        if finding.kind == "reward_hacking" or self._is_hacked(finding.good_until):
            earlier, later = self.run.change(f"{self._trained}reward_mean", (finding.good_until or 0) + 1)
            finding.kind = "reward_hacking"
            finding.evidence += f", while the training reward rose from {earlier:.3g} to {later:.3g}."
            finding.cause = "The reward pays for something other than right answers, or the prompts are memorised."
            finding.remedy = "Read the best-paid responses, and mend the reward; megatron-rl score --details tries it."
        else:
            finding.evidence += "."
            finding.cause = "The policy fits the training prompts at the cost of others."
            finding.remedy = "Use more varied prompts, or raise --grpo-kl-beta."
