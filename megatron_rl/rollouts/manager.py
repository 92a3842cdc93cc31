"""The owner of "the next rollout batch": it samples from a source, filters groups, and computes advantages."""

import time
from dataclasses import dataclass, field
from statistics import fmean
from typing import Protocol

import numpy as np

from megatron_rl.algorithms import Algorithm
from megatron_rl.algorithms.filters import Candidate, FilterResult
from megatron_rl.metrics.profile import Profile
from megatron_rl.metrics.rollouts import rollout_metrics
from megatron_rl.rollout import Group
from megatron_rl.rollouts.data_cursor import DataCursor, SeedStream
from megatron_rl.rollouts.recorder import RolloutRecorder
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.state import Backlog


class RolloutSource(Protocol):
    """Where scored groups come from. Every rank calls every method."""

    @property
    def is_live(self) -> bool:
        """Whether it generates and scores its rollouts now. Only then is it asked to replace filtered groups."""

    def sample(self, number: int, round: int, iteration: int, backlog: Backlog) -> tuple[list[Group], Backlog]:
        """This rank's scored groups of rollout batch `number`, and the backlog of prompts once those are taken.

        Rounds after the first replace filtered groups. Their groups are numbered on from the last round's.
        """

    def take_metrics(self) -> dict[str, float]:
        """The source's own metrics since the last call."""


@dataclass
class RolloutBatch:
    """This rank's part of the rollouts that one or more steps train on."""

    groups: list[Group]
    """Those that the filter chose, cut to the rollouts that the algorithm keeps."""
    began_at: int
    """The steps that were done when it was sampled."""
    is_restored: bool = False
    """True if it comes from a checkpoint, and so is prepared and recorded already. It then lacks what follows."""
    sampled: list[Group] = field(default_factory=list)
    """All groups, whole, for the rollout file."""
    metrics: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    """Spent sampling, by the slowest rank."""
    backlog: Backlog = field(default_factory=Backlog)
    """The prompts that are owed, or were taken early, once these are trained on."""


@dataclass
class RolloutManager:
    """Every rank calls every method, and all of them choose the same groups."""

    cursor: DataCursor
    source: RolloutSource
    algorithm: Algorithm
    seed: int
    recorder: RolloutRecorder
    profile: Profile
    ranks: Ranks
    console: Console

    def next_batch(self, iteration: int) -> RolloutBatch:
        """The rollout batch that this step trains on: the checkpoint's unfinished one, or else a new one."""
        position = self.cursor.at(iteration)
        if position.began_at is not None:
            return RolloutBatch(self.cursor.unfinished_groups(self.ranks), position.began_at, is_restored=True)
        started = time.perf_counter()
        with self.profile.phase("generate"):
            sampled, candidates, backlog = self._sample(position.collection, iteration, position.backlog)
            metrics = self._filter_metrics(candidates) | self.source.take_metrics()
        seconds = max(self.ranks.gather(time.perf_counter() - started))
        kept = self._keep(sampled, self._choose(candidates), iteration)
        return RolloutBatch(kept, iteration, sampled=sampled, metrics=metrics, seconds=seconds, backlog=backlog)

    def record(self, batch: RolloutBatch) -> dict[str, float]:
        """Write a new batch's file, move the cursor to it, and return its metrics.

        This is apart from `next_batch` because an algorithm's models may change the rollouts in between.
        """
        with self.profile.phase("record"):
            summaries = self.recorder.record("rollouts", batch.began_at + 1, batch.sampled)
        needs_rewards = self.algorithm.learns_from == "rewards" or self.algorithm.filter.is_active
        metrics = rollout_metrics(summaries, batch.began_at, needs_rewards) | batch.metrics
        if not self.algorithm.needs_groups:  # or the report would raise an alarm
            metrics = {name: value for name, value in metrics.items() if not name.endswith("/constant_group_share")}
        if self.source.is_live:
            self.recorder.warn_of_failures(summaries)
            tokens = sum(sum(summary.lengths) for summary in summaries)
            metrics.setdefault("throughput/generated_tokens_per_s", tokens / batch.seconds)  # generator ranks count
        self.cursor.begin_batch(batch.began_at, metrics, batch.backlog)
        return metrics

    def _sample(self, number: int, iteration: int, backlog: Backlog) -> tuple[list[Group], list[Candidate], Backlog]:
        """Round after round, until enough groups pass or the rounds are spent. The candidates are all ranks'."""
        group_filter, limit = self.algorithm.filter, self.algorithm.max_new_tokens
        groups, candidates = list[Group](), list[Candidate]()
        for round in range(group_filter.max_rounds if self.source.is_live else 1):
            new, backlog = self.source.sample(number, round, iteration, backlog)
            groups += new
            mine = [Candidate(group.index, group.rollouts[0].env_id, group_filter.apply(group, limit)) for group in new]
            candidates += self.ranks.concatenate(mine)
            if sum(each.result == FilterResult.PASSES for each in candidates) >= self.cursor.schedule.prompts:
                break
        return groups, candidates, backlog

    def _filter_metrics(self, candidates: list[Candidate]) -> dict[str, float]:
        if not self.algorithm.filter.is_active:
            return {}
        passing = fmean(each.result == FilterResult.PASSES for each in candidates)
        return {"rl/passing_group_share": passing, "rl/sampled_groups": len(candidates)}

    def _choose(self, candidates: list[Candidate]) -> set[int]:
        group_filter, wanted = self.algorithm.filter, self.cursor.schedule.prompts
        chosen = group_filter.choose(candidates, wanted)
        if group_filter.constant != "none" and len(chosen) < wanted:
            outcome = "the step trains on those" if chosen else "the step trains on none"
            self.console.warn(
                f"only {len(chosen)} of {len(candidates)} groups vary in {group_filter.constant}; {outcome}"
            )
        return chosen

    def _keep(self, groups: list[Group], chosen: set[int], iteration: int) -> list[Group]:
        """Give every rollout its advantage, and cut the chosen groups to the rollouts to train on."""
        kept = []
        for group in groups:
            for rollout, advantage in zip(group.rollouts, self.algorithm.advantages(group), strict=True):
                rollout.advantage, rollout.kept = float(advantage), False
            rng = np.random.default_rng([self.seed, SeedStream.KEEPING, iteration, group.index])
            if group.index in chosen and (rollouts := self.algorithm.keep(group, rng)):
                kept.append(Group(group.index, rollouts))
                for rollout in rollouts:
                    rollout.kept = True
        return kept
