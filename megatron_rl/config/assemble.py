"""From the command line to Megatron's run config and a trainer, with every check that needs no weights."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.training.config import PretrainConfigContainer

from megatron_rl.algorithms import Algorithm
from megatron_rl.config import continuation, layout, megatron_args, models, sizes
from megatron_rl.config.algorithm import adopt_preset, build_algorithm
from megatron_rl.config.checkpointing import checkpointing_of
from megatron_rl.config.environments import resolve_environments
from megatron_rl.config.flags import Flags
from megatron_rl.config.folders import Claim, resolve_output_dir
from megatron_rl.config.footprint import Models
from megatron_rl.config.graphs import fit_to_graphs, graphs_of
from megatron_rl.config.hybrid import resolve_hybrid
from megatron_rl.config.identity import describe_run
from megatron_rl.config.images import check_image_flags
from megatron_rl.config.inference_layers import choose_inference_layers
from megatron_rl.config.layers import resolve_kernels, resolve_layers
from megatron_rl.config.lora import lora_of, resolve_lora
from megatron_rl.config.memory import resolve_memory
from megatron_rl.config.memory_defaults import fit_to_memory
from megatron_rl.config.parsing import parse_flags
from megatron_rl.config.sampling import logprob_temperature
from megatron_rl.config.saved_optimizer import fit_optimizer
from megatron_rl.config.start import Start, resolve_start
from megatron_rl.config.summary import summarise
from megatron_rl.config.support import check_flags
from megatron_rl.config.vllm import keeps_reference_on_the_gpu, place_reference, resolve_vllm
from megatron_rl.device.gpu.datasheets import datasheet
from megatron_rl.device.install import install
from megatron_rl.device.machine import describe
from megatron_rl.device.patches.checkpoints import checkpoint_only, rescale_saved_schedule
from megatron_rl.envs.images import Vision
from megatron_rl.errors import UserError
from megatron_rl.models.experts import has_experts
from megatron_rl.models.head import LogProbHead
from megatron_rl.models.lora import is_adapter
from megatron_rl.packing.plan import Packer
from megatron_rl.rollouts import rollout_files
from megatron_rl.rollouts.data_cursor import Schedule
from megatron_rl.rollouts.replay import Replay
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.launch import FirstRank
from megatron_rl.storage.checkpoints import CheckpointFolder
from megatron_rl.storage.state import Identity, Position
from megatron_rl.training.batches import Batching
from megatron_rl.training.exporting import Export
from megatron_rl.training.saving import Checkpointing
from megatron_rl.training.settings import Settings
from megatron_rl.training.trainer import Trainer

_START_UP_SECONDS = 3600  # downloading and loading weights give no sign of progress


def assemble(
    words: Sequence[str], store: Any, console: Console, claim: Claim
) -> tuple[PretrainConfigContainer, Trainer]:
    install()
    flags = parse_flags(words)
    on_first_rank = FirstRank(store, flags.rank, 1 if flags.rl_dry_run else flags.world_size)
    flags, output_dir = resolve_output_dir(flags, on_first_rank)
    save = None if flags.skip_train else Path(flags.save)
    if not flags.rl_dry_run:
        on_first_rank(lambda: claim.take(output_dir, save, creates=False))
    flags, start = resolve_start(flags, output_dir, on_first_rank)
    HEARTBEAT.checkpoint = start.iteration if start.is_own else 0
    flags, kind = adopt_preset(flags)
    flags = resolve_hybrid(flags)
    flags = resolve_layers(flags, start)
    check_flags(flags)
    flags = fit_optimizer(flags, start.optimizer, start.resumes)
    flags = resolve_vllm(flags)
    flags = resolve_lora(flags, start)
    check_image_flags(flags, start)
    vision = start.vision
    if graphs := graphs_of(flags, sees_images=vision is not None):
        flags = fit_to_graphs(flags, graphs)
    flags = resolve_kernels(flags)
    if flags.langrl_env_config is None and (flags.rl_replay_rollouts is None or flags.skip_train):
        raise UserError("there are no prompts; pass --langrl-env-config ENV.yaml, or train on --rl-replay-rollouts DIR")

    checkpointing = checkpointing_of(flags)
    flags = flags.with_defaults(exit_signal_handler=not flags.skip_train)
    if flags.world_size > 1 and not flags.rl_dry_run:
        HEARTBEAT.expect_beats(max(_START_UP_SECONDS, 60 * flags.distributed_timeout_minutes))
    recorded = _recorded_files(flags, output_dir)
    if recorded:
        flags = sizes.adopt_recorded_sizes(flags, recorded[0])
    flags = layout.resolve_training_layout(flags)
    flags = sizes.resolve_batch_size(flags)
    schedule = sizes.schedule_of(flags)
    if start.optimizer is not None:
        schedule = sizes.continue_schedule(flags, schedule, start.iteration, start.optimizer.samples)
        if not schedule.is_in_samples and start.optimizer.batch_size != schedule.batch_size:
            rescale_saved_schedule(start.optimizer.batch_size, schedule.batch_size)
    flags = sizes.resolve_lengths(flags)
    algorithm = build_algorithm(kind, flags, schedule)
    tokenizer = models.load_tokenizer(flags, start)
    flags = models.resolve_vocabulary(flags, tokenizer)
    specs = {name: spec for name, spec in algorithm.auxiliary_models.items() if spec and not flags.rl_rollout_only}
    trains = not (flags.skip_train or flags.rl_rollout_only)
    needs_reference = (algorithm.needs_reference and trains) or any(spec.needs_reference for spec in specs.values())
    trained = sum(spec.optimisation is not None for spec in specs.values())
    resident = Models(trains, needs_reference and keeps_reference_on_the_gpu(flags), len(specs), trained)
    flags = flags.with_values(rl_inference_layers=choose_inference_layers(flags, resident, graphs, vision is not None))
    flags, memory = fit_to_memory(flags, resident, graphs)
    flags, memory = resolve_memory(flags, graphs, memory)
    generation = layout.inference_layout(flags)
    flags = megatron_args.validated(flags)
    with megatron_args.megatron_checks():
        config = megatron_args.set_run_config(flags, models.policy_config(flags, start), memory.frees_gradients)
        if graphs is not None:
            graphs.enable(config.model)
        if flags.rl_lora_rank:
            checkpoint_only(is_adapter)
        settings = _settings(
            flags, config.model.transformer, start, output_dir, schedule, algorithm, checkpointing, vision
        )
        settings = dataclasses.replace(settings, graphs=graphs)
        reference = place_reference(flags, start, settings, needs_reference)
        auxiliary = {name: models.resolve_auxiliary_model(flags, start, name, spec) for name, spec in specs.items()}

    environments = None
    if flags.langrl_env_config and tokenizer:
        environments = resolve_environments(flags, generation, tokenizer, start, settings, memory)
    mix, identity = environments.mix if environments else None, Identity({}, {}, {}, {}, None)
    if start.huggingface is not None:
        export_files = models.settle_export_files(flags, start.huggingface, tokenizer, mix)
        checkpointing = dataclasses.replace(checkpointing, export_files=export_files)
        settings = dataclasses.replace(settings, checkpointing=checkpointing)
    if not flags.skip_train:
        identity = on_first_rank(
            lambda: describe_run(flags, start, tokenizer, list(mix.entries if mix else ()), recorded)
        )
    changes = {} if flags.skip_train else continuation.compare(flags, start, identity)
    position = continuation.find_position(flags, start, changes, schedule, mix)
    replay = _replay(flags, recorded, settings, position, start.iteration) if recorded else None

    def register() -> dict[str, Any]:
        claim.take(output_dir, save, creates=True)
        if start.is_own and start.damaged:  # only now, so that a refused command changes nothing
            CheckpointFolder(Path(flags.save)).set_aside(list(start.damaged))
        return continuation.register_run(flags, start, identity, changes) if save else {}

    run = {} if flags.rl_dry_run else on_first_rank(register)
    config.logger.wandb_run_id = flags.wandb_run_id or run.get("wandb_run_id")
    for warning in flags.notices.warnings:
        console.warn(warning)
    for line in summarise(flags, start, settings, environments, continuation.describe_changes(changes)):
        console.say(line)
    if flags.rl_dry_run:
        console.say("dry run: the flags and the data are accepted")
        sys.exit(0)
    resumption = continuation.resolve_continuation(flags, start, identity, position, run)
    return config, Trainer(settings, console, environments, replay, reference, auxiliary, resumption)


def _settings(
    flags: Flags,
    model: Any,
    start: Start,
    output_dir: Path,
    schedule: Schedule,
    algorithm: Algorithm,
    checkpointing: Checkpointing,
    vision: Vision | None,
) -> Settings:
    adapter = lora_of(flags.values) if flags.rl_lora_export == "adapter" else None
    packs = flags.rl_use_sequence_packing
    attention_width = model.num_attention_heads * model.kv_channels
    layer_weights = model.hidden_size * (3 * attention_width + 3 * model.ffn_hidden_size)
    packer = Packer(
        max_tokens=flags.seq_length * flags.micro_batch_size,
        max_sequences=flags.rl_sequence_packing_max_sequences_per_bin if packs else flags.micro_batch_size,
        share_prompts=packs and flags.rl_prefix_sharing,
        distribution=flags.rl_sequence_packing_algo,
        ranks=layout.count_replicas(flags),
        bins_multiple=model.microbatch_group_size_per_vp_stage if model.virtual_pipeline_model_parallel_size else 1,
        pair_cost=2 * attention_width / layer_weights,
    )
    route_shape = (sum(has_experts(model)), model.moe_router_topk) if model.moe_enable_routing_replay else None
    return Settings(
        output_dir=output_dir,
        seed=flags.seed,
        algorithm=algorithm,
        schedule=schedule,
        batching=Batching(packer, route_shape, vision),
        head=LogProbHead(
            vocab_size=flags.vocab_size,
            temperature=logprob_temperature(flags),
            max_length=flags.seq_length,
            with_entropy=algorithm.needs_entropy,
        ),
        max_empty_batches=flags.rl_max_empty_batches,
        export=(
            Export(
                start.huggingface, flags.rl_export_hf_interval or schedule.iterations, adapter, flags.rl_keep_exports
            )
            if start.huggingface and flags.rl_export_hf_interval != 0 and not flags.rl_rollout_only
            else None
        ),
        checkpointing=checkpointing,
        keep_rollouts=flags.rl_keep_rollouts,
        profile_dir=Path(flags.rl_profile_dir or Path(flags.save) / "profiles") if flags.rl_profile else None,
        only_collects=flags.rl_rollout_only,
        peak_tflops=flags.rl_peak_tflops or (peak.tflops if (peak := datasheet(describe())) else None),
    )


def _recorded_files(flags: Flags, output_dir: Path) -> list[Path]:
    if flags.rl_replay_rollouts is None:
        return []
    files = rollout_files.find_files(Path(flags.rl_replay_rollouts))
    if files[0].parent.resolve() == (output_dir / "rollouts").resolve():
        raise UserError(f"the run would write over the rollouts it replays in {output_dir}; change --rl-output-dir")
    return files


def _replay(flags: Flags, files: list[Path], settings: Settings, position: Position, done: int) -> Replay:
    schedule = settings.schedule
    first, began_at = position.collection, done if position.began_at is None else position.began_at
    needed = first + -(-(schedule.iterations - began_at) // schedule.steps_per_rollout_batch)
    if len(files) < needed:
        raise UserError(
            f"the {len(files)} rollout files in {flags.rl_replay_rollouts} last for "
            f"{began_at + (len(files) - first) * schedule.steps_per_rollout_batch} steps; "
            "lower --train-iters, or raise --grpo-iterations"
        )
    reader = rollout_files.RolloutReader(flags.vocab_size, flags.inference_max_seq_length, settings.batching.vision)
    for path in files[first:needed] if flags.rl_dry_run else files[first + flags.rank : needed : flags.world_size]:
        has_logprobs = [bool(r.logprobs or not r.loss_tokens) for _, r in reader.rollouts(path)]
        if not has_logprobs:
            raise UserError(f"{path} has no rollouts; write one JSON object a line")
        if flags.rl_ratio_against == "generator" and not all(has_logprobs):
            raise UserError(f"--rl-ratio-against generator needs logprobs, which a rollout in {path} lacks; add them")
    return Replay(files, reader)
