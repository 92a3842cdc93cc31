"""Which groups a replica has in flight, and which of them make up the next rollout batch. Lag 0 is synchronous."""

import asyncio
import dataclasses
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from megatron_rl.envs.mix import Mix
from megatron_rl.generation.protocol import Route, Sampling
from megatron_rl.generation.scheduler import Gates, Job, Play, Scheduler
from megatron_rl.rollout import Group
from megatron_rl.rollouts.data_cursor import Schedule, SeedStream
from megatron_rl.rollouts.lengths import ExpectedLengths
from megatron_rl.rollouts.retirement import Retirement
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.storage.bank import Bank
from megatron_rl.storage.state import Backlog, PromptId


@dataclass(frozen=True)
class Lag:
    """How far generation runs ahead of training. R is a rollout, G a group and B a rollout batch."""

    batches: float = 0.0
    """This many rollout batches, and one, are in flight."""
    submission: Literal["R", "G", "B"] = "B"
    consumption: Literal["G", "B"] = "B"
    push_delay: int = 0
    """Steps by which the generator's weights may trail the policy's."""

    @property
    def ahead(self) -> int:
        """A group starts at most so many rollout batches before its own."""
        return max(0, math.floor(self.batches) if self.submission == "B" else math.ceil(self.batches))

    @property
    def patience(self) -> int:
        """A group is waited for once it is so many rollout batches late."""
        return self.ahead if self.consumption == "G" else 0

    def staleness(self, steps_per_rollout_batch: int) -> int:
        """The most steps between a token's sampling and its rollout batch's first step."""
        return (self.ahead + self.patience) * steps_per_rollout_batch + self.push_delay


class Taken(NamedTuple):
    """Where a group's prompt came from."""

    prompt_id: PromptId
    skipped: int
    """Over-long rows that were passed over for it."""
    is_restored: bool
    """Whether the group came from the bank."""
    restored_calls: int = 0
    """If not, its model calls that did."""
    row: int = 0
    longest: int = 0
    """The most tokens that one of its episodes sampled."""


@dataclass(eq=False)
class _Flight:
    prompt_id: PromptId
    due: int
    """The last rollout batch that may take it."""
    iteration: int
    """The first step of the batch it was drawn for. With the job's index, this names it in seeds and in the bank."""
    play: Play
    is_restored: bool = False

    def taken(self) -> Taken:
        job, group = self.play.job, self.play.group
        longest = max((rollout.loss_tokens for rollout in group.rollouts), default=0) if group else 0
        calls = job.calls.restored if job.calls else 0
        return Taken(self.prompt_id, job.prompt.skipped, self.is_restored, calls, job.prompt.row, longest)


