"""The figures that diagnose a run. Each is the same whichever rank holds the rollouts or tokens."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean, pstdev

import torch

from megatron_rl.rollout import Group, Rollout
from megatron_rl.training.step import MicroBatch

_CLIP_METRICS = ("rl/truncated_from_above", "rl/truncated_from_below")
_BUCKETS_PER_DECADE = 50


@dataclass(frozen=True)
class GroupSummary:
    """A group without its tokens."""

    index: int
    env_id: str
    rewards: list[float]
    parts: dict[str, list[float]]
    """Each reward function's scores."""
    lengths: list[int]
    """Sampled tokens, without the environment's turns."""
    correct: int
    kept: int
    failures: list[str | None]
    turns: int
    cut_off: int
    surprisal: float
    tokens_with_logprobs: int
    versions: dict[int, int]
    """Sampled tokens, by the steps that their weights had had."""
    logged: dict[str, list[float]] = field(default_factory=dict)
    """The numbers that rewards reported beside their scores."""

    @classmethod
    def of(cls, group: Group) -> "GroupSummary":
        rollouts = group.rollouts
        logprobs = list(itertools.chain.from_iterable(map(_logprobs_with_loss, rollouts)))
        return cls(
            index=group.index,
            env_id=rollouts[0].env_id,
            rewards=[r.reward for r in rollouts if r.reward is not None],
            parts=by_key((name, score) for r in rollouts for name, score in r.rewards.items() if score is not None),
            lengths=[r.sampled_tokens for r in rollouts],
            correct=sum(bool(r.correct) for r in rollouts),
            kept=sum(r.kept for r in rollouts),
            failures=[r.failure for r in rollouts],
            turns=sum(sum(turn["role"] == "assistant" for turn in r.turns) if r.turns else 1 for r in rollouts),
            cut_off=sum(r.finish_reason == "length" for r in rollouts),
            surprisal=-math.fsum(logprobs),
            tokens_with_logprobs=len(logprobs),
            versions=dict(_total(map(_tokens_by_version, rollouts))),
            logged=by_key(
                (name, float(v)) for r in rollouts for name, v in r.logged.items() if isinstance(v, int | float)
            ),
        )


def _logprobs_with_loss(rollout: Rollout) -> Iterable[float]:
    logprobs = rollout.logprobs or ()
    return logprobs if rollout.loss_mask is None else itertools.compress(logprobs, rollout.loss_mask)


def _total(counters: Iterable[dict[int, int]]) -> Counter[int]:
    """Without counts of 0. `sum` would copy the total for each one."""
    total = Counter[int]()
    for counter in counters:
        for key, count in counter.items():
            total[key] += count
    return +total


def _tokens_by_version(rollout: Rollout) -> Counter[int]:
    mask, counts = rollout.loss_mask, Counter[int]()
    for (first, version), (end, _) in itertools.pairwise([*rollout.policy_versions, (len(rollout.response_tokens), 0)]):
        counts[version] += sum(mask[first:end]) if mask else len(rollout.response_tokens[first:end])
    return counts


def collection_metrics(groups: list[GroupSummary], iteration: int) -> dict[str, float]:
    overall = _outcomes(groups)
    metrics = {f"rl/{name}": value for name, value in overall.items()}
    for env_id, own in by_key((group.env_id, group) for group in groups).items():
        outcomes = overall if len(own) == len(groups) else _outcomes(own)
        metrics |= {f"env/{env_id}/{name}": value for name, value in outcomes.items()}
        for name, scores in by_key(part for group in own for part in group.parts.items()).items():
            metrics[f"env/{env_id}/rewards/{name}"] = fmean(itertools.chain.from_iterable(scores))
        for name, values in by_key(part for group in own for part in group.logged.items()).items():
            metrics[f"env/{env_id}/logged/{name}"] = fmean(itertools.chain.from_iterable(values))
    if tokens := sum(group.tokens_with_logprobs for group in groups):
        metrics["rl/entropy"] = math.fsum(group.surprisal for group in groups) / tokens
    versions = _total(group.versions for group in groups)
    metrics["rl/staleness_max"] = iteration - min([iteration, *versions])
    stale_steps = sum(max(0, iteration - version) * tokens for version, tokens in versions.items())
    metrics["rl/staleness_mean"] = stale_steps / max(1, versions.total())
    return metrics


