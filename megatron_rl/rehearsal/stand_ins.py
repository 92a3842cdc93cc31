"""What a rehearsal changes in an environment: the models that it names, its judges, and its rewards' spread."""

import dataclasses
import random
from collections.abc import Mapping
from dataclasses import dataclass

from megatron_rl.config.datasets import EnvironmentFile
from megatron_rl.envs.mix import Entry
from megatron_rl.rewards.reward import Reward
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.rewards.verdict import Failure, Score
from megatron_rl.rollout import Rollout

_COIN = "rehearsal_coin"


@dataclass(frozen=True)
class StandIns:
    teachers: Mapping[str, str]
    """By environment."""
    classifiers: Mapping[str, str] | None = None
    """By the real model. None for the dry run, which leaves the rewards and the weights as they are."""

    def install(self) -> None:
        """In a rank, before it reads the environment file."""
        EnvironmentFile.adapt = self._adapt

    def _adapt(self, entry: Entry) -> Entry:
        agent = entry.agent
        if agent.env_id in self.teachers:
            entry = dataclasses.replace(entry, teacher=(self.teachers[agent.env_id],))
        if self.classifiers is None:
            return entry
        if agent.can_be_scored():
            rewards = {name: _local(reward, self.classifiers) for name, reward in agent.rubric.rewards.items()}
            agent.rubric = _WithACoin(rewards, agent.rubric.routes, agent.rubric.gold_columns)
        return dataclasses.replace(entry, weight=float(entry.weight > 0))  # so that a few prompts reach them all


def _local(reward: Reward, classifiers: Mapping[str, str]) -> Reward:
    if (own := reward.classifier) is not None:
        own = dataclasses.replace(own, model=classifiers[own.model], servers=None, device=None, dtype=None)
    return dataclasses.replace(reward, judge=None, classifier=own)


def _toss(tokens: list[int]) -> bool:
    """The same for the same response, so that a run can be repeated."""
    return random.Random(str(tokens)).random() < 0.5


class _WithACoin(Rubric):
    """A random model is never right, so every group would be constant, and nothing would be trained."""

    def combine(self, rollout: Rollout, scores: dict[str, Score | Failure]) -> None:
        super().combine(rollout, scores)
        if rollout.loss_tokens:
            rollout.correct = _toss(rollout.response_tokens)
            rollout.rewards[_COIN] = float(rollout.correct)
            rollout.reward = (rollout.reward or 0.0) + rollout.correct
