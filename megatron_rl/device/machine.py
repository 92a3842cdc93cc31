"""Which device runs the model, and how much memory it has."""

import os
import resource
import sys

import torch


def has_gpu() -> bool:
    return torch.cuda.is_available()


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu() else torch.device("cpu")


def describe() -> str:
    return torch.cuda.get_device_name() if has_gpu() else f"CPU, {torch.get_num_threads()} threads"


def total_memory_gb() -> float:
    if has_gpu():
        return torch.cuda.get_device_properties(current_device()).total_memory / 2**30
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30


def peak_memory_bytes() -> int:
    """The most this process has held: GPU tensors, or on a CPU its resident set."""
    if has_gpu():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
