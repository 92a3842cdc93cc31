"""Batch sizes, lengths and the engine's capacity: their defaults, and the checks that they fit together."""

import argparse
import dataclasses
import math
from collections import Counter
from pathlib import Path

from megatron_rl.config.hybrid import plan_states
from megatron_rl.config.layout import has_even_stages
from megatron_rl.config.parsing import Flags
from megatron_rl.errors import UserError
from megatron_rl.jsonl import read_jsonl
from megatron_rl.training.settings import Schedule

_DEFAULT_PROMPT_ROOM = 1024
_MAX_DEFAULT_REQUESTS = 256


def adopt_recorded_sizes(flags: Flags, path: Path) -> None:
    """Without the size flags, a replay takes its sizes from the first file."""
    args, records = flags.args, [(repr(line.get("group")), line.get("kept")) for _, line in read_jsonl(path)]
    if not (sizes := Counter(group for group, _ in records)):
        raise UserError(f"{path} has no rollouts; write one JSON object a line")
    factor = args.rl_oversample_factor or 1
    if filters := factor > 1 or args.rl_filter_groups in ("reward", "accuracy"):
        # The number of groups to keep: what the recording run kept, if it filtered too.
        kept = {group for group, was_kept in records if was_kept}
        prompts = len(kept) if 0 < len(kept) < len(sizes) else max(1, round(len(sizes) / factor))
        flags.supply(grpo_prompts_per_step=prompts, grpo_group_size=max(sizes.values()))
    else:
        prompts = len(sizes) if len(set(sizes.values())) == 1 else 1
        flags.supply(grpo_prompts_per_step=prompts, grpo_group_size=sizes.total() // prompts)
    if not filters and args.grpo_prompts_per_step * args.grpo_group_size != sizes.total():
        flags.warnings.append(
            f"{path} has {sizes.total()} rollouts, not --grpo-prompts-per-step × --grpo-group-size; all are used"
        )


def resolve_schedule(flags: Flags, replicas: int) -> Schedule:
    args = flags.args
    prompts, group_size = args.grpo_prompts_per_step, args.grpo_group_size
    flags.supply(global_batch_size=prompts * group_size)
    batch_size = args.global_batch_size
    if prompts * group_size % batch_size:
        raise UserError(
            f"--global-batch-size {batch_size} does not divide the {prompts * group_size} rollouts of "
            f"--grpo-prompts-per-step {prompts} × --grpo-group-size {group_size}; choose a divisor, or leave it out"
        )
    if args.rl_use_sequence_packing and args.micro_batch_size != 1:
        raise UserError(
            f"--micro-batch-size {args.micro_batch_size} does not go with packing, where a micro-batch is one bin; "
            "raise --seq-length instead, or pass --no-rl-use-sequence-packing"
        )
    if batch_size % (args.micro_batch_size * replicas):
        raise UserError(
            f"--global-batch-size {batch_size} does not divide into --micro-batch-size {args.micro_batch_size} × "
            f"{replicas} data-parallel ranks; make it a multiple of {args.micro_batch_size * replicas}"
        )
    iterations = args.train_iters or (args.train_samples or 0) // batch_size
    if not args.skip_train:
        if not iterations:
            raise UserError(f"the run has no steps; pass --train-iters N, or --train-samples of {batch_size} or more")
        if args.rl_rollout_only and args.lr is None:
            args.no_load_optim = True  # so that Megatron builds no optimizer
        else:
            _check_learning_rate(flags, iterations, batch_size)
    if group_size == 1 and not args.skip_train:
        flags.warnings.append("with --grpo-group-size 1 every advantage is 0, so rewards teach nothing")
    schedule = Schedule(
        prompts, group_size, batch_size, args.grpo_iterations, iterations, is_in_samples=bool(args.train_samples)
    )
    for name in ("save_interval", "exit_interval"):
        if (getattr(args, name) or 0) % schedule.steps_per_rollout_batch:
            raise UserError(
                f"{flags.given[name]} {getattr(args, name)} would cut a collection, which lasts "
                f"{schedule.steps_per_rollout_batch} steps (--grpo-iterations × batches); use a multiple of that"
            )
    return schedule


def continue_schedule(flags: Flags, schedule: Schedule, steps_done: int, samples_done: int) -> Schedule:
    """A run of `--train-samples` has as many steps left as its remaining samples fill, whatever size the others had."""
    args = flags.args
    if not schedule.is_in_samples or args.override_ckpt_iteration is not None:
        return schedule
    steps_left = max(0, args.train_samples - samples_done) // schedule.batch_size
    return dataclasses.replace(schedule, iterations=steps_done + steps_left)


def _check_learning_rate(flags: Flags, iterations: int, batch_size: int) -> None:
    """Megatron's scheduler checks these too, with bare assertions and after the weights have loaded."""
    args = flags.args
    if args.lr is None:
        raise UserError("no learning rate is given; pass --lr, such as --lr 1e-6")
    if not max(args.min_lr, args.lr_warmup_init) <= args.lr:
        raise UserError(f"--min-lr and --lr-warmup-init may not exceed --lr {args.lr:g}; lower them")
    decay = args.lr_decay_samples or (args.max_steps or args.lr_decay_iters or iterations) * batch_size
    if max(args.lr_warmup_samples, args.lr_warmup_iters * batch_size, (args.lr_warmup_fraction or 0) * decay) >= decay:
        raise UserError("the warm-up must end before the schedule does; lower --lr-warmup-iters, -samples or -fraction")


def resolve_lengths(flags: Flags) -> None:
    """Set the bin size (`seq_length`) and the limit on one sequence (`inference_max_seq_length`)."""
    args = flags.args
    wanted = max(flags.defaults["inference_max_seq_length"], (args.rl_max_new_tokens or 0) + _DEFAULT_PROMPT_ROOM)
    context = args.max_position_embeddings or math.inf
    flags.supply(inference_max_seq_length=min(args.seq_length or wanted, context))
    if "max_tokens_to_oom" in flags.given:  # the same limit, by its name in Megatron's servers
        args.inference_max_seq_length = min(args.inference_max_seq_length, args.max_tokens_to_oom)
    longest = args.inference_max_seq_length
    if args.seq_length is None:
        unit = 2 * args.context_parallel_size  # Megatron asks for this
        args.seq_length = -(-longest // unit) * unit
    args.max_position_embeddings = args.max_position_embeddings or args.seq_length
    if longest > args.seq_length:
        raise UserError(
            f"--inference-max-seq-length {longest} allows sequences that no bin of --seq-length {args.seq_length} "
            "can hold; raise --seq-length, or lower the other"
        )
    if longest > context:
        flags.warnings.append(f"sequences may reach {longest} tokens, beyond the model's {context} positions")
    if args.langrl_env_config and (args.rl_max_new_tokens or 0) >= longest:
        flags.warnings.append(
            f"no response can reach --rl-max-new-tokens {args.rl_max_new_tokens}, since prompt and response "
            f"together end at {longest}; raise --seq-length"
        )


def count_slots(flags: Flags, requests: int) -> int:
    """How many of a replica's `requests` its engine runs at once."""
    args = flags.args
    asked = args.inference_max_requests if "inference_max_requests" in flags.given else None
    return args.inference_dynamic_batching_max_requests or asked or min(requests, _MAX_DEFAULT_REQUESTS)


def resolve_engine_capacity(flags: Flags, layout: argparse.Namespace, requests: int) -> float | None:
    """Room for `requests` full-length sequences at once. Unless a size is given, returns the least that will do."""
    args = flags.args
    if "inference_max_requests" in flags.given:
        flags.supply(inference_dynamic_batching_max_requests=args.inference_max_requests)
        if args.inference_dynamic_batching_max_requests != args.inference_max_requests:
            flags.no_effect(["inference_max_requests"], "beside --inference-dynamic-batching-max-requests")
    tensor_ranks, block = layout.tensor_model_parallel_size, args.inference_dynamic_batching_block_size
    requests = count_slots(flags, requests)
    requests = args.inference_dynamic_batching_max_requests = -(-requests // tensor_ranks) * tensor_ranks

    longest = args.inference_max_seq_length
    # Inference-optimised experts keep buffers for a whole step of every rank that shares them.
    keeps_buffers = args.num_experts and args.rl_inference_layers == "optimized"
    step_tokens = -(-max(longest if keeps_buffers else args.seq_length, requests) // tensor_ranks) * tensor_ranks
    flags.supply(inference_dynamic_batching_max_tokens=step_tokens)
    needed = requests if args.enable_chunked_prefill else max(requests, longest)
    if args.inference_dynamic_batching_max_tokens < needed:
        raise UserError(
            f"--inference-dynamic-batching-max-tokens must hold {requests} requests and, without "
            f"--enable-chunked-prefill, the longest sequence; raise it to {needed}"
        )

    groups = args.num_query_groups if args.group_query_attention else args.num_attention_heads
    token_bytes = 2 * max(1, groups // tensor_ranks) * args.kv_channels * args.params_dtype.itemsize
    stages = layout.pipeline_model_parallel_size if has_even_stages(layout) else 1
    layers, states_gb = plan_states(flags, layout) if args.hybrid_layer_pattern else (args.num_layers / stages, 0)
    block_gb = block * token_bytes * layers / 2**30
    sequence_gb, spare_gb = -(-longest // block) * block_gb, 2 * block_gb + states_gb
    flags.supply(inference_dynamic_batching_buffer_size_gb=requests * sequence_gb + spare_gb)
    if args.inference_dynamic_batching_buffer_size_gb < sequence_gb + spare_gb:
        raise UserError(
            f"--inference-dynamic-batching-buffer-size-gb cannot hold one sequence of {longest} tokens"
            f"{f' beside the Mamba states of {requests} requests' if states_gb else ''}; "
            f"raise it to {(sequence_gb + spare_gb) * 1.01:.3g}"
        )
    return None if "inference_dynamic_batching_buffer_size_gb" in flags.given else sequence_gb + spare_gb
