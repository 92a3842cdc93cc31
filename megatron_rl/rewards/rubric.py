"""An environment's rewards: which of them apply to a row, and how their scores combine."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.errors import UserError, suggestion
from megatron_rl.rewards.reward import Reward
from megatron_rl.rewards.verdict import Failure, Score, Verdict
from megatron_rl.rollout import Rollout

EPISODE = "episode"
"""The name of the score that an episode itself returns."""


@dataclass(frozen=True)
class Rubric:
    rewards: dict[str, Reward]
    routes: dict[str, list[str]]
    """Rewards' names by `data_source`; `*` stands for any other source."""

    @classmethod
    def of(
        cls,
        entries: Sequence[str | dict[str, Any]],
        folder: Path,
        weights: Sequence[float] | None = None,
        routes: dict[str, list[str]] | None = None,
    ) -> "Rubric":
        rewards = [Reward.of(entry, folder) for entry in entries]
        if weights is not None:
            if len(weights) != len(rewards):
                raise UserError(f"{len(weights)} reward_weights for {len(rewards)} rewards; give one for each")
            if any(isinstance(entry, dict) and "weight" in entry for entry in entries):
                raise UserError("a reward has a weight of its own beside reward_weights; keep one of the two")
            rewards = [dataclasses.replace(each, weight=weight) for each, weight in zip(rewards, weights, strict=True)]
        by_name: dict[str, Reward] = {}
        for reward in rewards:
            if by_name.setdefault(reward.name, reward) is not reward or reward.name == EPISODE:
                raise UserError(f"the name {reward.name} is taken; write {{function: …, name: another}}")
        for name in (name for names in (routes or {}).values() for name in names if name not in by_name):
            raise UserError(f"routes names the unknown reward {name!r}; {suggestion(name, by_name)}")
        return cls(by_name, routes or {})

    def route(self, source: str | None) -> list[Reward]:
        """The source's own rewards in their order, then those that no route names. None at all if it has no route."""
        if not self.routes:
            return list(self.rewards.values())
        own = self.routes.get(source or "*", self.routes.get("*"))
        if own is None:
            return []
        routed = {name for names in self.routes.values() for name in names}
        return [self.rewards[name] for name in dict.fromkeys([*own, *(n for n in self.rewards if n not in routed)])]

    def combine(self, rollout: Rollout, scores: dict[str, Score | Failure]) -> None:
        """Set the reward to the weighted sum of the scores that apply, or to None if one of them failed."""
        values = {name: s.score if isinstance(s, Verdict) else s for name, s in scores.items()}
        rollout.rewards = {name: None if isinstance(value, Failure) else value for name, value in values.items()}
        rollout.reward = rollout.correct = None
        for name, score in scores.items():
            if isinstance(score, Failure):
                rollout.failure = f"{name if name == EPISODE else f'reward {name}'} {score.cause}"
                return
        weights = {EPISODE: 1.0} | {name: reward.weight for name, reward in self.rewards.items()}
        terms = {name: weights[name] * value for name, value in rollout.rewards.items() if value is not None}
        if terms:
            rollout.reward = math.fsum(terms.values())
            rollout.correct = self._correct(scores, terms)

    def _correct(self, scores: dict[str, Score | Failure], terms: dict[str, float]) -> bool | None:
        """The first verifier's verdict. Without one, whether the reward is positive, bonuses for form aside."""
        roles = {name: self.rewards[name].role if name in self.rewards else "plain" for name in scores}
        for name, score in scores.items():
            if isinstance(score, Verdict):
                return score.correct
            if isinstance(score, float) and roles[name] == "verifier":
                return score > 0
        only_shaping = set(roles.values()) == {"shaping"}
        counted = [term for name, term in terms.items() if only_shaping or roles[name] == "plain"]
        return math.fsum(counted) > 0 if counted else None
