"""Accidents for the launcher's `before`: at the nth call of a function, something happens to the process."""

import functools
import os
import signal

from megatron_rl.device.patching import wrap

PLACES = {
    "engine step": "megatron_rl.generation.engine:EngineGenerator.step",
    "deposit": "megatron_rl.storage.bank:Bank.add",
    "evaluation": "megatron_rl.training.sources:LiveRollouts.evaluate",
    "reward model's step": "megatron_rl.training.second_model:SecondModel.step",
    "backward": "megatron_rl.training.step:loss_func",
    "update": "megatron_rl.training.trainer:Trainer.before_optimizer_step",
    "end of a step": "megatron_rl.training.trainer:Trainer._export",
    "tensor's write": "torch.distributed.checkpoint.filesystem:_write_item",
    "checkpoint's metadata": "torch.distributed.checkpoint.filesystem:_FileSystemWriter.finish",
    "commit": "megatron_rl.storage.checkpoints:CheckpointFolder.commit",
    "pruning": "megatron_rl.storage.checkpoints:_remove",
}


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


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
