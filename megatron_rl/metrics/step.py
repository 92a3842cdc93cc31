"""An optimizer step's metrics: its losses, the mismatch with the generator, its time, FLOPs and memory."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.utils import unwrap_model
from torch import Tensor

from megatron_rl.device.attention import AttentionSpec
from megatron_rl.device.machine import has_gpu, peak_memory_bytes, resident_bytes
from megatron_rl.metrics.rollouts import by_key, total_counts
from megatron_rl.models.attention import BinCoreAttention
from megatron_rl.packing.bins import Bin
from megatron_rl.runtime.ranks import Ranks

_CLIP_METRICS = ("rl/truncated_from_above", "rl/truncated_from_below")
_BUCKETS_PER_DECADE = 50
_BEYOND_ROUNDING = 0.1  # below it, which token differs most depends on the layout


class TokenSummary:
    """One replica's tokens in one step."""

    def __init__(self, bins: list[Bin], by_bin: list[dict[str, tuple[Tensor, int]]]) -> None:
        pairs = [
            b.computed(torch.stack([b.old_logprobs, b.generator_logprobs])) for b in bins if b.old_logprobs is not None
        ]
        logprobs = torch.cat(pairs, dim=1).cpu()
        gaps = logprobs[0] - logprobs[1]
        self.sums = _added({name: (float(s), count) for name, (s, count) in own.items()} for own in by_bin)
        """The algorithm's metrics, each with its count."""
        self.clipped_share = sum(self.sums[name][0] for name in _CLIP_METRICS if name in self.sums) / max(1, len(gaps))
        is_known = gaps.isfinite()
        known = gaps[is_known].abs().double()
        self.mismatch_max = float(known.max()) if len(known) else 0.0
        self.worst_token: list[float] = logprobs[:, is_known][:, known.argmax()].tolist() if len(known) else []
        """The trainer's and the generator's log-prob where they differ most."""
        self.mismatch_sum = float(known.sum())
        scaled = (known.clamp(min=1e-12).log10() * _BUCKETS_PER_DECADE).ceil().long()
        buckets, counts = (each.tolist() for each in scaled.unique(return_counts=True))
        self.mismatch_buckets: dict[int, int] = dict(zip(buckets, counts, strict=True))
        """Counts on a log scale, from which a percentile can be read without gathering the tokens."""


class StepReport:
    """What all ranks saw of one step. Every rank builds one, and gets the same."""

    def __init__(
        self, losses: dict[str, Tensor], tokens: TokenSummary | None, own: dict[str, float], ranks: Ranks
    ) -> None:
        """`losses` are Megatron's. Of each metric in `own`, the largest over the ranks is reported."""
        own = own | {"memory/peak_gb": peak_memory_bytes() / 1e9, "memory/host_gb": resident_bytes() / 1e9}
        if has_gpu():
            own["memory/held_gb"] = torch.cuda.memory_allocated() / 1e9
        mine = {name: float(value) for name, value in losses.items()}, tokens, own
        all_losses, all_tokens, all_own = zip(*ranks.gather(mine), strict=True)
        self._tokens = [summary for summary in all_tokens if summary]
        self._largest = {name: max(each[name] for each in all_own) for name in own}
        sums = _added(summary.sums for summary in self._tokens)
        self.algorithm = {name: total / max(count, 1) for name, (total, count) in sums.items()}
        """The metrics that the algorithm's loss gave."""
        self.losses: dict[str, float] = all_losses[-1] | self.algorithm

    def metrics(self, bins: int, tokens: int, flops_per_gpu: float, peak_tflops: float | None) -> dict[str, float]:
        """All but the losses, for a step that put `tokens` through the model."""
        seconds, generating = self._largest["time/step"], self._largest.get("time/generate", 0.0)
        training = seconds - generating
        tflops = flops_per_gpu / training / 1e12
        return {
            **_token_metrics(self._tokens),
            **self._largest,
            "rl/bins": bins,
            "rl/computed_tokens": tokens,
            "time/train": training,
            "throughput/trained_tokens_per_s": tokens / training,
            "throughput/tflops_per_gpu": tflops,
            **({"throughput/mfu": tflops / peak_tflops} if peak_tflops else {}),
            "throughput/trainer_idle_share": generating / seconds,
        }


