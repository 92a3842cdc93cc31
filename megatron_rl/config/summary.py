"""The lines that a run prints before it starts."""

from megatron_rl.algorithms import GRPO, Algorithm
from megatron_rl.config.flags import Flags
from megatron_rl.config.layout import count_launched
from megatron_rl.config.start import Start
from megatron_rl.device import backend, machine
from megatron_rl.models import delta_net
from megatron_rl.rollouts.demonstrations import Demonstrations
from megatron_rl.rollouts.generator_ranks import GeneratorRanks
from megatron_rl.rollouts.live import LiveSettings
from megatron_rl.training.settings import Settings


def summarise(
    flags: Flags,
    start: Start,
    settings: Settings,
    envs: LiveSettings | None,
    conversations: Demonstrations | None,
    changes: list[str],
) -> list[str]:
    schedule, dtype = settings.schedule, str(flags.params_dtype).removeprefix("torch.")
    launched = count_launched(flags)
    ranks = f"{launched} ranks on " if launched > 1 else ""
    lines = [f"model     {start}, {dtype}, {ranks}{machine.describe()}"]
    if not machine.gpu_lack():
        lines.append(f"kernels   {_kernels(flags, settings, envs)}")
    elif slowdown := backend.current().slowdown(flags.params_dtype):
        lines[0] += f", {slowdown}"
    if envs is not None and isinstance(envs.engine, GeneratorRanks):
        each = flags.rl_generator_ranks // envs.engine.engines
        lines.append(
            f"ranks     {flags.world_size} for training, {flags.rl_generator_ranks} for generation, {each} an engine"
        )
    if flags.notices.memory:
        lines.append(f"memory    {'; '.join(flags.notices.memory)}")
    lines += [f"default   {skipped}" for skipped in flags.notices.skipped_defaults]
    for env_id, agent in (item for data in (envs, conversations) if data for item in data.mix.agents.items()):
        if facts := [text for name, text in agent.facts().items() if name != "columns"]:
            lines.append(f"env       {env_id}: {'; '.join(facts)}")
    if flags.rl_replay_rollouts:
        lines.append(f"data      rollouts replayed from {flags.rl_replay_rollouts}")
    elif envs is not None:
        shares = ", ".join(f"{share} from {env_id}" for env_id, share in envs.mix.shares.items())
        size = f"{envs.mix.prompts_per_rollout_batch} prompts ({shares}) × {schedule.group_size} " if shares else ""
        longest = min(envs.limits.max_length, envs.limits.max_new_tokens or envs.limits.max_length)
        lines.append(f"data      {size}responses of up to {longest} tokens")
    if conversations is not None and conversations.mix.shares:
        mix = conversations.mix
        shares = ", ".join(f"{share} from {env_id}" for env_id, share in mix.shares.items())
        lines.append(
            f"data      {mix.prompts_per_rollout_batch} conversations ({shares}) of up to "
            f"{flags.inference_max_seq_length} tokens"
        )
    if flags.rl_rollout_only:
        lines.append(
            f"sampling  {-(-schedule.iterations // schedule.steps_per_rollout_batch)} rollout batches, with no updates"
        )
    elif not flags.skip_train:
        algorithm = settings.algorithm
        keeps_all = type(algorithm).keep in (Algorithm.keep, GRPO.keep) and not flags.rl_drop_constant_groups
        up_to = "" if keeps_all and not algorithm.filter.is_active else "up to "
        lines.append(
            f"training  {flags.rl_algorithm}, {schedule.iterations} steps of {up_to}{schedule.batch_size} rollouts "
            f"({schedule.steps_per_rollout_batch} a rollout batch), KL weight {flags.grpo_kl_beta:g}, seed {flags.seed}"
        )
    if envs is not None and (late := envs.lag.staleness(schedule.steps_per_rollout_batch)):
        lines.append(
            f"lag       {envs.lag.batches:g} rollout batches; tokens are at most {late} steps old when first used"
        )
    if start.resumes and not (start.is_own or flags.skip_train):
        lines.append(f"branch    of {start.resumes}, from step {start.iteration}")
    return [*lines, *(f"change    {change}" for change in changes), f"output    {settings.output_dir}"]


def _kernels(flags: Flags, settings: Settings, envs: LiveSettings | None) -> str:
    shape = flags.params_dtype, flags.kv_channels
    has_engine = flags.transformer_impl == "transformer_engine" and flags.attention_backend.name != "local"
    has_engine &= flags.softmax_type == "vanilla"  # layers with sinks do without it
    parts = [f"{flags.transformer_impl} layers" + (f" in FP8 ({flags.fp8_recipe})" if flags.fp8 else "")]
    parts.append(f"attention by {backend.current().training_kernel(has_engine, *shape)}")
    if flags.linear_attention_freq:
        by_fla = delta_net.trains_by_fla(flags.params_dtype, flags.deterministic_mode)
        parts.append(f"gated delta layers by {'flash-linear-attention' if by_fla else 'plain PyTorch'}")
    if envs is not None and flags.rl_generator == "megatron":
        kernel = backend.current().generation_kernel(*shape, flags.inference_dynamic_batching_block_size)
        if flags.multi_latent_attention and machine.has_gpu():
            kernel = "Triton"
        layers = " with inference-optimised layers" if flags.rl_inference_layers == "optimized" else ""
        parts.append(f"generation by {kernel}{layers}" + (" in CUDA graphs" if settings.graphs else ""))
    if settings.graphs and settings.graphs.in_training:
        parts.append("training in CUDA graphs")
    return "; ".join(parts)
