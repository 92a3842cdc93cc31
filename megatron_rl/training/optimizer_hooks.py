"""Hooks on Megatron's next optimizer step: how many micro-batches it has, and its learning rate."""

from megatron.core.num_microbatches_calculator import reconfigure_num_microbatches_calculator
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.training.callbacks import CallbackContext
from megatron.training.global_vars import get_run_config

from megatron_rl.device.patches.optimizer_settings import follow_flags
from megatron_rl.rollouts.data_cursor import Schedule
from megatron_rl.runtime.ranks import Ranks


def set_batch_size(global_batch_size: int, micro_batch_size: int, ranks: Ranks) -> None:
    reconfigure_num_microbatches_calculator(
        ranks.rank,
        global_batch_size=global_batch_size,
        micro_batch_size=micro_batch_size,
        data_parallel_size=ranks.replicas,
    )


def resume_schedule(context: CallbackContext, schedule: Schedule) -> None:
    """After a checkpoint is loaded, set the scheduler's clock, and with it the learning rate and weight decay."""
    config, state = get_run_config(), context.train_state
    if schedule.is_in_samples:
        config.train.train_iters, samples = schedule.iterations, state.consumed_train_samples
    else:  # as if every earlier step had had this batch size
        samples = state.iteration * schedule.batch_size
    if context.optimizer is not None:
        follow_flags(context.optimizer, config.scheduler.use_checkpoint_opt_param_scheduler)
        context.scheduler.num_steps = samples
        context.scheduler.step(0)


def warm_up_ahead(scheduler: OptimizerParamScheduler, batch_size: int) -> None:
    """During the warm-up, give this step the next one's rate."""
    if (ahead := min(batch_size, scheduler.lr_warmup_steps - scheduler.num_steps)) > 0:
        scheduler.step(ahead)  # sets the rate
        scheduler.num_steps -= ahead
