"""Attention over the inference engine's paged KV cache, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.models.block_attention import block_attention
from megatron_rl.packing.bins import Block

_MAX_GATHERED_KEYS = 2**17


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    query_starts: Tensor,
    key_lengths: Tensor,
    block_table: Tensor,
    scale: float,
) -> Tensor:
    """Each request's queries are its last positions. Padding rows come back as zeros.

    `query` and the result are [rows, heads, width]; the caches are [blocks, block size, groups, width];
    `query_starts` is [requests + 1], `key_lengths` [requests] and `block_table` [requests, blocks].
    """
    output = torch.zeros_like(query)
    starts, lengths = query_starts.tolist(), key_lengths.tolist()
    counts = [starts[request + 1] - starts[request] for request in range(len(lengths))]

    def gather(requests: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Keys and values as [requests, longest, groups, width], and which of them are real."""
        positions = torch.arange(max(lengths[request] for request in requests), device=query.device)
        last = key_lengths[requests, None] - 1
        # Past its end a request re-reads its last key: unwritten cache may hold NaN, which no mask hides.
        read = positions.minimum(last)
        size = key_cache.shape[1]
        slots = (block_table[requests].gather(1, read // size).long() * size + read % size).flatten()
        keys, values = (
            cache.flatten(0, 1).index_select(0, slots).unflatten(0, read.shape) for cache in (key_cache, value_cache)
        )
        return keys, values, positions <= last

    decoding = [request for request, count in enumerate(counts) if count == 1]
    batch = max(1, _MAX_GATHERED_KEYS // max(1, *lengths))
    for first in range(0, len(decoding), batch):
        requests = decoding[first : first + batch]
        rows = [starts[request] for request in requests]
        keys, values, real = gather(requests)
        # The query heads of a group stand in as its sequence, so its keys are read once.
        grouped = query[rows].unflatten(1, (keys.shape[2], -1))
        output[rows] = F.scaled_dot_product_attention(
            grouped, keys.transpose(1, 2), values.transpose(1, 2), real[:, None, None], scale=scale
        ).flatten(1, 2)

    for request, count in enumerate(counts):
        if count > 1:
            keys, values, _ = gather([request])
            cached, new = lengths[request] - count, slice(starts[request], starts[request + 1])
            blocks = [Block(slice(0, count), slice(cached, cached + count), causal=True)]
            if cached:
                blocks.append(Block(slice(0, count), slice(0, cached), causal=False))
            output[new] = block_attention(query[new], keys[0], values[0], blocks, scale)
    return output
