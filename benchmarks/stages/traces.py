"""From the events of a trace by PyTorch's profiler to what the device and the host did."""

import math
from collections import Counter
from typing import Any

type Event = dict[str, Any]

_ON_THE_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_CALLS_TO_CUDA = ("cuda_runtime", "cuda_driver")
_TOP_KERNELS = 15
_LONGEST_NAME = 150


def summarise(events: list[Event], has_gpu: bool) -> dict[str, Any]:
    """Totals, in seconds. On a CPU the outermost operators stand for kernels, and nothing is launched or waited for."""
    spans = sorted(
        (event for event in events if event.get("ph") == "X"), key=lambda event: (event["ts"], -event["dur"])
    )
    if has_gpu:
        kernels = [event for event in spans if event.get("cat") in _ON_THE_DEVICE]
    else:
        kernels = _outermost([event for event in spans if event.get("cat") == "cpu_op"])
    calls = [event for event in spans if event.get("cat") in _CALLS_TO_CUDA]
    waits = [event for event in calls if "Synchronize" in event["name"]]
    copies = [event for event in calls if "Memcpy" in event["name"]]  # one to pageable memory waits inside the call
    seconds, counts = Counter[str](), Counter[str]()
    for kernel in kernels:
        seconds[kernel["name"]] += kernel["dur"] / 1e6
        counts[kernel["name"]] += 1
    return {
        "busy_seconds": _covered_seconds(kernels),
        "waiting_seconds": _covered_seconds([*waits, *copies]),
        "kernels": len(kernels),
        "launches": sum("Launch" in event["name"] for event in calls),
        "graph_launches": sum("GraphLaunch" in event["name"] for event in calls),
        "waits": len(waits),
        "top_kernels": [[name[:_LONGEST_NAME], own, counts[name]] for name, own in seconds.most_common(_TOP_KERNELS)],
    }


def _outermost(events: list[Event]) -> list[Event]:
    """`events` are in order of their start, and the longer first."""
    kept, end = [], -math.inf
    for event in events:
        if event["ts"] >= end:
            kept.append(event)
            end = event["ts"] + event["dur"]
    return kept


def _covered_seconds(events: list[Event]) -> float:
    """Time in which streams overlap counts once."""
    covered, end = 0.0, -math.inf
    for start, stop in sorted((event["ts"], event["ts"] + event["dur"]) for event in events):
        covered += max(0, stop - max(start, end))
        end = max(end, stop)
    return covered / 1e6
