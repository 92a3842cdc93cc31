"""Live rollouts: the policy answers the environments' prompts, and their rewards score it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.utils import unwrap_model

from megatron_rl.device.machine import current_device, has_gpu
from megatron_rl.envs import Agent, DatasetAgent, Episode
from megatron_rl.envs.images import Vision
from megatron_rl.envs.mix import Mix
from megatron_rl.generation.background import BackgroundScheduler
from megatron_rl.generation.loops import EPISODES_THREAD, TOOL_THREAD
from megatron_rl.generation.megatron.generator import EngineGenerator, EngineSettings
from megatron_rl.generation.megatron.inference_model import InferenceLayout, InferenceModel
from megatron_rl.generation.protocol import Generator, RemoteGenerator, Route, Sampling
from megatron_rl.generation.ranks.client import RankGenerator
from megatron_rl.generation.scheduler import Job, Limits, Scheduler
from megatron_rl.generation.server.endpoint import Endpoint
from megatron_rl.generation.totals import combined
from megatron_rl.generation.vllm.fleet import VllmSettings
from megatron_rl.rewards.call import TrainerState
from megatron_rl.rewards.scorer import Scorer, failure_report
from megatron_rl.rollout import Group, Prompt
from megatron_rl.rollouts.buffer import Lag, RolloutBuffer, Taken
from megatron_rl.rollouts.data_cursor import Schedule, SeedStream
from megatron_rl.rollouts.generator_ranks import GeneratorRanks
from megatron_rl.rollouts.lengths import ExpectedLengths
from megatron_rl.rollouts.offload import Memory, Offloader
from megatron_rl.rollouts.policy import Policy
from megatron_rl.rollouts.recorder import RolloutRecorder
from megatron_rl.rollouts.remote import remote_generator
from megatron_rl.rollouts.retirement import Retirement
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.ranks import ReplicaGroup
from megatron_rl.storage.bank import Bank
from megatron_rl.storage.state import Backlog


class TooManyFailures(Exception):
    """Raised on every rank at once, so together they can still save the steps that are done."""


class Interrupted(Exception):
    """Raised on every rank at once, when a signal has cut sampling short."""


@dataclass(frozen=True)
class Evaluation:
    prompts: int
    """From each environment."""
    samples: int | None
    """For each prompt, in place of the environment's `max_k`."""
    sampling: Sampling
    repeated_sampling: Sampling
    """For more than one sample."""

    def samples_for(self, agent: Agent) -> int:
        return self.samples or agent.max_k

    def sampling_for(self, samples: int) -> Sampling:
        return self.sampling if samples == 1 else self.repeated_sampling


@dataclass(frozen=True, kw_only=True)
class LiveSettings:
    mix: Mix
    schedule: Schedule
    seed: int
    sampling: Sampling
    held_out: list[Prompt]
    evaluation: Evaluation
    max_failed_share: float
    """Of a rollout batch's or an evaluation's responses. Beyond it the run stops."""
    vision: Vision | None
    limits: Limits
    engine: EngineSettings | VllmSettings | GeneratorRanks
    layout: InferenceLayout | None
    """That of a second copy of the policy on the training ranks, if the engine runs on one."""
    reward_workers: int | None
    lag: Lag
    memory: Memory = field(default_factory=Memory)
    endpoint: tuple[str, int] = ("127.0.0.1", 0)
    """Its host, and the first replica's port."""
    retire_at: float = 0.0
    """The pass rate at which a row is no longer drawn. 0 is never."""
    in_background: bool = False
    """Whether episodes go on during training. Only with a generator that samples in other processes."""


class _Probe(Agent):
    async def episode(self, episode: Episode) -> None:
        await episode.generate(max_new_tokens=16)


