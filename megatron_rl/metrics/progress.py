"""Noticing a run that learns nothing: its filters keep no response, or no group's rewards differ."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.runtime.console import Console

type Metrics = Mapping[str, float]

_BATCHES = 3
# Small rollout batches may be empty by chance. A run that has learned something gets the benefit of more doubt.
_GROUPS_AT_FIRST, _GROUPS_AFTER_AN_UPDATE = 32, 256


class NothingToTrainOn(Exception):
    """Raised on every rank at once, when the filters have emptied too many rollout batches in a row."""


@dataclass
class _Streak:
    batches: int = 0
    groups: int = 0

    def extend(self, holds: bool, groups: int) -> None:
        self.batches, self.groups = (self.batches + 1, self.groups + groups) if holds else (0, 0)

    def __str__(self) -> str:
        return f"{self.groups} groups of the last {self.batches} rollout batches"


@dataclass
class Progress:
    """It reads only metrics that are the same on every rank, so all of them stop together."""

    prompts: int
    group_size: int
    max_empty_batches: int | None
    output_dir: Path
    console: Console
    has_updated: bool

    def __post_init__(self) -> None:
        self._empty, self._constant = _Streak(), _Streak()
        self._is_new, self._batches = not self.has_updated, 0
        self._has_warned, self._last = False, dict[str, float]()

    def after_rollout_batch(self, metrics: Metrics) -> None:
        self._last, self._batches = dict(metrics), self._batches + 1
        groups = int(metrics.get("rl/sampled_groups", self.prompts))
        is_empty = metrics["rl/kept_share"] == 0
        self._empty.extend(is_empty, groups)
        self._constant.extend(not is_empty and _is_constant(metrics), groups)
        limit = self.max_empty_batches
        is_too_long = self._is_long(self._empty) if limit is None else 0 < limit <= self._empty.batches
        if is_too_long:
            raise NothingToTrainOn(
                f"nothing to train on: the filters dropped all {self._empty}, and {_cause(metrics)}; check the rewards "
                f"and the responses in {self.output_dir / 'rollouts'}, or pass --rl-max-empty-batches 0"
            )
        if self._is_long(self._constant):
            self._warn_of_constant_rewards()

    def after_step(self, metrics: Metrics) -> None:
        self.has_updated |= is_an_update(metrics)

    def finish(self) -> str | None:
        """Why the run has made no update, if it has made none."""
        if self.has_updated:
            if self._constant.batches == self._batches and self._is_new:
                self._warn_of_constant_rewards()  # weight decay gives the KL term a gradient, which is no learning
            return None
        if not self._last:
            return None
        dropped = "the filters dropped every group, and " if self._empty.batches else ""
        is_explained = dropped or self._constant.batches
        return f"{dropped}{_cause(self._last)}" if is_explained else "no step had a gradient"

    def _is_long(self, streak: _Streak) -> bool:
        groups = _GROUPS_AFTER_AN_UPDATE if self.has_updated else _GROUPS_AT_FIRST
        return streak.batches >= _BATCHES and streak.groups >= groups

    def _warn_of_constant_rewards(self) -> None:
        has_own_warning = self.group_size == 1 and "rl/constant_group_share" in self._last
        if not (self._has_warned or has_own_warning):
            self._has_warned = True
            self.console.warn(
                f"the rewards teach nothing: they vary within none of the {self._constant}, and {_cause(self._last)}"
            )


def is_an_update(metrics: Metrics) -> bool:
    """The norm is 0 when it is not measured, as without clipping."""
    has_signal = not _is_constant(metrics) or bool(metrics.get("grad_norm"))
    return "sft/loss" in metrics or (bool(metrics.get("rl/kept_share")) and has_signal)


def _is_constant(metrics: Metrics) -> bool:
    """Within each group; or, for an algorithm that needs no groups, within the rollout batch."""
    return metrics.get("rl/constant_group_share", not metrics.get("rl/reward_std")) == 1


def has_updated(metrics_file: Path) -> bool:
    with metrics_file.open() as lines:
        return any(is_an_update(json.loads(line)) for line in lines)


def _cause(metrics: Metrics) -> str:
    if metrics["rl/unscored_share"] == 1:
        return "no response got a reward"
    if metrics["rl/correct_share"] == 1:
        return "every response was right"
    cut_off = f" ({share:.0%} were cut off)" if (share := metrics["rl/cut_off_share"]) else ""
    if metrics["rl/correct_share"] == 0:
        return f"no response was right{cut_off}"
    if _is_constant(metrics):
        return f"each prompt's responses all got the same reward{cut_off}"
    return f"{metrics['rl/correct_share']:.0%} of the responses were right{cut_off}"
