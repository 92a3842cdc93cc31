"""Transformer Engine's real Python package on a CPU, with plain PyTorch in place of its compiled extension.

A run under it goes through Megatron's wrappers and the package's own modules, autograd functions, quantised tensors
and optimizers. It says nothing about the kernels: their results, their speed, or which shapes cuDNN accepts.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests import launcher

PACKAGE = Path(sys.prefix) / "transformer-engine"
_HERE = Path(__file__).parent


def variables():
    """The environment variables that give any Python process the stand-in."""
    return {"PYTHONPATH": os.pathsep.join(map(str, [_HERE / "site", _HERE.parents[1]]))}


def caller_sees_a_gpu():
    """Only these are told of one. Torch and this project would go on to call real kernels."""
    module = sys._getframe(2).f_globals.get("__name__", "")
    return module.startswith(("transformer_engine.", "megatron.core.optimizer.cpu_offloading."))


def is_cuda(tensor):
    return caller_sees_a_gpu() and not hasattr(tensor, "is_offloaded")


class Launcher:
    """`tests.launcher`, under the stand-in. Megatron looks for the package once, so this has its own fork server."""

    def __init__(self):
        assert PACKAGE.is_dir(), f"{PACKAGE} is missing; run: make setup"
        self._server = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _enter)

    def command(self, *args, **options):
        return self._server.submit(launcher.command, *args, **options).result()

    def train(self, *args, **options):
        return self._server.submit(launcher.train, *args, **options).result()

    def close(self):
        self._server.shutdown()


def _enter():
    os.environ.update(variables())
