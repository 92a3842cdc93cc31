"""Prompts to scored groups: plays their episodes, keeps the generator fed, and passes each group to the scorer."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from megatron_rl.envs.agent import Agent
from megatron_rl.envs.episode import Episode
from megatron_rl.generation.loops import EpisodeLoop
from megatron_rl.generation.protocol import Generator, Request, Route, Sampling
from megatron_rl.generation.server.endpoint import Endpoint
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.rewards.verdict import Failure, Score
from megatron_rl.rollout import Completion, Group, Image, Prompt, Rollout
from megatron_rl.storage.call_bank import EpisodeCalls, GroupCalls

_STEPS_BETWEEN_TALKS = 16  # so that a replica's ranks agree to stop, at little cost when nothing else needs saying
_POLL_SECONDS = 0.5
_EVALUATED_GROUPS_WITH_IMAGES = 256  # at a time, since each holds its images' features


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
    route: Route = field(default_factory=Route, compare=False)
    calls: GroupCalls | None = field(default=None, compare=False)
    """Where its model calls are recorded, and those of an earlier attempt are found."""


@dataclass(frozen=True)
class Limits:
    max_length: int
    """Prompt and response together."""
    max_new_tokens: int | None = None
    """Sampled, over all of an episode's turns."""

    def room(self, job: Job) -> int:
        """What an episode may sample. One that forks is not held to one sequence's length."""
        most = self.max_new_tokens or self.max_length
        return min(self.max_length - len(job.prompt.tokens), most) if job.agent.is_one_turn else most


@dataclass(frozen=True)
class Gates:
    """What a group, and each of its episodes, must hold while it is played."""

    group: AbstractAsyncContextManager[object] = field(default_factory=contextlib.nullcontext)
    episode: AbstractAsyncContextManager[object] = field(default_factory=contextlib.nullcontext)


@dataclass(eq=False)
class Play:
    """A job on its way. It may outlast any number of weight updates."""

    job: Job
    is_played: bool = False
    """Its episodes have ended."""
    group: Group | None = None
    """There once it is scored too."""


class _Seed:
    """An episode's. A draw follows from the seed and the position, so a call that goes back to a position that the last
    one used needs a new seed."""

    def __init__(self, seed: int) -> None:
        self._seed = int(seed)
        self._last: tuple[int, asyncio.Future[Completion]] | None = None

    def for_call(self, prompt_length: int, answer: asyncio.Future[Completion]) -> int:
        if self._last is not None:
            start, last = self._last
            if not last.done() or last.cancelled() or prompt_length < start + len(last.result().tokens):
                self._seed = int(np.random.SeedSequence(self._seed).generate_state(1, np.uint64)[0]) >> 1
        self._last = prompt_length, answer
        return self._seed


class Replica(Protocol):
    """The ranks that share one copy of the model. The first plays the episodes; all of them step the engine."""

    leads: bool

    def broadcast[T](self, value: T) -> T:
        """The first rank's value."""


