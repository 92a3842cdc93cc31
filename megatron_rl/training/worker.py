"""One rank's work around each of Megatron's steps: get rollouts and pack them before it, record after it."""

import contextlib
import time
from collections.abc import Container
from dataclasses import dataclass, field, replace

import torch
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
from megatron.training.callbacks import CallbackContext
from megatron.training.global_vars import get_run_config
from megatron.training.training import force_param_sync, set_seqlen_stats_in_iteration

from megatron_rl.device.machine import current_device
from megatron_rl.device.patches.checkpoints import around_saving
from megatron_rl.device.patches.optimizer import skip_next_update
from megatron_rl.diagnosis.watch import Watch
from megatron_rl.metrics.evaluation import report_held_out, reward_model_scores
from megatron_rl.metrics.profile import Profile
from megatron_rl.metrics.progress import Progress, has_updated
from megatron_rl.metrics.record import Record
from megatron_rl.metrics.step import Flops, StepReport, TokenSummary
from megatron_rl.rollouts.data_cursor import Continuation, DataCursor
from megatron_rl.rollouts.demonstrations import Demonstrations, DemonstrationSource
from megatron_rl.rollouts.live import LiveSettings, LiveSource
from megatron_rl.rollouts.manager import RolloutBatch, RolloutManager
from megatron_rl.rollouts.policy import Policy
from megatron_rl.rollouts.recorder import RolloutRecorder
from megatron_rl.rollouts.replay import Replay, ReplaySource
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.bank import Bank
from megatron_rl.training.auxiliary import LoadedModel, MegatronModelRunner
from megatron_rl.training.batches import Batch, Work
from megatron_rl.training.held_out import conversation_loss, teacher_kl
from megatron_rl.training.model_source import ModelSource
from megatron_rl.training.reference import ReferenceSource
from megatron_rl.training.saving import Saving
from megatron_rl.training.settings import Settings
from megatron_rl.training.step import MicroBatch, check_losses, resume_schedule, set_batch_size, warm_up_ahead
from megatron_rl.training.teachers import TeacherSources
from megatron_rl.training.terms import Terms


@dataclass
class _Step:
    """The step under way."""

    started: float = field(default_factory=time.perf_counter)
    metrics: dict[str, float] = field(default_factory=dict)
    micro_batches: list[MicroBatch] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    """One for each term of the loss."""

    @property
    def work(self) -> Work:
        return Work(*map(sum, zip(*(batch.work for batch in self.batches), strict=True)))

    @property
    def loss_tokens(self) -> int:
        return sum(batch.computed_loss_tokens for batch in self.batches)

    def timed_metrics(self) -> dict[str, float]:
        return self.metrics | {"time/step": time.perf_counter() - self.started}


