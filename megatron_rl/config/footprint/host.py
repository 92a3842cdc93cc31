"""What a node's own memory holds."""

import math

from megatron_rl.config import layout
from megatron_rl.config.footprint import resident, shapes
from megatron_rl.config.footprint.phases import Footprint, Job
from megatron_rl.config.footprint.resident import GENERATION_WEIGHTS, Parts
from megatron_rl.config.footprint.shapes import Stage

_PROCESS_BYTES = 5e9
"""Of a rank with torch, CUDA's libraries and NCCL, and its share of the reward workers."""
_TOKEN_BYTES = 150  # ids and log-probs as Python objects, their text, and their copies in bins
_PINNED = 1.5  # torch rounds each pinned allocation up to a power of two


def host_parts(job: Job, footprint: Footprint, ranks: int) -> Parts:
    """With so many `ranks` on it, and every rollout at full length."""
    flags = job.flags
    fullest = max(
        (_of_a_rank(job, footprint, stage) for stage in shapes.stages_of(flags)), key=lambda p: sum(p.values())
    )
    replicas = math.ceil(ranks * layout.count_replicas(flags) / flags.world_size)
    routes = sum(stage.blocks["experts"] for stage in shapes.stages_of(flags)) * flags.moe_router_topk
    token = _TOKEN_BYTES + (2 * 2 * routes if flags.moe_enable_routing_replay else 0)
    tokens = flags.grpo_prompts_per_step * flags.grpo_group_size * flags.inference_max_seq_length
    parts = {name: ranks * size for name, size in fullest.items()} | {
        "rollouts": ranks * token * tokens / layout.count_replicas(flags),
        "classifiers": replicas * job.models.on_the_host,
    }
    return {name: size for name, size in parts.items() if size}


def _of_a_rank(job: Job, footprint: Footprint, stage: Stage) -> Parts:
    flags, memory, others = job.flags, job.memory, job.models.others
    own = resident.state_of(flags, stage, job.models.trains)
    states = [resident.state_of_other(flags, other, stage.number) for other in others]
    away = sum(state.weights for other, state in zip(others, states, strict=True) if other.is_offloaded(flags))
    if memory.offloads_weights:
        away += resident.resident_parts(flags, job.models, stage).get(GENERATION_WEIGHTS, 0)
    moves_cache = flags.typed.get("kv_cache_management_mode") == "offload" and layout.shares_ranks(flags)
    # Ranks that hold the same tensors share the work of saving them.
    copies = layout.count_replicas(flags) * flags.context_parallel_size
    saved = own.weights / copies + own.optimizer / (1 if flags.use_distributed_optimizer else copies)
    return {
        "processes": _PROCESS_BYTES,
        "offloaded optimizer": _PINNED * own.optimizer * memory.offloads_optimizer,
        "optimizer on the host": sum(state.on_the_host for state in (own, *states)),
        "offloaded models": _PINNED * away,
        "offloaded KV cache": _PINNED * footprint.cache_bytes * moves_cache,
        "a checkpoint being written": saved * job.models.trains,
    }
