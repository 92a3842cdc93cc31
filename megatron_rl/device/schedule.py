"""Megatron's scheduler counts samples, even for a schedule that was given in steps. So a batch size is part of it."""

import functools
import math
from collections.abc import Callable
from typing import Any

from megatron_rl.device.patching import wrap

_LENGTHS = ("lr_warmup_steps", "lr_decay_steps", "wd_incr_steps")


def rescale_saved_schedule(saved_batch_size: int, batch_size: int) -> None:
    """Load the checkpoint's schedule as if it had been saved at this batch size."""

    def rescaling(load: Callable[[Any, dict[str, Any]], None]) -> Callable[[Any, dict[str, Any]], None]:
        @functools.wraps(load)
        def loading(scheduler: Any, saved: dict[str, Any]) -> None:
            rescaled = {}
            for name in saved.keys() & _LENGTHS:
                length, own = saved[name] * batch_size / saved_batch_size, getattr(scheduler, name)
                # Megatron compares them exactly, and --lr-warmup-fraction leaves rounding.
                rescaled[name] = own if math.isclose(length, own, rel_tol=1e-12) else length
            load(scheduler, saved | rescaled)

        return loading

    wrap("megatron.core.optimizer_param_scheduler:OptimizerParamScheduler.load_state_dict", rescaling)
