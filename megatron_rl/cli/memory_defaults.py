"""The defaults that depend on a GPU's memory: the size of a bin, recomputation, and what moves between the phases."""

import argparse

from megatron_rl.cli import footprint, layout, sizes
from megatron_rl.cli.memory import has_memory_saver, saver_conflicts
from megatron_rl.cli.parsing import Flags, first_obstacle
from megatron_rl.device import machine
from megatron_rl.generation.graphs import Graphs
from megatron_rl.training.handover import STAYING_CACHE_SHARE

_BIN_TOKENS, _BIN_MULTIPLE = 8192, 1024
"""For each context-parallel rank. Larger bins hardly raise a GPU's throughput."""
_RECOMPUTE = "recompute_granularity recompute_activations recompute_method recompute_num_layers recompute_modules"
_LEAST_GAIN = 0.05
"""Offloading the optimizer takes about a second a step, so it must add this share to the cache."""


def fit_to_memory(
    flags: Flags, generation: argparse.Namespace | None, models: footprint.Models, graphs: Graphs | None
) -> bool:
    """Sets the flags that the user did not. Returns whether the gradients should be freed during generation."""
    args = flags.args
    if (total := machine.gpu_memory_bytes()) is None:
        return False
    if args.hybrid_layer_pattern:
        flags.step_aside("bins and the KV cache are not fitted to the GPU's memory", "a hybrid model")
        return False
    needs = footprint.estimate(args, generation, models, total)
    wanted = _wanted_cache(flags, generation or args) if layout.uses_engine(args) else 0
    obstacle = _why_the_cache_stays(flags, graphs)
    staying = min(wanted, needs.room * STAYING_CACHE_SHARE)
    moves = args.kv_cache_management_mode != "persist"
    if models.trains:
        _fit_bins(flags, needs, needs.room - (staying if obstacle and not moves else 0), graphs)
    activations = 0 if args.recompute_granularity == "full" else needs.token * args.seq_length * args.micro_batch_size
    if not (models.trains and wanted) or (wanted == staying and wanted + activations <= needs.room):
        return False
    if not moves:
        if obstacle:
            if "kv_cache_management_mode" not in flags.given:
                flags.step_aside("the KV cache stays during training, in half of the free memory", obstacle)
            return False
        args.kv_cache_management_mode = "recompute"
        flags.chosen.append("the KV cache is freed during training")
    if wanted > needs.room + needs.gradients:
        _offload_optimizer(flags, needs)
    return wanted > needs.room


def _wanted_cache(flags: Flags, generation: argparse.Namespace) -> float:
    args = flags.args
    if "inference_dynamic_batching_buffer_size_gb" in flags.given:
        return args.inference_dynamic_batching_buffer_size_gb * 2**30
    prompts = -(-args.grpo_prompts_per_step * (args.rl_oversample_factor or 1) // layout.count_replicas(generation))
    return footprint.cache_bytes(generation, sizes.count_slots(flags, int(prompts) * args.grpo_group_size))


def _why_the_cache_stays(flags: Flags, graphs: Graphs | None) -> str | None:
    args = flags.args
    keeps_graphs = (graphs is not None and graphs.in_training) or args.static_kv_memory_pointers
    named = ("kv_cache_management_mode", "inference_dynamic_batching_unified_memory_level")
    return first_obstacle(
        {flags.given[name]: True for name in named if name in flags.given}
        | {
            "graphs that must be kept, without torch_memory_saver": graphs and keeps_graphs and not has_memory_saver(),
            "expandable_segments:True beside torch_memory_saver": graphs and saver_conflicts(),
        }
    )


def _fit_bins(flags: Flags, needs: footprint.Footprint, room: float, graphs: Graphs | None) -> None:
    args, trains_in_graphs = flags.args, graphs is not None and graphs.in_training
    fitting = int(max(0, room) / needs.token)
    chose_recomputation = any(name in flags.given for name in _RECOMPUTE.split())
    if fitting < args.seq_length * args.micro_batch_size and not chose_recomputation:
        if trains_in_graphs:
            flags.step_aside("activations are not recomputed, though they may not fit", "--rl-training-cuda-graphs")
        else:
            flags.supply(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
            flags.chosen.append("activations are recomputed, since a bin's would not fit")
    if "seq_length" in flags.given or not args.rl_use_sequence_packing or trains_in_graphs:  # those bins are padded
        return
    multiple = _BIN_MULTIPLE * args.context_parallel_size
    most = min(_BIN_TOKENS * args.context_parallel_size, args.max_position_embeddings)
    if args.recompute_granularity != "full":
        most = min(most, fitting)
    args.seq_length = max(args.seq_length, most // multiple * multiple)
    flags.chosen.append(f"bins of {args.seq_length} tokens")


def _offload_optimizer(flags: Flags, needs: footprint.Footprint) -> None:
    args = flags.args
    if "rl_offload_optimizer_during_inference" in flags.given:
        return
    if needs.optimizer < _LEAST_GAIN * (needs.room + needs.gradients):
        return
    # torch rounds each pinned allocation up to a power of two, and the ranks need host memory of their own.
    if 3 * needs.optimizer * machine.local_ranks(args.world_size) > machine.host_memory_bytes():
        flags.step_aside("the optimizer stays on the GPU during generation", "too little host memory")
        return
    args.rl_offload_optimizer_during_inference = True
    flags.chosen.append("the optimizer is offloaded during generation")
