"""Evaluating the policy on held-out prompts."""

from dataclasses import dataclass

from megatron_rl.algorithms import Algorithm
from megatron_rl.algorithms.auxiliary import ModelRunner, pair_accuracy
from megatron_rl.metrics.evaluation import HeldOut
from megatron_rl.metrics.rollouts import by_key
from megatron_rl.rollout import Group
from megatron_rl.rollouts.live import LiveSource
from megatron_rl.rollouts.recorder import RolloutRecorder


@dataclass(frozen=True)
class Evaluator:
    source: LiveSource
    recorder: RolloutRecorder
    algorithm: Algorithm
    runner: ModelRunner | None
    """Given if there is a reward model to evaluate too."""

    def evaluate(self, iteration: int) -> list[HeldOut]:
        """Every rank calls this, and gets every environment's results."""
        groups = self.source.sample_held_out(iteration)
        summaries = self.recorder.record("eval", iteration, groups)
        self.recorder.warn_of_failures(summaries)
        ranking = self._ranking(groups, self.runner) if self.runner else {}
        results = HeldOut.by_environment(summaries)
        for result in results:
            result.scores.update(ranking.get(result.env_id, {}))
        return results

    def _ranking(self, groups: list[Group], runner: ModelRunner) -> dict[str, dict[str, float]]:
        """How often the reward model puts a prompt's right answers above its wrong ones, by environment."""
        judged = [Group(g.index, [r for r in g.rollouts if r.correct is not None and r.loss_tokens]) for g in groups]
        mixed = [group for group in judged if len({rollout.correct for rollout in group.rollouts}) == 2]
        mine = [
            (group.rollouts[0].env_id, pair_accuracy(scores, [bool(rollout.correct) for rollout in group.rollouts]))
            for group, scores in zip(mixed, self.algorithm.rate(mixed, runner), strict=True)
        ]
        by_env = by_key((env_id, share or 0.0) for env_id, share in runner.gather(mine))
        return {env_id: HeldOut.ranking(shares) for env_id, shares in by_env.items()}
