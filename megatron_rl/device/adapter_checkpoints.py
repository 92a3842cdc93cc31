"""Megatron can save and load a part of a model, but `pretrain` has no way to ask for that."""

import functools
from collections.abc import Callable

from megatron_rl.device.patching import wrap


def checkpoint_only(is_saved: Callable[[str], bool]) -> None:
    """For the policy. Other models are saved through `megatron.training.checkpointing`, and whole."""
    for name in ("save_checkpoint", "load_checkpoint"):
        wrap(f"megatron.training.training:{name}", lambda call: functools.partial(call, adapter_key_filter=is_saved))
