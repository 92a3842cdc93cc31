"""The hooks around Megatron's step: collect and pack before it, record after it, evaluate between."""

import time
from datetime import timedelta
from typing import Any

import torch
from megatron.core.num_microbatches_calculator import reconfigure_num_microbatches_calculator
from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.utils import unwrap_model
from megatron.training import get_timers
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config
from megatron.training.training import force_param_sync, set_seqlen_stats_in_iteration

from megatron_rl.device.machine import current_device, peak_memory_bytes
from megatron_rl.models.export import write_export
from megatron_rl.models.weights import gather_weights
from megatron_rl.rollout import Group
from megatron_rl.training import diagnostics
from megatron_rl.training.batches import Batch, make_batches
from megatron_rl.training.collector import Collector
from megatron_rl.training.console import Console
from megatron_rl.training.model_source import ModelSource
from megatron_rl.training.passes import compute_outputs
from megatron_rl.training.ranks import Ranks
from megatron_rl.training.record import Record
from megatron_rl.training.saving import Saving
from megatron_rl.training.second_model import SecondModel
from megatron_rl.training.settings import Settings
from megatron_rl.training.sources import Environments, LiveRollouts, Replay
from megatron_rl.training.step import MicroBatch
from megatron_rl.training.workbench import MegatronWorkbench

_TIMERS = ("rl/generate", "rl/pack", "rl/logprobs")