def _added(parts: Iterable[dict[str, tuple[float, int]]]) -> dict[str, tuple[float, int]]:
    by_name = by_key(item for part in parts for item in part.items())
    return {name: (math.fsum(s for s, _ in pairs), sum(count for _, count in pairs)) for name, pairs in by_name.items()}


def _token_metrics(ranks: list[TokenSummary]) -> dict[str, float]:
    metrics = {"rl/clipped_share_worst_rank": max(rank.clipped_share for rank in ranks)}
    buckets = total_counts(rank.mismatch_buckets for rank in ranks)
    if count := buckets.total():
        largest, worst_token = max((rank.mismatch_max, rank.worst_token) for rank in ranks)
        seen = 0
        p99 = next(bucket for bucket in sorted(buckets) if (seen := seen + buckets[bucket]) >= 0.99 * count)
        metrics |= {
            "rl/logprob_mismatch_max": largest,
            "rl/logprob_mismatch_mean": sum(rank.mismatch_sum for rank in ranks) / count,
            "rl/logprob_mismatch_p99": min(largest, 10 ** (p99 / _BUCKETS_PER_DECADE)),
        }
        if largest >= _BEYOND_ROUNDING:
            metrics["rl/logprob_mismatch_worst_trainer"], metrics["rl/logprob_mismatch_worst_generator"] = worst_token
    return metrics


class Flops:
    """Of a forward and a backward pass. A shared prompt counts once, and nothing that is computed again counts."""

    def __init__(self, policy: list[MegatronModule], vocab_size: int, ranks: Ranks) -> None:
        """Every rank calls this. A weight costs 2 in each of three matmuls, or of two if it is frozen."""
        chunks, config = unwrap_model(policy), policy[0].config
        weights, layers = 0.0, list[AttentionSpec]()
        for chunk in chunks:
            layers += [module.kernels.spec for module in chunk.modules() if isinstance(module, BinCoreAttention)]
            for name, parameter in chunk.decoder.named_parameters():
                if parameter.ndim == 2:
                    weights += (6 if parameter.requires_grad else 4) * _used_by_a_token(name, parameter, config)
        copies = ranks.size / config.pipeline_model_parallel_size
        self._token = sum(ranks.gather(weights)) / copies
        if delta_layers := sum(config.linear_attention_freq or ()):  # each token reads, writes and reads a state
            state = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
            self._token += 18 * delta_layers * state
        self._loss_token: float = (4 if hasattr(chunks[0], "adapters") else 6) * vocab_size * config.hidden_size
        self._attended_pair: dict[float, float] = defaultdict(float)
        """By the layers' window."""
        for spec in (spec for own in ranks.gather(layers) for spec in own):
            cost = 6 * config.num_attention_heads * (spec.head_dim + spec.value_head_dim)
            self._attended_pair[spec.window or math.inf] += cost / copies

    def of_step(self, tokens: int, loss_tokens: int, attended_pairs: float) -> float:
        """A window counts as full for every token, unless that is more than all the pairs."""
        attention = sum(
            cost * min(attended_pairs, window * max(tokens, 1)) for window, cost in self._attended_pair.items()
        )
        return self._token * tokens + attention + self._loss_token * loss_tokens


def _used_by_a_token(name: str, shard: Tensor, config: TransformerConfig) -> float:
    """How many of the whole model's weights this rank's parameter stands for."""
    if ".experts." in name:
        ranks = config.expert_model_parallel_size * config.expert_tensor_parallel_size
        return shard.numel() * ranks * config.moe_router_topk / config.num_moe_experts
    is_cut = not any(word in name for word in (".router.", "gate_weight", "latent_proj", "_down_proj"))
    return shard.numel() * (config.tensor_model_parallel_size if is_cut else 1)
