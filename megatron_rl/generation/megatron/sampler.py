"""The engine's sampler. Megatron's own samples padded vocabulary rows, refuses top-k with top-p,
needs CUDA for per-request seeds, and reports log-probs before temperature or after truncation."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.device import machine


class KeptSets(NamedTuple):
    """What top-k and top-p left of each row, on the device. None of it needs the logits any more."""

    logprobs: Tensor
    """Each token's, within its set."""
    sizes: Tensor
    """Int32. 0 for a row that is greedy, or whose settings keep every token."""
    first_ids: Callable[[int], Tensor]
    """Up to so many int32 ids of the sets, end to end. Whatever follows the last set means nothing."""


def choose_tokens(
    logits: Tensor, draws: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, has_raw_logprobs: bool
) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-prob. All but the logits are host tensors."""
    if machine.has_gpu():
        from megatron_rl.device.gpu.kernels import sampler as in_triton

        truncates = bool(top_k.any() or top_p.any())
        draws, temperature, top_k, top_p = _upload_together(draws, temperature, top_k, top_p)
        return in_triton.sample(logits, temperature, top_k, top_p, draws, has_raw_logprobs, truncates)
    tokens, logprobs = sample(logits, temperature, top_k, top_p, draws)
    if has_raw_logprobs and (temperature != 1).any():
        logprobs = logits.float().log_softmax(dim=1)
    return tokens, logprobs.gather(1, tokens[:, None]).squeeze(1)


def choose_tokens_with_sets(
    logits: Tensor, draws: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, has_raw_logprobs: bool
) -> tuple[Tensor, Tensor, KeptSets]:
    """The results of `choose_tokens`, and the sets that the tokens were drawn from."""
    if machine.has_gpu():
        from megatron_rl.device.gpu.kernels import kept_sets
        from megatron_rl.device.gpu.kernels import sampler as in_triton

        draws, temperature, top_k, top_p = _upload_together(draws, temperature, top_k, top_p)
        results = in_triton.sample_with_sets(logits, temperature, top_k, top_p, draws, has_raw_logprobs)
        tokens, logprobs, within, sizes, counts, bits = results
        return tokens, logprobs, KeptSets(within, sizes, functools.partial(kept_sets.first_ids, sizes, counts, bits))
    tokens, table, weights = _sample(logits, temperature, top_k, top_p, draws)
    if has_raw_logprobs and (temperature != 1).any():
        table = logits.float().log_softmax(dim=1)
    has_set = (temperature > 0) & (((top_k > 0) & (top_k < logits.shape[1])) | ((top_p > 0) & (top_p < 1)))
    kept = (weights > 0) & has_set[:, None]
    logprobs = table.gather(1, tokens[:, None]).squeeze(1)
    within = logprobs - torch.where(has_set, table.masked_fill(~kept, -torch.inf).logsumexp(dim=1), 0)
    ids = kept.nonzero()[:, 1].int()
    return tokens, logprobs, KeptSets(within, kept.sum(dim=1, dtype=torch.int32), lambda count: ids[:count])


def _upload_together(*vectors: Tensor) -> list[Tensor]:
    """In one copy. The widest dtype must come first, so that each stays aligned."""
    joined = machine.upload(torch.cat([vector.view(torch.uint8) for vector in vectors]))
    parts = joined.split([vector.nbytes for vector in vectors])
    return [part.view(vector.dtype) for part, vector in zip(parts, vectors, strict=True)]


def uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """One float64 in [0, 1) for each (seed, position): SplitMix64's output number `position`."""
    state = seeds.numpy().astype(np.uint64) + positions.numpy().astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(((state ^ (state >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53)


def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens [rows] and log-probs [rows, vocabulary], on a CPU. The settings and draws are one a row."""
    return _sample(logits, temperature, top_k, top_p, draws)[:2]


def _sample(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, draws: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Also the weights that were drawn by, which are 0 outside top-k and top-p. A greedy row's mean nothing."""
    greedy = temperature == 0
    logits = logits.float()
    divisor = torch.where(greedy, 1.0, temperature)
    if (divisor != 1).any():
        logits = logits / divisor[:, None]
    logprobs = logits.log_softmax(dim=1)
    if greedy.all():
        return logprobs.argmax(dim=1), logprobs, logprobs
    weights = logprobs.exp()
    if (top_k > 0).any() or (top_p > 0).any():
        weights.masked_fill_(weights < _lightest_kept(weights, top_k, top_p), 0)
    # Inverting the distribution function takes one draw a row, where Gumbel noise takes one a logit.
    # In float32 the running sum would stop noticing the rarest tokens.
    running = weights.cumsum(dim=1, dtype=torch.float64)
    tokens = torch.searchsorted(running, running[:, -1:] * draws[:, None], right=True)
    tokens = tokens.squeeze(1).clamp(max=logits.shape[1] - 1)
    if greedy.any():
        tokens = torch.where(greedy, logprobs.argmax(dim=1), tokens)
    return tokens, logprobs, weights


def _lightest_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """[rows, 1]: the smallest probability that survives top-k, and then top-p over what top-k left."""
    size = weights.shape[1]
    counts = torch.where(top_k > 0, top_k.clamp(max=size), size).long()
    ranked = weights.topk(int(counts.max()), dim=1).values
    running = ranked.cumsum(dim=1, dtype=torch.float64)
    last = counts[:, None] - 1
    share = top_p[:, None]
    last = torch.where(share > 0, torch.searchsorted(running, running.gather(1, last) * share).minimum(last), last)
    return ranked.gather(1, last)
