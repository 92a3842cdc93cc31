"""The most that a GPU can do, by NVIDIA's datasheets."""

from typing import NamedTuple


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
    "GB200": Peak(2500, 8000),
    "B200": Peak(2250, 8000),
    "L40S": Peak(362, 864),
    "A100-SXM4-80GB": Peak(312, 2039),
    "A100 80GB PCIe": Peak(312, 1935),
    "A100": Peak(312, 1555),
}


def datasheet(device: str) -> Peak | None:
    return next((peak for name, peak in _PEAKS.items() if name in device), None)
