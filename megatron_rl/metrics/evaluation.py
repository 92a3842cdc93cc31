"""Held-out groups to metrics. The result is the same whichever rank sampled a group."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

from megatron_rl.algorithms import Algorithm
from megatron_rl.algorithms.auxiliary import ModelRunner, pair_accuracy
from megatron_rl.metrics.rollouts import GroupSummary, by_key
from megatron_rl.rollout import Group
from megatron_rl.runtime.console import Console

_Z = NormalDist().inv_cdf(0.975)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def interval(mean: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval over prompts. It takes each score for 0 or 1, so for fractions it errs on the wide side."""
    pull = _Z**2 / count
    centre = (mean + pull / 2) / (1 + pull)
    radius = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return max(0.0, min(mean, centre - radius)), min(1.0, max(mean, centre + radius))


def held_out_scores(correct: Sequence[int], samples: int) -> dict[str, float]:
    """From each prompt's number of correct samples: pass@k at the powers of two, and at `samples`."""
    scores = {}
    for k in sorted({2**power for power in range(samples.bit_length())} | {samples}):
        mean = scores[f"pass@{k}"] = fmean(pass_at_k(samples, count, k) for count in correct)
        scores[f"pass@{k}_low"], scores[f"pass@{k}_high"] = interval(mean, len(correct))
    return scores


def report_held_out(
    iteration: int,
    groups: list[GroupSummary],
    more_scores: dict[str, dict[str, float]],
    console: Console,
    needs_rewards: bool = True,
) -> dict[str, float]:
    """Print a line for each environment, and return the metrics. A response without a score counts as wrong."""
    metrics: dict[str, float] = {}
    for env_id, own in by_key((group.env_id, group) for group in groups).items():
        samples, rewards = len(own[0].lengths), [reward for group in own for reward in group.rewards]
        is_scored = needs_rewards or any(group.has_rewards for group in own)
        scores = held_out_scores([group.correct for group in own], samples) if is_scored else {}
        scores |= {"reward_mean": fmean(rewards)} if rewards else {}
        scores["cut_off_share"] = fmean(group.cut_off / samples for group in own)
        scores |= {"unscored_share": 1 - len(rewards) / (samples * len(own))} if is_scored else {}
        scores |= more_scores.get(env_id, {})
        metrics |= {f"eval/{env_id}/{name}": value for name, value in scores.items()}
        size = f"{len(own)} prompts" + (f" × {samples}" if samples > 1 else "")
        console.say(f"held-out at step {iteration}:  {env_id}  {_described(scores)}  {size}")
    return metrics


def _described(scores: dict[str, float]) -> str:
    passes = [
        f"{name} {value:.3f} ({scores[f'{name}_low']:.3f} to {scores[f'{name}_high']:.3f})"
        for name, value in scores.items()
        if f"{name}_low" in scores
    ]
    unscored = [f"unscored {share:.0%}"] if (share := scores.get("unscored_share")) else []
    kl = [f"KL to the teacher {scores['kl']:.4f}"] if "kl" in scores else []
    return "  ".join([*passes, *kl, *unscored, f"cut off {scores['cut_off_share']:.0%}"])


def reward_model_scores(groups: list[Group], algorithm: Algorithm, runner: ModelRunner) -> dict[str, dict[str, float]]:
    """How often the reward model puts a prompt's right answers above its wrong ones, by environment."""
    judged = [Group(g.index, [r for r in g.rollouts if r.correct is not None and r.loss_tokens]) for g in groups]
    mixed = [group for group in judged if len({rollout.correct for rollout in group.rollouts}) == 2]
    mine = [
        (group.rollouts[0].env_id, pair_accuracy(scores, [bool(rollout.correct) for rollout in group.rollouts]))
        for group, scores in zip(mixed, algorithm.rate(mixed, runner), strict=True)
    ]
    results, name = {}, "reward_model_accuracy"
    for env_id, shares in by_key((env_id, share or 0.0) for env_id, share in runner.gather(mine)).items():
        mean, prompts = fmean(shares), len(shares)
        low, high = interval(mean, prompts)
        results[env_id] = {name: mean, f"{name}_low": low, f"{name}_high": high, "reward_model_prompts": prompts}
    return results
