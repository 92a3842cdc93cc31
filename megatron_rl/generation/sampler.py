"""The engine's sampler. Megatron's own samples padded vocabulary rows, refuses top-k with top-p,
needs CUDA for per-request seeds, and reports log-probs before temperature or after truncation."""

from typing import Any

import numpy as np
import torch
from megatron.core.inference.sampling.base import Sampling as SamplingBackend
from torch import Tensor


class Sampler(SamplingBackend):
    def __init__(self, vocab_size: int, has_raw_logprobs: bool = False) -> None:
        self._vocab_size, self._has_raw_logprobs = vocab_size, has_raw_logprobs
        self._logprobs = torch.empty(0)

    def sample_kernel(
        self,
        logits: Tensor,
        n: int,
        context: Any,
        *,
        output: Tensor,
        sequence_lengths: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        temperature, top_k, top_p, seed = (
            context.active_request_metadata[name][:n] for name in ("temperature", "top_k", "top_p", "seed")
        )
        # With asynchronous scheduling the context is a step ahead, and the engine passes this step's lengths.
        draws = uniform(seed, context.get_active_sequence_lengths() if sequence_lengths is None else sequence_lengths)
        tokens, self._logprobs = sample(logits[:n, : self._vocab_size], temperature, top_k, top_p, draws)
        if self._has_raw_logprobs and (temperature != 1).any():
            self._logprobs = logits[:n, : self._vocab_size].float().log_softmax(dim=1)
        return output.copy_(tokens)

    def log_probs_kernel(self, logits: Tensor, context: Any, **unused: Any) -> Tensor:
        """The engine asks straight after sampling, about the same logits."""
        return self._logprobs


def uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """One float64 in [0, 1) for each (seed, position): SplitMix64's output number `position`."""
    state = seeds.numpy().astype(np.uint64) + positions.numpy().astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(((state ^ (state >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53)


def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens [rows] and log-probs [rows, vocabulary]. The settings and draws are host tensors, one a row.

    So every branch is decided on the host, and nothing here waits for the device.
    """
    device, greedy = logits.device, temperature == 0
    logits = logits.float()
    divisor = torch.where(greedy, 1.0, temperature)
    if (divisor != 1).any():
        logits = logits / divisor.to(device, non_blocking=True)[:, None]
    logprobs = logits.log_softmax(dim=1)
    if greedy.all():
        return logprobs.argmax(dim=1), logprobs
    weights = logprobs.exp()
    if (top_k > 0).any() or (top_p > 0).any():
        weights.masked_fill_(weights < _lightest_kept(weights, top_k, top_p), 0)
    # Inverting the distribution function takes one draw a row, where Gumbel noise takes one a logit.
    # In float32 the running sum would stop noticing the rarest tokens.
    running = weights.cumsum(dim=1, dtype=torch.float64)
    tokens = torch.searchsorted(running, running[:, -1:] * draws.to(device, non_blocking=True)[:, None], right=True)
    tokens = tokens.squeeze(1).clamp(max=logits.shape[1] - 1)
    if greedy.any():
        tokens = torch.where(greedy.to(device, non_blocking=True), logprobs.argmax(dim=1), tokens)
    return tokens, logprobs


def _lightest_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """[rows, 1]: the smallest probability that survives top-k, and then top-p over what top-k left."""
    device, size = weights.device, weights.shape[1]
    counts = torch.where(top_k > 0, top_k.clamp(max=size), size).long()
    ranked = weights.topk(int(counts.max()), dim=1).values
    running = ranked.cumsum(dim=1, dtype=torch.float64)
    last = counts.to(device, non_blocking=True)[:, None] - 1
    share = top_p.to(device, non_blocking=True)[:, None]
    last = torch.where(share > 0, torch.searchsorted(running, running.gather(1, last) * share).minimum(last), last)
    return ranked.gather(1, last)
