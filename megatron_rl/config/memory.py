"""From the flags that move memory between the phases to `Memory`."""

import argparse
import dataclasses
import importlib.util
import os

from megatron_rl.config.layout import has_inference_model, uses_engine
from megatron_rl.config.parsing import Flags
from megatron_rl.device import machine
from megatron_rl.device.offload import MovingWeights, PausedWeights, UnifiedWeights, WeightStore
from megatron_rl.errors import UserError
from megatron_rl.generation.megatron.graphs import Graphs
from megatron_rl.rollouts.offload import Memory

_UNIFIED = ["inference_dynamic_batching_unified_memory_level", "rl_inference_model_unified_memory_level"]
_WEIGHTS = ["rl_offload_inference_model_weights", "rl_inference_model_unified_memory_level"]
_SAVER = "under CUDA graphs needs fixed addresses; run pip install torch_memory_saver, or "


def has_memory_saver() -> bool:
    return importlib.util.find_spec("torch_memory_saver") is not None


def saver_conflicts() -> bool:
    allocator = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get("PYTORCH_ALLOC_CONF", "")
    return has_memory_saver() and "expandable_segments:true" in allocator.lower()


def gathers_in_gradients(args: argparse.Namespace) -> bool:
    """Whether Megatron gathers the parameters in the gradients' buffer, which then cannot be freed."""
    return bool(args.fp8_param_gather and args.fp8_recipe == "mxfp8")


def resolve_memory(flags: Flags, graphs: Graphs | None, planned: Memory) -> Memory:
    """Takes out of the arguments what Megatron would refuse without torch_memory_saver, which only graphs need."""
    args = flags.args
    offloads_weights, args.rl_offload_inference_model_weights = args.rl_offload_inference_model_weights, False
    if not uses_engine(args):
        unused = ["rl_offload_optimizer_during_inference", "rl_offload_inference_model_weights", *_UNIFIED]
        flags.no_effect(unused, "when Megatron's engine does not generate")
        args.kv_cache_management_mode = "persist"
        return Memory()
    for name in filter(flags.changed, _UNIFIED):
        flags.require(name, machine.gpu_lack())
    has_saver = has_memory_saver()
    moves = args.kv_cache_management_mode != "persist" or (offloads_weights and has_inference_model(args))
    if graphs and moves and saver_conflicts():
        raise UserError("torch_memory_saver does not work with expandable_segments:True; unset PYTORCH_CUDA_ALLOC_CONF")
    mode = args.kv_cache_management_mode
    if graphs is None:
        flags.no_effect(["static_kv_memory_pointers"] * args.static_kv_memory_pointers, "without CUDA graphs")
        args.static_kv_memory_pointers = False
        if mode == "offload" and args.inference_dynamic_batching_unified_memory_level:
            raise UserError("a KV cache in unified memory cannot be offloaded; remove one of the two flags")
        args.kv_cache_management_mode = "persist" if mode == "offload" else mode
    elif mode != "persist":
        is_unified = args.inference_dynamic_batching_unified_memory_level
        flags.supply(static_kv_memory_pointers=bool(has_saver or is_unified))
        if mode == "offload" and not has_saver:
            raise UserError(f"{flags.given['kv_cache_management_mode']} offload {_SAVER}use persist or recompute")
        if not args.static_kv_memory_pointers:
            flags.warnings.append(
                "the KV cache moves, so CUDA graphs are captured again for every collection; with torch_memory_saver "
                "installed, or unified memory, --rl-persist-cuda-graphs keeps them"
            )

    store: type[WeightStore] | None = None
    if not has_inference_model(args):
        flags.no_effect(_WEIGHTS, "without a separate model for generation")
    elif args.rl_inference_model_unified_memory_level:
        if args.fp8_param_gather:
            raise UserError("Megatron cannot move FP8 parameters in unified memory; remove one of the two flags")
        store = UnifiedWeights
    elif offloads_weights:
        if graphs is not None and not has_saver:
            raise UserError(f"--rl-offload-inference-model-weights {_SAVER}add --{_WEIGHTS[1].replace('_', '-')} 1")
        store = PausedWeights if graphs else MovingWeights
    offloads = args.rl_offload_optimizer_during_inference
    # Training's graphs hold the gradients' addresses.
    keeps_gradients = (graphs is not None and graphs.in_training) or gathers_in_gradients(args)
    return dataclasses.replace(
        planned,
        offloads_optimizer=offloads,
        frees_gradients=(planned.frees_gradients or offloads) and not keeps_gradients,
        weight_store=store,
        offloads_weights=offloads_weights,
        moves_cache=mode != "persist",
    )
