"""The lines that a run prints before it starts."""

import argparse

from megatron_rl.algorithms import Algorithm
from megatron_rl.config.parsing import Flags
from megatron_rl.config.start import Start
from megatron_rl.device import machine
from megatron_rl.device.cpu.native import library as native
from megatron_rl.device.gpu import kernel_choice
from megatron_rl.rollouts.sources import Environments
from megatron_rl.training.settings import Settings


def summarise(
    flags: Flags, start: Start, settings: Settings, envs: Environments | None, changes: list[str]
) -> list[str]:
    args = flags.args
    schedule, dtype = settings.schedule, str(args.params_dtype).removeprefix("torch.")
    ranks = f"{args.world_size} ranks on " if args.world_size > 1 else ""
    lines = [f"model     {start}, {dtype}, {ranks}{machine.describe()}"]
    if not machine.gpu_lack():
        lines.append(f"kernels   {_kernels(args, settings, envs)}")
    elif dtype == "float32" and native.suits_this_machine() and native.lack():
        lines[0] += ", without the C++ kernels (see megatron-rl doctor)"
    if flags.chosen:
        lines.append(f"memory    {'; '.join(flags.chosen)}")
    lines += [f"default   {aside}" for aside in flags.asides]
    for env_id, agent in envs.mix.agents.items() if envs else ():
        if facts := [text for name, text in agent.facts().items() if name != "columns"]:
            lines.append(f"env       {env_id}: {'; '.join(facts)}")
    if args.rl_replay_rollouts:
        lines.append(f"data      rollouts replayed from {args.rl_replay_rollouts}")
    elif envs is not None:
        shares = ", ".join(f"{share} from {env_id}" for env_id, share in envs.mix.shares.items())
        size = f"{envs.mix.prompts_per_rollout_batch} prompts ({shares}) × {schedule.group_size} " if shares else ""
        longest = min(envs.limits.max_length, envs.limits.max_new_tokens or envs.limits.max_length)
        lines.append(f"data      {size}responses of up to {longest} tokens")
    if args.rl_rollout_only:
        lines.append(
            f"sampling  {-(-schedule.iterations // schedule.steps_per_rollout_batch)} collections, with no updates"
        )
    elif not args.skip_train:
        algorithm = settings.algorithm
        up_to = "up to " if algorithm.filter.is_active or type(algorithm).keep is not Algorithm.keep else ""
        lines.append(
            f"training  {args.rl_algorithm}, {schedule.iterations} steps of {up_to}{schedule.batch_size} rollouts "
            f"({schedule.steps_per_rollout_batch} a collection), KL weight {args.grpo_kl_beta:g}, seed {args.seed}"
        )
    if envs is not None and (late := envs.lag.staleness(schedule.steps_per_rollout_batch)):
        lines.append(f"lag       {envs.lag.batches:g} collections; tokens are at most {late} steps old when first used")
    if start.resumes and not (start.is_own or args.skip_train):
        lines.append(f"branch    of {start.resumes}, from step {start.iteration}")
    return [*lines, *(f"change    {change}" for change in changes), f"output    {settings.output_dir}"]


def _kernels(args: argparse.Namespace, settings: Settings, envs: Environments | None) -> str:
    shape = args.params_dtype, args.kv_channels
    has_engine = args.transformer_impl == "transformer_engine" and args.attention_backend.name != "local"
    parts = [f"{args.transformer_impl} layers" + (f" in FP8 ({args.fp8_recipe})" if args.fp8 else "")]
    parts.append(f"attention by {kernel_choice.training_kernel(has_engine, *shape)}")
    if envs is not None and args.rl_generator == "megatron":
        kernel = kernel_choice.generation_kernel(*shape, args.inference_dynamic_batching_block_size)
        layers = " with inference-optimised layers" if args.rl_inference_layers == "optimized" else ""
        parts.append(f"generation by {kernel}{layers}" + (" in CUDA graphs" if settings.graphs else ""))
    return "; ".join(parts + ["training in CUDA graphs"] * bool(settings.graphs and settings.graphs.in_training))
