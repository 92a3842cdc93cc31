"""The least work that a step needs, and the most that a GPU can do. A `size` is a dense model's `workload.Size`."""

from typing import Any, NamedTuple

FORMULA = (
    "FLOPs = 6 × layer weights × computed tokens + 6 × head weights × loss tokens "
    "+ 12 × layers × query width × attended pairs"
)
_BF16_BYTES = 2


class Peak(NamedTuple):
    tflops: float
    """Dense, in bf16."""
    memory_gb_per_s: float


# The first that is part of the device's name counts.
_PEAKS = {
    "H100 PCIe": Peak(756, 2000),
    "H100 NVL": Peak(835, 3900),
    "H200 NVL": Peak(835, 4800),
    "H100": Peak(989, 3350),
    "H200": Peak(989, 4800),
    "A100-SXM4-80GB": Peak(312, 2039),
    "A100 80GB PCIe": Peak(312, 1935),
    "A100": Peak(312, 1555),
}


def datasheet(device: str) -> Peak | None:
    return next((peak for name, peak in _PEAKS.items() if name in device), None)


def training_flops(size: Any, prompt: int, responses: list[int]) -> int:
    """For one group. The backward pass counts as twice the forward pass, and nothing that is computed again counts."""
    branches = [length - 1 for length in responses]  # a response's last token is never read
    pairs = prompt * (prompt + 1) // 2 + sum(prompt * n + n * (n + 1) // 2 for n in branches)
    head = size.vocabulary * size.hidden * sum(responses)
    attention = 12 * size.layers * size.heads * size.head_width * pairs
    return 6 * (_layer_weights(size) * (prompt + sum(branches)) + head) + attention


def decoding_bytes(size: Any, cached_tokens: float) -> float:
    """What one decoding step must read in bf16: every matrix once, and each cached token's keys and values once."""
    cache = cached_tokens * size.layers * 2 * size.kv_heads * size.head_width
    return _BF16_BYTES * (_layer_weights(size) + size.vocabulary * size.hidden + cache)


def _layer_weights(size: Any) -> int:
    queries, keys = size.heads * size.head_width, size.kv_heads * size.head_width
    return size.layers * size.hidden * (2 * queries + 2 * keys + 3 * size.mlp)
