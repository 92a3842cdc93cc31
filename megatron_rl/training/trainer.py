"""The hooks around Megatron's step: collect and pack before it, record after it, evaluate between."""

import time
from datetime import timedelta
from typing import Any

from megatron.core.num_microbatches_calculator import reconfigure_num_microbatches_calculator
from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.utils import unwrap_model
from megatron.training import get_timers
from megatron.training.async_utils import maybe_finalize_async_save
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.checkpointing import save_checkpoint
from megatron.training.global_vars import get_run_config
from megatron.training.training import force_param_sync, set_seqlen_stats_in_iteration

from megatron_rl.device.machine import current_device, peak_memory_bytes
from megatron_rl.errors import UserError
from megatron_rl.models.export import write_export
from megatron_rl.models.weights import gather_weights
from megatron_rl.rewards.scorer import failure_report
from megatron_rl.rollout import Group
from megatron_rl.training import diagnostics
from megatron_rl.training.batches import Batch, make_batches
from megatron_rl.training.console import Console
from megatron_rl.training.evaluation import HeldOut
from megatron_rl.training.ranks import Ranks
from megatron_rl.training.record import Record
from megatron_rl.training.reference import Reference
from megatron_rl.training.settings import Settings
from megatron_rl.training.sources import Environments, LiveRollouts, Replay
from megatron_rl.training.step import MicroBatch, compute_logprobs

_TIMERS = ("rl/generate", "rl/pack", "rl/logprobs")


class Trainer(Callback):
    def __init__(
        self,
        settings: Settings,
        console: Console,
        environments: Environments | None,
        replay: Replay | None,
        reference: Reference | None,
    ) -> None:
        self.settings = settings
        self._console, self._environments, self._replay, self._reference = (
            console,
            environments,
            replay,
            reference,
        )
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
        self._start = start = context.train_state.iteration
        self._record = Record(self.settings.output_dir, self._ranks, start)
        if self._record.superseded:
            self._console.say(f"what an earlier attempt wrote is now in {self._record.superseded}")
        if start:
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
            self._prepare(self._collect(collection, iteration), step, schedule.iterations - iteration)
        self._batch = batch = self._batches[step % schedule.batches]

        first_replica, first_shard = self._ranks.replica == 0, self._ranks.sharding.shard == 0
        self._micro_batches = [
            MicroBatch(
                bin,
                batch,
                self.settings.head,
                self.settings.algorithm,
                counts_tokens=index == 0 and first_replica and first_shard,
                counts_samples=index == 0 and first_replica,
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
        self._metrics["lr"] = get_canonical_lr_for_logging(optimizer.param_groups) or 0.0
        if self._batch.computed_loss_tokens == 0:
            _skip_next_update(optimizer)

    def on_train_step_end(self, context: CallbackContext) -> None:
        ranks, batch = self._ranks, self._batch
        losses = {name: float(value) for name, value in context.loss_dict.items()}
        tokens = diagnostics.TokenSummary.of(self._micro_batches) if ranks.reports_loss else None
        everyone = ranks.gather((losses, tokens, peak_memory_bytes(), self._metrics, self._started_ago()))
        all_losses, all_tokens, memory, timings, seconds = zip(*everyone, strict=True)
        losses = all_losses[-1]
        slowest = {name: max(own[name] for own in timings) for name in self._metrics}
        training = max(seconds) - slowest["time/generate"]
        metrics = {
            **losses,
            **({} if context.grad_norm is None else {"grad_norm": float(context.grad_norm)}),
            **self._collection_metrics,
            **diagnostics.token_metrics([summary for summary in all_tokens if summary]),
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
        summaries = self._record_groups("eval", iteration, self.live.evaluate(iteration))
        self._check_failures(summaries, iteration, "eval")
        for result in HeldOut.by_environment(summaries):
            self._record.metrics(iteration, result.metrics)
            self._console.say(f"held-out at step {iteration}:  {result}")

    def close(self) -> None:
        if self.live is not None:
            self.live.close()

    def _collect(self, collection: int, iteration: int) -> list[Group]:
        """This rank's groups, with their advantages, recorded and summarised."""
        get_timers()("rl/generate", log_level=1).start()
        if self._replay is not None:
            groups = self._replay.collect(collection, self._ranks)
        else:
            assert self.live is not None
            groups = self.live.collect(collection, iteration)
        for group in groups:
            for rollout, advantage in zip(group.rollouts, self.settings.algorithm.advantages(group), strict=True):
                rollout.advantage = advantage
        summaries = self._record_groups("rollouts", iteration + 1, groups)
        get_timers()("rl/generate").stop()
        self._metrics["time/generate"] = self._started_ago()

        self._collection_metrics = diagnostics.collection_metrics(summaries, iteration)
        if self._replay is None and self.live is not None:
            self._check_failures(summaries, iteration, "rollouts")
            self._collection_metrics["rl/overlong_prompts_skipped"] = sum(self._ranks.gather(self.live.skipped_prompts))
            sampled = sum(sum(summary.lengths) for summary in summaries)
            self._metrics["throughput/generated_tokens_per_s"] = sampled / self._metrics["time/generate"]
        return groups

    def _record_groups(self, folder: str, iteration: int, groups: list[Group]) -> list[diagnostics.GroupSummary]:
        """Write every rank's groups to one file, and return all of their summaries in order."""
        by_rank = self._ranks.gather([diagnostics.GroupSummary.of(group) for group in groups])
        held = sorted((summary.index, rank, summary) for rank, own in enumerate(by_rank) for summary in own)
        self._record.rollouts(folder, iteration, groups, holders=[rank for _, rank, _ in held])
        return [summary for _, _, summary in held]

    def _check_failures(self, summaries: list[diagnostics.GroupSummary], iteration: int, folder: str) -> None:
        """Every rank comes to the same decision, so together they can still save the steps that are done."""
        share, report = failure_report(failure for summary in summaries for failure in summary.failures)
        if share > self.settings.max_failed_share:
            interval, state = self._config.checkpoint.save_interval, self._context.train_state
            if iteration > self._start and not (interval and iteration % interval == 0):
                self._sync_parameters()
                flops = state.num_floating_point_operations_so_far
                save_checkpoint(iteration, self._model, self._optimizer, self._context.scheduler, flops)
            maybe_finalize_async_save(blocking=True)
            again = f"the same command continues from step {iteration}" if iteration > self._start else "run it again"
            raise UserError(f"{report}; fix that (see {self.settings.output_dir / folder}), then {again}")
        if share:
            self._console.warn(report)
        elif not any(summary.rewards for summary in summaries):
            self._console.warn("no reward applied to any response: every score was None")

    def _prepare(self, groups: list[Group], step: int, steps_left: int) -> None:
        """Pack the collection, and take the log-probs that must come from weights other than the current."""
        timers, schedule, head = get_timers(), self.settings.schedule, self.settings.head
        timers("rl/pack", log_level=1).start()
        self._batches = make_batches(groups, self.settings, self._ranks)
        timers("rl/pack").stop()

        timers("rl/logprobs", log_level=1).start()
        upcoming = range(step, min(schedule.steps_per_collection, step + min(steps_left, schedule.batches)))
        for later in upcoming:
            bins = self._batches[later % schedule.batches].bins
            if self._reference_model is not None:
                for bin, logprobs in zip(bins, compute_logprobs(self._reference_model, bins, head), strict=False):
                    bin.reference_logprobs = logprobs
            if later > step:  # the first batch's own training pass gives its old log-probs
                for bin, logprobs in zip(bins, compute_logprobs(self._model, bins, head), strict=False):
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
