"""Counts what Triton kernels move, by running them in Triton's interpreter (TRITON_INTERPRET=1).

Every element that a mask lets through counts, each time: there is no cache, and no rounding up to a memory sector.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np


@dataclass
class Traffic:
    loaded: int = 0
    stored: int = 0
    launches: int = 0

    @property
    def moved(self) -> int:
        return self.loaded + self.stored


@contextlib.contextmanager
def kernel_traffic() -> Iterator[Traffic]:
    """Bytes and launches of all kernels that are interpreted inside. An atomic is both a load and a store."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    traffic = Traffic()

    def size(pointers: Any, mask: Any = None) -> int:
        count = np.count_nonzero(np.broadcast_to(True if mask is None else mask.data, pointers.data.shape))
        return int(count) * max(1, pointers.get_element_ty().primitive_bitwidth // 8)

    def add(loaded: int = 0, stored: int = 0, launches: int = 0) -> None:
        traffic.loaded += loaded
        traffic.stored += stored
        traffic.launches += launches

    def watch(owner: type, name: str, note: Callable[..., None]) -> Any:
        original = getattr(owner, name)

        def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
            note(*args)
            return original(self, *args, **kwargs)

        return mock.patch.object(owner, name, watched)

    # Loads and stores without a mask go through the masked ones.
    with (
        watch(GridExecutor, "__call__", lambda *_: add(launches=1)),
        watch(InterpreterBuilder, "create_masked_load", lambda at, mask, *_: add(loaded=size(at, mask))),
        watch(InterpreterBuilder, "create_masked_store", lambda at, value, mask, *_: add(stored=size(at, mask))),
        watch(InterpreterBuilder, "create_atomic_rmw", lambda op, at, value, mask, *_: add(*[size(at, mask)] * 2)),
        watch(InterpreterBuilder, "create_atomic_cas", lambda at, *_: add(size(at), size(at))),
    ):
        yield traffic