class Trainer(Callback):
    def __init__(
        self,
        settings: Settings,
        console: Console,
        environments: Environments | None,
        replay: Replay | None,
        reference: ModelSource | None,
        reward_model: ModelSource | None,
    ) -> None:
        self.settings = settings
        self._console, self._environments, self._replay = console, environments, replay
        self._reference, self._reward_model = reference, reward_model
        self._batches: list[Batch] = []
        self.live: LiveRollouts | None = None

    def on_data_init_start(self, context: CallbackContext) -> None:
        """The policy is built and its checkpoint loaded."""
        self._config = config = get_run_config()
        self._context, self._model, self._optimizer = context, context.model, context.optimizer
        for chunk in self._model:
            chunk.to(current_device())  # a model that is only evaluated has not been moved
        timeout = timedelta(minutes=config.dist.distributed_timeout_minutes)
        self._ranks = Ranks(config.model.transformer.sequence_parallel, timeout)
        self._reference_model = self._reference.build(self._model) if self._reference else None
        if self._environments is not None:
            self.live = LiveRollouts(self._environments, self._model, self.settings, self._ranks, self._console)
        start = context.train_state.iteration
        self._record = Record(self.settings.output_dir, self._ranks, start)
        self._second = None
        if (spec := self.settings.algorithm.reward_model) is not None and self._reward_model is not None:
            self._second = SecondModel(spec, self._reward_model, self._model, self.settings.head)
            if start and spec.optimisation is not None:
                self._second.load(start)
        self._saving = Saving(context, self._second)
        bench = MegatronWorkbench(self.settings, self._ranks, self._model, self._reference_model, self._second)
        self._collector = Collector(
            self.settings, self._ranks, self._console, self._record, bench, self.live, self._replay
        )
        if self._record.superseded:
            self._console.say(f"what an earlier attempt wrote is now in {self._record.superseded}")
        if start and config.validation.skip_train:
            self._console.say(f"evaluating the checkpoint of step {start}")
        elif start:
            left = max(0, self.settings.schedule.iterations - start)
            self._console.say(f"continuing from the checkpoint of step {start}, with {left} steps left")

    def on_train_start(self, context: CallbackContext) -> None:
        if context.train_state.iteration == 0 and self.settings.evaluation.before_training:
            self.evaluate(iteration=0)

    def next_train_iterator(self, iteration: int, previous: Any) -> Any:
        """This step's bins, from a new collection if the last is used up."""
        self._started = time.perf_counter()
        self._metrics = {"time/generate": 0.0}
        self._sync_parameters()
        schedule = self.settings.schedule
        collection, step = divmod(iteration, schedule.steps_per_collection)
        if step == 0 or not self._batches:
            get_timers()("rl/generate", log_level=1).start()
            with self._saving.if_rewards_fail(iteration):
                groups, self._collection_metrics, seconds = self._collector.collect(collection, iteration)
            get_timers()("rl/generate").stop()
            self._metrics["time/generate"] = seconds
            self._prepare(groups, step, iteration)
        self._batch = batch = self._batches[step % schedule.batches]
        for chunk in self._model:  # in training mode, filler bins would move the routers' biases
            chunk.train(batch.computed_loss_tokens > 0)

        first_replica, first_shard = self._ranks.replica == 0, self._ranks.sharding.shard == 0
        self._micro_batches = [
            MicroBatch(
                bin,
                batch,
                self.settings.head,
                self.settings.algorithm,
                is_first_shard=first_shard,
                counts=index == 0 and first_replica,
                samples=schedule.batch_size,
                sums={},
            )
            for index, bin in enumerate(batch.bins)
        ]
        self._set_batch_size(len(batch.bins) * self._ranks.replicas, micro_batch_size=1)
        set_seqlen_stats_in_iteration(sum(batch.segment_lengths), sum(n * n for n in batch.segment_lengths))
        iterators = [RerunDataIterator(iter(self._micro_batches)) for _ in self._model]
        return iterators if len(iterators) > 1 else iterators[0]

    def before_optimizer_step(self, *, optimizer: Any, **unused: Any) -> None:
        """Goes in as Megatron's `tensor_metric_observer`, its one hook between backward and the update."""
        # The learning-rate schedule advances by the batch size, which must not be the number of bins.
        self._set_batch_size(self.settings.schedule.batch_size, self._config.train.micro_batch_size)
        scheduler, step = self._context.scheduler, self.settings.schedule.batch_size
        if self.settings.algorithm.warms_up_ahead and scheduler.num_steps < scheduler.lr_warmup_steps:
            ahead = min(step, scheduler.lr_warmup_steps - scheduler.num_steps)
            scheduler.step(ahead)  # sets the rate
            scheduler.num_steps -= ahead
        self._metrics["lr"] = get_canonical_lr_for_logging(optimizer.param_groups) or 0.0
        if self._batch.computed_loss_tokens == 0:
            _skip_next_update(optimizer)

    def on_train_step_end(self, context: CallbackContext) -> None:
        ranks, batch = self._ranks, self._batch
        losses = {name: float(value) for name, value in context.loss_dict.items()}
        tokens = diagnostics.TokenSummary.of(self._micro_batches) if ranks.reports_loss else None
        everyone = ranks.gather((losses, tokens, peak_memory_bytes(), self._metrics, self._started_ago()))
        all_losses, all_tokens, memory, timings, seconds = zip(*everyone, strict=True)
        summaries = [summary for summary in all_tokens if summary]
        losses = all_losses[-1]
        own = diagnostics.loss_metrics(summaries)
        if context.loss_dict:  # Megatron's log line shows them too
            context.loss_dict.update({name: torch.tensor(own[name], device=current_device()) for name in own})
        losses |= own
        slowest = {name: max(own[name] for own in timings) for name in self._metrics}
        training = max(seconds) - slowest["time/generate"]
        metrics = {
            **losses,
            **({} if context.grad_norm is None else {"grad_norm": float(context.grad_norm)}),
            **self._collection_metrics,
            **diagnostics.token_metrics(summaries),
            **slowest,
            "rl/bins": len(batch.bins) * ranks.replicas,
            "rl/computed_tokens": sum(batch.segment_lengths),
            "time/step": max(seconds),
            "time/train": training,
            "throughput/trained_tokens_per_s": sum(batch.segment_lengths) / training,
            "memory/peak_gb": max(memory) / 1e9,
        }
        iteration = context.train_state.iteration + 1
        self._record.metrics(iteration, metrics, logged_by_megatron=losses)
        self._console.step(iteration, self.settings.schedule.iterations, metrics)
        self._export(iteration)

    def on_log(self, context: CallbackContext) -> None:
        if self._config.logger.timing_log_level >= 1:
            context.timers_to_log.extend(_TIMERS)

    def evaluate(self, *, iteration: int, **unused: Any) -> None:
        """Megatron's `run_eval`, which it calls at every `--eval-interval` and once more at the end."""
        if self.live is None or not self._environments or not self._environments.held_out:
            return
        if self._record.has_evaluation(iteration):
            return
        self._sync_parameters()
        with self._saving.if_rewards_fail(iteration):
            self._collector.evaluate(iteration)

    def close(self) -> None:
        if self.live is not None:
            self.live.close()

    def _prepare(self, groups: list[Group], step: int, iteration: int) -> None:
        """Pack the collection, and take the log-probs that must come from weights other than the current."""
        timers, schedule, algorithm = get_timers(), self.settings.schedule, self.settings.algorithm
        timers("rl/pack", log_level=1).start()
        self._batches = make_batches(
            groups if algorithm.trains_policy(iteration) else [],
            self.settings,
            self._ranks,
            lambda count: [count * batch // schedule.batches for batch in range(schedule.batches)],
            algorithm.has_gradient,
            algorithm.mask_cut_off,
        )
        timers("rl/pack").stop()

        timers("rl/logprobs", log_level=1).start()
        head, steps_left = self.settings.head.without_entropy(), schedule.iterations - iteration
        for later in range(step, min(schedule.steps_per_collection, step + min(steps_left, schedule.batches))):
            batch = self._batches[later % schedule.batches]
            if batch.computed_loss_tokens == 0:
                continue
            if algorithm.needs_reference and self._reference_model is not None:
                for bin, logprobs in zip(
                    batch.bins, compute_outputs(self._reference_model, batch.bins, head), strict=False
                ):
                    bin.reference_logprobs = logprobs
            if later > step and algorithm.needs_old_logprobs:  # the first batch's training pass gives its own
                for bin, logprobs in zip(batch.bins, compute_outputs(self._model, batch.bins, head), strict=False):
                    bin.old_logprobs = logprobs
        timers("rl/logprobs").stop()

    def _export(self, iteration: int) -> None:
        export = self.settings.export
        if export is not None and (iteration % export.interval == 0 or iteration == self.settings.schedule.iterations):
            self._sync_parameters()
            tensors = gather_weights(export.model, unwrap_model(self._model))
            folder, dtype = self.settings.output_dir / "hf" / f"iter_{iteration:07d}", self._config.model.params_dtype
            write_export(export.model, tensors, folder, dtype, self._ranks.rank, self._ranks.gather)

    def _sync_parameters(self) -> None:
        """An overlapped gather fetches a weight when its layer is called, and the head calls no layer."""
        if self._optimizer is not None and self._config.optimizer.overlap_param_gather:
            force_param_sync(self._model, self._optimizer)

    def _set_batch_size(self, global_batch_size: int, micro_batch_size: int) -> None:
        reconfigure_num_microbatches_calculator(
            self._ranks.rank,
            global_batch_size=global_batch_size,
            micro_batch_size=micro_batch_size,
            data_parallel_size=self._ranks.replicas,
        )

    def _started_ago(self) -> float:
        return time.perf_counter() - self._started


def _skip_next_update(optimizer: Any) -> None:
    """With no gradient, Adam's momentum and weight decay would still move the weights."""

    def step() -> tuple[bool, float, int]:
        del optimizer.step
        return True, 0.0, 0

    optimizer.step = step
