"""The hooks around Megatron's step: collect and pack before it, record after it, evaluate between."""

import functools
import time
from collections.abc import Container
from typing import Any

import torch
from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.utils import unwrap_model
from megatron.training import get_wandb_writer
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config
from megatron.training.training import force_param_sync, set_seqlen_stats_in_iteration

from megatron_rl.device.machine import current_device, peak_memory_bytes
from megatron_rl.device.offload import release_pinned_memory
from megatron_rl.device.patches.adam import skip_next_update
from megatron_rl.device.patches.optimizer_settings import follow_flags
from megatron_rl.device.patches.startup import outlast_wandb
from megatron_rl.metrics import diagnostics
from megatron_rl.metrics.flops import Flops
from megatron_rl.metrics.profile import TIMERS, Profile
from megatron_rl.metrics.progress import Progress, has_updated
from megatron_rl.metrics.record import Record
from megatron_rl.rollout import Group
from megatron_rl.rollouts.collector import Collector
from megatron_rl.rollouts.data_cursor import Course
from megatron_rl.rollouts.sources import Environments, LiveRollouts, Replay
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.bank import Bank
from megatron_rl.storage.checkpoints import iteration_name
from megatron_rl.training import optimizer_hooks
from megatron_rl.training.auxiliary import AuxiliaryModels
from megatron_rl.training.exporting import export_policy
from megatron_rl.training.model_runner import MegatronModelRunner
from megatron_rl.training.model_source import ModelSource
from megatron_rl.training.reference import Reference, ReferenceSource
from megatron_rl.training.saving import Saving
from megatron_rl.training.settings import Continuation, Settings
from megatron_rl.training.step import check_losses, micro_batches


