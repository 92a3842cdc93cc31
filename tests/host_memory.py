"""Counts the host memory that a run's saves and loads would take on a GPU. For the launcher's `before`.

Tensors from before a save or a load stand for the device's. Every tensor made during one counts as the host's while it
lives, and moving a device's tensor to the CPU copies it. A temporary that a GPU would hold is counted too.
"""

import functools
import json
import os
import threading
import weakref
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_rl.device.patching import wrap

PHASES = {
    "save": "megatron_rl.training.saving:Saving.save",
    "export": "megatron_rl.training.saving:Export.write",
    "load": "megatron.core.dist_checkpointing:load",
    "restore": "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.load_state_dict",
    "describe": "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.sharded_state_dict",
    "write": "torch.distributed.checkpoint.filesystem:_write_files_from_queue",  # a mode does not reach other threads
}


def _storages(values):
    plain = (torch.Tensor, torch.nn.Parameter)
    return [each.untyped_storage() for each in tree_leaves(values) if type(each) in plain and each.is_cpu]


class _Ledger:
    def __init__(self, path):
        self.path, self.live, self.peak, self.peak_after = path, {}, 0, {}
        self.lock = threading.Lock()

    def add(self, storage):
        if id(storage) not in self.live:
            self.live[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.live.pop, id(storage))
            self.peak = max(self.peak, sum(self.live.copy().values()))

    def counted(self, phase, call):
        def counting(*args, **kwargs):
            with _NewStorages(self):
                result = call(*args, **kwargs)
            with self.lock:
                self.peak_after[phase] = self.peak
                self.path.write_text(json.dumps(self.peak_after))
            return result

        return counting

    def copying(self, to_cpu):
        return lambda tensor: to_cpu(tensor) if id(tensor.untyped_storage()) in self.live else tensor.clone()


class _NewStorages(TorchDispatchMode):
    def __init__(self, ledger):
        super().__init__()
        self._ledger = ledger

    def __torch_dispatch__(self, operator, kinds, args=(), kwargs=None):
        given = _storages((args, kwargs))
        result = operator(*args, **(kwargs or {}))
        for storage in _storages(result):  # torch.load reads a storage, and then sets a tensor to it
            if not any(storage is each for each in given):
                self._ledger.add(storage)
        return result


def _count(folder):
    ledger = _Ledger(Path(folder, f"{os.environ.get('RANK', 0)}.json"))
    for phase, target in PHASES.items():
        wrap(target, functools.partial(ledger.counted, phase))
    wrap("torch:Tensor.cpu", ledger.copying)


def counting_into(folder):
    folder.mkdir()
    return functools.partial(_count, folder)


def summed_peaks(folder, until=None):
    """In bytes, as if every rank reached its peak at the same moment. `until` is a phase; by default, the run's end."""
    ranks = [json.loads(path.read_text()) for path in folder.iterdir()]
    return sum(peaks[until] if until else max(peaks.values()) for peaks in ranks)
