"""What the checks know of a run beside their own metric: its kind, its environments and its other curves."""

import math
import re
from collections.abc import Mapping
from statistics import fmean

from megatron_rl.diagnosis.series import Series

type Metrics = Mapping[str, float]

OVERALL = "rl/"
LARGEST_WINDOW = 20
_OUTCOMES = """reward_mean reward_std correct_share constant_group_share cut_off_share unscored_share failed_share
    kept_share length_mean turns_mean retired_rows"""
_OUTCOME = "|".join(_OUTCOMES.split())
_KEPT = re.compile(
    rf"(rl|env/.*)/({_OUTCOME})|env/.*/rewards/.*|lr|memory/(host|held)_gb"
    r"|rl/(entropy|staleness_max|sampled_groups|logprob_mismatch_mean)",
    re.DOTALL,
)
_OF_AN_ENVIRONMENT = re.compile(
    r"env/(.*)(?<!/rewards)(?<!/logged)/(?:constant_group_share|cut_off_share|reward_mean)", re.DOTALL
)
_WITHOUT_REWARDS = re.compile(r"sft/loss|distill/kl|eval/.*/(?:loss|kl)", re.DOTALL)
_ALWAYS_RIGHT = 0.9


def prefix_of(env_id: str) -> str:
    """Of an environment's metrics, or for "" of those of all together."""
    return f"env/{env_id}/" if env_id else OVERALL


class Signals:
    def __init__(self) -> None:
        self.series: dict[str, Series] = {}
        """With a value for each rollout batch."""
        self.environments: list[str] = []
        self.rollout_batches = 0
        self.rollout_batch = 0
        """The first step of the latest one."""
        self.needs_no_rewards = False
        """Whether the run learns from conversations or from a teacher, perhaps beside rewards."""
        self.is_warming_up = True
        """Whether the learning rate has only risen so far."""
        self._names = set[str]()
        self._highest: dict[str, float] = {}
        """The most that a metric has been in three rollout batches in a row."""

    def note_names(self, metrics: Metrics) -> None:
        for name in metrics:
            if name not in self._names:
                self._names.add(name)
                self.needs_no_rewards |= bool(_WITHOUT_REWARDS.fullmatch(name))
                if (found := _OF_AN_ENVIRONMENT.fullmatch(name)) and found[1] not in self.environments:
                    self.environments.append(found[1])
                if _KEPT.fullmatch(name):
                    self.series[name] = Series()

    def add_rollout_batch(self, step: int, metrics: Metrics) -> None:
        self.rollout_batches, self.rollout_batch = self.rollout_batches + 1, step
        if self.rollout_batches > 1:
            self.is_warming_up &= metrics.get("lr", 0) > (self.latest("lr", 1) or 0)
        for name, series in self.series.items():
            if name in metrics:
                series.add(step, metrics[name])
                if name.endswith(("/reward_mean", "/reward_std")):
                    self._highest[name] = max(self._highest.get(name, -math.inf), min(series.values[-3:]))

    @property
    def window(self) -> int:
        """How many rollout batches stand for the run's start, and its end: a fifth, but 3 to 20 if there are 6."""
        return min(max(self.rollout_batches // 5, 3), LARGEST_WINDOW, max(self.rollout_batches // 2, 1))

    @property
    def lately(self) -> str:
        return "in the last rollout batch" if self.window == 1 else f"in the last {self.window} rollout batches"

    def get(self, name: str) -> Series | None:
        series = self.series.get(name)
        return series if series and series.count else None

    def latest(self, name: str, count: int = 3) -> float | None:
        return series.latest(count) if (series := self.get(name)) else None

    def change(self, name: str, step: int) -> tuple[float, float]:
        """A metric's level before a step, and now. Zeros if it is not recorded."""
        series = self.get(name)
        return (series.before(step), series.since(step)) if series else (0.0, 0.0)

    def reward_spread(self, prefix: str) -> float | None:
        """The reward's natural unit: the most that it has differed among a rollout batch's responses."""
        return self._highest.get(f"{prefix}reward_std") or None

    def has_risen(self, name: str, step: int, sigmas: float, by: float) -> bool:
        gain, error = series.gain(step) if (series := self.get(name)) else (0.0, 0.0)
        return gain > max(sigmas * error, by)

    def has_learned(self, prefix: str, step: int, sigmas: float = 1.5) -> bool:
        """Whether the reward has risen since this step."""
        return self.has_risen(f"{prefix}reward_mean", step, sigmas, 0.1 * (self.reward_spread(prefix) or 0))

    def learned_between(self, prefix: str, start: int, stop: int, sigmas: float = 1.5) -> bool:
        """Whether the reward was higher in the second half of these steps than in the first."""
        if (rewards := self.get(f"{prefix}reward_mean")) is None:
            return False
        values = [point.value for point in rewards.points() if start <= point.step < stop]
        if (half := len(values) // 2) < 2:
            return False
        return fmean(values[-half:]) - fmean(values[:half]) > sigmas * rewards.noise() * math.sqrt(2 / half)

    def has_stalled(self, prefix: str, step: int) -> bool:
        """Whether the reward has surely gained little since this step. Noise can hide both this and learning."""
        if (rewards := self.get(f"{prefix}reward_mean")) is None:
            return True
        gain, error = rewards.gain(step)
        unit = self.reward_spread(prefix) or abs(rewards.latest(8))
        return gain + 2.5 * error <= 0.3 * unit and not self.has_learned(prefix, step)

    def is_solved(self, prefix: str, share: float, count: int = 2) -> bool:
        """Whether that share is right in the last rollout batches. An always positive reward counts all as right."""
        correct, rewards = (self.get(prefix + name) for name in ("correct_share", "reward_mean"))
        spread = self.reward_spread(prefix)
        if rewards and spread and rewards.latest(count + 2) < self._highest[f"{prefix}reward_mean"] - 0.3 * spread:
            return False  # it has done better
        if correct is not None and fmean(correct.first) < _ALWAYS_RIGHT:
            return max(correct.latest(count), correct.latest(count + 4)) >= share
        if rewards is None or (correct is not None and correct.latest(count) < share):
            return False
        return share <= rewards.latest(count) <= 1

    def is_meant_to_be_scored(self, prefix: str) -> bool:
        """Whether all responses under `rl/`, or under an environment's prefix, should have rewards."""
        parts = map(prefix_of, self.environments) if prefix == OVERALL else ()
        return not self.needs_no_rewards or all(f"{each}reward_mean" in self.series for each in (prefix, *parts))
