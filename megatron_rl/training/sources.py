"""Where rollouts come from: the policy answering an environment's prompts, or recorded files."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.envs.mix import Mix
from megatron_rl.generation.engine import EngineGenerator, EngineSettings
from megatron_rl.generation.scheduler import Job, Limits, Scheduler
from megatron_rl.rollout import Group, Prompt, Rollout
from megatron_rl.training.console import Console
from megatron_rl.training.ranks import Ranks
from megatron_rl.training.rollout_files import RolloutReader
from megatron_rl.training.settings import Settings

_TRAINING, _EVALUATION = 0, 1


@dataclass(frozen=True)
class Replay:
    files: list[Path]
    reader: RolloutReader

    def collect(self, collection: int, ranks: Ranks) -> list[Group]:
        if not ranks.leads_replica:
            return []
        return self.reader.groups(self.files[collection], lambda index: index % ranks.replicas == ranks.replica)


@dataclass(frozen=True)
class Environments:
    mix: Mix
    limits: Limits
    engine: EngineSettings


class LiveRollouts:
    """Each replica generates its share of the prompts. Only its first rank scores and keeps the result."""

    def __init__(self, envs: Environments, model: Any, settings: Settings, ranks: Ranks, console: Console) -> None:
        self.generator = EngineGenerator(model, envs.engine)
        self._scheduler = Scheduler(self.generator, envs.limits)
        self._mix, self._settings, self._ranks, self._console = envs.mix, settings, ranks, console
        self._held_out = envs.mix.eval_prompts(settings.evaluation.prompts)

    def collect(self, collection: int, iteration: int) -> list[Group]:
        schedule, sampling, seed = self._settings.schedule, self._settings.sampling, self._settings.seed
        jobs = [
            Job(
                i,
                self._mix.train_prompt(collection, i),
                schedule.group_size,
                sampling,
                (seed, _TRAINING, iteration, i),
            )
            for i in self._share_of(schedule.prompts)
        ]
        return self._run(jobs, iteration, "generating")

    def evaluate(self, iteration: int) -> dict[str, float]:
        """One response to each held-out prompt. One that no reward could score counts as wrong."""
        if not self._held_out:
            return {}
        sampling, seed = self._settings.evaluation.sampling, self._settings.seed
        jobs = [
            Job(i, self._held_out[i], 1, sampling, (seed, _EVALUATION, 0, i))
            for i in self._share_of(len(self._held_out))
        ]
        mine = [group.rollouts[0] for group in self._run(jobs, iteration, "evaluating")]
        passed = Counter(env for part in self._ranks.gather([r.env_id for r in mine if r.correct]) for env in part)
        asked = Counter(prompt.env_id for prompt in self._held_out)
        return {f"eval/{env_id}/pass@1": passed[env_id] / count for env_id, count in asked.items()}

    def _share_of(self, count: int) -> range:
        return range(self._ranks.replica, count, self._ranks.replicas)

    def _run(self, jobs: list[Job], iteration: int, label: str) -> list[Group]:
        with self._console.progress(label) as progress:
            groups = self._scheduler.run(jobs, iteration, self._score, progress)
        return groups if self._ranks.leads_replica else []

    def _score(self, prompt: Prompt, rollouts: list[Rollout]) -> None:
        if self._ranks.leads_replica:
            with self._console.showing_prints():
                self._mix.agents[prompt.env_id].score(prompt, rollouts)
