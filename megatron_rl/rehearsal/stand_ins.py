"""What stands in for each of a job's models, and what a rehearsal changes in its environments."""

import dataclasses
import functools
import random
from collections.abc import Mapping
from pathlib import Path

from megatron_rl.config.datasets import EnvironmentFile
from megatron_rl.envs.mix import Entry
from megatron_rl.rehearsal import models
from megatron_rl.rehearsal.job import Job, model_arguments
from megatron_rl.rehearsal.small_config import Shape
from megatron_rl.rewards.reward import Reward
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.rewards.verdict import Failure, Score
from megatron_rl.rollout import Rollout

_COIN = "rehearsal_coin"


class StandIns:
    def __init__(self, job: Job, folder: Path, checkpoint: Path) -> None:
        """Without --hf-model, the policy starts from `checkpoint`."""
        self._flags = flags = job.flags
        named = {name: flags[name] for name in model_arguments(flags)}
        if flags.rl_teacher_url:
            named.setdefault("rl_teacher_model", flags.rl_teacher_url[0])
        teachers = {each.env_id: each.teacher for each in job.environments if each.teacher}
        names = list(dict.fromkeys([flags.hf_model, *named.values(), *teachers.values()]))
        # A checkpoint or a server has no config to read, so a model like the policy stands for it.
        self._sources = {name: name if name in job.models else flags.hf_model for name in names}
        self._folders = {
            name: (folder / f"other-{number}" if number else folder / "policy") if self._sources[name] else checkpoint
            for number, name in enumerate(names)
        }
        self.policy = self._folders[flags.hf_model]
        self.arguments = {argument: self._folders[name] for argument, name in named.items()}
        """The values that put them into a command."""
        if not flags.hf_model:
            self.arguments["pretrained_checkpoint"] = checkpoint
        self._teachers = {env_id: str(self._folders[name]) for env_id, name in teachers.items()}
        classifiers = dict.fromkeys(name for each in job.environments for name in each.classifiers)
        self._classifiers = {name: folder / f"classifier-{number}" for number, name in enumerate(classifiers, 1)}

    def write(self, shape: Shape) -> None:
        for seed, (name, source) in enumerate(self._sources.items()):
            if source:
                models.write_small(models.read_config(source, self._flags), shape, seed, self._folders[name])
        for name, folder in self._classifiers.items():
            models.write_small_classifier(name, folder)

    def install(self) -> None:
        """In a rank, before it reads the environment file."""
        EnvironmentFile.adapt = self._adapt

    def _adapt(self, entry: Entry) -> Entry:
        rubric = entry.agent.rubric
        if entry.agent.can_be_scored():
            rewards = {name: self._without_servers(reward) for name, reward in rubric.rewards.items()}
            entry.agent.rubric = _WithACoin(rewards, rubric.routes, rubric.gold_columns)
        # With equal weights, a few prompts reach every environment.
        return dataclasses.replace(_taught_by(self._teachers, entry), weight=float(entry.weight > 0))

    def _without_servers(self, reward: Reward) -> Reward:
        if (own := reward.classifier) is not None:
            own = dataclasses.replace(
                own, model=str(self._classifiers[own.model]), servers=None, device=None, dtype=None
            )
        return dataclasses.replace(reward, judge=None, classifier=own)


def teach_with(teachers: Mapping[str, str]) -> None:
    """In a rank, before it reads the environment file: these models teach those environments, and all else stays."""
    EnvironmentFile.adapt = functools.partial(_taught_by, teachers)


def _taught_by(teachers: Mapping[str, str], entry: Entry) -> Entry:
    teacher = teachers.get(entry.agent.env_id)
    return dataclasses.replace(entry, teacher=(teacher,)) if teacher else entry


class _WithACoin(Rubric):
    """A random model is never right, so every group would be constant, and nothing would be trained."""

    def combine(self, rollout: Rollout, scores: dict[str, Score | Failure]) -> None:
        super().combine(rollout, scores)
        if rollout.loss_tokens:
            rollout.correct = random.Random(str(rollout.response_tokens)).random() < 0.5  # so that a run repeats
            rollout.rewards[_COIN] = float(rollout.correct)
            rollout.reward = (rollout.reward or 0.0) + rollout.correct