def _outcomes(groups: list[GroupSummary]) -> dict[str, float]:
    rewards = [reward for group in groups for reward in group.rewards]
    lengths = [length for group in groups for length in group.lengths]
    return {
        **({"reward_mean": fmean(rewards), "reward_std": pstdev(rewards)} if rewards else {}),
        "length_min": min(lengths),
        "length_mean": fmean(lengths),
        "length_max": max(lengths),
        "cut_off_share": sum(group.cut_off for group in groups) / len(lengths),
        "unscored_share": 1 - len(rewards) / len(lengths),
        "failed_share": fmean(failure is not None for group in groups for failure in group.failures),
        "correct_share": sum(group.correct for group in groups) / len(lengths),
        "kept_share": sum(group.kept for group in groups) / len(lengths),
        "turns_mean": sum(group.turns for group in groups) / len(lengths),
        "constant_group_share": fmean(len(set(group.rewards)) <= 1 for group in groups),
    }


def by_key[T](pairs: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    grouped = defaultdict(list)
    for key, value in pairs:
        grouped[key].append(value)
    return dict(grouped)


@dataclass(frozen=True)
class TokenSummary:
    """One replica's tokens in one step."""

    sums: dict[str, tuple[float, int]]
    """The algorithm's metrics, each with its count."""
    clipped_share: float
    mismatch_max: float
    mismatch_sum: float
    mismatch_buckets: dict[int, int]
    """Counts on a log scale, from which a percentile can be read without gathering the tokens."""

    @classmethod
    def of(cls, micro_batches: list[MicroBatch]) -> "TokenSummary":
        bins = [micro.bin for micro in micro_batches]
        gaps = torch.cat([b.old_logprobs - b.generator_logprobs for b in bins if b.old_logprobs is not None])
        sums = _added({name: (float(s), count) for name, (s, count) in micro.sums.items()} for micro in micro_batches)
        clipped = sum(sums[name][0] for name in _CLIP_METRICS if name in sums)
        known = gaps[gaps.isfinite()].abs().double().cpu()
        scaled = (known.clamp(min=1e-12).log10() * _BUCKETS_PER_DECADE).ceil().long()
        buckets, counts = (each.tolist() for each in scaled.unique(return_counts=True))
        by_bucket = dict(zip(buckets, counts, strict=True))
        largest = float(known.max()) if len(known) else 0.0
        return cls(sums, clipped / max(1, len(gaps)), largest, float(known.sum()), by_bucket)


def _added(parts: Iterable[dict[str, tuple[float, int]]]) -> dict[str, tuple[float, int]]:
    by_name = by_key(item for part in parts for item in part.items())
    return {name: (math.fsum(s for s, _ in pairs), sum(count for _, count in pairs)) for name, pairs in by_name.items()}


def loss_metrics(ranks: list[TokenSummary]) -> dict[str, float]:
    return {name: total / max(count, 1) for name, (total, count) in _added(rank.sums for rank in ranks).items()}


def token_metrics(ranks: list[TokenSummary]) -> dict[str, float]:
    metrics = {"rl/clipped_share_worst_rank": max(rank.clipped_share for rank in ranks)}
    buckets = _total(rank.mismatch_buckets for rank in ranks)
    if count := buckets.total():
        largest = max(rank.mismatch_max for rank in ranks)
        seen = 0
        p99 = next(bucket for bucket in sorted(buckets) if (seen := seen + buckets[bucket]) >= 0.99 * count)
        metrics |= {
            "rl/logprob_mismatch_max": largest,
            "rl/logprob_mismatch_mean": sum(rank.mismatch_sum for rank in ranks) / count,
            "rl/logprob_mismatch_p99": min(largest, 10 ** (p99 / _BUCKETS_PER_DECADE)),
        }
    return metrics
