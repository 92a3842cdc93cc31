"""From the command line to Megatron's run config and a trainer, with every check that needs no weights.

In this package `resolve_*` returns new flags with defaults derived, `*_of` builds a component's settings, and
`check_*` refuses or warns. None of them changes the flags that it is given.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron.training.callbacks import CallbackContext
from megatron.training.config import PretrainConfigContainer
from torch.distributed import Store

from megatron_rl.config import continuation, datasets, layout, megatron_args, models, replay, sizes, teachers, vllm
from megatron_rl.config.algorithm import adopt_preset, build_algorithm
from megatron_rl.config.environments import check_held_out, evaluation_of, on_generator_ranks, resolve_environments
from megatron_rl.config.file import CONFIG_FILE, write_config
from megatron_rl.config.fit import Fit
from megatron_rl.config.folders import Claim, resolve_output_dir
from megatron_rl.config.generator_ranks import split_launch
from megatron_rl.config.identity import describe_run
from megatron_rl.config.job import resolve_job, resolve_model
from megatron_rl.config.parsing import parse_flags
from megatron_rl.config.settings import checkpointing_of, settings_of
from megatron_rl.config.start import resolve_start
from megatron_rl.config.summary import summarise
from megatron_rl.device.install import install, keep_logits_in_float32
from megatron_rl.device.patches.checkpoints import checkpoint_only, rescale_saved_schedule
from megatron_rl.errors import UserError
from megatron_rl.jsonl import JsonObject
from megatron_rl.models.lora import is_adapter
from megatron_rl.rollouts.generator_ranks import GeneratorRanks
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.launch import FirstRank
from megatron_rl.runtime.out_of_memory import explain_lack_of_memory
from megatron_rl.storage import hub
from megatron_rl.storage.checkpoints import CheckpointFolder
from megatron_rl.storage.state import Identity
from megatron_rl.training.trainer import Trainer
from megatron_rl.training.worker import Worker

_START_UP_SECONDS = 3600  # downloading and loading weights give no sign of progress


def assemble(
    words: Sequence[str], store: Store, console: Console, claim: Claim
) -> tuple[PretrainConfigContainer, Trainer]:
    install()
    flags = parse_flags(words)

    # Where the run writes, and the weights that it starts from.
    on_first_rank = FirstRank(store, flags.rank, 1 if flags.rl_dry_run else flags.world_size)
    flags, sides = split_launch(flags, store)
    flags, output_dir = resolve_output_dir(flags, on_first_rank)
    save = None if flags.skip_train else Path(flags.save)
    if not flags.rl_dry_run:
        on_first_rank(lambda: claim.take(output_dir, save, creates=False))
    started, start = resolve_start(flags, output_dir, on_first_rank)
    HEARTBEAT.checkpoint = start.iteration if start.is_own else 0

    # What follows from the flags, the model and the machine.
    flags, declared = adopt_preset(started)
    file = datasets.EnvironmentFile(flags, declared.kind)
    if declared.kind.learns_from == "demonstrations":
        flags = datasets.resolve_supervised(flags, file.entries)
    flags, graphs = resolve_model(flags, start)
    if flags.langrl_env_config is None and (flags.rl_replay_rollouts is None or flags.skip_train):
        raise UserError("there are no prompts; pass --langrl-env-config ENV.yaml, or train on --rl-replay-rollouts DIR")
    if (flags.world_size > 1 or sides) and not flags.rl_dry_run:
        HEARTBEAT.expect_beats(max(_START_UP_SECONDS, 60 * flags.distributed_timeout_minutes))
    checkpointing = checkpointing_of(flags)
    if recorded := replay.recorded_files(flags, output_dir):
        flags = replay.adopt_recorded_sizes(flags, recorded[0])
    flags = sizes.resolve_batch_size(layout.resolve_training_layout(flags))
    flags = sizes.resolve_lengths(flags)
    tokenizer = models.load_tokenizer(flags, start)
    flags = models.resolve_vocabulary(flags, tokenizer)
    if flags.rl_epochs and not flags.skip_train:
        flags = datasets.resolve_epochs(flags, start, declared.kind, file.opened(flags, tokenizer))
    schedule = sizes.schedule_of(flags, start)
    algorithm = build_algorithm(declared, flags, schedule)
    named = teachers.name_teachers(flags, algorithm, file.entries if algorithm.learns_from == "teacher" else [])
    job = resolve_job(flags, start, algorithm, graphs, named, file.entries)
    flags, memory = job.flags, job.memory
    generation = layout.inference_layout(flags)

    # Megatron's configs, and the trainer's settings.
    flags = megatron_args.validated(flags)
    with megatron_args.megatron_checks():
        config = megatron_args.set_run_config(flags, models.policy_config(flags, start), memory.frees_gradients)
        if graphs is not None:
            graphs.enable(config.model)
        if flags.rl_fp32_logits and (flags.bf16 or flags.fp16):
            keep_logits_in_float32()
        if flags.rl_lora_rank:
            checkpoint_only(is_adapter)
        if start.optimizer and not schedule.is_in_samples and start.optimizer.batch_size != schedule.batch_size:
            rescale_saved_schedule(start.optimizer.batch_size, schedule.batch_size)
        settings = settings_of(
            flags, config.model.transformer, start, output_dir, schedule, algorithm, checkpointing, graphs
        )
        reference = vllm.place_reference(flags, start, settings, models.needs_reference(flags, algorithm))
        specs = models.auxiliary_specs(flags, algorithm)
        auxiliary = {name: models.resolve_auxiliary_model(flags, start, name, spec) for name, spec in specs.items()}
        taught_by = teachers.place_teachers(flags, start, settings, named)
    for warning in on_first_rank(lambda: teachers.compare_tokenizers(flags, named)) if named else ():
        flags.warn(warning)

    # The data, and where in it the run goes on.
    entries, environments = file.opened(flags, tokenizer), None
    demonstrations = datasets.demonstrations_of(flags, algorithm, entries, evaluation_of(flags).prompts)
    if flags.generates and tokenizer:
        sampled = datasets.sampled(entries)
        environments = resolve_environments(
            flags, generation, tokenizer, start, settings, memory, sampled, demonstrations
        )
        if sides is not None:
            environments = on_generator_ranks(flags, environments, sides)
    if entries:
        check_held_out(flags, environments, demonstrations)
    data, identity = environments or demonstrations, Identity({}, {}, {}, {}, None)
    mix = data.mix if data else None
    if start.huggingface is not None:
        export_files = models.settle_export_files(flags, start.huggingface, tokenizer, entries)
        checkpointing = dataclasses.replace(checkpointing, export_files=export_files)
        settings = dataclasses.replace(settings, checkpointing=checkpointing)
    if not flags.skip_train:
        own_teachers = teachers.by_environment(named, entries)
        identity = on_first_rank(lambda: describe_run(flags, start, tokenizer, entries, recorded, own_teachers))
    changes = {} if flags.skip_train else continuation.compare(flags, start, identity)
    position = continuation.find_position(flags, start, changes, schedule, mix)
    replayed = (
        replay.replay_of(flags, recorded, settings, position, start.iteration, on_first_rank) if recorded else None
    )

    if settings.export is not None and (repository := settings.export.repository) is not None:
        on_first_rank(lambda: hub.check_name_and_token(repository))
        if not flags.rl_dry_run:
            on_first_rank(lambda: hub.check_access(repository, flags.warn))

    fit = Fit(job, started, start, entries)
    needs = fit.check()
    explain_lack_of_memory(fit.advice)

    def register() -> JsonObject:
        claim.take(output_dir, save, creates=True)
        if start.is_own and start.damaged:  # only now, so that a refused command changes nothing
            CheckpointFolder(Path(flags.save)).set_aside(list(start.damaged))
        record = continuation.register_run(flags, start, identity, changes) if save else {}
        if not (output_dir / CONFIG_FILE).exists():
            write_config(output_dir, flags.as_config)
        return record

    run = {} if flags.rl_dry_run else on_first_rank(register)
    config.logger.wandb_run_id = flags.wandb_run_id or run.get("wandb_run_id")
    for warning in flags.notices.warnings:
        console.warn(warning)
    for line in summarise(flags, start, settings, environments, demonstrations, continuation.describe_changes(changes)):
        console.say(line)
    if flags.rl_dry_run:
        console.say(f"plan      {needs}")
        console.say("dry run: the flags and the data are accepted")
        sys.exit(0)
    resumption = continuation.resolve_continuation(flags, start, identity, position, run)

    def build(context: CallbackContext, cleanup: contextlib.ExitStack) -> Worker:
        sources = environments, replayed, demonstrations
        worker = Worker(settings, console, *sources, reference, taught_by, auxiliary, resumption, context, cleanup)
        if flags.rank == 0:  # only now, since loading the checkpoint may still refuse a continuation
            write_config(output_dir, flags.as_config)
        return worker

    engine = environments.engine if environments else None
    return config, Trainer(settings, console, build, engine if isinstance(engine, GeneratorRanks) else None)