class Trainer(Callback):
    def __init__(
        self,
        settings: Settings,
        console: Console,
        environments: Environments | None,
        replay: Replay | None,
        reference: ReferenceSource | None,
        auxiliary: dict[str, ModelSource],
        continuation: Continuation,
    ) -> None:
        self.settings = settings
        self._console, self._environments, self._replay = console, environments, replay
        self._reference, self._auxiliary = reference, auxiliary
        self._continuation = continuation
        self._reference_model: Reference | None = None
        self._progress: Progress | None = None
        self.live: LiveRollouts | None = None

    def on_setup_start(self, context: CallbackContext) -> None:
        self._config = config = get_run_config()
        if config.train.exit_signal_handler:
            HEARTBEAT.stop_on(config.train.exit_signal, self._console.acknowledge_ctrl_c)

    def on_data_init_start(self, context: CallbackContext) -> None:
        """The policy is built and its checkpoint loaded."""
        config, settings, console, start = self._config, self.settings, self._console, context.train_state.iteration
        self._context, self._model, self._optimizer = context, context.model, context.optimizer
        for chunk in self._model:
            # A model that is only evaluated has not been moved. Even an idle move strips FP8 parameters of their hooks.
            if any(parameter.device != current_device() for parameter in chunk.parameters()):
                chunk.to(current_device())
            if settings.graphs is not None:
                settings.graphs.rest(chunk)
        if start and self._optimizer is not None:
            follow_flags(self._optimizer, config.scheduler.use_checkpoint_opt_param_scheduler)
            if settings.schedule.is_in_samples:
                optimizer_hooks.place_schedule(context.scheduler, context.train_state.consumed_train_samples)
            else:  # as if every earlier step had had this batch size
                optimizer_hooks.place_schedule(context.scheduler, start * settings.schedule.batch_size)
        if start and settings.schedule.is_in_samples:
            config.train.train_iters = settings.schedule.iterations
        if get_wandb_writer():
            outlast_wandb(console.warn_from_any_rank)
        self._ranks = ranks = Ranks(config.model.transformer, settings.fixed_bins)
        self._flops = Flops.of_model(self._model, settings.head.vocab_size, ranks)
        self._reference_model = self._reference.build(self._model, settings, ranks) if self._reference else None
        bank = Bank(self._continuation.bank, console.warn) if self._continuation.bank else None
        if bank is not None:
            bank.contents = ranks.gather(bank.scan(start) if ranks.rank == 0 else {})[0]
        auxiliary = AuxiliaryModels(self._auxiliary, settings, self._model, start)
        if self._environments is not None:  # last, since its cache takes a share of the memory that is left
            self.live = LiveRollouts(self._environments, self._model, self._optimizer, settings, ranks, console, bank)
        saves_optimizer = self._optimizer is not None and config.checkpoint.save_optim
        self._course = Course(self._continuation, settings, ranks, self.live, saves_optimizer)
        self._record = Record(settings.output_dir, ranks, start)
        self._profile = Profile(settings.profile_dir, ranks, start)
        self._saving = Saving(context, settings.checkpointing, ranks, auxiliary, bank, self._course.write)
        bench = MegatronModelRunner(settings, ranks, self._model, self._reference_model, auxiliary.by_name)
        self._collector = Collector(
            settings, ranks, console, self._record, bench, self.live, self._replay, self._profile
        )
        if not (settings.only_collects or config.validation.skip_train):
            earlier = ranks.gather(ranks.rank == 0 and has_updated(settings.output_dir / "metrics.jsonl"))
            self._progress = Progress(settings, console, any(earlier))
        self._announce(start, bank)
        HEARTBEAT.expect_beats(60 * config.dist.distributed_timeout_minutes)

    def on_train_start(self, context: CallbackContext) -> None:
        """A signal may have cut short the evaluation that was due at the checkpoint's step."""
        start, validation = context.train_state.iteration, self._config.validation
        is_due = self.settings.evaluation.before_training
        if start:
            is_at_interval = bool(validation.eval_interval) and start % validation.eval_interval == 0
            is_due = is_at_interval and start >= (validation.start_eval_at_iter or 0)
        if is_due:
            self.evaluate(iteration=start)

    def next_train_iterator(self, iteration: int, previous: Any) -> Any:
        """This step's bins, from a new collection if the last is used up."""
        if self._saving.is_due():
            self._sync_parameters()
            self._saving.save_timed(iteration)
        self._started = time.perf_counter()
        self._metrics = {"time/generate": 0.0}
        later_timeout = self._config.dist.distributed_timeout_seconds_after_init
        if later_timeout and iteration > self._context.train_state.resume_iteration:  # as for Megatron's collectives
            HEARTBEAT.expect_beats(later_timeout)
        self._saving.check(wait=False)
        self._sync_parameters()
        groups = self._course.new_groups(iteration, functools.partial(self._collect, iteration))
        if self.settings.only_collects:
            self._finish_step(
                iteration + 1, {**self._course.position.metrics, **self._metrics, "time/step": self._started_ago()}
            )
            return None
        if groups is not None:
            with self._profile.phase("pack"):
                collection = self._course.pack(groups)
            with self._profile.phase("logprobs"):
                collection.take_logprobs(iteration, self._model, self._reference_model)
        assert self._course.collection is not None
        self._batch = batch = self._course.collection.batch(iteration)
        for chunk in self._model:  # in training mode, filler bins would move the routers' biases
            chunk.train(batch.computed_loss_tokens > 0)

        self._micro_batches = micro_batches(batch, self.settings, self._ranks)
        optimizer_hooks.set_batch_size(len(batch.bins) * self._ranks.replicas, 1, self._ranks)
        set_seqlen_stats_in_iteration(sum(batch.segment_lengths), sum(n * n for n in batch.segment_lengths))
        self._profile.lap(None)
        iterators = [RerunDataIterator(iter(self._micro_batches)) for _ in self._model]
        return iterators if len(iterators) > 1 else iterators[0]

    def before_optimizer_step(self, *, optimizer: Any, **unused: Any) -> None:
        """Goes in as Megatron's `tensor_metric_observer`, its one hook between backward and the update."""
        check_losses(self._micro_batches)
        self._profile.lap("forward_backward")
        # The learning-rate schedule advances by the batch size, which must not be the number of bins.
        batch_size = self.settings.schedule.batch_size
        optimizer_hooks.set_batch_size(batch_size, self._config.train.micro_batch_size, self._ranks)
        if self.settings.algorithm.warms_up_ahead:
            optimizer_hooks.warm_up_ahead(self._context.scheduler, batch_size)
        self._metrics["lr"] = get_canonical_lr_for_logging(optimizer.param_groups) or 0.0
        if self._batch.computed_loss_tokens == 0:
            skip_next_update(optimizer)

    def on_train_step_end(self, context: CallbackContext) -> None:
        self._profile.lap("optimizer")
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
        tflops, peak = self._flops.of_step(batch) / training / ranks.size / 1e12, self.settings.peak_tflops
        metrics = {
            **losses,
            **({} if context.grad_norm is None else {"grad_norm": float(context.grad_norm)}),
            **self._course.position.metrics,
            **diagnostics.token_metrics(summaries),
            **slowest,
            "rl/bins": len(batch.bins) * ranks.replicas,
            "rl/computed_tokens": sum(batch.segment_lengths),
            "time/step": max(seconds),
            "time/train": training,
            "throughput/trained_tokens_per_s": sum(batch.segment_lengths) / training,
            "throughput/tflops_per_gpu": tflops,
            **({"throughput/mfu": tflops / peak} if peak else {}),
            "throughput/trainer_idle_share": slowest["time/generate"] / max(seconds),
            "memory/peak_gb": max(memory) / 1e9,
        }
        self._finish_step(context.train_state.iteration + 1, metrics, logged_by_megatron=losses)

    def on_train_end(self, context: CallbackContext) -> None:
        if self.settings.only_collects:  # Megatron would not, and the same command would collect everything again
            self._saving.save_unless_saved(context.train_state.iteration)

    def on_log(self, context: CallbackContext) -> None:
        if self._config.logger.timing_log_level >= 1:
            context.timers_to_log.extend(TIMERS)

    def evaluate(self, *, iteration: int, **unused: Any) -> None:
        """Megatron's `run_eval`, which it calls at every `--eval-interval` and once more at the end."""
        if self.live is None or not self._environments or not self._environments.held_out:
            return
        if self._record.has_evaluation(iteration):
            return
        self._sync_parameters()
        with self._saving.if_sampling_ends_the_run(iteration), self._profile.phase("evaluate"):
            self._collector.evaluate(iteration)

    def finish_saving(self) -> None:
        if hasattr(self, "_saving"):  # --ckpt-convert-format exits before there is any
            self._saving.check(wait=True)
            self._ranks.gather(None)

    def last_words(self) -> str:
        """For a run that has reached its last step."""
        cause = self._progress.finish() if self._progress else None
        outcome = "done" if cause is None else f"ended without one update: {cause}"
        return f"{outcome}; results are in {self.settings.output_dir}"

    def close(self) -> None:
        if self.live is not None:
            self.live.close()
        if self._reference_model is not None:
            self._reference_model.close()

    def _announce(self, start: int, bank: Bank | None) -> None:
        console = self._console
        if self._record.superseded:
            console.say(f"what an earlier attempt wrote is now in {self._record.superseded}")
        if start and self._config.validation.skip_train:
            console.say(f"evaluating the checkpoint of step {start}")
        elif start:
            left = max(0, self.settings.schedule.iterations - start)
            console.say(f"continuing from the checkpoint of step {start}, with {left} steps left")
        if bank is not None and bank.contents:
            console.say(f"the rollout bank has {len(bank.contents)} finished groups")

    def _collect(self, iteration: int, collection: int) -> tuple[list[Group], dict[str, float]]:
        with self._saving.if_sampling_ends_the_run(iteration):
            groups, metrics, self._metrics["time/generate"] = self._collector.collect(collection, iteration)
            if self._progress is not None:
                self._progress.after_collection(metrics)
        return groups, metrics

    def _finish_step(self, iteration: int, metrics: dict[str, float], logged_by_megatron: Container[str] = ()) -> None:
        self._record.metrics(iteration, metrics, logged_by_megatron)
        self._console.step(iteration, self.settings.schedule.iterations, metrics)
        if self._progress is not None:
            self._progress.after_step(metrics)
        self._export(iteration)
        self._profile.write(iteration)

    def _export(self, iteration: int) -> None:
        export = self.settings.export
        if export is not None and (iteration % export.interval == 0 or iteration == self.settings.schedule.iterations):
            self._sync_parameters()
            with self._profile.phase("export"):
                release_pinned_memory()
                folder = self.settings.output_dir / "hf" / iteration_name(iteration)
                export_policy(export, unwrap_model(self._model), folder, self._ranks)
            self._record.keep_last("hf", self.settings.keep_exports)

    def _sync_parameters(self) -> None:
        """An overlapped gather fetches a weight when its layer is called, and the head calls no layer."""
        if self._optimizer is not None and self._config.optimizer.overlap_param_gather:
            force_param_sync(self._model, self._optimizer)

    def _started_ago(self) -> float:
        return time.perf_counter() - self._started
