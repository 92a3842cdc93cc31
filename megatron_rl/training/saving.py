"""What goes with Megatron's checkpoints: the reward model's, and one more when failing rewards stop a run."""

import contextlib
from collections.abc import Iterator

from megatron.training import training
from megatron.training.async_utils import maybe_finalize_async_save
from megatron.training.callbacks import CallbackContext

from megatron_rl.device.install import call_before_saving
from megatron_rl.errors import UserError
from megatron_rl.training.collector import TooManyFailures
from megatron_rl.training.second_model import SecondModel


class Saving:
    def __init__(self, context: CallbackContext, second: SecondModel | None) -> None:
        self._context, self._second = context, second
        self._started_at = self._saved_at = context.train_state.iteration
        call_before_saving(self._before_the_policy)

    def _before_the_policy(self, iteration: int) -> None:
        """So that no policy checkpoint is ever complete without its reward model."""
        self._saved_at = iteration
        if self._second is not None:
            self._second.save(iteration)

    @contextlib.contextmanager
    def if_rewards_fail(self, iteration: int) -> Iterator[None]:
        try:
            yield
        except TooManyFailures as failures:
            context = self._context
            if iteration > self._saved_at:
                flops = context.train_state.num_floating_point_operations_so_far
                training.save_checkpoint(iteration, context.model, context.optimizer, context.scheduler, flops)
            maybe_finalize_async_save(blocking=True)
            has_trained = iteration > self._started_at
            again = f"the same command continues from step {iteration}" if has_trained else "run it again"
            raise UserError(f"{failures}, then {again}") from None
