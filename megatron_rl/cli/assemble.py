"""From the command line to Megatron's run config and a trainer, with every check that needs no weights."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import validate_args
from megatron.training.global_vars import set_args, set_run_config

from megatron_rl.algorithms import Algorithm
from megatron_rl.cli import layout, models, sizes
from megatron_rl.cli.algorithm import adopt_preset, build_algorithm
from megatron_rl.cli.environments import resolve_environments
from megatron_rl.cli.parsing import Flags, megatron_checks, parse_flags
from megatron_rl.cli.start import Start, resolve_output_dir, resolve_start
from megatron_rl.cli.support import check_flags
from megatron_rl.device import machine
from megatron_rl.device.install import install
from megatron_rl.errors import UserError
from megatron_rl.generation.protocol import Sampling
from megatron_rl.models.experts import has_experts
from megatron_rl.models.head import LogProbHead
from megatron_rl.packing.plan import Packer
from megatron_rl.training import rollout_files
from megatron_rl.training.console import Console
from megatron_rl.training.settings import Evaluation, Export, Schedule, Settings
from megatron_rl.training.sources import Environments, Replay
from megatron_rl.training.trainer import Trainer


def assemble(store: Any, console: Console) -> tuple[Any, Trainer]:
    install()
    flags = parse_flags()
    args = flags.args
    output_dir = resolve_output_dir(flags, store)
    start = resolve_start(flags, output_dir)
    kind = adopt_preset(flags)
    check_flags(flags)
    if args.langrl_env_config is None and (args.rl_replay_rollouts is None or args.skip_train):
        raise UserError("there are no prompts; pass --langrl-env-config ENV.yaml, or train on --rl-replay-rollouts DIR")

    recorded = _recorded_files(flags, output_dir)
    layout.check_training_layout(flags)
    schedule = sizes.resolve_schedule(flags, layout.count_replicas(args))
    sizes.resolve_lengths(flags)
    algorithm = build_algorithm(kind, flags, schedule)
    tokenizer = models.load_tokenizer(flags, start)
    inference_args = layout.inference_layout(flags)
    with megatron_checks():
        validate_args(args)
        set_args(args)
        config = pretrain_cfg_container_from_args(args, models.policy_config(args, start))
        config.validate()
        set_run_config(config)
        settings = _settings(flags, config.model.transformer, start, output_dir, schedule, algorithm)
        second = algorithm.reward_model
        needs_reference = (algorithm.needs_reference and not args.skip_train) or (second and second.needs_reference)
        reference = models.resolve_reference(args, start) if needs_reference else None
        reward_model = models.resolve_reward_model(args, start, second) if second else None

    if settings.export is not None:
        _ = settings.export.model.companion_files  # read now: the source may be gone by the last step
    environments = None
    if args.langrl_env_config and tokenizer:
        environments = resolve_environments(flags, inference_args, tokenizer, start, settings)
    replay = _replay(args, recorded, schedule) if recorded else None
    for warning in flags.warnings:
        console.warn(warning)
    for line in _summary(args, start, settings, environments):
        console.say(line)
    if args.rl_dry_run:
        console.say("dry run: the flags and the data are accepted")
        sys.exit(0)
    return config, Trainer(settings, console, environments, replay, reference, reward_model)


def _settings(
    flags: Flags, model: Any, start: Start, output_dir: Path, schedule: Schedule, algorithm: Algorithm
) -> Settings:
    args = flags.args
    sampling = Sampling(args.rl_default_temperature, max(args.rl_default_top_k, 0), args.rl_default_top_p)
    eval_sampling = dataclasses.replace(sampling, temperature=args.rl_eval_temperature)
    eval_prompts = sys.maxsize if args.rl_prompts_per_eval == -1 else args.rl_prompts_per_eval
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
            temperature=sampling.logprob_temperature,
            max_length=args.seq_length,
            with_entropy=algorithm.needs_entropy,
        ),
        sampling=sampling,
        evaluation=Evaluation(
            prompts=eval_prompts if args.eval_iters else 0,
            samples=args.rl_eval_samples,
            sampling=eval_sampling,
            repeated_sampling=eval_sampling if "rl_eval_temperature" in flags.given else sampling,
            before_training=not args.start_eval_at_iter,
        ),
        max_failed_share=args.rl_max_failed_share,
        export=(
            Export(start.huggingface, args.rl_export_hf_interval or schedule.iterations)
            if start.huggingface and args.rl_export_hf_interval != 0
            else None
        ),
        route_shape=(sum(has_experts(model)), model.moe_router_topk) if model.moe_enable_routing_replay else None,
    )


def _recorded_files(flags: Flags, output_dir: Path) -> list[Path]:
    if flags.args.rl_replay_rollouts is None:
        return []
    files = rollout_files.find_files(Path(flags.args.rl_replay_rollouts))
    if files[0].parent.resolve() == (output_dir / "rollouts").resolve():
        raise UserError(f"the run would write over the rollouts it replays in {output_dir}; change --rl-output-dir")
    sizes.adopt_recorded_sizes(flags, files[0])
    return files


def _replay(args: argparse.Namespace, files: list[Path], schedule: Schedule) -> Replay:
    needed = -(-schedule.iterations // schedule.steps_per_collection)
    if len(files) < needed:
        raise UserError(
            f"the {len(files)} rollout files in {args.rl_replay_rollouts} last for "
            f"{len(files) * schedule.steps_per_collection} steps; lower --train-iters, or raise --grpo-iterations"
        )
    reader = rollout_files.RolloutReader(args.vocab_size, args.inference_max_seq_length)
    for path in files[:needed] if args.rl_dry_run else files[args.rank : needed : args.world_size]:
        has_logprobs = [bool(r.logprobs or not r.loss_tokens) for _, r in reader.rollouts(path)]
        if not has_logprobs:
            raise UserError(f"{path} has no rollouts; write one JSON object a line")
        if args.rl_ratio_against == "generator" and not all(has_logprobs):
            raise UserError(f"--rl-ratio-against generator needs logprobs, which a rollout in {path} lacks; add them")
    return Replay(files, reader)


def _summary(args: argparse.Namespace, start: Start, settings: Settings, envs: Environments | None) -> list[str]:
    schedule, dtype = settings.schedule, str(args.params_dtype).removeprefix("torch.")
    ranks = f"{args.world_size} ranks on " if args.world_size > 1 else ""
    lines = [f"model     {start}, {dtype}, {ranks}{machine.describe()}"]
    for env_id, agent in envs.mix.agents.items() if envs else ():
        if facts := [text for name, text in agent.facts().items() if name != "columns"]:
            lines.append(f"env       {env_id}: {'; '.join(facts)}")
    if args.rl_replay_rollouts:
        lines.append(f"data      rollouts replayed from {args.rl_replay_rollouts}")
    elif envs is not None:
        shares = ", ".join(f"{share} from {env_id}" for env_id, share in envs.mix.shares.items())
        size = f"{envs.mix.prompts_per_collection} prompts ({shares}) × {schedule.group_size} " if shares else ""
        longest = min(envs.limits.max_length, envs.limits.max_new_tokens or envs.limits.max_length)
        lines.append(f"data      {size}responses of up to {longest} tokens")
    if not args.skip_train:
        algorithm = settings.algorithm
        up_to = "up to " if algorithm.filter.is_active or type(algorithm).keep is not Algorithm.keep else ""
        lines.append(
            f"training  {args.rl_algorithm}, {schedule.iterations} steps of {up_to}{schedule.batch_size} rollouts "
            f"({schedule.steps_per_collection} a collection), KL weight {args.grpo_kl_beta:g}, seed {args.seed}"
        )
    return [*lines, f"output    {settings.output_dir}"]
