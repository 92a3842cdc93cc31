"""Accidents for the launcher's `before`: at the nth call of a function, something happens to the process."""

import contextlib
import functools
import os
import signal
import subprocess
import time

from megatron_rl.device.patching import wrap

PLACES = {
    "engine step": "megatron_rl.generation.megatron.generator:EngineGenerator.step",
    "engine update": "megatron_rl.generation.ranks.weights:WeightLink.receive",
    "deposit": "megatron_rl.storage.bank:Bank.add",
    "evaluation": "megatron_rl.rollouts.live:LiveSource.sample_held_out",
    "reward model's step": "megatron_rl.training.auxiliary:LoadedModel.step",
    "backward": "megatron_rl.training.step:loss_func",
    "update": "megatron_rl.training.trainer:Trainer.before_optimizer_step",
    "end of a step": "megatron_rl.training.worker:Worker._export",
    "tensor's write": "torch.distributed.checkpoint.filesystem:_write_item",
    "checkpoint's metadata": "torch.distributed.checkpoint.filesystem:_FileSystemWriter.finish",
    "commit": "megatron_rl.storage.checkpoints:CheckpointFolder.commit",
    "pruning": "megatron_rl.storage.checkpoints:_remove",
}


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def terminate_with_descendants():
    """As SLURM does."""
    processes = [os.getpid()]
    for parent in processes:
        processes += map(int, subprocess.run(["pgrep", "-P", str(parent)], capture_output=True).stdout.split())
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGTERM)
    time.sleep(0.5)  # for those that mean to die


def _plant(place, call, action, rank):
    if rank is not None and os.environ.get("RANK", "0") != str(rank):
        return
    calls = []

    def wrapper(original):
        def disturbed(*args, **kwargs):
            calls.append(None)
            if len(calls) == call or call is None:
                action()
            return original(*args, **kwargs)

        return disturbed

    wrap(PLACES[place], wrapper)


def at(place, call, action=kill, rank=None):
    """`call` counts from 1; None is every call."""
    return functools.partial(_plant, place, call, action, rank)


def _each(*befores):
    for before in befores:
        before()


def together(*befores):
    return functools.partial(_each, *befores)


def _setenv(variables):
    os.environ.update(variables)


def with_variables(**variables):
    return functools.partial(_setenv, {name: str(value) for name, value in variables.items()})