class LiveSource:
    """Each replica generates its share of the prompts. Its first rank plays the episodes and keeps the result."""

    is_live = True

    def __init__(
        self,
        settings: LiveSettings,
        policy: Policy,
        optimizer: MegatronOptimizer | None,
        bank: Bank | None,
        recorder: RolloutRecorder,
        console: Console,
    ) -> None:
        self._settings, self._policy, self._ranks = settings, policy, policy.ranks
        self._bank, self._recorder, self._console = bank, recorder, console
        self._offloader = offloader = Offloader(settings.memory, policy.chunks, optimizer)
        self._generator: Generator
        remote: RemoteGenerator | None = None
        with offloader.generating():
            with offloader.allocating_weights():
                self._separate = separate = InferenceModel(settings.layout, policy.chunks) if settings.layout else None
            if separate and separate.lacks_multicast:
                console.say("default   generation's collectives go over NCCL, as NVLink's multicast cannot carry them")
            offloader.inference_model = separate.model if separate else None
            model = separate.model if separate else unwrap_model(policy.chunks[0], (DistributedDataParallel,))
            self._replicas = unwrap_model(model).pg_collection.dp
            own_ranks = self._ranks.replica_group(self._replicas.rank())
            gpu = str(current_device()) if has_gpu() else None
            self._leads, self._scorer = own_ranks.leads, Scorer(settings.reward_workers, gpu)
            for agent in settings.mix.agents.values() if self._leads else ():  # before the cache takes what is left
                self._scorer.load(agent.rubric)
            if isinstance(settings.engine, VllmSettings):
                self._generator = remote = remote_generator(
                    settings.engine, policy, settings.sampling, settings.seed, settings.vision, console
                )
                own_ranks = ReplicaGroup(None)  # a replica's other ranks have nothing to step
            elif isinstance(settings.engine, GeneratorRanks):
                prompts = settings.mix.prompts_per_rollout_batch
                self._generator = remote = settings.engine.connect(policy, self._replicas, self._leads, prompts)
            else:  # the ranks of a replica must make the same choices, so their caches must be equal
                room = min(self._ranks.gather(offloader.room_for_cache_gb(settings.engine.cache_stays)))
                self._generator = EngineGenerator(model, settings.engine.fitted_to(room))
        for agent in settings.mix.agents.values():  # until now, their warnings were gathered for the run's summary
            agent.context = dataclasses.replace(agent.context, warn=console.warn)
        self._scheduler = self._scheduler_for(remote, own_ranks)
        places = self._share_of(settings.mix.prompts_per_rollout_batch)
        self._buffer = RolloutBuffer(
            self._scheduler,
            settings.mix,
            settings.lag,
            settings.schedule,
            settings.sampling,
            settings.seed,
            places,
            bank,
            # An engine on these ranks keeps the data's order, so that a continued run rounds as an unbroken one does.
            lengths=ExpectedLengths() if remote else None,
        )
        self._fitted_at: int | None = None
        self._taken: list[Taken] = []
        self.has_held_out = bool(settings.held_out)

    def sample(self, number: int, round: int, iteration: int, backlog: Backlog) -> tuple[list[Group], Backlog]:
        mix, label = self._settings.mix, f"generating, round {round + 1}" if round else "generating"
        waits_for_others = self._settings.lag.ahead > 0 and self._replicas.size() > 1
        retirement = self._retirement(number, backlog)
        if retirement and not retirement.begin_round(round):
            return [], backlog
        with self._generating(iteration):
            self._buffer.begin(number, round, iteration, backlog)
            with (
                self._console.progress(label) as progress,
                self._ranks.async_barrier(waits_for_others) as others_are_done,
            ):
                self._scheduler.serve(iteration, self._buffer.count, progress, others_are_done)
        groups = self._buffer.take(round)
        self._taken += (taken := self._ranks.concatenate(self._buffer.taken()))
        if (lengths := self._buffer.lengths) is not None:
            for each in taken:
                lengths.note(each.prompt_id[0], each.row, each.longest)
        self._stop_if_needed(groups, "rollouts", iteration + 1)
        self._buffer.accept_failures()
        if round == 0:
            backlog = backlog.after(mix.prompt_ids(number), [each.prompt_id for each in taken])
        if retirement:
            backlog = retirement.after_round(number, round, self._ranks.concatenate(retirement.solved(groups)), backlog)
        return groups, backlog

    def take_metrics(self) -> dict[str, float]:
        metrics = combined(self._ranks.gather(self._generator.take_metrics() if self._leads else {}))
        metrics["rl/overlong_prompts_skipped"] = sum(each.skipped for each in self._taken)
        if self._buffer.retirement:
            metrics |= self._buffer.retirement.metrics()
        if self._bank is not None:
            metrics["bank/restored_groups"] = sum(each.is_restored for each in self._taken)
            metrics["bank/restored_calls"] = sum(each.restored_calls for each in self._taken)
            if self._ranks.rank == 0:
                self._bank.check_size()
        self._taken = []
        return metrics

    def sample_held_out(self, iteration: int) -> list[Group]:
        """The draws are the same at every iteration, so that two evaluations differ by their weights alone."""
        settings, evaluation, jobs = self._settings, self._settings.evaluation, []
        for index in self._share_of(len(settings.held_out)):
            prompt, seed = settings.held_out[index], (settings.seed, SeedStream.EVALUATION, 0, index)
            agent = settings.mix.agents[prompt.env_id]
            size = evaluation.samples_for(agent)
            jobs.append(Job(index, agent, prompt, size, evaluation.sampling_for(size), seed))
        with self._generating(iteration), self._console.progress("evaluating") as progress:
            groups = self._scheduler.run(jobs, iteration, progress)
        if not isinstance(self._generator, RankGenerator):  # whose figures are over all the time between two batches
            self._generator.take_metrics()
        self._stop_if_needed(groups, "eval", iteration)
        return groups

    def close(self) -> None:
        self._scheduler.close()
        self._scorer.close()
        self._generator.close()

    def _scheduler_for(self, remote: RemoteGenerator | None, own_ranks: ReplicaGroup) -> Scheduler:
        settings, console = self._settings, self._console
        host, port = settings.endpoint
        endpoint = Endpoint(host, port + self._replicas.rank() if port else 0, console.warn)
        shared = HEARTBEAT.beat, lambda: HEARTBEAT.stopping, endpoint
        if remote is None or not settings.in_background:
            return Scheduler(self._generator, settings.limits, own_ranks, self._scorer, console.showing_prints, *shared)
        prints = functools.partial(console.showing_prints_of, EPISODES_THREAD, TOOL_THREAD)
        on_this_gpu = functools.partial(torch.cuda.set_device, torch.cuda.current_device())
        return BackgroundScheduler(remote, settings.limits, self._scorer, prints, *shared, on_this_gpu)

    def _retirement(self, number: int, backlog: Backlog) -> Retirement | None:
        """Built for the first rollout batch, whose backlog is the checkpoint's."""
        settings = self._settings
        if self._buffer.retirement is None and (settings.retire_at or backlog.retired):
            self._buffer.retirement = Retirement(settings.mix, settings.retire_at, number, backlog, self._console.warn)
        return self._buffer.retirement

    def _stop_if_needed(self, groups: list[Group], folder: str, iteration: int) -> None:
        """After a signal, or if too many responses failed. Those are written down for the user to look at."""
        if any(self._ranks.gather(HEARTBEAT.stopping)):
            raise Interrupted
        share, report = failure_report(self._ranks.concatenate([r.failure for g in groups for r in g.rollouts]))
        if share > self._settings.max_failed_share:
            self._recorder.write(folder, iteration, groups)
            raise TooManyFailures(f"{report}; fix that (see {self._recorder.output_dir / folder})")

    def _trainer_state(self, iteration: int) -> TrainerState:
        """An epoch is the rows of all the datasets that are trained on."""
        mix, schedule = self._settings.mix, self._settings.schedule
        agents = map(mix.agents.get, mix.shares)
        rows = sum(len(agent.epoch_rows) for agent in agents if isinstance(agent, DatasetAgent) and agent.training)
        a_step = mix.prompts_per_rollout_batch / schedule.steps_per_rollout_batch / rows if rows else 0.0
        steps = max(1, schedule.iterations)
        return TrainerState(iteration, steps, iteration * a_step, max(1, math.ceil(steps * a_step)))

    def _share_of(self, count: int) -> range:
        return range(self._replicas.rank(), count if self._leads else 0, self._replicas.size())

    @contextlib.contextmanager
    def _generating(self, iteration: int) -> Iterator[None]:
        """A generation phase, with the policy's weights as they are after `iteration` steps."""
        self._scorer.state = self._trainer_state(iteration)
        separate = self._separate if self._fitted_at != iteration else None
        with self._offloader.generating(separate.refit if separate else None):
            engine = self._settings.engine
            layout = engine.layout if isinstance(engine, GeneratorRanks) else self._settings.layout
            if layout and layout.verifies and self._fitted_at is None:
                self._verify_refit(iteration)
            self._fitted_at = iteration
            yield

    def _verify_refit(self, iteration: int) -> None:
        """Sample a few tokens from the inference model, and have the training model score them."""
        settings, policy = self._settings, self._policy
        prompt = Prompt("", 0, "", policy.probe_prompt(settings.limits.max_length), {})
        probe = _Probe()
        probe.configure(Path())
        probe.open(next(iter(settings.mix.agents.values())).context, trains=False)
        sampling = dataclasses.replace(settings.sampling, keeps_mask=False)  # within a small set, any weights agree
        engines = self._replicas.size()
        own: Sequence[int | None] = [None] if self._leads else []
        if isinstance(self._generator, RankGenerator) and isinstance(settings.engine, GeneratorRanks):
            engines, own = settings.engine.engines, self._generator.reach.owned
        jobs = [Job(0, probe, prompt, 1, sampling, (settings.seed,), Route(engine=engine)) for engine in own]
        groups = self._scheduler.run(jobs, iteration, lambda *_: None)
        if any(self._ranks.gather(HEARTBEAT.stopping)):  # which may have cut the sampling short
            return
        rollouts = self._ranks.concatenate([r for group in groups for r in group.rollouts if r.loss_tokens])
        if len(rollouts) < engines:
            raise RuntimeError("the refit cannot be verified, as a replica of the inference model sampled nothing")
        worst = max(policy.largest_gap(rollout, policy.head) for rollout in rollouts)
        if worst > policy.tolerance:
            raise RuntimeError(f"after the refit, the two models' log-probs differ by {worst:.3g}")
        self._console.say(f"refit verified: the two models' log-probs differ by at most {worst:.1e}")