@dataclass
class RolloutBuffer:
    """Rollout batches start in the order of the data, up to `lag.ahead` of them early. No group is ever dropped."""

    scheduler: Scheduler
    mix: Mix
    lag: Lag
    schedule: Schedule
    sampling: Sampling
    seed: int
    places: range
    """This rank's, among the prompts of a rollout batch."""
    bank: Bank | None
    retirement: Retirement | None = None
    """If set, it chooses each turn's prompt."""
    lengths: ExpectedLengths | None = None
    """If set, a rollout batch's longest groups start first."""

    def __post_init__(self) -> None:
        lag, self._count = self.lag, self.mix.prompts_per_rollout_batch
        self._flights: list[_Flight] = []
        self._due: list[_Flight] = []
        self._chosen: list[_Flight] = []
        self._unstarted: int | None = None
        """The first rollout batch of which no group has started."""
        self._stand_ins: dict[PromptId, PromptId] = {}
        self._gates = None
        if lag.submission != "B":
            size = self.schedule.group_size if lag.submission == "R" else 1
            gate = asyncio.Semaphore(max(1, int((lag.batches + 1) * len(self.places) * size + 1e-9)))
            self._gates = Gates(episode=gate) if lag.submission == "R" else Gates(group=gate)

    def begin(self, number: int, round: int, iteration: int, backlog: Backlog) -> None:
        """Start what may start, and settle what this round of rollout batch `number` waits for."""
        lag, schedule = self.lag, self.schedule
        if round:  # replacements for filtered groups are never sampled ahead, as nobody knows that they are needed
            if self.retirement:
                self.retirement.draw_replacements(number, round)
            prompt_ids = [self.mix.prompt_id(number, place) for place in self.places]
            self._due = self._start(prompt_ids, number, iteration, round)
            return
        if self._unstarted is None:  # a prompt that is owed takes the turn of one that was used early
            self._unstarted = number
            self._stand_ins = dict(zip(backlog.taken, backlog.owed, strict=False))
        later = (schedule.iterations - iteration - 1) // schedule.steps_per_rollout_batch
        for starting in range(self._unstarted, number + min(lag.ahead, later) + 1):
            its_iteration = iteration + (starting - number) * schedule.steps_per_rollout_batch
            if self.retirement:
                self.retirement.draw(starting)
            in_turn = (self.mix.prompt_id(starting, place) for place in self.places)
            self._start([self._stand_ins.get(each, each) for each in in_turn], starting + lag.patience, its_iteration)
            self._unstarted = starting + 1
        self._due = [flight for flight in self._flights if flight.due <= number or not later]

    def count(self) -> tuple[int, int]:
        """(The groups whose episodes have ended, the groups that this round wants)."""
        return sum(flight.play.is_played for flight in self._choice()), len(self.places)

    def take(self, round: int) -> list[Group]:
        """The groups that `begin` asked for, with their rewards, numbered as this rank's places."""
        chosen = set(self._choice())
        self._chosen = [flight for flight in self._flights if flight in chosen]
        self._flights = [flight for flight in self._flights if flight not in chosen]
        groups = self.scheduler.scores([flight.play for flight in self._chosen])
        indices = (round * self._count + place for place in self.places)
        return [Group(index, group.rollouts) for index, group in zip(indices, groups, strict=False)]

    def taken(self) -> list[Taken]:
        """One for each group of the last `take`."""
        return [flight.taken() for flight in self._chosen]

    def accept_failures(self) -> None:
        """Bank the groups with failed rewards only now that they will be trained on. An outage should not outlive
        a restart, but the later rollout batches in the bank follow from these very rewards."""
        for flight in self._chosen:
            if self.bank and not flight.is_restored and (group := flight.play.group) and _has_failed(group):
                self.bank.add(flight.iteration, group)

    def _choice(self) -> list[_Flight]:
        """Those that are due, and then the oldest finished ones."""
        due = set(self._due)
        finished = (flight for flight in self._flights if flight.play.is_played and flight not in due)
        return [*self._due, *itertools.islice(finished, len(self.places) - len(due))]

    def _start(self, prompt_ids: list[PromptId], due: int, iteration: int, round: int = 0) -> list[_Flight]:
        """One for each of this rank's places. The flights keep that order, whichever starts first."""
        flights = [
            self._plan(prompt_id, due, iteration, round * self._count + place, round)
            for prompt_id, place in zip(prompt_ids, self.places, strict=True)
        ]
        unplayed = [flight for flight in flights if not flight.is_restored]
        if (lengths := self.lengths) is not None:
            unplayed.sort(key=lambda flight: -lengths.of(flight.play.job.prompt))
        deposit = functools.partial(self._deposit, iteration)
        for flight in unplayed:
            flight.play = self.scheduler.start(flight.play.job, deposit, self._gates)
        self._flights += flights
        return flights

    def _plan(self, prompt_id: PromptId, due: int, iteration: int, index: int, round: int) -> _Flight:
        """With what the bank has of it: the whole group, some of its calls, or nothing."""
        prompt = (self.retirement or self.mix).prompt(prompt_id, round)
        seed, agent = (self.seed, SeedStream.TRAINING, iteration, index), self.mix.agents[prompt.env_id]
        job = Job(index, agent, prompt, self.schedule.group_size, self.sampling, seed, Route(priority=iteration))
        if self.bank is None:
            return _Flight(prompt_id, due, iteration, Play(job))
        row, fits = (prompt.env_id, prompt.row), functools.partial(self._fits, iteration)
        if (group := self.bank.take(iteration, index)) is not None:
            versions = [version for rollout in group.rollouts for _, version in rollout.policy_versions]
            if (group.rollouts[0].env_id, group.rollouts[0].row) == row and fits(versions):
                return _Flight(prompt_id, due, iteration, Play(job, True, group), is_restored=True)
        if agent.replays_calls:
            job = dataclasses.replace(job, calls=self.bank.calls.open((iteration, index), row, fits))
        return _Flight(prompt_id, due, iteration, Play(job))

    def _fits(self, iteration: int, versions: list[int]) -> bool:
        """Whether this run could have sampled with these versions of the policy, for that step's rollout batch."""
        oldest = iteration - self.lag.ahead * self.schedule.steps_per_rollout_batch - self.lag.push_delay
        return all(oldest <= version <= iteration for version in versions)

    def _deposit(self, iteration: int, play: Play) -> None:
        # A stop signal may have ended a program that a reward was running, too.
        if self.bank is not None and play.group and not (HEARTBEAT.stopping or _has_failed(play.group)):
            self.bank.add(iteration, play.group)


def _has_failed(group: Group) -> bool:
    return any(rollout.failure for rollout in group.rollouts)
