"""All checks of one run, fed a step at a time. The command, the report and the console use this, and so agree."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping

from megatron_rl.diagnosis.check import Check
from megatron_rl.diagnosis.finding import TITLES, Finding
from megatron_rl.diagnosis.shares import DeadGroups, FailingTools, MostlyCutOff, NothingKept, Unscored
from megatron_rl.diagnosis.signals import Signals
from megatron_rl.diagnosis.steps import GradientSpike, GrowingMemory, NotFinite
from megatron_rl.diagnosis.trends import (
    GrowingMismatch,
    HeldOutDecline,
    LossBlowUp,
    RewardCollapse,
    RunawayLength,
    entropy_checks,
)

_OF_EACH_ENVIRONMENT = (RewardCollapse, RunawayLength, Unscored, DeadGroups, NothingKept, FailingTools, MostlyCutOff)
_SCORE = re.compile(r"eval/(.*)/pass@1", re.DOTALL)
_LARGEST = 1e100  # so that squares stay finite
_NEAR = 10  # steps
_CAUSES = {
    "reward_collapse": """not_finite failing_tools unscored_responses gradient_spike growing_mismatch entropy_blow_up
        runaway_length entropy_collapse""",
    "entropy_collapse": "not_finite gradient_spike",
    "entropy_blow_up": "not_finite gradient_spike growing_mismatch",
    "gradient_spike": "growing_mismatch",
    "runaway_length": "gradient_spike failing_tools entropy_blow_up",
    "dead_groups": "failing_tools entropy_collapse runaway_length",
    "held_out_decline": "entropy_collapse entropy_blow_up runaway_length failing_tools",
    "loss_blow_up": "not_finite gradient_spike",
    "not_finite": "gradient_spike growing_mismatch",
}
"""By kind, the failures that may lead to it, the likeliest first."""
_FOLLOW_THE_RATE = """reward_collapse entropy_collapse entropy_blow_up gradient_spike growing_mismatch runaway_length
    held_out_decline dead_groups loss_blow_up not_finite"""
_MILDER = {"runaway_length": "mostly_cut_off", "reward_collapse": "falling_reward"}
"""By kind, the note that it makes needless."""


class Diagnosis:
    def __init__(self) -> None:
        self.signals = run = Signals()
        self.steps: list[int] = []
        """The first step and the last."""
        self._not_finite, self._spikes = NotFinite(run), GradientSpike(run)
        self._overall: list[Check] = [
            *(check(run) for check in _OF_EACH_ENVIRONMENT),
            *entropy_checks(run),
            GrowingMismatch(run),
            *(LossBlowUp(run, name) for name in ("sft/loss", "distill/kl")),
            *(GrowingMemory(run, f"memory/{name}_gb") for name in ("host", "held", "peak")),
        ]
        self._by_environment: dict[str, list[Check]] = {}
        self._held_out: dict[str, Check] = {}
        self._rate_jumps: list[tuple[int, float, float]] = []

    def add(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """A line of metrics.jsonl. A step's evaluation may also come later, by itself."""
        self.steps[1:] = [step]
        run, known = self.signals, {}
        for name, value in metrics.items():
            if value is not None and math.isfinite(value):
                known[name] = max(-_LARGEST, min(value, _LARGEST))
        run.note_names(known)
        self._not_finite.note(step, [name for name in metrics if name not in known])
        if not all(name.startswith("eval/") for name in known):
            if known.get("time/generate") != 0 or not run.rollout_batches:  # its later steps repeat a batch's figures
                self._add_rollout_batch(step, known)
            self._spikes.add(step, known)
        for name in known:
            if name.startswith("eval/") and (found := _SCORE.fullmatch(name)):
                self._held_out.setdefault(found[1], HeldOutDecline(run, found[1])).add(step, known)

    def _add_rollout_batch(self, step: int, metrics: dict[str, float]) -> None:
        run, earlier_rate = self.signals, self.signals.latest("lr", 1)
        run.add_rollout_batch(step, metrics)
        if earlier_rate and not run.is_warming_up and 0 < 2 * earlier_rate <= metrics.get("lr", 0):
            self._rate_jumps = [*self._rate_jumps[-4:], (step, earlier_rate, metrics["lr"])]
        if len(run.environments) > 1:  # one of several can hide in their mean
            for env_id in run.environments[len(self._by_environment) :]:
                self._by_environment[env_id] = [check(run, env_id) for check in _OF_EACH_ENVIRONMENT]
        for check in self._of_rollout_batches():
            check.add(step, metrics)

    def _of_rollout_batches(self) -> Iterator[Check]:
        yield from self._overall
        for checks in self._by_environment.values():
            yield from checks

    def failures(self) -> list[Finding]:
        """In the order in which they began, each with its likely cause and the last weights from before it."""
        checks = self._not_finite, self._spikes, *self._of_rollout_batches(), *self._held_out.values()
        kept: list[Finding] = []
        for finding in sorted((each for check in checks for each in check.found), key=lambda each: each.noticed_at):
            if not any(_repeats(finding, earlier) for earlier in kept):
                kept.append(finding)
        return sorted((self._among(finding, kept) for finding in kept), key=lambda finding: finding.step or 0)

    def notes(self, last_sampled: int = 0) -> list[Finding]:
        """How the run stands at its end, where that is no failure. `last_sampled` is the last rollout file's step."""
        lasting = {(each.kind, each.where) for each in self.failures() if each.over_at is None}
        said = lasting | {(_MILDER[kind], where) for kind, where in lasting if kind in _MILDER}
        notes = []
        if last_sampled > max(self.steps, default=0):  # failing rewards or a loss of NaN end a run before its metrics
            evidence = f"Step {last_sampled:,} has responses but no metrics, and their advantages may not be computed."
            remedy = "If the run is not still going, the end of logs/rank_0.log says why it stopped."
            notes.append(Finding("unfinished_step", evidence, remedy))
        for note in (note for check in self._of_rollout_batches() for note in check.notes()):
            is_covered = {(note.kind, ""), (note.kind, note.where)} & said
            if not (is_covered or (not note.where and any(kind == note.kind for kind, _ in said))):
                said.add((note.kind, note.where))
                notes.append(note)
        return sorted(notes, key=lambda note: list(TITLES).index(note.kind))

    def _among(self, finding: Finding, all_found: list[Finding]) -> Finding:
        """What came just before a failure is its likely cause, and a checkpoint from after that is not a good one."""
        onset, cause, remedy, good_until = finding.step or 0, finding.cause, finding.remedy, finding.good_until
        if good_until is None:
            return finding
        near = {
            other.kind: other
            for other in reversed(all_found)
            if other.good_until is not None and (other.lasts_at(onset) or 0 <= onset - (other.step or 0) <= _NEAR)
        }
        sources = [near[kind] for kind in _CAUSES.get(finding.kind, "").split() if kind in near]
        spoilt = [other for other in near.values() if other.kind != "growing_memory" and other.lasts_at(onset)]
        good_until = min(good_until, *(other.good_until or 0 for other in (finding, *sources, *spoilt)))
        if sources:
            cause = f"It came with or after the {sources[0].title.lower()} of step {sources[0].step:,}."
            remedy = sources[0].remedy
        for step, earlier, later in self._rate_jumps if finding.kind in _FOLLOW_THE_RATE.split() else ():
            if -2 <= onset - step <= _NEAR:
                cause = f"The learning rate jumped from {earlier:.2g} to {later:.2g} at step {step:,}."
                remedy, good_until = "Lower --lr.", min(good_until, step - 1)
        return dataclasses.replace(finding, cause=cause, remedy=remedy, good_until=good_until)


def _repeats(finding: Finding, earlier: Finding) -> bool:
    """Whether one that was noticed earlier says the same for as long, of all environments or of the one that failed."""
    outlasts = earlier.over_at is None or (finding.over_at is not None and finding.noticed_at < earlier.over_at)
    if finding.kind == "held_out_decline" and earlier.kind == "reward_collapse":
        return outlasts and earlier.where in ("", finding.where)
    return outlasts and finding.kind == earlier.kind and bool(finding.where) != bool(earlier.where)