class Scheduler:
    """Episodes run on this thread, between engine steps. So unless they wait for the outside world,
    requests reach the engine at the same steps in every run. Only a replica's first rank has jobs."""

    def __init__(
        self,
        generator: Generator,
        limits: Limits,
        replica: Replica,
        scorer: Scorer,
        around_episodes: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
        beat: Callable[[], None] = lambda: None,
        must_stop: Callable[[], bool] = lambda: False,
        endpoint: Endpoint | None = None,
    ) -> None:
        """`beat` is called whenever tokens were sampled, and during any wait that has a time limit of its own."""
        self._generator, self._limits, self._replica, self._scorer = generator, limits, replica, scorer
        self._around_episodes, self._beat, self._must_stop = around_episodes, beat, must_stop
        self._loop = EpisodeLoop()  # one for the whole run, so that an agent can keep its connections
        self._endpoint = endpoint or Endpoint()
        self._ids = itertools.count()
        self._requests: list[Request] = []
        self._answers: dict[int, tuple[asyncio.Future[Completion], Callable[[Completion], None] | None]] = {}
        self._tasks: dict[asyncio.Task[None], bool] = {}  # true for one that may make requests at any time
        self._scored: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._news = asyncio.Event()
        self._running = self._played = self._allowed_tokens = self._unused_tokens = 0

    def run(self, jobs: Sequence[Job], policy_version: int, progress: Callable[[int, int], None]) -> list[Group]:
        """Sample these groups with exactly these weights. Jobs that were started earlier go on beside them."""
        gates = Gates(group=asyncio.Semaphore(_EVALUATED_GROUPS_WITH_IMAGES))
        plays = [self.start(job, _drop_features, gates) if job.prompt.images else self.start(job) for job in jobs]
        self.serve(policy_version, lambda: (sum(p.is_played for p in plays), len(plays)), progress, exactly=True)
        return self.scores(plays)

    def start(self, job: Job, scored: Callable[[Play], None] = lambda play: None, gates: Gates | None = None) -> Play:
        """The job is played during `serve`, in the order of starting."""
        play = Play(job)
        self._allowed_tokens += job.size * self._limits.room(job)
        self._begin(play, scored, gates)
        return play

    def serve(
        self,
        policy_version: int,
        count: Callable[[], tuple[int, int]],
        progress: Callable[[int, int], None],
        others_are_done: Callable[[], bool] = lambda: True,
        exactly: bool = False,
    ) -> None:
        """Generate until `count` gives (played, wanted) with enough played, or the run must stop. Every rank calls it.

        While it has other work, a replica with enough goes on until `others_are_done`, which it asks only then.
        `count` is asked again only once another group is played.
        """
        first_token, talks, turns = self._generator.tokens_sampled, True, itertools.count()
        has_earlier_work, count_at = self._running > 0, functools.cache(lambda played: count())
        with self._generator.serving(policy_version, exactly), self._loop.ticking():
            while True:
                played, wanted = count_at(self._played)
                if talks or not self._running or next(turns) % _STEPS_BETWEEN_TALKS == 0:
                    requests = self._new_requests(wait=played < wanted and not self._running)
                    played, wanted = count_at(self._played)
                    # The request of a cancelled episode is waited for, so that synchronous runs repeat exactly.
                    is_idle = not (self._running or requests)
                    is_done = played >= wanted and ((others_are_done() and bool(self._tasks)) or is_idle)
                    if stops := self._must_stop():
                        others_are_done()  # so that replicas which this one keeps in step do not go on
                    runs_ahead = len(self._tasks) > wanted - played or has_earlier_work
                    news = requests, runs_ahead or any(self._tasks.values()), is_done or stops
                    requests, talks, leaves = self._replica.broadcast(news)
                    for request in requests:
                        self._generator.submit(request)
                    self._running += len(requests)
                    if leaves:
                        break
                if self._running:
                    self._step()
                    settled = self._generator.tokens_sampled - first_token + self._unused_tokens
                    by_tokens = min(settled, self._allowed_tokens), self._allowed_tokens
                    progress(*((played, wanted) if runs_ahead else by_tokens))
                self._take_scored()
        self._allowed_tokens = self._unused_tokens = 0

    def scores(self, plays: Sequence[Play]) -> list[Group]:
        """Wait for the rewards of groups that are played. Once the run must stop, some may be missing."""
        while any(play.group is None for play in plays) and not self._must_stop():
            self._beat()
            with contextlib.suppress(queue.Empty):
                self._scored.get(timeout=_POLL_SECONDS)()
            self._take_scored()
        return [play.group for play in plays if play.group is not None]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._let_episodes_run()
        self._endpoint.close()

    def _begin(self, play: Play, scored: Callable[[Play], None], gates: Gates | None) -> None:
        task = self._loop.create_task(self._play_group(play, scored, gates or Gates()))
        self._tasks[task] = gates is not None or not play.job.agent.is_one_turn

    def _step(self) -> None:
        before, completions = self._generator.tokens_sampled, self._generator.step()
        self._running -= len(completions)
        if self._generator.tokens_sampled > before:
            self._beat()
        if completions and self._replica.leads:
            self._answer(completions)
            self._let_episodes_run()

    def _answer(self, completions: list[Completion]) -> None:
        for completion in completions:
            answer, record = self._answers.pop(completion.id)
            if record is not None:
                record(completion)
            if not answer.cancelled():
                answer.set_result(completion)

    def _new_requests(self, wait: bool) -> list[Request]:
        self._news.clear()
        self._let_episodes_run()
        if wait and not self._requests and self._tasks:
            self._beat()
            with self._around_episodes(), contextlib.suppress(TimeoutError):
                self._loop.run_until_complete(asyncio.wait_for(self._news.wait(), _POLL_SECONDS))
        requests, self._requests = self._requests, []
        return requests

    def _take_scored(self) -> None:
        while not self._scored.empty():
            self._scored.get()()

    def _let_episodes_run(self) -> None:
        with self._around_episodes():
            if not self._loop.run_while_ready():
                return
        for task in [task for task in self._tasks if task.done()]:
            del self._tasks[task]
            if not task.cancelled():
                task.result()

    async def _play_group(self, play: Play, scored: Callable[[Play], None], gates: Gates) -> None:
        job = play.job
        agent, room = job.agent, self._limits.room(job)
        seeds = np.random.SeedSequence(job.seed).generate_state(job.size, np.uint64) >> np.uint64(1)
        open_session = functools.partial(self._endpoint.open, agent.prompting, job.sampling)

        async def play_episode(episode: Episode) -> Score | Failure:
            async with gates.episode:
                outcome = await episode.play(agent.episode)
            self._unused_tokens += room - episode.rollout.loss_tokens
            return outcome

        def take(future: Future[Sequence[Rollout]]) -> None:
            play.group = Group(job.index, list(future.result()))
            scored(play)

        try:
            async with gates.group:
                prompt = dataclasses.replace(job.prompt, images=tuple(map(self._prepare, job.prompt.images)))
                records = (job.calls.of(number) if job.calls else None for number in range(job.size))
                sample = functools.partial(self._sample, job, prompt.images)
                samplers = [functools.partial(sample, _Seed(seed), next(records)) for seed in seeds]
                episodes = [Agent.new_episode(agent, prompt, each, room, open_session) for each in samplers]
                outcomes = await asyncio.gather(*map(play_episode, episodes))
        finally:
            self._news.set()
        play.is_played = True
        self._played += 1
        future = self._scorer.submit(agent.rubric, job.prompt, [episode.rollout for episode in episodes], outcomes)
        future.add_done_callback(lambda done: self._scored.put(functools.partial(take, done)))

    def _prepare(self, image: Image) -> Image:
        self._beat()
        return self._generator.prepare(image)

    def _sample(
        self,
        job: Job,
        images: tuple[Image, ...],
        seed: _Seed,
        calls: EpisodeCalls | None,
        tokens: list[int],
        max_new_tokens: int,
        stop: tuple[str, ...],
    ) -> asyncio.Future[Completion]:
        answer: asyncio.Future[Completion] = self._loop.create_future()
        own_seed, record = seed.for_call(len(tokens), answer), None
        if calls is not None:
            question = calls.question(tokens, stop)
            if (recorded := calls.take(question, max_new_tokens, own_seed)) is not None:
                answer.set_result(recorded)
                return answer
            own_seed = calls.unused_seed(question, own_seed)
            record = functools.partial(calls.add, question, own_seed)
        request = Request(next(self._ids), tokens, max_new_tokens, job.sampling, own_seed, stop, images, job.route)
        self._answers[request.id] = answer, record
        self._ask(request)
        return answer

    def _ask(self, request: Request) -> None:
        self._requests.append(request)
        self._news.set()


def _drop_features(play: Play) -> None:
    for rollout in play.group.rollouts if play.group else ():
        rollout.images = play.job.prompt.images
