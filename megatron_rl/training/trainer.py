"""The object that Megatron's loop calls. Once the model exists it builds a `Worker`, which does the work."""

import contextlib
from collections.abc import Callable

from megatron.core.optimizer import MegatronOptimizer
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.training import get_wandb_writer
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config

from megatron_rl.device.patches.startup import outlast_wandb
from megatron_rl.metrics.profile import TIMERS
from megatron_rl.rollouts.generator_ranks import GeneratorRanks
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.training.settings import Settings
from megatron_rl.training.worker import Worker

type BuildWorker = Callable[[CallbackContext, contextlib.ExitStack], Worker]
type Iterators = RerunDataIterator | list[RerunDataIterator]


class Trainer(Callback):
    """The hooks are in the order in which Megatron calls them."""

    def __init__(
        self, settings: Settings, console: Console, build: BuildWorker, generator_ranks: GeneratorRanks | None = None
    ) -> None:
        self.settings, self._console, self._build, self.generator_ranks = settings, console, build, generator_ranks
        self._cleanup = contextlib.ExitStack()
        self._worker: Worker | None = None

    @property
    def worker(self) -> Worker:
        assert self._worker is not None, "Megatron has not yet built the model"
        return self._worker

    def on_setup_start(self, context: CallbackContext) -> None:
        if (train := get_run_config().train).exit_signal_handler:
            HEARTBEAT.stop_on(train.exit_signal, self._console.acknowledge_ctrl_c)

    def on_data_init_start(self, context: CallbackContext) -> None:
        """The policy is built and its checkpoint loaded."""
        if get_wandb_writer():
            outlast_wandb(self._console.warn_from_any_rank)
        self._worker = self._build(context, self._cleanup)
        HEARTBEAT.expect_beats(60 * get_run_config().dist.distributed_timeout_minutes)

    def on_train_start(self, context: CallbackContext) -> None:
        self.worker.evaluate_if_due(context.train_state.iteration)

    def next_train_iterator(self, iteration: int, previous: object) -> Iterators | None:
        """This step's micro-batches, for each of the model's chunks."""
        if (micro_batches := self.worker.begin_step(iteration)) is None:
            return None
        iterators = [RerunDataIterator(iter(micro_batches)) for _ in self.worker.model]
        return iterators if len(iterators) > 1 else iterators[0]

    def before_optimizer_step(self, *, optimizer: MegatronOptimizer, **unused: object) -> None:
        """Goes in as Megatron's `tensor_metric_observer`, its one hook between backward and the update."""
        self.worker.before_update(optimizer)

    def on_train_step_end(self, context: CallbackContext) -> None:
        self.worker.end_step(context.train_state.iteration + 1, context.loss_dict, context.grad_norm)

    def on_log(self, context: CallbackContext) -> None:
        if get_run_config().logger.timing_log_level >= 1:
            context.timers_to_log.extend(TIMERS)

    def evaluate(self, *, iteration: int, **unused: object) -> None:
        """Megatron's `run_eval`, which it calls at every `--eval-interval` and once more at the end."""
        self.worker.evaluate(iteration)

    def on_train_end(self, context: CallbackContext) -> None:
        if self.settings.only_collects:  # Megatron would not, and the same command would sample everything again
            self.worker.saving.save_unless_saved(context.train_state.iteration)

    def close(self) -> None:
        """Release what the worker opened, also if building it failed half-way."""
        self._cleanup.close()

    def finish_saving(self) -> None:
        if self._worker is not None:  # --ckpt-convert-format exits before there is any
            self._worker.saving.wait()

    def last_words(self) -> str:
        """For a run that has reached its last step."""
        cause = self._worker.progress.finish() if self._worker and self._worker.progress else None
        outcome = "done" if cause is None else f"ended without one update: {cause}"
        return f"{outcome}; results are in {self.settings.output_dir}"
