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


class Launcher:
    """`tests.launcher`, under the stand-in. Megatron looks for the package once, so it needs a fork server of its own."""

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
