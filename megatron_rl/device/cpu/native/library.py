"""Compiling the kernels once for each version of their source, and calling them."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from megatron_rl.storage.files import write_atomically

SWITCH = "MEGATRON_RL_CPU_KERNELS"
_SOURCES = Path(__file__).parent
# Not -march=native: nodes with different processors may share one cache.
_FLAGS = ["-std=c++17", "-O2", "-mavx2", "-mfma", "-ffp-contract=off", "-fopenmp", "-shared", "-fPIC"]


def takes(*tensors: Tensor) -> bool:
    return all(each.dtype is torch.float32 and each.is_cpu and each.numel() for each in tensors) and lack() is None


def replaces(*tensors: Tensor) -> bool:
    """Whether a bare kernel may stand in for an operator, which it cannot while autograd records."""
    return takes(*tensors) and not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))


def call(name: str, *fields: Tensor | int | float | None, threads: int | None = None) -> None:
    """The kernel gets `fields` as one struct, in which a tensor is its address and its first two strides.

    None stands for a tensor that is left out.
    """
    layout, values = "", list[int | float]()
    for field in fields:
        if isinstance(field, Tensor):
            layout += "3q"
            values += (field.data_ptr(), *field.stride(), 0, 0)[:3]
        elif field is None:
            layout += "24x"
        else:
            layout += "d" if isinstance(field, float) else "q"
            values.append(field)
    getattr(_load(), name)(struct.pack(layout, *values), threads or torch.get_num_threads())


def suits_this_machine() -> bool:
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@functools.cache
def lack() -> str | None:
    """Why the kernels are not in use, if they are not."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH} is 0"
    if not suits_this_machine():
        return "they need Linux and AVX2"
    try:
        _load()
    except subprocess.CalledProcessError as error:
        causes = [line for line in error.stderr.splitlines() if "error" in line] or [f"status {error.returncode}"]
        return f"{error.cmd[0]} failed: {causes[0]}"
    except (OSError, ValueError) as error:
        return f"they cannot be built or loaded: {error}"
    return None


@functools.cache
def _load() -> ctypes.CDLL:
    text = b"".join(path.read_bytes() for path in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]))
    name = f"cpu-{hashlib.sha256(text + str(_FLAGS).encode()).hexdigest()[:16]}.so"
    kept = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "megatron_rl", name)
    if kept.is_absolute():  # a container's user may have no home
        with contextlib.suppress(OSError):
            return ctypes.CDLL(kept)
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, name)
        source = "".join(f'#include "{path.name}"\n' for path in sorted(_SOURCES.glob("*.cpp")))
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        command = [*compiler, *_FLAGS, f"-I{_SOURCES}", "-x", "c++", "-", "-o", str(built)]
        subprocess.run(command, input=source, capture_output=True, text=True, errors="replace", check=True)
        if kept.is_absolute():
            with contextlib.suppress(OSError):  # the home may be read-only, or allow no programs
                write_atomically(kept, built.read_bytes(), has_other_writers=True)
                return ctypes.CDLL(kept)
        return ctypes.CDLL(built)
