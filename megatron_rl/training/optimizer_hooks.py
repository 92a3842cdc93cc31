"""Steering Megatron's next optimizer step: how many micro-batches it has, and its rate."""

from typing import Any

from megatron.core.num_microbatches_calculator import reconfigure_num_microbatches_calculator

from megatron_rl.runtime.ranks import Ranks


def set_batch_size(global_batch_size: int, micro_batch_size: int, ranks: Ranks) -> None:
    reconfigure_num_microbatches_calculator(
        ranks.rank,
        global_batch_size=global_batch_size,
        micro_batch_size=micro_batch_size,
        data_parallel_size=ranks.replicas,
    )


def place_schedule(scheduler: Any, samples: int) -> None:
    """Set the scheduler's clock, and with it the next step's learning rate and weight decay."""
    scheduler.num_steps = samples
    scheduler.step(0)


def warm_up_ahead(scheduler: Any, batch_size: int) -> None:
    """During the warm-up, give this step the next one's rate."""
    if (ahead := min(batch_size, scheduler.lr_warmup_steps - scheduler.num_steps)) > 0:
        scheduler.step(ahead)  # sets the rate
        scheduler.num_steps -= ahead
