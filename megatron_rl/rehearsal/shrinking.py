"""From the real job's command to the rehearsal's, with a record of each flag that is changed or left out."""

import importlib.util
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.config import layout, sizes
from megatron_rl.config.algorithm import BUILT_IN_FLAGS, own_arguments
from megatron_rl.config.flags import Flags
from megatron_rl.config.settings import logprob_temperature
from megatron_rl.rehearsal import small_config
from megatron_rl.rehearsal.job import Command, Job, fewest_ranks, ranks_of_an_engine
from megatron_rl.rehearsal.report import count
from megatron_rl.rehearsal.small_config import FEWEST_LAYERS, NEW_TOKENS, Shape, chosen_layers, chosen_of_a_hybrid

ROLLOUT_BATCHES = 3
"""The checkpoint follows the second, so that the third can be taken twice."""
_MOST_RANKS, _FEWEST_PROMPTS, _LARGEST_GROUP, _LEARNING_RATE = 8, 4, 4, 1e-4
_SIZES = ("tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor")
_INFERENCE_SIZES = ("tensor", "pipeline", "expert", "expert_tensor")
_PARALLEL = [f"{size}_parallel_size" for size in _SIZES]
_PARALLEL += [f"rl_inference_{size}_model_parallel_size" for size in _INFERENCE_SIZES]
_ARCHITECTURE = ("transformer configuration", "network size", "moe", "tokenizer", "mla")

# What is not tried, and a pattern for the names of its arguments.
_LEFT_OUT = {
    "CUDA graphs": r"cuda_graph|^static_kv|rng_tracker",
    "FP8": r"fp8|layers_bf16|_in_bf16$(?<!grad_reduce_in_bf16)",
    "16-bit arithmetic": r"bf16|fp16|loss_scale|^hysteresis|(?<!router)_dtype$|precision_aware|fp32_(accum|logits)"
    r"|^rl_push_changes",
    "Transformer Engine and GPU kernels": r"^transformer_impl|^rl_inference_layers|grouped_gemm|^use_te_|fus(ion|ed)"
    r"|attention_backend|flash_att|kernel_backend|deepep|hybridep|flex_dispatcher|^triton_|^inference_moe_",
    "the GPU's memory and network": r"unified_memory|cpu_offload|offload_fraction|^overlap_cpu|^pin_cpu|nccl|sharp"
    r"|^distributed_backend|comm_backend|^refit_method|^use_cpu_init|^log_(energy|device_memory)|memory_history|^gpu_sniff"
    r"|_max_requests$|_gb$|^num_distributed_optimizer_instances|^expert_num_distributed|high_priority|^padded_vocab"
    r"|^rl_dry_run_gpu",
    "vLLM, in whose place Megatron's engine generates and scores": r"vllm|^rl_generator$|_url$|^rl_background_episodes",
    "the job's folders, W&B and the Hub": r"^save$|_dir$|wandb|push_to_hub|one_logger|^otel_"
    r"|(?<!metadata)_path$|^profile$|^use_pytorch_profiler|^rl_endpoint_|^dump_|straggler|^ckpt_convert"
    r"|ckpt_pg_tensors_cache|inspector|autoresume|^enable_ft|^fault_injector",
    "the starting checkpoint": r"^(no_)?load(_optim|_rng|_main_params_from_ckpt)?$|^pretrained_checkpoint|^finetune"
    r"|^ckpt_step|^use_.*checkpoint_args|^override_ckpt|opt_param_scheduler|^exit_on_missing|^perform_init",
    "dropout, under which no two passes agree": r"dropout$",
    "the run's length, schedules and pruning": r"^train_samples|^rl_epochs|^exit_(interval|duration)|^save_retain"
    r"|^rl_keep_(checkpoints|rollouts|exports)|^lr_(?!decay_style)|^max_steps|min_lr$|^decoupled_lr|warmup_iters$"
    r"|^start_eval_at|^step_lr|^rl_max_inflight|^rl_save_interval_minutes|^rl_verbose",
}
_ONLY_AT_A_VALUE = {"moe_token_dispatcher_type": "flex", "lr_decay_style": "WSD"}
# Each is lowered to this, if it is set higher.
_CEILINGS = {
    **dict.fromkeys(("oreal_freeze_steps", "ppo_freeze_steps", "recompute_num_layers", "rl_generation_lag"), 1),
    **dict.fromkeys(("grpo_iterations", "micro_batch_size", "rl_oversample_factor", "rl_filter_rounds"), 2),
    **dict.fromkeys(("ppo_value_passes", "rl_eval_samples", "microbatch_group_size_per_vp_stage"), 2),
    **dict.fromkeys(("prime_batch_size", "ppo_value_batch_size"), 8),
    "rl_overlong_buffer": NEW_TOKENS // 4,
    "grpo_group_size": _LARGEST_GROUP,
}
# A run that replays rollouts under a loss of the rehearsal's choosing keeps all other flags.
_NOT_FOR_A_REPLAY = re.compile(
    r"^(rl_)?inference_(?!max_seq_length)|^refit|^kv_cache|chunked_prefill|^grpo_|^langrl_|eval|^global_batch"
    r"|^rl_(?!lora|image|model_family|prefix_sharing|.*sequence_packing)|^moe_(aux|z)_loss|^moe_router_bias_update"
    r"|^lr|weight_decay|^optimizer$|^adam|^sgd|^muon|^lion|^clip_grad|^save_interval|^train_iters|^async_save"
)
_FOR_SEVERAL_RANKS = re.compile(r"parallel|pipeline|^overlap_|distributed_optimizer|^distribute_saved|per_vp_stage")


