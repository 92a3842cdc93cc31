"""The one line for a run that has run out of memory."""

import re
import traceback
from collections.abc import Callable

# Outside torch's allocator, NCCL, cuBLAS and Triton each have words of their own.
_SIGNS = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED|can't allocate memory", re.IGNORECASE)
_advisers: list[Callable[[bool], str]] = []


def explain_lack_of_memory(adviser: Callable[[bool], str]) -> None:
    """`adviser` is told whether the run was generating, and says what to change."""
    _advisers[:] = [adviser]


def lack_of_memory(error: BaseException) -> str | None:
    """None for any other error."""
    if not (isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _SIGNS.search(str(error)))):
        return None
    cause = ". ".join(str(error).strip().split("\n")[0].split(". ")[:2]).rstrip(".")[:300] or "out of memory"
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    is_generating = any(name.startswith("megatron_rl.generation.") for name in modules)
    return "; ".join([cause, *(adviser(is_generating) for adviser in _advisers)])
