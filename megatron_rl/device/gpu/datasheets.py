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


class Gpu(NamedTuple):
    """One that a job can be planned for."""

    name: str
    memory_gb: float
    """In 10⁹ bytes, as CUDA reports it. The 80 GB in a card's name are about 80 GiB."""
    capability: tuple[int, int]
    link_gb_per_s: float
    """To the node's other GPUs, in one direction."""

    @property
    def peak(self) -> Peak:
        return _PEAKS[self.name]


GPUS = {
    "a100-40gb": Gpu("A100", 42.4, (8, 0), 300),
    "a100": Gpu("A100-SXM4-80GB", 85.0, (8, 0), 300),
    "l40s": Gpu("L40S", 47.7, (8, 9), 25),
    "h100": Gpu("H100", 85.0, (9, 0), 450),
    "h200": Gpu("H200", 150.0, (9, 0), 450),
    "b200": Gpu("B200", 191.5, (10, 0), 900),
    "gb200": Gpu("GB200", 197.5, (10, 0), 900),
}
DEFAULT_GPU = "h100"


def datasheet(device: str) -> Peak | None:
    return next((peak for name, peak in _PEAKS.items() if name in device), None)
