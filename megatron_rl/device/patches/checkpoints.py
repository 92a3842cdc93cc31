"""Patches to how Megatron saves and loads a checkpoint."""

import functools
import io
import math
from collections.abc import Callable
from unittest import mock

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject, ShardedStateDict
from megatron.core.dist_checkpointing.validation import parse_strict_flag
from megatron.core.safe_globals import safe_load_from_bytes
from megatron.training.global_vars import get_run_config

from megatron_rl.device.patching import intercept, replace, wrap

_SCHEDULE_LENGTHS = ("lr_warmup_steps", "lr_decay_steps", "wd_incr_steps")


def adapt_megatron() -> None:
    # Megatron reads its trackers even when told the step. A run that is saving, or was killed, has torn ones.
    intercept("megatron.training.checkpointing:_resolve_load_iteration", _without_trackers)
    # With --no-save-optim or --no-save-rng, Megatron does not ask a checkpoint for them either, and then needs them.
    intercept("megatron.training.checkpointing:generate_state_dict", _complete_when_loading)
    intercept("megatron.core.dist_checkpointing:load", _without_extra_state)
    # Ranks pickle tensors to one another while saving. Megatron unpickles them with `weights_only`, which
    # torch 2.16 allows for the zip format alone.
    replace("torch.storage:TypedStorage.__reduce__", _reduce_to_zip)


def around_saving(callback: Callable[[int, Callable[[], object]], None], at_each_tensor: Callable[[], None]) -> None:
    """`callback` gets the iteration and Megatron's save of the policy. Megatron has no hook before a save."""

    def through_callback(save: Callable[..., object], iteration: int, *args: object, **kwargs: object) -> None:
        callback(iteration, lambda: save(iteration, *args, **kwargs))

    def announced(resolve: Callable[..., object], *args: object) -> object:
        at_each_tensor()
        return resolve(*args)

    intercept("megatron.training.training:save_checkpoint", through_callback)
    intercept("megatron.core.dist_checkpointing.strategies.torch:MCoreSavePlanner.resolve_data", announced)


def checkpoint_only(is_saved: Callable[[str], bool]) -> None:
    """Megatron can save and load a part of a model, but `pretrain` has no way to ask for that.

    This is for the policy. Other models are saved through `megatron.training.checkpointing`, and whole.
    """
    for name in ("save_checkpoint", "load_checkpoint"):
        wrap(f"megatron.training.training:{name}", lambda call: functools.partial(call, adapter_key_filter=is_saved))


def rescale_saved_schedule(saved_batch_size: int, batch_size: int) -> None:
    """Load the learning rate's schedule as if saved at this batch size. Megatron counts it in samples, not steps."""

    def rescaling(load: Callable[..., None], scheduler: object, saved: dict[str, float]) -> None:
        rescaled = {}
        for name in saved.keys() & _SCHEDULE_LENGTHS:
            length, own = saved[name] * batch_size / saved_batch_size, getattr(scheduler, name)
            # Megatron compares them exactly, and --lr-warmup-fraction leaves rounding.
            rescaled[name] = own if math.isclose(length, own, rel_tol=1e-12) else length
        load(scheduler, saved | rescaled)

    intercept("megatron.core.optimizer_param_scheduler:OptimizerParamScheduler.load_state_dict", rescaling)


def _without_trackers(resolve: Callable[..., object], folder: str, *, ckpt_step: int | None = None) -> object:
    return (ckpt_step, False, "") if ckpt_step else resolve(folder)


def _complete_when_loading(generate: Callable[..., object], *args: object, **kwargs: object) -> object:
    if "iteration" in kwargs:  # only a save gives that
        return generate(*args, **kwargs)
    with mock.patch.multiple(get_run_config().checkpoint, save_optim=True, save_rng=True):
        return generate(*args, **kwargs)


def _without_extra_state(
    load: Callable[..., object], wanted: ShardedStateDict, *args: object, **kwargs: object
) -> object:
    """Transformer Engine's norms ask for a key that local layers do not save. Nothing in any such key is used."""

    def keep_own(entry: object) -> object:
        if isinstance(entry, ShardedObject) and entry.key.endswith("_extra_state"):
            return LocalNonpersistentObject(entry.data)
        return entry

    if not parse_strict_flag(kwargs.get("strict", "log_all")).value.endswith("_all"):  # those would miss them
        dict_list_map_inplace(keep_own, wanted)
    return load(wanted, *args, **kwargs)


def _reduce_to_zip(storage: torch.TypedStorage) -> tuple[object, ...]:
    saved = io.BytesIO()
    torch.save(storage, saved)
    return safe_load_from_bytes, (saved.getvalue(),)
