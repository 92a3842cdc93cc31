"""From the flags and the environment file to what generates and scores a run's rollouts."""

import dataclasses
import functools
import sys

from megatron_rl.config import layout, megatron_args, models, sizes
from megatron_rl.config.flags import Flags
from megatron_rl.config.settings import sampling_of, training_sampling_of
from megatron_rl.config.start import Start
from megatron_rl.config.vllm import servers_of
from megatron_rl.envs import DatasetAgent
from megatron_rl.envs.mix import Entry, Mix, has_fixed_rows
from megatron_rl.errors import UserError
from megatron_rl.generation.megatron.generator import EngineSettings
from megatron_rl.generation.scheduler import Limits
from megatron_rl.models.classifier import check_classifier
from megatron_rl.models.tokenizer import PromptTokenizer
from megatron_rl.rollouts.buffer import Lag
from megatron_rl.rollouts.demonstrations import Demonstrations
from megatron_rl.rollouts.generator_ranks import GeneratorRanks
from megatron_rl.rollouts.live import Evaluation, LiveSettings
from megatron_rl.rollouts.offload import Memory
from megatron_rl.runtime.sides import Sides
from megatron_rl.training.settings import Settings


def resolve_environments(
    flags: Flags,
    generation: Flags | None,
    tokenizer: PromptTokenizer,
    start: Start,
    settings: Settings,
    memory: Memory,
    entries: list[Entry],
    demonstrations: Demonstrations | None,
) -> LiveSettings:
    """`entries` are those whose prompts are sampled for."""
    schedule, evaluation = settings.schedule, evaluation_of(flags)
    limits = Limits(flags.inference_max_seq_length, flags.rl_max_new_tokens)
    for classifier in (each for entry in entries for each in entry.agent.rubric.classifiers):
        check_classifier(classifier)
    prompts = settings.algorithm.filter.prompts_per_round(schedule.prompts)
    mix = Mix(entries, prompts, flags.seed, demonstrations.mix if demonstrations else None)
    is_supervised = settings.algorithm.learns_from == "demonstrations"
    if (warning := settings.algorithm.second_epoch_warning) and not flags.rl_replay_rollouts:
        _warn_of_a_second_pass(flags, mix, schedule.iterations, warning)
    if not (mix.shares or flags.rl_replay_rollouts or flags.skip_train or is_supervised):
        raise UserError(f"{flags.langrl_env_config} has only evaluation_only entries; add one to train on")
    retire_at = 0.0 if flags.rl_replay_rollouts else settings.algorithm.filter.retire_at
    for env_id in mix.shares if retire_at else ():
        if not has_fixed_rows(mix.agents[env_id]):
            flags.no_effect(["rl_retire_at"], f"on {env_id}, as no epoch_order gives its prompts fixed rows")
        elif not mix.agents[env_id].can_be_scored():
            flags.no_effect(["rl_retire_at"], f"on {env_id}, which has no rewards to tell what is solved")
    held_out = mix.eval_prompts(evaluation.prompts)
    samples = [evaluation.samples_for(mix.agents[prompt.env_id]) for prompt in held_out]
    if max(samples, default=1) > 1 and evaluation.sampling_for(max(samples)).temperature == 0:
        flags.warn("at temperature 0 a prompt's samples are all the same, so pass@k is pass@1")

    live_settings = functools.partial(
        LiveSettings,
        mix=mix,
        schedule=schedule,
        seed=flags.seed,
        sampling=training_sampling_of(flags),
        held_out=held_out,
        evaluation=evaluation,
        max_failed_share=flags.rl_max_failed_share,
        vision=settings.batching.vision,
        limits=limits,
        reward_workers=flags.rl_reward_workers,
        endpoint=(flags.rl_endpoint_host, flags.rl_endpoint_port or 0),
        retire_at=retire_at,
    )
    trains_live = not (flags.skip_train or flags.rl_replay_rollouts or is_supervised)
    has_one_turn = all(agent.is_one_turn for agent in mix.agents.values())
    for env_id, agent in mix.agents.items():
        is_banked = flags.rl_durable_rollout_bank and trains_live and env_id in mix.shares
        if agent.replay_calls is not None and not is_banked:
            flags.warn(f"{env_id}: replay_calls has no effect unless it is trained on with --rl-durable-rollout-bank")
        elif is_banked and agent.replay_calls is None and not agent.replays_calls:
            flags.notices.skipped_defaults.append(
                f"{env_id}: a restart samples unfinished episodes anew; if their tools may run twice, set replay_calls"
            )
    if has_one_turn:
        flags.no_effect(["rl_endpoint_host", "rl_endpoint_port"], "as no environment has an episode of its own")
    if flags.rl_generator == "vllm":
        lag = sizes.lag_of(flags, prompts * schedule.group_size, slots=0) if trains_live else Lag()
        servers = servers_of(flags, tokenizer, start, settings)
        return live_settings(engine=servers, layout=None, lag=lag, in_background=_plays_in_background(flags, mix, lag))
    separate = None
    if generation is not None:
        generation = megatron_args.validated(generation)
        with megatron_args.megatron_checks():
            separate = models.resolve_inference_model(generation, start)
        if settings.graphs is not None:
            settings.graphs.enable(separate.model_config)
    replicas = layout.count_replicas(generation or flags)
    training = 0 if flags.skip_train or is_supervised else -(-prompts // replicas) * schedule.group_size
    requests = max(1, training, sum(samples[::replicas]))
    sized, least_gb = sizes.resolve_engine_capacity(flags, generation or flags, requests)
    slots = sized.inference_dynamic_batching_max_requests * replicas
    lag = sizes.lag_of(flags, prompts * schedule.group_size, slots) if trains_live else Lag()
    if flags.rl_generator_ranks and lag.ahead:  # with all of a GPU's memory, an engine runs what is ahead too
        sized, least_gb = sizes.resolve_engine_capacity(flags, generation or flags, requests * (lag.ahead + 1))
    offloads = flags.typed.get("kv_cache_management_mode") == "offload" and settings.graphs is None
    offloads &= not flags.rl_generator_ranks
    engine = EngineSettings(
        megatron_args.engine_config(sized), flags.vocab_size, tokenizer, least_gb, offloads, settings.graphs
    )
    return live_settings(engine=engine, layout=separate, lag=lag, memory=memory)


def on_generator_ranks(flags: Flags, live: LiveSettings, sides: Sides) -> LiveSettings:
    """The engine, its model and its memory move there."""
    assert isinstance(live.engine, EngineSettings) and live.layout is not None
    ranks = GeneratorRanks(sides, live.engine, live.layout, live.memory, flags.rl_push_changes)
    if sides.generates:
        megatron_args.apply_to_process(flags)
    if not (live.lag.ahead or flags.skip_train or flags.rl_rollout_only or flags.rl_replay_rollouts):
        flags.warn(
            "without a lag, generator ranks and training ranks take turns; to keep both busy, pass "
            "--rl-partial-rollouts --rl-inference-logprobs-is-correction"
        )
    return dataclasses.replace(live, engine=ranks, layout=None, memory=Memory(), in_background=True)


def check_held_out(flags: Flags, live: LiveSettings | None, demonstrations: Demonstrations | None) -> None:
    has_prompts, has_conversations = (bool(each and each.held_out) for each in (live, demonstrations))
    if flags.skip_train and not (has_prompts or has_conversations):
        raise UserError(f"there is nothing to evaluate; give {flags.langrl_env_config} held-out prompts")
    idle = [] if has_prompts or has_conversations else ["eval_interval", "rl_prompts_per_eval"]
    idle += ["rl_eval_temperature", "rl_eval_samples"] if live and not has_prompts else []
    flags.no_effect(idle, "without held-out prompts" if flags.eval_iters else "with --eval-iters 0")


def evaluation_of(flags: Flags) -> Evaluation:
    sampling = dataclasses.replace(sampling_of(flags), temperature=flags.rl_eval_temperature)
    prompts = sys.maxsize if flags.rl_prompts_per_eval == -1 else flags.rl_prompts_per_eval
    return Evaluation(
        prompts=prompts if flags.eval_iters else 0,
        samples=flags.rl_eval_samples,
        sampling=sampling,
        repeated_sampling=sampling if "rl_eval_temperature" in flags.given else sampling_of(flags),
    )


def _plays_in_background(flags: Flags, mix: Mix, lag: Lag) -> bool:
    """With vLLM. An episode that a user wrote may rely on the main thread, as a signal or an SQLite connection does."""
    if flags.rl_background_episodes is not None or not lag.ahead:
        return bool(flags.rl_background_episodes)
    for env_id, agent in mix.agents.items():
        if not (getattr(type(agent).episode, "__module__", None) or "").startswith("megatron_rl."):
            flags.notices.skipped_defaults.append(
                f"episodes rest during training; if {env_id}'s can run on a thread, pass --rl-background-episodes"
            )
            return False
    return True


def _warn_of_a_second_pass(flags: Flags, mix: Mix, iterations: int, warning: str) -> None:
    for env_id, share in mix.shares.items():
        agent = mix.agents[env_id]
        if isinstance(agent, DatasetAgent) and agent.training and share * iterations > len(agent.epoch_rows):
            steps = max(1, len(agent.epoch_rows) // share)
            flags.warn(f"{warning}: for {env_id}, --train-iters {steps}")