class Worker:
    def __init__(
        self,
        settings: Settings,
        console: Console,
        live: LiveSettings | None,
        replay: Replay | None,
        demonstrations: Demonstrations | None,
        reference: ReferenceSource | None,
        teachers: TeacherSources | None,
        auxiliary: dict[str, ModelSource],
        continuation: Continuation,
        context: CallbackContext,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """Every rank builds one, around the model in `context`. What must be closed goes on `cleanup`."""
        self._settings, self._console, self._context, self.model = settings, console, context, context.model
        self._config = config = get_run_config()
        start, algorithm, batching = context.train_state.iteration, settings.algorithm, settings.batching
        self._place_model()
        if start:
            resume_schedule(context, settings.schedule)
        self._ranks = ranks = Ranks(config.model.transformer, settings.fixed_bins)
        self._flops = Flops(self.model, settings.head.vocab_size, ranks)

        policy = Policy(self.model, settings.head, batching.route_shape, batching.packer.bins_multiple, ranks)
        self._policy, self._reference = policy, reference.build(policy, cleanup) if reference else None
        self._teachers = teachers.build(policy, cleanup) if teachers else []
        models = {
            name: LoadedModel(name, spec, auxiliary[name], policy, start)
            for name, spec in algorithm.auxiliary_models.items()
            if spec is not None and name in auxiliary
        }
        self._runner = MegatronModelRunner(policy, self._reference, models, batching, settings.schedule)

        bank = None
        if continuation.bank is not None:
            bank = Bank(replace(continuation.bank, repeats_order=not (live and live.lag.patience)), console.warn)
            bank.contents = ranks.gather(bank.scan(start) if ranks.rank == 0 else {})[0]
            bank.calls.contents = ranks.gather(bank.calls.scan(start) if ranks.rank == 0 else {})[0]
        self._recorder = recorder = RolloutRecorder(
            settings.output_dir, settings.keep_rollouts, ranks, console, algorithm.learns_from == "rewards"
        )
        # After all models, since the generator's cache takes a share of the memory that is left.
        self.live = LiveSource(live, policy, context.optimizer, bank, recorder, console) if live else None
        if self.live is not None:
            cleanup.callback(self.live.close)
        self._record = Record(settings.output_dir, ranks, start)
        self._watch = Watch(settings.output_dir, console.warn, console.say) if ranks.rank == 0 else None
        self._profile = Profile(settings.profile_dir, ranks, start)
        self._demonstrations = DemonstrationSource(demonstrations, ranks) if demonstrations else None
        is_supervised = algorithm.learns_from == "demonstrations"
        source = ReplaySource(replay, ranks) if replay else self._demonstrations if is_supervised else self.live
        source = source or self._demonstrations  # an evaluation of conversations alone
        assert source is not None
        self._beside = self._demonstrations if source is not self._demonstrations else None
        data = live or demonstrations
        cursor = DataCursor(continuation, settings.schedule, data.mix if data else None)
        self._rollouts = RolloutManager(
            cursor, source, algorithm, settings.seed, recorder, self._profile, ranks, console
        )

        pushes = settings.export.begin_pushing(settings.output_dir, ranks, console.warn) if settings.export else None
        self.saving = Saving(
            context, settings.checkpointing, continuation.identity, cursor, ranks, models, bank, pushes
        )
        around_saving(lambda step, save_policy: self.saving.save(step, save_policy, self._packed), HEARTBEAT.beat)
        may_stall = algorithm.learns_from == "rewards" or algorithm.filter.is_active
        trains = not (settings.only_collects or config.validation.skip_train)
        self.progress = self._watch_progress() if trains and may_stall else None
        self._packed: Terms | None = None
        self._step = _Step()
        self._announce(start, bank)

    def begin_step(self, iteration: int) -> list[MicroBatch] | None:
        """This step's bins, from a new rollout batch if the last is used up. None in a run that only samples."""
        if self.saving.is_due():
            self._sync_parameters()
            self.saving.save_timed(iteration)
        samples = self._settings.algorithm.learns_from != "demonstrations"
        self._step = step = _Step(metrics={"time/generate": 0.0} if samples else {})
        later_timeout = self._config.dist.distributed_timeout_seconds_after_init
        if later_timeout and iteration > self._context.train_state.resume_iteration:  # as for Megatron's collectives
            HEARTBEAT.expect_beats(later_timeout)
        self.saving.check(wait=False)
        self._sync_parameters()
        is_used_up = self._rollouts.cursor.at(iteration).began_at is None
        if self._settings.only_collects:
            if is_used_up:
                self._next_rollout_batch(iteration)
            self._finish_step(iteration + 1, self._rollouts.cursor.position.metrics | step.timed_metrics())
            return None
        if is_used_up or self._packed is None:
            self._packed = None  # so that generation has its memory
            self._packed = self._pack(self._next_rollout_batch(iteration), iteration)

        step.micro_batches, step.batches = self._packed.micro_batches(iteration)
        for chunk in self.model:  # in training mode, filler bins would move the routers' biases
            chunk.train(step.loss_tokens > 0)
        set_batch_size(len(step.micro_batches) * self._ranks.replicas, 1, self._ranks)
        set_seqlen_stats_in_iteration(step.work.tokens, round(2 * step.work.attended_pairs))
        self._profile.lap(None)
        return step.micro_batches

    def _next_rollout_batch(self, iteration: int) -> RolloutBatch:
        """Prompts → scored rollouts with advantages → whatever the algorithm's own models add to them."""
        with self.saving.if_sampling_ends_the_run(iteration):
            batch = self._rollouts.next_batch(iteration)
            if batch.is_restored:
                return batch
            if "time/generate" in self._step.metrics:
                self._step.metrics["time/generate"] = batch.seconds
            if not self._settings.only_collects:
                self._runner.iteration = iteration
                with self._profile.phase("prepare"):
                    batch.metrics |= self._settings.algorithm.prepare(batch.groups, self._runner)
            metrics = self._rollouts.record(batch)
            if self.progress is not None:
                self.progress.after_rollout_batch(metrics)
        return batch

    def _pack(self, batch: RolloutBatch, iteration: int) -> Terms:
        with self._profile.phase("pack"):
            number = self._rollouts.cursor.position.collection
            beside = self._beside.read(number) if self._beside and self._beside.trains else None
            terms = Terms(batch, beside, self._teachers, self._settings, self._policy)
        with self._profile.phase("logprobs"):
            terms.compute_logprobs(iteration, self._reference)
        return terms

    def before_update(self, optimizer: MegatronOptimizer) -> None:
        check_losses(self._step.micro_batches)
        self._profile.lap("forward_backward")
        # The learning-rate schedule advances by the batch size, which must not be the number of bins.
        batch_size = self._settings.schedule.batch_size
        set_batch_size(batch_size, self._config.train.micro_batch_size, self._ranks)
        if self._settings.algorithm.warms_up_ahead:
            warm_up_ahead(self._context.scheduler, batch_size)
        self._step.metrics["lr"] = get_canonical_lr_for_logging(optimizer.param_groups) or 0.0
        if self._step.loss_tokens == 0:
            skip_next_update(optimizer)

    def end_step(self, iteration: int, loss_dict: dict[str, torch.Tensor], grad_norm: float | None) -> None:
        """`iteration` steps are now done."""
        self._profile.lap("optimizer")
        step, ranks, algorithm = self._step, self._ranks, self._step.micro_batches[0].algorithm
        bins = [micro.bin for micro in step.micro_batches if micro.algorithm is algorithm]
        tokens = TokenSummary(bins, [micro.sums for micro in step.micro_batches]) if ranks.reports_loss else None
        report = StepReport(loss_dict, tokens, step.timed_metrics(), ranks)
        if loss_dict:  # Megatron's log line shows them too
            loss_dict |= {name: torch.tensor(own, device=current_device()) for name, own in report.algorithm.items()}
        computed, attended_pairs = step.work
        flops = self._flops.of_step(computed, step.loss_tokens, attended_pairs) / ranks.size
        metrics = {
            **report.losses,
            **({} if grad_norm is None else {"grad_norm": float(grad_norm)}),
            **self._rollouts.cursor.position.metrics,
            **report.metrics(len(step.micro_batches) * ranks.replicas, computed, flops, self._settings.peak_tflops),
        }
        self._finish_step(iteration, metrics, logged_by_megatron=report.losses)

    def evaluate_if_due(self, start: int) -> None:
        """Before the first step. A signal may have cut short the evaluation that was due at the checkpoint's step."""
        validation = self._config.validation
        if start:
            is_at_interval = bool(validation.eval_interval) and start % validation.eval_interval == 0
            is_due = is_at_interval and start >= (validation.start_eval_at_iter or 0)
        else:
            is_due = not (validation.start_eval_at_iter or self._settings.only_collects)
        if is_due:
            self.evaluate(start)

    def evaluate(self, iteration: int) -> None:
        live, conversations = (own is not None and own.has_held_out for own in (self.live, self._demonstrations))
        if not (live or conversations) or self._record.has_evaluation(iteration):
            return
        self._sync_parameters()
        with self.saving.if_sampling_ends_the_run(iteration), self._profile.phase("evaluate"):
            metrics = self._evaluate_responses(iteration) if live else {}
            if conversations:
                metrics |= self._evaluate_conversations(iteration)
            self._record.metrics(iteration, metrics)  # at once, or a resumed run would take half of it for all
        if self._watch is not None:
            self._watch.add(iteration, metrics)

    def _evaluate_responses(self, iteration: int) -> dict[str, float]:
        assert self.live is not None
        groups, algorithm = self.live.sample_held_out(iteration), self._settings.algorithm
        summaries = self._recorder.record("eval", iteration, groups)
        self._recorder.warn_of_failures(summaries)
        has_reward_model = algorithm.reward_model is not None and not self._settings.only_collects
        more = reward_model_scores(groups, algorithm, self._runner) if has_reward_model else {}
        if self._teachers:
            for env_id, kl in teacher_kl(groups, self._teachers, self._policy, self._settings.batching).items():
                more[env_id] = more.get(env_id, {}) | {"kl": kl.value}
        return report_held_out(iteration, summaries, more, self._console, algorithm.learns_from == "rewards")

    def _evaluate_conversations(self, iteration: int) -> dict[str, float]:
        assert self._demonstrations is not None
        losses = conversation_loss(self._demonstrations.read_held_out(), self._policy, self._settings.batching)
        for env_id, (loss, rows) in losses.items():
            self._console.say(f"held-out at step {iteration}:  {env_id}  loss {loss:.4f}  {rows} conversations")
        return {f"eval/{env_id}/loss": loss.value for env_id, loss in losses.items()}

    def _finish_step(self, iteration: int, metrics: dict[str, float], logged_by_megatron: Container[str] = ()) -> None:
        self._record.metrics(iteration, metrics, logged_by_megatron)
        schedule = self._settings.schedule
        self._console.step(iteration, schedule.iterations, metrics, schedule.steps_per_rollout_batch)
        if self.progress is not None:
            self.progress.after_step(metrics)
        if self._watch is not None:
            self._watch.add(iteration, metrics)
        self._export(iteration)
        self._profile.write(iteration)

    def _export(self, iteration: int) -> None:
        export = self._settings.export
        if export is not None and (iteration % export.interval == 0 or iteration == self._settings.schedule.iterations):
            self._sync_parameters()
            with self._profile.phase("export"):
                models, pushes = self.saving.auxiliary.values(), self.saving.pushes
                export.write(self.model, self._settings.output_dir, iteration, self._ranks, models, pushes)

    def _sync_parameters(self) -> None:
        """An overlapped gather fetches a weight when its layer is called, and the head calls no layer."""
        if self._context.optimizer is not None and self._config.optimizer.overlap_param_gather:
            force_param_sync(self.model, self._context.optimizer)

    def _place_model(self) -> None:
        for chunk in self.model:
            # A model that is only evaluated has not been moved. Even an idle move strips FP8 parameters of their hooks.
            if any(parameter.device != current_device() for parameter in chunk.parameters()):
                chunk.to(current_device())
            if self._settings.graphs is not None:
                self._settings.graphs.rest(chunk)

    def _watch_progress(self) -> Progress:
        folder, schedule, limit = self._settings.output_dir, self._settings.schedule, self._settings.max_empty_batches
        if limit is None and self._beside and self._beside.trains:  # conversations carry a run until rewards come
            limit = 0
        earlier = any(self._ranks.gather(self._ranks.rank == 0 and has_updated(folder / "metrics.jsonl")))
        return Progress(schedule.prompts, schedule.group_size, limit, folder, self._console, earlier)

    def _announce(self, start: int, bank: Bank | None) -> None:
        console = self._console
        if self._record.superseded:
            console.say(f"what an earlier attempt wrote is now in {self._record.superseded}")
        if start and self._config.validation.skip_train:
            console.say(f"evaluating the checkpoint of step {start}")
        elif start:
            left = max(0, self._settings.schedule.iterations - start)
            console.say(f"continuing from the checkpoint of step {start}, with {left} steps left")
        if bank is not None and bank.contents:
            console.say(f"the rollout bank has {len(bank.contents)} finished groups")
        if bank is not None and (unfinished := bank.calls.contents.keys() - bank.contents.keys()):
            calls = sum(len(bank.calls.contents[group]) for group in unfinished)
            console.say(f"the rollout bank has {calls} finished model calls of {len(unfinished)} unfinished groups")
