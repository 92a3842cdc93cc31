"""The one line for a run that has run out of memory."""

import traceback
from collections.abc import Callable

type Adviser = Callable[[bool, bool], str]
"""It is told whether the run was generating, and whether the memory was the host's. It says what to change."""

_advisers: list[Adviser] = []


def explain_lack_of_memory(adviser: Adviser) -> None:
    _advisers[:] = [adviser]


def lack_of_memory(error: BaseException) -> str | None:
    """Only for torch's own allocators. When a driver, NCCL or a server lacks memory, another attempt may not."""
    is_the_host = type(error) is RuntimeError and "DefaultCPUAllocator: " in str(error)
    if not (is_the_host or type(error).__name__ == "OutOfMemoryError"):
        return None
    cause = str(error).rpartition("DefaultCPUAllocator: ")[2].partition("\n")[0].split(". ")[:2]
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    is_generating = any(name.startswith("megatron_rl.generation.") for name in modules)
    return "; ".join([". ".join(cause).rstrip("."), *(adviser(is_generating, is_the_host) for adviser in _advisers)])
