"""From the flags that move memory between the phases to `Memory`."""

import dataclasses
import importlib.util
import os

from megatron_rl.config.flags import Flags
from megatron_rl.config.layout import has_inference_model, uses_engine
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


def gathers_in_gradients(flags: Flags) -> bool:
    """Whether Megatron gathers the parameters in the gradients' buffer, which then cannot be freed."""
    return bool(flags.fp8_param_gather and flags.fp8_recipe == "mxfp8")


def resolve_memory(flags: Flags, graphs: Graphs | None, planned: Memory) -> tuple[Flags, Memory]:
    offloads_weights = flags.rl_offload_inference_model_weights
    if not uses_engine(flags):
        unused = ["rl_offload_optimizer_during_inference", "rl_offload_inference_model_weights", *_UNIFIED]
        flags.no_effect(unused, "when Megatron's engine does not generate")
        return flags.with_values(kv_cache_management_mode="persist"), Memory()
    for name in filter(flags.changed, _UNIFIED):
        flags.require(name, machine.gpu_lack())
    has_saver = has_memory_saver()
    moves = flags.kv_cache_management_mode != "persist" or (offloads_weights and has_inference_model(flags))
    if graphs and moves and saver_conflicts():
        raise UserError("torch_memory_saver does not work with expandable_segments:True; unset PYTORCH_CUDA_ALLOC_CONF")
    mode = flags.kv_cache_management_mode
    if graphs is None:
        if flags.static_kv_memory_pointers:
            flags.no_effect(["static_kv_memory_pointers"], "without CUDA graphs")
        flags = flags.with_values(static_kv_memory_pointers=False)
        if mode == "offload" and flags.inference_dynamic_batching_unified_memory_level:
            raise UserError("a KV cache in unified memory cannot be offloaded; remove one of the two flags")
        if mode == "offload":  # this package moves it: Megatron would ask for torch_memory_saver
            flags = flags.with_values(kv_cache_management_mode="persist")
    elif mode != "persist":
        is_unified = flags.inference_dynamic_batching_unified_memory_level
        flags = flags.with_defaults(static_kv_memory_pointers=bool(has_saver or is_unified))
        if mode == "offload" and not has_saver:
            raise UserError(f"{flags.given['kv_cache_management_mode']} offload {_SAVER}use persist or recompute")
        if not flags.static_kv_memory_pointers:
            flags.warn(
                "the KV cache moves, so CUDA graphs are captured again for every rollout batch; with "
                "torch_memory_saver installed, or unified memory, --rl-persist-cuda-graphs keeps them"
            )

    store: type[WeightStore] | None = None
    if not has_inference_model(flags):
        flags.no_effect(_WEIGHTS, "without a separate model for generation")
    elif flags.rl_inference_model_unified_memory_level:
        if flags.fp8_param_gather:
            raise UserError("Megatron cannot move FP8 parameters in unified memory; remove one of the two flags")
        store = UnifiedWeights
    elif offloads_weights:
        if graphs is not None and not has_saver:
            raise UserError(f"--rl-offload-inference-model-weights {_SAVER}add --{_WEIGHTS[1].replace('_', '-')} 1")
        store = PausedWeights if graphs else MovingWeights
    offloads = flags.rl_offload_optimizer_during_inference
    # Training's graphs hold the gradients' addresses.
    keeps_gradients = (graphs is not None and graphs.in_training) or gathers_in_gradients(flags)
    return flags, dataclasses.replace(
        planned,
        offloads_optimizer=offloads,
        frees_gradients=(planned.frees_gradients or offloads) and not keeps_gradients,
        weight_store=store,
        offloads_weights=offloads_weights,
        moves_cache=mode != "persist",
    )
