"""Where rollouts come from: the policy answering an environment's prompts, or recorded files."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.utils import unwrap_model

from megatron_rl.envs import Agent, DatasetAgent, Episode
from megatron_rl.envs.mix import Mix
from megatron_rl.generation.megatron.generator import EngineGenerator
from megatron_rl.generation.megatron.inference_model import InferenceLayout, InferenceModel
from megatron_rl.generation.megatron.settings import EngineSettings
from megatron_rl.generation.megatron.statistics import TOTALS
from megatron_rl.generation.protocol import Generator
from megatron_rl.generation.scheduler import Job, Limits, Scheduler
from megatron_rl.generation.vllm.settings import VllmSettings
from megatron_rl.rewards.call import TrainerState
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.rollout import Group, Prompt
from megatron_rl.rollouts.agreement import largest_gap, tolerance
from megatron_rl.rollouts.buffer import Lookahead
from megatron_rl.rollouts.offload import Handover, Memory
from megatron_rl.rollouts.remote import remote_generator
from megatron_rl.rollouts.rollout_files import RolloutReader
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.ranks import Ranks, Team
from megatron_rl.storage.bank import Bank
from megatron_rl.storage.state import Backlog
from megatron_rl.training.settings import Draw, Lag, Settings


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
    held_out: list[Prompt]
    limits: Limits
    engine: EngineSettings | VllmSettings
    layout: InferenceLayout | None
    """None if the engine runs on the training weights themselves."""
    reward_workers: int | None
    lag: Lag
    memory: Memory = field(default_factory=Memory)


class _Probe(Agent):
    async def episode(self, episode: Episode) -> None:
        await episode.generate(max_new_tokens=16)


class LiveRollouts:
    """Each replica generates its share of the prompts. Its first rank plays the episodes and keeps the result."""

    def __init__(
        self,
        envs: Environments,
        policy: list[Any],
        optimizer: Any,
        settings: Settings,
        ranks: Ranks,
        console: Console,
        bank: Bank | None,
    ) -> None:
        self._bank, self.backlog = bank, Backlog()
        self._policy, self.mix, self._settings, self._ranks, self._console = policy, envs.mix, settings, ranks, console
        self._fitted_at: int | None = None
        self._max_length = envs.limits.max_length
        self._handover = handover = Handover(envs.memory, policy, optimizer)
        self._generator: Generator
        with handover.generating():
            with handover.allocating_weights():
                self._separate = InferenceModel(envs.layout, policy) if envs.layout else None
            if self._separate and self._separate.lacks_multicast:
                console.say("default   generation's collectives go over NCCL, as NVLink's multicast cannot carry them")
            handover.inference_model = self._separate.model if self._separate else None
            model = self._separate.model if self._separate else unwrap_model(policy[0], (DistributedDataParallel,))
            self._groups = groups = unwrap_model(model).pg_collection
            team = ranks.team(groups.dp.rank())
            self._leads, self._held_out, self._scorer = team.leads, envs.held_out, Scorer(envs.reward_workers)
            if isinstance(envs.engine, VllmSettings):  # a replica's other ranks have nothing to step
                self._generator, team = remote_generator(envs.engine, policy, settings, ranks, console), Team(None)
            else:  # the ranks of a replica must make the same choices, so their caches must be equal
                room = min(ranks.gather(handover.room_for_cache_gb(envs.engine.cache_stays)))
                self._generator = EngineGenerator(model, envs.engine.fitted_to(room))
        self._scheduler = Scheduler(
            self._generator,
            envs.limits,
            team,
            self._scorer,
            console.showing_prints,
            HEARTBEAT.beat,
            lambda: HEARTBEAT.stopping,
        )
        self._lookahead = Lookahead(self._scheduler, envs.mix, envs.lag, settings, self._share_of, bank)
        self._meets = envs.lag.ahead > 0 and groups.dp.size() > 1
        self._skipped_prompts = self._restored_groups = 0

    def collect(self, collection: int, iteration: int, round: int) -> list[Group]:
        """Rounds after the first replace filtered groups. Their groups are numbered on from the last round's."""
        label = f"generating, round {round + 1}" if round else "generating"
        with self._generating(iteration):
            self._lookahead.begin(collection, iteration, round, self.backlog)
            with self._console.progress(label) as progress, self._ranks.meeting(self._meets) as others_are_done:
                self._scheduler.serve(iteration, self._lookahead.count, progress, others_are_done)
        groups = self._lookahead.take(round)
        taken = [each for own in self._ranks.gather(self._lookahead.taken()) for each in own]
        self._skipped_prompts += sum(skipped for _, skipped, _ in taken)
        self._restored_groups += sum(is_restored for _, _, is_restored in taken)
        if not round:
            in_turn = [self.mix.ticket(collection, place) for place in range(self.mix.prompts_per_rollout_batch)]
            self.backlog = self.backlog.after(in_turn, [ticket for ticket, _, _ in taken])
        return groups

    def take_metrics(self) -> dict[str, float]:
        """Of the collection that has just been sampled."""
        engines = self._ranks.gather(self._generator.statistics.take() if self._leads else {})
        values = {name: [own[name] for own in engines if name in own] for name in set().union(*engines)}
        metrics = {name: sum(each) if name in TOTALS else fmean(each) for name, each in values.items()}
        metrics = dict(sorted(metrics.items())) | {"rl/overlong_prompts_skipped": self._skipped_prompts}
        if self._bank is not None:
            metrics["bank/restored_groups"] = self._restored_groups
            if self._ranks.rank == 0:
                self._bank.check_size()
        self._skipped_prompts = self._restored_groups = 0
        return metrics

    def accept_failures(self) -> None:
        self._lookahead.accept_failures()

    def evaluate(self, iteration: int) -> list[Group]:
        """The draws are the same at every iteration, so that two evaluations differ by their weights alone."""
        evaluation, seed, jobs = self._settings.evaluation, self._settings.seed, []
        for i in self._share_of(len(self._held_out)):
            agent = self.mix.agents[self._held_out[i].env_id]
            size = evaluation.samples_for(agent)
            jobs.append(
                Job(i, agent, self._held_out[i], size, evaluation.sampling_for(size), (seed, Draw.EVALUATION, 0, i))
            )
        with self._generating(iteration), self._console.progress("evaluating") as progress:
            groups = self._scheduler.run(jobs, iteration, progress)
        self._generator.statistics.take()
        return groups

    def close(self) -> None:
        self._scheduler.close()
        self._scorer.close()
        self._generator.close()

    def _trainer_state(self, iteration: int) -> TrainerState:
        """An epoch is the rows of all the datasets that are trained on."""
        schedule, agents = self._settings.schedule, map(self.mix.agents.get, self.mix.shares)
        rows = sum(len(agent.epoch_rows) for agent in agents if isinstance(agent, DatasetAgent))
        a_step = self.mix.prompts_per_rollout_batch / schedule.steps_per_rollout_batch / rows if rows else 0.0
        steps = max(1, schedule.iterations)
        return TrainerState(iteration, steps, iteration * a_step, max(1, math.ceil(steps * a_step)))

    def _share_of(self, count: int) -> range:
        return range(self._groups.dp.rank(), count if self._leads else 0, self._groups.dp.size())

    @contextlib.contextmanager
    def _generating(self, iteration: int) -> Iterator[None]:
        self._scorer.state = self._trainer_state(iteration)
        separate = self._separate if self._fitted_at != iteration else None
        with self._handover.generating(separate.refit if separate else None):
            if separate and separate.layout.verifies and self._fitted_at is None:
                self._verify_refit(iteration)
            self._fitted_at = iteration
            yield

    def _verify_refit(self, iteration: int) -> None:
        """Sample a few tokens from the inference model, and have the training model score them."""
        head = self._settings.head
        prompt = Prompt("", 0, "", [token % head.vocab_size for token in range(7, 11)][: self._max_length - 1], {})
        probe = _Probe()
        probe.configure(Path())
        probe.open(next(iter(self.mix.agents.values())).context, trains=False)
        job = Job(0, probe, prompt, 1, self._settings.sampling, (self._settings.seed,))
        groups = self._scheduler.run([job] * self._leads, iteration, lambda *_: None)
        if any(self._ranks.gather(HEARTBEAT.stopping)):  # which may have cut the sampling short
            return
        sampled = self._ranks.gather(groups[0].rollouts[0] if groups else None)
        rollouts = [rollout for rollout in sampled if rollout is not None and rollout.loss_tokens]
        if len(rollouts) < self._groups.dp.size():
            raise RuntimeError("the refit cannot be verified, as a replica of the inference model sampled nothing")
        worst = max(largest_gap(each, self._policy, head, self._settings, self._ranks) for each in rollouts)
        if worst > tolerance(self._policy):
            raise RuntimeError(f"after the refit, the two models' log-probs differ by {worst:.3g}")
        self._console.say(f"refit verified: the two models' log-probs differ by at most {worst:.1e}")