@dataclass(frozen=True)
class Small:
    command: Command
    """It still names the real models."""
    ranks: int
    trainers: int
    replicas: int
    shape: Shape
    layer_pattern: str | None
    """Of a hybrid, without its stages."""
    prompts: int
    group_size: int
    steps: int
    """Of one rollout batch."""
    left_out: dict[str, list[str]]
    """By what is therefore not tried, the real command's words."""


def shrink_job(job: Job, lacking: Collection[str] = ()) -> Small:
    """`lacking` are flags that this machine cannot carry out."""
    flags, own = job.flags, own_arguments(job.flags)
    left_out, command = dict[str, list[str]](), job.command
    for name, words in job.command.arguments.items():
        reasons = [reason for reason, pattern in _LEFT_OUT.items() if re.search(pattern, name) and name not in own]
        if name in _ONLY_AT_A_VALUE and flags[name] == _ONLY_AT_A_VALUE[name]:
            reasons = [f"{flags[name]}"]
        if words[0].partition("=")[0] in lacking:
            reasons.append("what this machine lacks")
        if reasons:
            left_out.setdefault(reasons[0], []).extend(words)
            command = command.without([name])
    if flags.moe_enable_routing_replay and flags.rl_replay_rollouts:
        left_out["the recorded routes, which are the real model's"] = command.arguments["moe_enable_routing_replay"]
        command = command.without(["moe_enable_routing_replay"])
    if flags.rl_lora_rank and flags.rl_lora_export == "merged":  # the real model's own adapter may have implied it
        command = command.with_values(rl_lora_export="merged")
    elif flags.rl_lora_rank and importlib.util.find_spec("peft") is None:
        left_out["an export of the adapters alone, which only peft loads"] = ["--rl-lora-export=adapter"]
        command = command.with_values(rl_lora_export="merged")
    if flags.use_distributed_optimizer:  # a flag that is left out may have implied it
        command = command.with_values(use_distributed_optimizer=True)

    parallel = {name: 2 for name in _PARALLEL if (flags[name] or 1) > 2}
    small = flags.with_values(**parallel)
    if flags.rl_generator == "vllm":
        small = small.with_values(rl_generator="megatron")
    trainers, generators = _count_ranks(job, small)
    if generators:  # with fewer ranks, the defaults would be other sizes
        parallel |= {name: small[name] for name in _PARALLEL[len(_SIZES) :]} | {"rl_generator_ranks": generators}
    layers, stages = _stages(flags)
    shape = Shape(layers, flags.tensor_model_parallel_size)
    command = _with_architecture(command, job, shape).with_values(**parallel | stages)
    if small.context_parallel_size > 1 and flags.seq_length % 4:
        command = command.with_values(seq_length=flags.seq_length + 2)

    lowered = {name: most for name, most in _CEILINGS.items() if (flags[name] or 0) > most}
    small = small.with_values(**lowered, world_size=trainers)
    replicas, batches = layout.count_replicas(small), min(2, sizes.rollout_batch_of(flags).batches)
    # Any number of prompts will do for the environments, but a mini-batch must divide among the replicas.
    unit = batches * replicas * small.micro_batch_size
    unit //= math.gcd(unit, small.grpo_group_size)
    prompts = -(-max(_FEWEST_PROMPTS, sum(each.weight > 0 for each in job.environments)) // unit) * unit
    steps = batches * small.grpo_iterations
    batch = {"grpo_prompts_per_step": prompts}
    if flags.rl_replay_rollouts:
        batch["grpo_group_size"] = small.grpo_group_size
    if "global_batch_size" in flags.given:
        batch["global_batch_size"] = prompts * small.grpo_group_size // batches
    command = command.with_values(**lowered | batch | _schedule(job, steps) | _generation(job))
    pattern, ranks = str(stages.get("hybrid_layer_pattern", "")).replace("|", "") or None, trainers + generators
    return Small(command, ranks, trainers, replicas, shape, pattern, prompts, small.grpo_group_size, steps, left_out)


def _count_ranks(job: Job, small: Flags) -> tuple[int, int]:
    """(Those that train, those that only generate). Several replicas become two, if there is room for that."""
    flags, trainers = job.flags, fewest_ranks(small)
    generators = ranks_of_an_engine(small) if flags.rl_generator_ranks else 0
    has_one = layout.count_replicas(small.with_values(world_size=trainers)) == 1
    if job.replicas > 1 and has_one and 2 * trainers + generators <= _MOST_RANKS:
        trainers *= 2
    has_engines = (flags.rl_generator_ranks or 0) > ranks_of_an_engine(flags)
    if has_engines and trainers + 2 * generators <= _MOST_RANKS:
        generators *= 2
    return trainers, generators


def _stages(flags: Flags) -> tuple[int, dict[str, object]]:
    """The number of layers, and the flags that share them out as unevenly as the real ones."""
    chunks = 2 if layout.is_virtual(flags) else 1
    ends = flags.account_for_embedding_in_pipeline_split + flags.account_for_loss_in_pipeline_split
    layers, first = FEWEST_LAYERS + -(FEWEST_LAYERS + ends) % (2 * chunks), chunks
    stages = max(flags.pipeline_model_parallel_size, flags.rl_inference_pipeline_model_parallel_size or 1)
    if flags.hybrid_layer_pattern and stages > 1:
        layers, first = 2 * FEWEST_LAYERS, FEWEST_LAYERS - 1
    values: dict[str, object] = {}
    if flags.pipeline_model_parallel_layout is not None:
        staged = "Et|t|t|tL" if chunks > 1 else "Et|tttL" if flags.pipeline_model_parallel_size > 1 else "EttttL"
        values["pipeline_model_parallel_layout"] = staged
    if flags.num_virtual_stages_per_pipeline_rank:
        values["num_virtual_stages_per_pipeline_rank"] = min(2, flags.num_virtual_stages_per_pipeline_rank)
    if flags.num_layers_per_virtual_pipeline_stage:
        values["num_layers_per_virtual_pipeline_stage"] = (layers + ends) // 4
    if flags.decoder_first_pipeline_num_layers is not None:
        values["decoder_first_pipeline_num_layers"] = first
    if flags.decoder_last_pipeline_num_layers is not None:
        values["decoder_last_pipeline_num_layers"] = layers - first
    if (pattern := flags.hybrid_layer_pattern) and ("|" in pattern or not flags.hf_model):
        kinds = pattern.replace("|", "")
        chosen = "".join(kinds[layer] for layer in chosen_of_a_hybrid(kinds, "*", layers))
        marked = "|".join(re.findall("..", chosen) if chunks > 1 else [chosen[:first], chosen[first:]])
        values |= {"hybrid_layer_pattern": marked if "|" in pattern else chosen, "hybrid_override_pattern": None}
    return layers, values


def _with_architecture(command: Command, job: Job, shape: Shape) -> Command:
    flags = job.flags
    if flags.hf_model:  # its shrunken config says all of these
        return command.without([*job.from_the_start - {"hf_model", "tokenizer_type"}, "hybrid_override_pattern"])
    stored = {name: flags[name] for name in sorted(job.from_the_start) if flags.sections.get(name) in _ARCHITECTURE}
    stored = {name: value for name, value in stored.items() if not any(re.search(p, name) for p in _LEFT_OUT.values())}
    groups = flags.num_query_groups if flags.group_query_attention else None
    values: dict[str, object] = {
        "seq_length": flags.seq_length,
        "encoder_num_layers": None,
        "no_rope_freq": _by_layer(flags.no_rope_freq, shape),
        "num_layers": shape.layers,
        "hidden_size": small_config.HIDDEN,
        "ffn_hidden_size": small_config.MLP,
        "num_attention_heads": small_config.HEADS,
        "kv_channels": small_config.HEAD_DIM,
        "num_query_groups": groups and small_config.key_value_heads(flags.num_attention_heads, groups, shape),
    }
    if flags.num_experts:
        values |= {
            "num_experts": small_config.EXPERTS,
            "moe_layer_freq": None if flags.hybrid_layer_pattern else _by_layer(flags.moe_layer_freq, shape),
            "moe_ffn_hidden_size": small_config.EXPERT_MLP,
            "moe_router_topk": min(flags.moe_router_topk, small_config.MOST_CHOSEN),
            "moe_router_num_groups": flags.moe_router_num_groups and 2,
            "moe_router_group_topk": flags.moe_router_group_topk and 1,
            "moe_shared_expert_intermediate_size": flags.moe_shared_expert_intermediate_size and small_config.MLP,
        }
    if flags.hybrid_layer_pattern:
        values |= {"mamba_num_heads": 8, "mamba_head_dim": 8, "mamba_num_groups": 2, "mamba_state_dim": 8}
    return command.with_values(**stored | values)


def _by_layer(frequency: list[int] | int | None, shape: Shape) -> list[int] | int | None:
    """One of Megatron's flags that mark some layers, by a list or as every Nth."""
    if isinstance(frequency, list):
        return [frequency[layer] for layer in chosen_layers(frequency, shape.layers)]
    return frequency and min(frequency, 2)


def _schedule(job: Job, steps: int) -> dict[str, object]:
    """The rate is high enough for stale weights to show in the log-probs."""
    flags, total = job.flags, ROLLOUT_BATCHES * steps
    if flags.skip_train:
        return {}
    values: dict[str, object] = {"train_iters": total, "save_interval": total - steps}
    if flags.rl_rollout_only:
        return values
    return values | {"lr": _LEARNING_RATE, "rl_export_hf_interval": steps if flags.hf_model else None}


def _generation(job: Job) -> dict[str, object]:
    flags, values = job.flags, dict[str, object]()
    if job.environments:
        values |= {"rl_prompts_per_eval": _FEWEST_PROMPTS, "eval_interval": None}
    if not flags.generates:
        return values
    turns = 1 if all(each.is_one_turn for each in job.environments) else 2
    values["rl_max_new_tokens"] = min(flags.rl_max_new_tokens or math.inf, turns * NEW_TOKENS)
    if not flags.rl_eval_samples and any(each.max_k > 2 for each in job.environments):
        values["rl_eval_samples"] = 2
    if job.has_a_lag and flags.rl_generation_lag is None:
        values["rl_generation_lag"] = 1
    # What fails on a random model's text, or filters it out, need not do so on the real one's.
    return values | {"rl_reward_workers": 1, "rl_max_failed_share": 1, "rl_max_empty_batches": 0}


def for_a_replay(command: Command, job: Job, small: Small, algorithm: str, rollouts: Path) -> Command:
    """The same model and training layout, for the plain loss of "grpo" or "sft" on one file of rollouts."""
    flags, of_algorithms = job.flags, {flag.argument for flag in BUILT_IN_FLAGS} | own_arguments(job.flags)
    command = command.without([*filter(_NOT_FOR_A_REPLAY.search, command.arguments), *of_algorithms])
    if algorithm == "grpo":
        sampling = {"rl_default_temperature": logprob_temperature(flags)}
        command = command.with_values(grpo_kl_beta=0.0, rl_keep_sampling_mask=flags.rl_keep_sampling_mask, **sampling)
    return command.with_values(
        rl_algorithm=algorithm,
        rl_replay_rollouts=rollouts,
        inference_max_seq_length=flags.inference_max_seq_length,
        grpo_prompts_per_step=small.prompts,  # all of the file's are used, however many
        grpo_group_size=small.group_size,
        grpo_iterations=1,
        lr_decay_style="constant",
        weight_decay=0.0,
    )


def on_one_rank(command: Command, small: Small) -> Command:
    command = command.without(filter(_FOR_SEVERAL_RANKS.search, command.arguments))
    return command.with_values(hybrid_layer_pattern=small.layer_pattern)


def what_differs(job: Job, small: Small) -> list[str]:
    models = f"every model is random and in float32, with {small.shape.layers} narrow layers for the policy's"
    is_scored = job.samples and any(each.can_be_scored for each in job.environments)
    lines = {
        f"{models} {job.flags.num_layers}": True,
        f"{count(small.ranks, 'rank')} for {job.ranks}": small.ranks != job.ranks,
        ", ".join(_changed_flags(job.command, small)): True,
        f"one token in {NEW_TOKENS} ends a response": job.flags.generates and job.flags.hf_model,
        "a coin's toss is added to each reward and says what is correct, so that groups vary": is_scored,
        "a few of the recorded rollouts are replayed, cut short and with random rewards": job.flags.rl_replay_rollouts,
        "the environments have equal weights": len({each.weight for each in job.environments if each.weight}) > 1,
    }
    return [line for line, holds in lines.items() if holds]


def what_is_not_tried(job: Job, small: Small) -> list[str]:
    environments = job.environments
    lines = {
        **{f"{what}: {' '.join(words)}": True for what, words in small.left_out.items()},
        f"continuing from {job.continues}": job.continues,
        "data parallelism": small.replicas == 1 < job.replicas,
        "judges in training: each was asked one question": any(each.has_judge for each in environments),
        "the classifiers' own weights, devices and servers": any(each.classifiers for each in environments),
        "the servers of the environments' teachers": any("://" in (each.teacher or "") for each in environments),
        "the real weights, and what a GPU adds by default: bf16, its kernels, CUDA graphs, NCCL, its memory": True,
    }
    return [line for line, holds in lines.items() if holds]


def _changed_flags(real: Command, small: Small) -> list[str]:
    """Each flag that has another value in the rehearsal, apart from those in `left_out`."""
    shown, gone = list[str](), {word for words in small.left_out.values() for word in words}
    for name in dict.fromkeys([*real.arguments, *small.command.arguments]):
        then, now = (_spaced(each.arguments, name) for each in (real, small.command))
        if then and now and then != now and then.split()[0] == now.split()[0]:
            shown.append(f"{then} → {now.partition(' ')[2]}")
        elif then != now and (now or not gone.issuperset(real.arguments[name])):
            shown.append(now or f"without {then}")
    return shown


def _spaced(arguments: Mapping[str, list[str]], name: str) -> str:
    return " ".join(arguments.get(name, ())).replace("=", " ", 1).removesuffix(".0")
