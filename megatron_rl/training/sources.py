"""Where rollouts come from: the policy answering an environment's prompts, or recorded files."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.utils import unwrap_model

from megatron_rl.device.machine import current_device
from megatron_rl.envs.mix import Mix
from megatron_rl.generation.engine import EngineGenerator, EngineSettings
from megatron_rl.generation.inference_model import InferenceLayout, InferenceModel
from megatron_rl.generation.scheduler import Job, Limits, Scheduler
from megatron_rl.packing.bins import build_bin
from megatron_rl.rollout import Group, Prompt, Rollout
from megatron_rl.training.console import Console
from megatron_rl.training.ranks import Ranks
from megatron_rl.training.rollout_files import RolloutReader
from megatron_rl.training.settings import Settings
from megatron_rl.training.step import compute_logprobs

_TRAINING, _EVALUATION = 0, 1
_REFIT_TOLERANCE = {4: 1e-3, 2: 0.5}  # by bytes in a weight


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
    layout: InferenceLayout | None
    """None if the engine runs on the training weights themselves."""


class LiveRollouts:
    """Each replica generates its share of the prompts. Only its first rank scores and keeps the result."""

    def __init__(
        self, envs: Environments, policy: list[Any], settings: Settings, ranks: Ranks, console: Console
    ) -> None:
        self._policy, self._mix, self._settings, self._ranks, self._console = policy, envs.mix, settings, ranks, console
        self._separate = InferenceModel(envs.layout, policy) if envs.layout else None
        self._fitted_at: int | None = None
        model = self._separate.model if self._separate else unwrap_model(policy[0], (DistributedDataParallel,))
        self._groups = groups = unwrap_model(model).pg_collection
        self._leads = groups.tp.rank() == 0 and groups.pp.rank() == 0
        self._scheduler = Scheduler(EngineGenerator(model, envs.engine), envs.limits)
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
        return range(self._groups.dp.rank(), count, self._groups.dp.size())

    def _run(self, jobs: list[Job], iteration: int, label: str) -> list[Group]:
        if self._separate is not None and self._fitted_at != iteration:
            self._separate.refit()
            if self._separate.layout.verifies and self._fitted_at is None:
                self._verify_refit()
            self._fitted_at = iteration
        with self._console.progress(label) as progress:
            groups = self._scheduler.run(jobs, iteration, self._score, progress)
        return groups if self._leads else []

    def _score(self, prompt: Prompt, rollouts: list[Rollout]) -> None:
        if self._leads:
            with self._console.showing_prints():
                self._mix.agents[prompt.env_id].score(prompt, rollouts)

    def _verify_refit(self) -> None:
        """Sample a few tokens from the inference model, and have the training model score them."""
        head, packer = self._settings.head, self._settings.packer
        prompt = Prompt("", 0, "", [token % head.vocab_size for token in range(7, 11)], {})
        job = Job(0, prompt, 1, self._settings.sampling, (self._settings.seed,), max_new_tokens=16)
        (group,) = self._scheduler.run([job], 0, lambda *_: None, lambda *_: None)
        worst = 0.0
        for rollout in self._ranks.gather(group.rollouts[0] if self._leads else None):
            if rollout is not None:
                bin = build_bin([[rollout]], self._ranks.sharding, self._settings.route_shape).to(current_device())
                for logprobs in compute_logprobs(self._policy, [bin] * packer.bins_multiple, head):
                    worst = max([worst, *(logprobs - bin.generator_logprobs).abs().nan_to_num(math.inf).tolist()])
        worst = max(self._ranks.gather(worst))
        if worst > _REFIT_TOLERANCE[self._policy[0].config.params_dtype.itemsize]:
            raise RuntimeError(f"after the refit, the two models' log-probs differ by {worst:.3g}")
        self._console.say(f"refit verified: the two models' log-probs differ by at most {worst:.1e}")
