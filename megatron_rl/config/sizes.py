"""Batch sizes, lengths, the lag and the engine's capacity: their defaults, and the checks that they fit together."""

import dataclasses
import math

from megatron_rl.config import recurrent_states
from megatron_rl.config.flags import Flags
from megatron_rl.config.footprint.shapes import cached_token_bytes
from megatron_rl.config.layout import count_replicas
from megatron_rl.config.start import Start
from megatron_rl.errors import UserError
from megatron_rl.rollouts.buffer import Lag
from megatron_rl.rollouts.data_cursor import Schedule

_DEFAULT_PROMPT_ROOM = 1024
_MAX_DEFAULT_REQUESTS = 256


def resolve_batch_size(flags: Flags) -> Flags:
    if flags.rl_rollout_only and flags.lr is None and not flags.skip_train:
        flags = flags.with_values(no_load_optim=True)  # so that Megatron builds no optimizer
    return flags.with_defaults(global_batch_size=flags.grpo_prompts_per_step * flags.grpo_group_size)


def rollout_batch_of(flags: Flags) -> Schedule:
    """The schedule before the run's length is known, which has no iterations."""
    prompts, group_size, batch_size = flags.grpo_prompts_per_step, flags.grpo_group_size, flags.global_batch_size
    if prompts * group_size % batch_size:
        raise UserError(
            f"--global-batch-size {batch_size} does not divide the {prompts * group_size} rollouts of "
            f"--grpo-prompts-per-step {prompts} × --grpo-group-size {group_size}; choose a divisor, or leave it out"
        )
    return Schedule(prompts, group_size, batch_size, flags.grpo_iterations, iterations=0)


def schedule_of(flags: Flags, start: Start) -> Schedule:
    schedule, batch_size, replicas = rollout_batch_of(flags), flags.global_batch_size, count_replicas(flags)
    if flags.rl_use_sequence_packing and flags.micro_batch_size != 1:
        raise UserError(
            f"--micro-batch-size {flags.micro_batch_size} does not go with packing, where a micro-batch is one bin; "
            "raise --seq-length instead, or pass --no-rl-use-sequence-packing"
        )
    if batch_size % (flags.micro_batch_size * replicas):
        raise UserError(
            f"--global-batch-size {batch_size} does not divide into --micro-batch-size {flags.micro_batch_size} × "
            f"{replicas} data-parallel ranks; make it a multiple of {flags.micro_batch_size * replicas}"
        )
    iterations = flags.train_iters or (flags.train_samples or 0) // batch_size
    if not flags.skip_train:
        if not iterations:
            raise UserError(
                f"the run has no steps; pass --train-iters N, --rl-epochs E, or --train-samples of {batch_size} or more"
            )
        if flags.lr is not None or not flags.rl_rollout_only:
            _check_learning_rate(flags, iterations, batch_size)
    schedule = dataclasses.replace(schedule, iterations=iterations, is_in_samples=bool(flags.train_samples))
    for name in ("save_interval", "exit_interval"):
        if (flags[name] or 0) % schedule.steps_per_rollout_batch:
            raise UserError(
                f"{flags.given[name]} {flags[name]} would cut a rollout batch, which lasts "
                f"{schedule.steps_per_rollout_batch} steps (--grpo-iterations × batches); use a multiple of that"
            )
    if start.optimizer is None or not schedule.is_in_samples or flags.override_ckpt_iteration is not None:
        return schedule
    # A run of --train-samples has as many steps left as its remaining samples fill, whatever size the others had.
    steps_left = max(0, flags.train_samples - start.optimizer.samples) // batch_size
    return dataclasses.replace(schedule, iterations=start.iteration + steps_left)


def _check_learning_rate(flags: Flags, iterations: int, batch_size: int) -> None:
    """Megatron's scheduler checks these too, with bare assertions and after the weights have loaded."""
    if flags.lr is None:
        raise UserError("no learning rate is given; pass --lr, such as --lr 1e-6")
    if not max(flags.min_lr, flags.lr_warmup_init) <= flags.lr:
        raise UserError(f"--min-lr and --lr-warmup-init may not exceed --lr {flags.lr:g}; lower them")
    decay = flags.lr_decay_samples or (flags.max_steps or flags.lr_decay_iters or iterations) * batch_size
    if (
        max(flags.lr_warmup_samples, flags.lr_warmup_iters * batch_size, (flags.lr_warmup_fraction or 0) * decay)
        >= decay
    ):
        raise UserError("the warm-up must end before the schedule does; lower --lr-warmup-iters, -samples or -fraction")


