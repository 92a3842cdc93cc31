"""The least work that a step needs. A `size` is a dense model's `workload.Size`."""

from typing import Any

FORMULA = (
    "FLOPs = 6 × layer weights × computed tokens + 6 × head weights × loss tokens "
    "+ 12 × layers × heads × head dimension × attended pairs"
)
_BF16_BYTES = 2


def training_flops(size: Any, prompt: int, responses: list[int]) -> int:
    """For one group. The backward pass counts as twice the forward pass, and nothing that is computed again counts."""
    branches = [length - 1 for length in responses]  # a response's last token is never read
    pairs = prompt * (prompt + 1) // 2 + sum(prompt * n + n * (n + 1) // 2 for n in branches)
    head = size.vocabulary * size.hidden * sum(responses)
    attention = 12 * size.layers * size.heads * size.head_dim * pairs
    return 6 * (_layer_weights(size) * (prompt + sum(branches)) + head) + attention


def decoding_bytes(size: Any, cached_tokens: float) -> float:
    """What one decoding step must read in bf16: every matrix once, and each cached token's keys and values once."""
    cache = cached_tokens * size.layers * 2 * size.kv_heads * size.head_dim
    return _BF16_BYTES * (_layer_weights(size) + size.vocabulary * size.hidden + cache)


def _layer_weights(size: Any) -> int:
    queries, keys = size.heads * size.head_dim, size.kv_heads * size.head_dim
    return size.layers * size.hidden * (2 * queries + 2 * keys + 3 * size.mlp)
