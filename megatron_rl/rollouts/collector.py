"""One collection, from sampling to the rollouts that are trained on; and one evaluation. Both are recorded."""

import time
from statistics import fmean

import numpy as np

from megatron_rl.algorithms.auxiliary import pair_accuracy
from megatron_rl.algorithms.filters import Candidate, FilterResult
from megatron_rl.metrics.diagnostics import GroupSummary, by_key, collection_metrics
from megatron_rl.metrics.evaluation import HeldOut
from megatron_rl.metrics.profile import Profile
from megatron_rl.metrics.record import Record
from megatron_rl.rewards.scorer import failure_report
from megatron_rl.rollout import Group
from megatron_rl.rollouts.sources import LiveRollouts, Replay
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.training.model_runner import MegatronModelRunner
from megatron_rl.training.settings import Draw, Settings


class TooManyFailures(Exception):
    """Raised on every rank at once, so together they can still save the steps that are done."""


class NothingToTrainOn(Exception):
    """Raised on every rank at once, when the filters have emptied too many collections in a row."""


class Interrupted(Exception):
    """Raised on every rank at once, when a signal has cut sampling short."""


class Collector:
    def __init__(
        self,
        settings: Settings,
        ranks: Ranks,
        console: Console,
        record: Record,
        bench: MegatronModelRunner,
        live: LiveRollouts | None,
        replay: Replay | None,
        profile: Profile,
    ) -> None:
        self._settings, self._ranks, self._console, self._record = settings, ranks, console, record
        self._bench, self._live, self._replay, self._profile = bench, live, replay, profile
        self._warned = set[tuple[str, str | None]]()

    def collect(self, collection: int, iteration: int) -> tuple[list[Group], dict[str, float], float]:
        """(This rank's groups, cut to the rollouts to train on; metrics; the seconds spent sampling)."""
        algorithm, wanted, started = self._settings.algorithm, self._settings.schedule.prompts, time.perf_counter()
        with self._profile.phase("generate"):
            groups, candidates, metrics = self._sample(collection, iteration)
        seconds = max(self._ranks.gather(time.perf_counter() - started))
        chosen = algorithm.filter.choose(candidates, wanted)
        if algorithm.filter.constant != "none" and len(chosen) < wanted:
            outcome = "the step trains on those" if chosen else "the step is skipped"
            self._console.warn(
                f"only {len(chosen)} of {len(candidates)} groups vary in {algorithm.filter.constant}; {outcome}"
            )

        kept = []
        for group in groups:
            for rollout, advantage in zip(group.rollouts, algorithm.advantages(group), strict=True):
                rollout.advantage, rollout.kept = float(advantage), False
            rng = np.random.default_rng([self._settings.seed, Draw.KEEPING, iteration, group.index])
            if group.index in chosen and (rollouts := algorithm.keep(group, rng)):
                kept.append(Group(group.index, rollouts))
                for rollout in rollouts:
                    rollout.kept = True
        self._bench.iteration = iteration
        if not self._settings.only_collects:
            with self._profile.phase("prepare"):
                metrics |= algorithm.prepare(kept, self._bench)

        with self._profile.phase("record"):
            summaries = self._write("rollouts", iteration + 1, groups)
            self._record.keep_last("rollouts", self._settings.keep_rollouts)
        if self._replay is None:
            self._warn_of_failures(summaries)
            metrics["throughput/generated_tokens_per_s"] = sum(sum(s.lengths) for s in summaries) / seconds
        return kept, collection_metrics(summaries, iteration) | metrics, seconds

    def evaluate(self, iteration: int) -> None:
        assert self._live is not None
        groups = self._live.evaluate(iteration)
        self._stop_if_asked()
        self._stop_if_most_failed(groups, "eval", iteration)
        summaries = self._write("eval", iteration, groups)
        self._record.keep_last("eval", self._settings.keep_rollouts)
        self._warn_of_failures(summaries)
        ranks_answers = self._settings.algorithm.reward_model and not self._settings.only_collects
        ranking, metrics = self._ranking(groups) if ranks_answers else {}, dict[str, float]()
        for result in HeldOut.by_environment(summaries):
            result.scores.update(ranking.get(result.env_id, {}))
            metrics |= result.metrics
            self._console.say(f"held-out at step {iteration}:  {result}")
        self._record.metrics(iteration, metrics)  # at once, or a resumed run would take half of it for all

    def _sample(self, collection: int, iteration: int) -> tuple[list[Group], list[Candidate], dict[str, float]]:
        """Round after round, until enough groups are usable or the rounds are spent."""
        algorithm, groups, candidates = self._settings.algorithm, list[Group](), list[Candidate]()
        for number in range(algorithm.filter.max_rounds if self._replay is None else 1):
            groups += (new := self._round(collection, iteration, number))
            results = [algorithm.filter.apply(group, algorithm.max_new_tokens) for group in new]
            mine = [Candidate(g.index, g.rollouts[0].env_id, each) for g, each in zip(new, results, strict=True)]
            candidates += self._bench.gather(mine)
            if sum(each.result == FilterResult.PASSES for each in candidates) >= self._settings.schedule.prompts:
                break
        metrics: dict[str, float] = {}
        if algorithm.filter.is_active:
            metrics["rl/passing_group_share"] = fmean(each.result == FilterResult.PASSES for each in candidates)
            metrics["rl/sampled_groups"] = len(candidates)
        if self._replay is None and self._live is not None:
            metrics |= self._live.take_metrics()
        return groups, candidates, metrics

    def _round(self, collection: int, iteration: int, number: int) -> list[Group]:
        if self._replay is not None:
            return self._replay.collect(collection, self._ranks)
        assert self._live is not None
        groups = self._live.collect(collection, iteration, number)
        self._stop_if_asked()
        self._stop_if_most_failed(groups, "rollouts", iteration + 1)
        self._live.accept_failures()
        return groups

    def _ranking(self, groups: list[Group]) -> dict[str, dict[str, float]]:
        """How often the reward model puts a prompt's right answers above its wrong ones, by environment."""
        judged = [Group(g.index, [r for r in g.rollouts if r.correct is not None and r.loss_tokens]) for g in groups]
        mixed = [group for group in judged if len({rollout.correct for rollout in group.rollouts}) == 2]
        mine = [
            (group.rollouts[0].env_id, pair_accuracy(scores, [bool(rollout.correct) for rollout in group.rollouts]))
            for group, scores in zip(mixed, self._settings.algorithm.rate(mixed, self._bench), strict=True)
        ]
        by_env = by_key((env_id, share or 0.0) for env_id, share in self._bench.gather(mine))
        return {env_id: HeldOut.ranking(shares) for env_id, shares in by_env.items()}

    def _write(self, folder: str, iteration: int, groups: list[Group]) -> list[GroupSummary]:
        """Write every rank's groups to one file, and return all of their summaries in order."""
        self._record.rollouts(folder, iteration, groups)
        return sorted(self._bench.gather([GroupSummary.of(group) for group in groups]), key=lambda each: each.index)

    def _stop_if_asked(self) -> None:
        if any(self._ranks.gather(HEARTBEAT.stopping)):
            raise Interrupted

    def _stop_if_most_failed(self, groups: list[Group], folder: str, iteration: int) -> None:
        share, report = failure_report(self._bench.gather([r.failure for group in groups for r in group.rollouts]))
        if share > self._settings.max_failed_share:
            self._write(folder, iteration, groups)
            raise TooManyFailures(f"{report}; fix that (see {self._settings.output_dir / folder})")

    def _warn_of_failures(self, summaries: list[GroupSummary]) -> None:
        share, report = failure_report(failure for summary in summaries for failure in summary.failures)
        if share:
            self._console.warn(report)
        elif not any(summary.rewards for summary in summaries):
            self._console.warn("no reward applied to any response: every score was None")
            return
        self._warn_of_missing_scores(summaries)

    def _warn_of_missing_scores(self, summaries: list[GroupSummary]) -> None:
        """Once for each reward. One that means None or NaN as "wrong" would otherwise look perfect."""
        for env_id, groups in by_key((group.env_id, group) for group in summaries).items():
            sound = [(group, group.failures.count(None)) for group in groups]
            partial = {name for group, count in sound for name, scores in group.parts.items() if len(scores) < count}
            unscored = sum(count - len(group.rewards) for group, count in sound)
            total = sum(len(group.lengths) for group in groups)
            left = f"{unscored} of {total} responses have no reward, and are left out of the mean and the advantages"
            for name in sorted(partial):
                effect = left if unscored else "it adds 0 to their rewards"
                self._warn_once(
                    (env_id, name),
                    f"reward {name} of {env_id} gave None or NaN to some responses of a group, and scored others: "
                    f"{effect}; if they are wrong, return a number",
                )
            if unscored and not any(env_id == known for known, _ in self._warned):
                self._warn_once((env_id, None), f"every reward of {env_id} gave None or NaN for some prompts: {left}")

    def _warn_once(self, key: tuple[str, str | None], line: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            self._console.warn(line)
