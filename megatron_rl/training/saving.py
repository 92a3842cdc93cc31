"""A whole checkpoint: Megatron's of the policy, the auxiliary models', the run's own state, and then the commit."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from megatron.training import get_wandb_writer, training
from megatron.training.callbacks import CallbackContext
from megatron.training.global_vars import get_run_config

from megatron_rl.device.offload import release_pinned_memory
from megatron_rl.device.patches.background_writes import BackgroundWrites
from megatron_rl.device.patches.checkpoints import around_saving
from megatron_rl.errors import UserError
from megatron_rl.rollouts.collector import Interrupted, NothingToTrainOn, TooManyFailures
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.bank import Bank
from megatron_rl.storage.checkpoints import CheckpointFolder
from megatron_rl.training.auxiliary import AuxiliaryModels
from megatron_rl.training.settings import Checkpointing


class Saving:
    def __init__(
        self,
        context: CallbackContext,
        settings: Checkpointing,
        ranks: Ranks,
        auxiliary: AuxiliaryModels,
        bank: Bank | None,
        write_state: Callable[[Path, int], None],
    ) -> None:
        self._context, self._settings, self._ranks, self._bank = context, settings, ranks, bank
        self._auxiliary = auxiliary
        self._write_state, config = write_state, get_run_config()
        self._folder = CheckpointFolder(Path(config.checkpoint.save))
        self._started_at = self._saved_at = context.train_state.iteration
        self._saved_when, self._timed_step = time.monotonic(), -1
        self._background = None
        if settings.in_background:
            self._background = BackgroundWrites(timedelta(minutes=config.dist.distributed_timeout_minutes))
        around_saving(self._save, HEARTBEAT.beat)

    def save_unless_saved(self, iteration: int) -> None:
        if iteration > self._saved_at:
            context = self._context
            flops = context.train_state.num_floating_point_operations_so_far
            training.save_checkpoint(iteration, context.model, context.optimizer, context.scheduler, flops)

    def is_due(self) -> bool:
        """Whether the interval in minutes has passed. Every rank calls this, and goes by the first one's clock."""
        if not (minutes := self._settings.interval_minutes):
            return False
        return self._ranks.gather(time.monotonic() - self._saved_when >= 60 * minutes)[0]

    def save_timed(self, iteration: int) -> None:
        """A checkpoint that later timed ones replace."""
        self._timed_step = iteration
        self.save_unless_saved(iteration)

    def check(self, wait: bool) -> None:
        """Raise the error of a save that went on in the background."""
        if self._background is not None:
            self._background.check(wait)

    @contextlib.contextmanager
    def if_sampling_ends_the_run(self, iteration: int) -> Iterator[None]:
        """The weights are still those of `iteration` steps, so nothing that was learned is lost."""
        try:
            yield
        except (TooManyFailures, NothingToTrainOn, Interrupted) as ending:
            self.save_unless_saved(iteration)
            self.check(wait=True)
            self._ranks.gather(None)  # rank 0 has committed
            if isinstance(ending, Interrupted):
                if wandb := get_wandb_writer():
                    wandb.finish()
                raise SystemExit(0) from None
            has_trained = iteration > self._started_at
            again = f"the same command continues from step {iteration}" if has_trained else "run it again"
            raise UserError(f"{ending}, then {again}") from None

    def _save(self, iteration: int, save_policy: Callable[[], Any]) -> None:
        self.check(wait=True)  # two copies of the state may not fit in host memory
        release_pinned_memory()
        self._write_state(self._folder.staging(iteration), iteration)
        if self._ranks.rank == 0 and iteration == self._timed_step:
            self._folder.mark_as_timed(iteration)
        with self._background.deferring() if self._background else contextlib.nullcontext():
            self._auxiliary.save(iteration)
            save_policy()
        if get_run_config().checkpoint.ckpt_format == "torch":
            self._folder.sync_legacy_files(iteration)
        self._ranks.gather(None)
        self._saved_at, self._saved_when = iteration, time.monotonic()
        if self._ranks.rank == 0 and self._background is not None:
            self._folder.point_trackers_at_the_latest()  # Megatron takes the save for done
            self._background.afterwards(lambda: self._commit(iteration))
        elif self._ranks.rank == 0:
            self._commit(iteration)

    def _commit(self, iteration: int) -> None:
        self._folder.commit(iteration)
        self._folder.point_trackers_at_the_latest()
        HEARTBEAT.checkpoint = iteration
        HEARTBEAT.report("running")
        keep_last, keep_every = self._settings.keep_last, self._settings.keep_every
        self._folder.prune(keep_last or (1 if keep_every else None), keep_every)
        if self._bank is not None:
            self._bank.compact(iteration)
