"""Prompts to scored groups: keeps the generator fed, and scores each group as it finishes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from megatron_rl.generation.protocol import Completion, Generator, Request, Sampling
from megatron_rl.rollout import Group, Prompt, Rollout


@dataclass(frozen=True)
class Job:
    """One group to sample."""

    index: int
    prompt: Prompt
    size: int
    sampling: Sampling
    seed: tuple[int, ...]
    """Names this group within the run, so that its samples do not depend on which rank takes it."""
    max_new_tokens: int | None = None
    """In place of the run's own limit."""


@dataclass(frozen=True)
class Limits:
    max_length: int
    """Prompt and response together."""
    max_new_tokens: int | None = None

    def room(self, job: Job) -> int:
        limit = job.max_new_tokens or self.max_new_tokens or self.max_length
        return min(self.max_length - len(job.prompt.tokens), limit)


class Scheduler:
    def __init__(self, generator: Generator, limits: Limits) -> None:
        self._generator = generator
        self._limits = limits
        self._ids = itertools.count()

    def run(
        self,
        jobs: Sequence[Job],
        policy_version: int,
        score: Callable[[Prompt, list[Rollout]], None],
        progress: Callable[[int, int], None],
    ) -> list[Group]:
        """`progress` gets (tokens settled, tokens allowed); a response that stops settles all it was allowed."""
        groups: list[Group] = []
        with self._generator.serving():
            waiting: dict[int, tuple[Job, list[Completion]]] = {}
            for job in jobs:
                waiting |= dict.fromkeys(self._submit(job), (job, []))
            allowed = sum(job.size * self._limits.room(job) for job in jobs)
            unused = -self._generator.tokens_sampled
            while waiting:
                for completion in self._generator.step():
                    job, finished = waiting.pop(completion.id)
                    finished.append(completion)
                    unused += self._limits.room(job) - len(completion.tokens)
                    if len(finished) == job.size:
                        finished.sort(key=lambda completion: completion.id)
                        rollouts = [_rollout(job.prompt, each, policy_version) for each in finished]
                        score(job.prompt, rollouts)
                        groups.append(Group(job.index, rollouts))
                progress(min(allowed, self._generator.tokens_sampled + unused), allowed)
        return sorted(groups, key=lambda group: group.index)

    def _submit(self, job: Job) -> list[int]:
        seeds = np.random.SeedSequence(job.seed).generate_state(job.size, np.uint64) >> np.uint64(1)
        room = self._limits.room(job)
        requests = [Request(next(self._ids), job.prompt.tokens, room, job.sampling, int(seed)) for seed in seeds]
        for request in requests:
            self._generator.submit(request)
        return [request.id for request in requests]


def _rollout(prompt: Prompt, completion: Completion, policy_version: int) -> Rollout:
    return Rollout(
        prompt_tokens=prompt.tokens,
        response_tokens=completion.tokens,
        loss_mask=[1] * len(completion.tokens),
        logprobs=completion.logprobs,
        finish_reason=completion.finish_reason,
        env_id=prompt.env_id,
        row=prompt.row,
        columns=prompt.columns,
        policy_versions=[(0, policy_version)],
        prompt=prompt.content,
        routes=completion.routes,
    )
