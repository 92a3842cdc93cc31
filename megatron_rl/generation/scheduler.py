"""Prompts to scored groups: plays their episodes, keeps the generator fed, and hands each group to the scorer."""

import asyncio
import contextlib
import functools
import itertools
import queue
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
_STEPS_BETWEEN_TALKS = 16  # so that a replica's ranks agree to stop, at little cost when nothing else needs saying
_POLL_SECONDS = 0.5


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
        beat: Callable[[], None] = lambda: None,
        must_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        """`beat` is called whenever tokens were sampled, and during any wait that has a time limit of its own."""
        self._generator, self._limits, self._replica, self._scorer = generator, limits, replica, scorer
        self._around_episodes, self._beat, self._must_stop = around_episodes, beat, must_stop
        self._scored: queue.SimpleQueue[tuple[int, Future[Any]]] = queue.SimpleQueue()
        self._loop = asyncio.new_event_loop()  # one for the whole run, so that an agent can keep its connections
        self._ids = itertools.count()
        self._requests: list[Request] = []
        self._answers: dict[int, asyncio.Future[Completion]] = {}
        self._news = asyncio.Event()
        self._unused_tokens = 0

    def run(
        self,
        jobs: Sequence[Job],
        policy_version: int,
        progress: Callable[[int, int], None],
        finished: Callable[[Group], None] = lambda group: None,
    ) -> list[Group]:
        """Only a replica's first rank has jobs. `progress` gets (tokens settled, tokens allowed), and `finished`
        each group as soon as it is scored. Once told to stop, this returns those that are, and is of no more use."""
        allowed, groups = sum(job.size * self._limits.room(job.prompt) for job in jobs), list[Group]()

        def take_scored(wait: bool) -> None:
            with contextlib.suppress(queue.Empty):
                while len(groups) < len(jobs):
                    index, ticket = self._scored.get(wait, _POLL_SECONDS)
                    groups.append(Group(index, list(ticket.result())))
                    finished(groups[-1])
                    wait = False

        self._unused_tokens = -self._generator.tokens_sampled
        plays = [self._loop.create_task(self._play_group(job)) for job in jobs]
        open_ended = [play for job, play in zip(jobs, plays, strict=True) if not job.agent.is_one_turn]
        for play in open_ended:
            play.add_done_callback(lambda _: self._news.set())
        running, more_may_come, goes_on, turns = 0, True, True, itertools.count()
        with self._generator.serving(policy_version):
            while goes_on and (more_may_come or running):
                if more_may_come or next(turns) % _STEPS_BETWEEN_TALKS == 0:
                    requests = self._new_requests(open_ended, wait=not running)
                    news = requests, not all(play.done() for play in open_ended), not self._must_stop()
                    requests, more_may_come, goes_on = self._replica.broadcast(news)
                    for request in requests:
                        self._generator.submit(request)
                    running += len(requests)
                if running:
                    before, completions = self._generator.tokens_sampled, self._generator.step()
                    running -= len(completions)
                    self._deliver(completions)
                    if self._generator.tokens_sampled > before:
                        self._beat()
                    progress(min(allowed, self._generator.tokens_sampled + self._unused_tokens), allowed)
                take_scored(wait=False)
        for play in plays:
            if not goes_on:
                play.cancel()
            with contextlib.suppress(asyncio.CancelledError) if not goes_on else contextlib.nullcontext():
                self._loop.run_until_complete(play)
        while len(groups) < len(jobs) and not self._must_stop():
            self._beat()
            take_scored(wait=True)
        return sorted(groups, key=lambda group: group.index)

    def _new_requests(self, open_ended: list[asyncio.Task[Any]], wait: bool) -> list[Request]:
        self._let_episodes_run()
        if wait and not self._requests and not all(play.done() for play in open_ended):
            self._beat()
            self._news.clear()
            with self._around_episodes(), contextlib.suppress(TimeoutError):
                self._loop.run_until_complete(asyncio.wait_for(self._news.wait(), _POLL_SECONDS))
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

    async def _play_group(self, job: Job) -> None:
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
        ticket = self._scorer.submit(agent.rubric, job.prompt, [episode.rollout for episode in episodes], outcomes)
        ticket.add_done_callback(lambda done: self._scored.put((job.index, done)))

    def _sample(
        self, sampling: Sampling, seed: int, tokens: list[int], max_new_tokens: int, stop: tuple[str, ...]
    ) -> asyncio.Future[Completion]:
        """Every turn has its episode's seed. Draws also depend on the position, so none repeats."""
        request = Request(next(self._ids), tokens, max_new_tokens, sampling, seed, stop)
        self._requests.append(request)
        self._answers[request.id] = answer = self._loop.create_future()
        self._news.set()
        return answer
