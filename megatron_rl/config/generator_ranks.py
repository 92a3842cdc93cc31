"""`--rl-generator-ranks`: splitting the launch, and the defaults that follow for the ranks that only generate."""

import math

from torch.distributed import Store

from megatron_rl.config.flags import Flags, first_obstacle
from megatron_rl.errors import UserError
from megatron_rl.runtime.sides import Sides

_FOR_SHARED_RANKS = [
    *("rl_offload_optimizer_during_inference", "rl_offload_inference_model_weights"),
    "rl_inference_model_unified_memory_level",
]


def split_launch(flags: Flags, store: Store) -> tuple[Flags, Sides | None]:
    flags = count_trainers(flags)
    if not flags.rl_generator_ranks:
        return flags, None
    sides = Sides(store, flags.rank, flags.world_size, flags.rl_generator_ranks)
    if not flags.rl_dry_run:
        sides.narrow_the_world()
    return flags, sides


def count_trainers(flags: Flags) -> Flags:
    """From here on `world_size` counts the ranks that train."""
    if not (count := flags.rl_generator_ranks):
        return flags
    named = f"{flags.given['rl_generator_ranks']} {count}"
    if count < 0:
        raise UserError(f"{named} is negative; give how many ranks only generate")
    if flags.rl_generator == "vllm":
        raise UserError(f"{named} would run Megatron's engine, and vLLM is to generate; remove one of the two flags")
    if flags.ckpt_convert_format is not None:
        raise UserError(f"{named} has nothing to do while a checkpoint is converted; remove it")
    if count >= flags.world_size:
        raise UserError(
            f"{named} leaves no rank to train, as this launch has {flags.world_size}; start more with torchrun or srun"
        )
    return flags.with_values(world_size=flags.world_size - count)


def resolve_generator_ranks(flags: Flags) -> Flags:
    """A parallel size that is not given is as much of training's as these ranks have room for."""
    if flags.rl_generator != "vllm":
        flags.no_effect(["rl_background_episodes"], "without vLLM: generator ranks always have them, and others cannot")
    if not (count := flags.rl_generator_ranks):
        flags.no_effect(["rl_push_changes"], "without --rl-generator-ranks")
        return flags.with_values(rl_push_changes=False)
    if not flags.generates:
        raise UserError(
            f"{flags.given['rl_generator_ranks']} {count} would be idle, as nothing is generated; remove it"
        )

    def size(own: str, trainings: int | None, *beside: int | None) -> int | None:
        room = max(1, count // math.prod(each or 1 for each in beside))
        return flags[f"rl_inference_{own}_model_parallel_size"] or (trainings and math.gcd(trainings, room))

    given_stages = flags.rl_inference_pipeline_model_parallel_size
    tensor = size("tensor", flags.tensor_model_parallel_size, given_stages)
    stages = size("pipeline", flags.pipeline_model_parallel_size, tensor)
    expert_tensor = size("expert_tensor", flags.expert_tensor_parallel_size, stages)
    flags = flags.with_values(
        rl_inference_tensor_model_parallel_size=tensor,
        rl_inference_pipeline_model_parallel_size=stages,
        rl_inference_expert_tensor_model_parallel_size=expert_tensor,
        rl_inference_expert_model_parallel_size=size(
            "expert", flags.expert_model_parallel_size, stages, expert_tensor or tensor
        ),
    )
    reason = "with --rl-generator-ranks, which share no memory with training"
    flags.no_effect(_FOR_SHARED_RANKS, reason)
    if flags.kv_cache_management_mode == "offload":
        flags.warn(f"{flags.given['kv_cache_management_mode']} offload acts as persist {reason}")
        flags = flags.with_values(kv_cache_management_mode="persist")
    return _resolve_changes(flags.without(_FOR_SHARED_RANKS))


def _resolve_changes(flags: Flags) -> Flags:
    is_other_method = "refit_method" in flags.given and flags.refit_method not in ("nccl", "gloo")
    obstacle = first_obstacle(
        {
            "in float32, where a step changes every weight": not (flags.bf16 or flags.fp16),
            "under LoRA, where only the adapters are sent": flags.rl_lora_rank,
            "with --fp8-param-gather": flags.fp8_param_gather,
            f"with --refit-method {flags.refit_method}": is_other_method,
            "when no weights are trained": flags.skip_train or flags.rl_rollout_only,
        }
    )
    if obstacle:
        flags.no_effect(["rl_push_changes"], obstacle)
    return flags.with_values(rl_push_changes=flags.rl_push_changes is not False and not obstacle)
