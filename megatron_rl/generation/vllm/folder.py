"""Weights to the servers through a folder that they share with the trainer."""

import functools
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from megatron_rl.generation.vllm.fleet import Load
from megatron_rl.generation.vllm.generator import Everyone
from megatron_rl.generation.vllm.server import Server
from megatron_rl.models.export import write_export
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.storage.checkpoints import iteration_name

type Tensors = Callable[[], Iterable[tuple[str, Tensor]]]
"""The policy's present weights under their Hugging Face names, each on one rank."""


class FolderTransfer:
    """Each version is an export of its own, which appears only once it is whole."""

    def __init__(
        self, folder: Path, model: HuggingFaceModel, tensors: Tensors, dtype: torch.dtype, everyone: Everyone
    ) -> None:
        self._folder, self._model, self._tensors, self._dtype, self._everyone = folder, model, tensors, dtype, everyone
        self._last: Path | None = None

    def publish(self, version: int) -> Load:
        self._last = self._folder / iteration_name(version)
        write_export(self._model, self._tensors(), self._last, self._dtype, self._everyone.rank, self._everyone.gather)
        return functools.partial(_reload, self._last)

    def retire(self) -> None:
        for path in self._folder.glob("*iter_*"):
            if path != self._last:
                shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


async def _reload(path: Path, server: Server, is_new: bool) -> None:
    await server.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}})
