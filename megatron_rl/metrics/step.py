"""An optimizer step's metrics: its losses, the mismatch with the generator, its time and its memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_rl.device.machine import peak_memory_bytes
from megatron_rl.metrics.rollouts import by_key, total_counts
from megatron_rl.packing.bins import Bin
from megatron_rl.runtime.ranks import Ranks

_CLIP_METRICS = ("rl/truncated_from_above", "rl/truncated_from_below")
_BUCKETS_PER_DECADE = 50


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
    def of(cls, bins: list[Bin], by_bin: list[dict[str, tuple[Tensor, int]]]) -> "TokenSummary":
        gaps = torch.cat([b.old_logprobs - b.generator_logprobs for b in bins if b.old_logprobs is not None])
        sums = _added({name: (float(s), count) for name, (s, count) in own.items()} for own in by_bin)
        clipped = sum(sums[name][0] for name in _CLIP_METRICS if name in sums)
        known = gaps[gaps.isfinite()].abs().double().cpu()
        scaled = (known.clamp(min=1e-12).log10() * _BUCKETS_PER_DECADE).ceil().long()
        buckets, counts = (each.tolist() for each in scaled.unique(return_counts=True))
        by_bucket = dict(zip(buckets, counts, strict=True))
        largest = float(known.max()) if len(known) else 0.0
        return cls(sums, clipped / max(1, len(gaps)), largest, float(known.sum()), by_bucket)


class StepReport:
    """What all ranks saw of one step. Every rank builds one, and gets the same."""

    def __init__(
        self,
        losses: dict[str, Tensor],
        tokens: TokenSummary | None,
        own: dict[str, float],
        seconds: float,
        ranks: Ranks,
    ) -> None:
        """`losses` are Megatron's. Of each metric in `own`, the largest over the ranks is reported."""
        mine = {name: float(value) for name, value in losses.items()}, tokens, own, seconds, peak_memory_bytes()
        all_losses, all_tokens, all_own, all_seconds, memory = zip(*ranks.gather(mine), strict=True)
        self._tokens = [summary for summary in all_tokens if summary]
        self._largest = {name: max(each[name] for each in all_own) for name in own}
        self._seconds, self._memory = max(all_seconds), max(memory)
        sums = _added(summary.sums for summary in self._tokens)
        self.algorithm = {name: total / max(count, 1) for name, (total, count) in sums.items()}
        """The metrics that the algorithm's loss gave."""
        self.losses: dict[str, float] = all_losses[-1] | self.algorithm

    def metrics(self, bins: int, tokens: int, flops_per_gpu: float, peak_tflops: float | None) -> dict[str, float]:
        """All but the losses, for a step that put `tokens` through the model."""
        generating = self._largest["time/generate"]
        training = self._seconds - generating
        tflops = flops_per_gpu / training / 1e12
        return {
            **_token_metrics(self._tokens),
            **self._largest,
            "rl/bins": bins,
            "rl/computed_tokens": tokens,
            "time/step": self._seconds,
            "time/train": training,
            "throughput/trained_tokens_per_s": tokens / training,
            "throughput/tflops_per_gpu": tflops,
            **({"throughput/mfu": tflops / peak_tflops} if peak_tflops else {}),
            "throughput/trainer_idle_share": generating / self._seconds,
            "memory/peak_gb": self._memory / 1e9,
        }


def _added(parts: Iterable[dict[str, tuple[float, int]]]) -> dict[str, tuple[float, int]]:
    by_name = by_key(item for part in parts for item in part.items())
    return {name: (math.fsum(s for s, _ in pairs), sum(count for _, count in pairs)) for name, pairs in by_name.items()}


def _token_metrics(ranks: list[TokenSummary]) -> dict[str, float]:
    metrics = {"rl/clipped_share_worst_rank": max(rank.clipped_share for rank in ranks)}
    buckets = total_counts(rank.mismatch_buckets for rank in ranks)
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
