"""Triton kernels, each behind a torch operator. Import a module where it is used: macOS has no Triton."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch


def lack() -> str | None:
    """Why the kernels cannot run on this machine's GPU, with the remedy."""
    if not torch.cuda.is_available():
        return "torch finds no CUDA GPU"
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        return f"Triton needs compute capability 8.0 and this GPU has {major}.{minor}; use an A100, an L4 or newer"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; reinstall torch with pip, which brings the version that matches it"
    # Triton builds its launcher from C on first use, and looks for these two as follows.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler and there is no {' or '.join(compilers)}; install gcc, or name one in CC"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    if not header.is_file():
        return f"Triton needs {header}; install Python's headers (python{sysconfig.get_python_version()}-dev)"
    return None