def resolve_lengths(flags: Flags) -> Flags:
    """With the bin size (`seq_length`) and the limit on one sequence (`inference_max_seq_length`)."""
    wanted = max(flags.defaults["inference_max_seq_length"], (flags.rl_max_new_tokens or 0) + _DEFAULT_PROMPT_ROOM)
    context = flags.max_position_embeddings or math.inf
    flags = flags.with_defaults(inference_max_seq_length=min(flags.seq_length or wanted, context))
    if "max_tokens_to_oom" in flags.given:  # the same limit, by its name in Megatron's servers
        flags = flags.with_values(inference_max_seq_length=min(flags.inference_max_seq_length, flags.max_tokens_to_oom))
    longest = flags.inference_max_seq_length
    if flags.seq_length is None:
        unit = 2 * flags.context_parallel_size  # Megatron asks for this
        flags = flags.with_values(seq_length=-(-longest // unit) * unit)
    flags = flags.with_values(max_position_embeddings=flags.max_position_embeddings or flags.seq_length)
    if longest > flags.seq_length:
        raise UserError(
            f"--inference-max-seq-length {longest} allows sequences that no bin of --seq-length {flags.seq_length} "
            "can hold; raise --seq-length, or lower the other"
        )
    if longest > context:
        flags.warn(f"sequences may reach {longest} tokens, beyond the model's {context} positions")
    if flags.generates and (flags.rl_max_new_tokens or 0) >= longest:
        flags.warn(
            f"no response can reach --rl-max-new-tokens {flags.rl_max_new_tokens}, since prompt and response "
            f"together end at {longest}; unless episodes fork, raise --seq-length"
        )
    return flags


def count_slots(flags: Flags, requests: int) -> int:
    """How many of a replica's `requests` its engine runs at once."""
    asked = flags.inference_max_requests if "inference_max_requests" in flags.given else None
    return flags.inference_dynamic_batching_max_requests or asked or min(requests, _MAX_DEFAULT_REQUESTS)


def resolve_engine_capacity(flags: Flags, layout: Flags, requests: int) -> tuple[Flags, float | None]:
    """With room for `requests` full-length sequences at once. Also the least GB, unless a size is given."""
    if "inference_max_requests" in flags.given:
        flags = flags.with_defaults(inference_dynamic_batching_max_requests=flags.inference_max_requests)
        if flags.inference_dynamic_batching_max_requests != flags.inference_max_requests:
            flags.no_effect(["inference_max_requests"], "beside --inference-dynamic-batching-max-requests")
    tensor_ranks, block = layout.tensor_model_parallel_size, flags.inference_dynamic_batching_block_size
    requests = count_slots(flags, requests)
    requests = -(-requests // tensor_ranks) * tensor_ranks
    flags = flags.with_values(inference_dynamic_batching_max_requests=requests)

    longest = flags.inference_max_seq_length
    # Inference-optimised experts keep buffers for a whole step of every rank that shares them.
    keeps_buffers = flags.num_experts and flags.rl_inference_layers == "optimized"
    step_tokens = -(-max(longest if keeps_buffers else flags.seq_length, requests) // tensor_ranks) * tensor_ranks
    flags = flags.with_defaults(inference_dynamic_batching_max_tokens=step_tokens)
    needed = requests if flags.enable_chunked_prefill else max(requests, longest)
    if flags.inference_dynamic_batching_max_tokens < needed:
        raise UserError(
            f"--inference-dynamic-batching-max-tokens must hold {requests} requests and, without "
            f"--enable-chunked-prefill, the longest sequence; raise it to {needed}"
        )

    layers, states_gb = max(stage.count("*") for stage in recurrent_states.engine_stages(layout)), 0.0
    if recurrent_states.has_states(flags):
        flags = recurrent_states.resolve_prefix_states(flags, layout)
        # Idle replicas keep one for their dummy passes.
        states_gb = (requests + 1) * recurrent_states.state_gb(flags, layout)
    block_gb = block * cached_token_bytes(layout) * layers / 2**30
    sequence_gb, spare_gb = -(-longest // block) * block_gb, 2 * block_gb + states_gb
    flags = flags.with_defaults(inference_dynamic_batching_buffer_size_gb=requests * sequence_gb + spare_gb)
    if flags.inference_dynamic_batching_buffer_size_gb < sequence_gb + spare_gb:
        raise UserError(
            f"--inference-dynamic-batching-buffer-size-gb cannot hold one sequence of {longest} tokens"
            f"{f' beside the recurrent states of {requests} requests' if states_gb else ''}; "
            f"raise it to {(sequence_gb + spare_gb) * 1.01:.3g}"
        )
    return flags, None if "inference_dynamic_batching_buffer_size_gb" in flags.given else sequence_gb + spare_gb


def lag_of(flags: Flags, requests: int, slots: int) -> Lag:
    """A rollout batch has `requests`, and all generators together run `slots` at once."""
    batches = flags.rl_generation_lag
    if flags.rl_max_inflight_requests is not None:
        batches = flags.rl_max_inflight_requests / requests - 1
    elif batches is None:  # enough to fill every slot twice, so that one is rarely empty
        batches = max(1, math.ceil(2 * slots / requests) - 1) if flags.rl_partial_rollouts else 0
    lag = Lag(
        batches, flags.rl_submission_granularity, flags.rl_consumption_granularity, flags.rl_vllm_push_interval - 1
    )
    if lag.submission == "B" and batches != lag.ahead:
        flags.warn(
            f"whole batches are submitted, so a lag of {batches:g} acts as {lag.ahead}; "
            "pass --rl-partial-rollouts with --rl-submission-granularity G or R"
        )
    if not lag.ahead and lag.consumption == "G":
        flags.no_effect(["rl_consumption_granularity"], "without a lag above 0")
    asked = {**flags.values, **flags.typed}  # a correction that had to be switched off has its own warning
    corrects = asked["rl_inference_logprobs_is_correction"] or asked["rl_ratio_against"] == "generator"
    corrects = corrects or asked["rl_correction"] or asked["rl_off_policy_mask"] is not None
    if (lag.ahead or lag.push_delay) and not (corrects or flags.rl_rollout_only):
        flags.warn(
            "rollouts will come from older weights, and the loss does not correct for that; pass "
            "--rl-inference-logprobs-is-correction or --rl-ratio-against generator"
        )
    return lag
