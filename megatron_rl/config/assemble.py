"""From the command line to Megatron's run config and a trainer, with every check that needs no weights."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.global_vars import set_args, set_run_config

from megatron_rl.algorithms import Algorithm
from megatron_rl.config import continuation, layout, models, sizes
from megatron_rl.config.algorithm import adopt_preset, build_algorithm
from megatron_rl.config.checkpointing import resolve_checkpointing
from megatron_rl.config.environments import resolve_environments
from megatron_rl.config.folders import Claim, resolve_output_dir
from megatron_rl.config.footprint import Models
from megatron_rl.config.graphs import resolve_graphs
from megatron_rl.config.hybrid import resolve_hybrid
from megatron_rl.config.identity import describe_run
from megatron_rl.config.images import check_image_flags
from megatron_rl.config.inference_layers import resolve_inference_layers
from megatron_rl.config.layers import resolve_kernels, resolve_layers
from megatron_rl.config.lora import lora_of, resolve_lora
from megatron_rl.config.memory import resolve_memory
from megatron_rl.config.memory_defaults import fit_to_memory
from megatron_rl.config.parsing import Flags, megatron_checks, parse_flags, validate
from megatron_rl.config.sampling import logprob_temperature, sampling_of
from megatron_rl.config.saved_optimizer import fit_optimizer
from megatron_rl.config.start import Start, resolve_start
from megatron_rl.config.summary import summarise
from megatron_rl.config.support import check_flags
from megatron_rl.config.vllm import check_vllm_flags, keeps_reference_on_the_gpu, place_reference
from megatron_rl.device.gpu.datasheets import datasheet
from megatron_rl.device.install import install
from megatron_rl.device.machine import describe
from megatron_rl.device.patches.checkpoints import checkpoint_only, rescale_saved_schedule
from megatron_rl.errors import UserError
from megatron_rl.models.experts import has_experts
from megatron_rl.models.head import LogProbHead
from megatron_rl.models.lora import is_adapter
from megatron_rl.models.smolvlm import vision_of
from megatron_rl.packing.plan import Packer
from megatron_rl.rollouts import rollout_files
from megatron_rl.rollouts.sources import Replay
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.launch import FirstRank
from megatron_rl.storage.checkpoints import CheckpointFolder
from megatron_rl.storage.state import Identity, Position
from megatron_rl.training.settings import Checkpointing, Evaluation, Export, Schedule, Settings
from megatron_rl.training.trainer import Trainer

_START_UP_SECONDS = 3600  # downloading and loading weights give no sign of progress


def assemble(store: Any, console: Console, claim: Claim) -> tuple[Any, Trainer]:
    install()
    flags = parse_flags()
    args = flags.args
    on_first_rank = FirstRank(store, args.rank, 1 if args.rl_dry_run else args.world_size)
    output_dir = resolve_output_dir(flags, on_first_rank)
    save = None if args.skip_train else Path(args.save)
    if not args.rl_dry_run:
        on_first_rank(lambda: claim.take(output_dir, save, creates=False))
    start = resolve_start(flags, output_dir, on_first_rank)
    HEARTBEAT.checkpoint = start.iteration if start.is_own else 0
    kind = adopt_preset(flags)
    resolve_hybrid(flags)
    resolve_layers(flags, start)
    check_flags(flags)
    fit_optimizer(flags, start.optimizer, start.resumes)
    check_vllm_flags(flags)
    lora = resolve_lora(flags, start)
    check_image_flags(flags, start)
    vision = vision_of(start.huggingface)
    graphs = resolve_graphs(flags, sees_images=vision is not None)
    resolve_kernels(flags)
    if args.langrl_env_config is None and (args.rl_replay_rollouts is None or args.skip_train):
        raise UserError("there are no prompts; pass --langrl-env-config ENV.yaml, or train on --rl-replay-rollouts DIR")

    checkpointing = resolve_checkpointing(flags)
    if args.world_size > 1 and not args.rl_dry_run:
        HEARTBEAT.expect_beats(max(_START_UP_SECONDS, 60 * args.distributed_timeout_minutes))
    recorded = _recorded_files(flags, output_dir)
    layout.check_training_layout(flags)
    schedule = sizes.resolve_schedule(flags, layout.count_replicas(args))
    if start.optimizer is not None:
        schedule = sizes.continue_schedule(flags, schedule, start.iteration, start.optimizer.samples)
        if not schedule.is_in_samples and start.optimizer.batch_size != schedule.batch_size:
            rescale_saved_schedule(start.optimizer.batch_size, schedule.batch_size)
    sizes.resolve_lengths(flags)
    algorithm = build_algorithm(kind, flags, schedule)
    tokenizer = models.load_tokenizer(flags, start)
    specs = {name: spec for name, spec in algorithm.auxiliary_models.items() if spec and not args.rl_rollout_only}
    trains = not (args.skip_train or args.rl_rollout_only)
    needs_reference = (algorithm.needs_reference and trains) or any(spec.needs_reference for spec in specs.values())
    trained = sum(spec.optimisation is not None for spec in specs.values())
    resident = Models(trains, needs_reference and keeps_reference_on_the_gpu(args), len(specs), trained)
    resolve_inference_layers(flags, resident, graphs, sees_images=vision is not None)
    memory = resolve_memory(flags, graphs, fit_to_memory(flags, layout.generation_sizes(args), resident, graphs))
    inference_args = layout.inference_layout(flags)
    with megatron_checks():
        validate(args)
        set_args(args)
        config = pretrain_cfg_container_from_args(args, models.policy_config(args, start))
        config.ddp.grad_buffer_offload |= memory.frees_gradients  # --use-nccl-ub then gives them a pool of their own
        config.validate()
        if graphs is not None:
            graphs.enable(config.model)
        if lora is not None:
            checkpoint_only(is_adapter)
        set_run_config(config)
        settings = _settings(flags, config.model.transformer, start, output_dir, schedule, algorithm, checkpointing)
        settings = dataclasses.replace(settings, graphs=graphs, vision=vision)
        reference = place_reference(flags, start, settings, needs_reference)
        auxiliary = {name: models.resolve_auxiliary_model(args, start, name, spec) for name, spec in specs.items()}

    environments = None
    if args.langrl_env_config and tokenizer:
        environments = resolve_environments(flags, inference_args, tokenizer, start, settings, memory)
    mix, identity = environments.mix if environments else None, Identity({}, {}, {}, {}, None)
    if start.huggingface is not None:
        export_files = models.settle_export_files(flags, start.huggingface, tokenizer, mix)
        settings = dataclasses.replace(settings, export_files=export_files)
    if not args.skip_train:
        identity = on_first_rank(
            lambda: describe_run(flags, start, tokenizer, list(mix.entries if mix else ()), recorded)
        )
    changes = {} if args.skip_train else continuation.compare(flags, start, identity)
    position = continuation.find_position(flags, start, changes, schedule, mix)
    replay = _replay(args, recorded, settings, position, start.iteration) if recorded else None

    def register() -> dict[str, Any]:
        claim.take(output_dir, save, creates=True)
        if start.is_own and start.damaged:  # only now, so that a refused command changes nothing
            CheckpointFolder(Path(args.save)).set_aside(list(start.damaged))
        return continuation.register_run(flags, start, identity, changes) if save else {}

    run = {} if args.rl_dry_run else on_first_rank(register)
    config.logger.wandb_run_id = args.wandb_run_id or run.get("wandb_run_id")
    for warning in flags.warnings:
        console.warn(warning)
    for line in summarise(flags, start, settings, environments, continuation.describe_changes(changes)):
        console.say(line)
    if args.rl_dry_run:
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
) -> Settings:
    args = flags.args
    sampling = sampling_of(args)
    eval_sampling = dataclasses.replace(sampling, temperature=args.rl_eval_temperature)
    eval_prompts = sys.maxsize if args.rl_prompts_per_eval == -1 else args.rl_prompts_per_eval
    adapter = lora_of(args) if args.rl_lora_export == "adapter" else None
    packs = args.rl_use_sequence_packing
    attention_width = model.num_attention_heads * model.kv_channels
    layer_weights = model.hidden_size * (3 * attention_width + 3 * model.ffn_hidden_size)
    return Settings(
        output_dir=output_dir,
        seed=args.seed,
        algorithm=algorithm,
        schedule=schedule,
        packer=Packer(
            max_tokens=args.seq_length * args.micro_batch_size,
            max_sequences=args.rl_sequence_packing_max_sequences_per_bin if packs else args.micro_batch_size,
            share_prompts=packs and args.rl_prefix_sharing,
            distribution=args.rl_sequence_packing_algo,
            ranks=layout.count_replicas(args),
            bins_multiple=model.microbatch_group_size_per_vp_stage if model.virtual_pipeline_model_parallel_size else 1,
            pair_cost=2 * attention_width / layer_weights,
        ),
        head=LogProbHead(
            vocab_size=args.vocab_size,
            temperature=logprob_temperature(args),
            max_length=args.seq_length,
            with_entropy=algorithm.needs_entropy,
        ),
        sampling=sampling,
        evaluation=Evaluation(
            prompts=eval_prompts if args.eval_iters else 0,
            samples=args.rl_eval_samples,
            sampling=eval_sampling,
            repeated_sampling=eval_sampling if "rl_eval_temperature" in flags.given else sampling,
            before_training=not (args.start_eval_at_iter or args.rl_rollout_only),
        ),
        max_failed_share=args.rl_max_failed_share,
        max_empty_batches=args.rl_max_empty_batches,
        export=(
            Export(start.huggingface, args.rl_export_hf_interval or schedule.iterations, adapter)
            if start.huggingface and args.rl_export_hf_interval != 0 and not args.rl_rollout_only
            else None
        ),
        route_shape=(sum(has_experts(model)), model.moe_router_topk) if model.moe_enable_routing_replay else None,
        checkpointing=checkpointing,
        keep_rollouts=args.rl_keep_rollouts,
        keep_exports=args.rl_keep_exports,
        profile_dir=Path(args.rl_profile_dir or Path(args.save) / "profiles") if args.rl_profile else None,
        only_collects=args.rl_rollout_only,
        peak_tflops=args.rl_peak_tflops or (peak.tflops if (peak := datasheet(describe())) else None),
    )


def _recorded_files(flags: Flags, output_dir: Path) -> list[Path]:
    if flags.args.rl_replay_rollouts is None:
        return []
    files = rollout_files.find_files(Path(flags.args.rl_replay_rollouts))
    if files[0].parent.resolve() == (output_dir / "rollouts").resolve():
        raise UserError(f"the run would write over the rollouts it replays in {output_dir}; change --rl-output-dir")
    sizes.adopt_recorded_sizes(flags, files[0])
    return files


def _replay(args: argparse.Namespace, files: list[Path], settings: Settings, position: Position, done: int) -> Replay:
    schedule = settings.schedule
    first, began_at = position.collection, done if position.began_at is None else position.began_at
    needed = first + -(-(schedule.iterations - began_at) // schedule.steps_per_rollout_batch)
    if len(files) < needed:
        raise UserError(
            f"the {len(files)} rollout files in {args.rl_replay_rollouts} last for "
            f"{began_at + (len(files) - first) * schedule.steps_per_rollout_batch} steps; "
            "lower --train-iters, or raise --grpo-iterations"
        )
    reader = rollout_files.RolloutReader(args.vocab_size, args.inference_max_seq_length, settings.vision)
    for path in files[first:needed] if args.rl_dry_run else files[first + args.rank : needed : args.world_size]:
        has_logprobs = [bool(r.logprobs or not r.loss_tokens) for _, r in reader.rollouts(path)]
        if not has_logprobs:
            raise UserError(f"{path} has no rollouts; write one JSON object a line")
        if args.rl_ratio_against == "generator" and not all(has_logprobs):
            raise UserError(f"--rl-ratio-against generator needs logprobs, which a rollout in {path} lacks; add them")
    return Replay(files, reader)
