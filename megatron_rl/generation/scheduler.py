"""Prompts to scored groups: plays their episodes, keeps the generator fed, and hands each group to the scorer."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from megatron_rl.envs.agent import Agent
from megatron_rl.envs.episode import Episode
from megatron_rl.generation.protocol import Generator, Request, Sampling
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.rollout import Completion, Group, Prompt

_LOOP_ROUNDS = 16  # between two engine steps; an HTTP call in an episode takes several


@dataclass(frozen=True)
class Job:
    """One group to sample."""

    index: int
    agent: Agent
    prompt: Prompt
    size: int
    sampling: Sampling
    seed: tuple[int, ...]
    """Names this group within the run, so that its samples do not depend on which rank takes it."""


@dataclass(frozen=True)
class Limits:
    max_length: int
    """Prompt and response together."""
    max_new_tokens: int | None = None
    """Sampled, over all of an episode's turns."""

    def room(self, prompt: Prompt) -> int:
        return min(self.max_length - len(prompt.tokens), self.max_new_tokens or self.max_length)


class Replica(Protocol):
    """The ranks that share one copy of the model. The first plays the episodes; all of them step the engine."""

    leads: bool

    def broadcast[T](self, value: T) -> T:
        """The first rank's value."""


class Scheduler:
    """Episodes run on this thread, between engine steps. So unless they wait for the outside world,
    requests reach the engine at the same steps in every run."""

    def __init__(
        self,
        generator: Generator,
        limits: Limits,
        replica: Replica,
        scorer: Scorer,
        around_episodes: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self._generator, self._limits, self._replica, self._scorer = generator, limits, replica, scorer
        self._around_episodes = around_episodes
        self._loop = asyncio.new_event_loop()  # one for the whole run, so that an agent can keep its connections
        self._ids = itertools.count()
        self._requests: list[Request] = []
        self._answers: dict[int, asyncio.Future[Completion]] = {}
        self._news = asyncio.Event()
        self._unused_tokens = 0

    def run(self, jobs: Sequence[Job], policy_version: int, progress: Callable[[int, int], None]) -> list[Group]:
        """Only a replica's first rank has jobs. `progress` gets (tokens settled, tokens allowed)."""
        allowed = sum(job.size * self._limits.room(job.prompt) for job in jobs)
        self._unused_tokens = -self._generator.tokens_sampled
        plays = [self._loop.create_task(self._play_group(job)) for job in jobs]
        open_ended = [play for job, play in zip(jobs, plays, strict=True) if not job.agent.is_one_turn]
        for play in open_ended:
            play.add_done_callback(lambda _: self._news.set())
        running, more_may_come = 0, True
        with self._generator.serving(policy_version):
            while more_may_come or running:
                if more_may_come:  # with one-turn episodes alone, the ranks talk once
                    requests = self._new_requests(open_ended, wait=not running)
                    requests, more_may_come = self._replica.broadcast((requests, not all(p.done() for p in open_ended)))
                    for request in requests:
                        self._generator.submit(request)
                    running += len(requests)
                if running:
                    completions = self._generator.step()
                    running -= len(completions)
                    self._deliver(completions)
                    progress(min(allowed, self._generator.tokens_sampled + self._unused_tokens), allowed)
        tickets = [self._loop.run_until_complete(play) for play in plays]
        return [Group(job.index, list(ticket.result())) for job, ticket in zip(jobs, tickets, strict=True)]

    def _new_requests(self, open_ended: list[asyncio.Task[Any]], wait: bool) -> list[Request]:
        self._let_episodes_run()
        while wait and not self._requests and not all(play.done() for play in open_ended):
            self._news.clear()
            with self._around_episodes():
                self._loop.run_until_complete(self._news.wait())
        requests, self._requests = self._requests, []
        return requests

    def _deliver(self, completions: list[Completion]) -> None:
        if completions and self._replica.leads:
            for completion in completions:
                if not (answer := self._answers.pop(completion.id)).cancelled():
                    answer.set_result(completion)
            self._let_episodes_run()

    def _let_episodes_run(self) -> None:
        async def rounds() -> None:
            for _ in range(_LOOP_ROUNDS):
                await asyncio.sleep(0)

        with self._around_episodes():
            self._loop.run_until_complete(rounds())

    async def _play_group(self, job: Job) -> Future[Any]:
        agent, room = job.agent, self._limits.room(job.prompt)
        seeds = np.random.SeedSequence(job.seed).generate_state(job.size, np.uint64) >> np.uint64(1)
        budget = agent.budget(room)
        samplers = [functools.partial(self._sample, job.sampling, int(seed)) for seed in seeds]
        episodes = [Episode(job.prompt, agent.prompting, sampler, budget, agent.stop or ()) for sampler in samplers]

        async def play(episode: Episode) -> Any:
            outcome = await episode.play(agent.episode)
            self._unused_tokens += room - episode.rollout.loss_tokens
            return outcome

        outcomes = await asyncio.gather(*map(play, episodes))
        return self._scorer.submit(agent.rubric, job.prompt, [episode.rollout for episode in episodes], outcomes)

    def _sample(
        self, sampling: Sampling, seed: int, tokens: list[int], max_new_tokens: int, stop: tuple[str, ...]
    ) -> asyncio.Future[Completion]:
        """Every turn has its episode's seed. Draws also depend on the position, so none repeats."""
        request = Request(next(self._ids), tokens, max_new_tokens, sampling, seed, stop)
        self._requests.append(request)
        self._answers[request.id] = answer = self._loop.create_future()
        self._news.set()
        return answer
