"""Fitting a run to a GPU's memory: the size of a bin, recomputation, and what is offloaded between the phases."""

import dataclasses
import importlib.util
import math
import os
from bisect import bisect_left

from megatron_rl.config.flags import Flags, first_obstacle
from megatron_rl.config.footprint import activations, resident, shapes
from megatron_rl.config.footprint.cache import cache_of, dispatch_bytes
from megatron_rl.config.footprint.resident import GRADIENTS, OPTIMIZER, Models
from megatron_rl.config.layout import RECOMPUTE, generation_sizes, has_inference_model, shares_ranks, uses_engine
from megatron_rl.device import machine
from megatron_rl.device.offload import MovingWeights, PausedWeights, UnifiedWeights, WeightStore
from megatron_rl.errors import UserError
from megatron_rl.generation.megatron.graphs import Graphs
from megatron_rl.rollouts.offload import STAYING_CACHE_SHARE, Memory

_UNIFIED = ["inference_dynamic_batching_unified_memory_level", "rl_inference_model_unified_memory_level"]
_WEIGHTS = ["rl_offload_inference_model_weights", "rl_inference_model_unified_memory_level"]
_SAVER = "under CUDA graphs needs fixed addresses; run pip install torch_memory_saver, or "
_BIN_TOKENS, _BIN_MULTIPLE = 8192, 1024
"""For each context-parallel rank. Larger bins hardly raise a GPU's throughput."""
_LEAST_GAIN = 0.05
"""Offloading the optimizer takes about a second a step, so it must add this share to the cache."""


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


class _Needs:
    """What is left of a GPU's `total` bytes beside the models."""

    def __init__(self, flags: Flags, models: Models, total: int) -> None:
        self._stages, self._trained = shapes.stages_of(flags), [each for each in models.others if each.has_optimizer]
        parts = [resident.resident_parts(flags, models, stage) for stage in self._stages]
        buffers = dispatch_bytes(generation_sizes(flags) or flags) if shares_ranks(flags) else 0
        self._rooms = [resident.usable_bytes(total) - sum(own.values()) - buffers for own in parts]
        self.room = min(self._rooms)
        """For activations and the KV cache, on the fullest GPU. The next two are the policy's, on that GPU."""
        fullest = parts[self._rooms.index(self.room)]
        self.gradients, self.optimizer = fullest.get(GRADIENTS, 0.0), fullest.get(OPTIMIZER, 0.0)

    def room_beside_bins(self, flags: Flags) -> float:
        """While a model trains on bins of this size, with this recomputation."""
        others = (other.flags_beside(flags) for other in self._trained)
        return min(
            room - activations.training_bytes(own, stage)
            for own, stages in [(flags, self._stages), *((each, shapes.stages_of(each)) for each in others)]
            for room, stage in zip(self._rooms, stages, strict=True)
        )


def room_for_passes(flags: Flags, models: Models, total: int) -> float:
    return _Needs(flags, models, total).room


def fit_to_memory(flags: Flags, models: Models, graphs: Graphs | None) -> tuple[Flags, Memory]:
    """Defaults for the flags that the user did not give, and the part of the plan for which there are no flags."""
    if (total := machine.gpu_memory_bytes()) is None:
        return flags, Memory()
    if flags.hybrid_layer_pattern:
        flags.skip_default("bins and the KV cache are not fitted to the GPU's memory", "a hybrid model")
        return flags, Memory()
    engine_bytes = dispatch_bytes(generation_sizes(flags) or flags)
    if not models.trains:
        return flags, Memory(engine_bytes=engine_bytes)
    needs = _Needs(flags, models, total)
    wanted = cache_of(flags).wanted if shares_ranks(flags) else 0
    staying = min(wanted, needs.room * STAYING_CACHE_SHARE)
    obstacle, moves = _why_the_cache_stays(flags, graphs), flags.kv_cache_management_mode != "persist"
    flags = _fit_bins(flags, needs, max(0, staying) if obstacle and not moves else 0, graphs)
    beside_bins = needs.room_beside_bins(flags)

    is_tight = wanted > 0 and (wanted > staying or wanted > beside_bins)
    if is_tight and not (moves or obstacle):
        flags, moves = flags.with_values(kv_cache_management_mode="recompute"), True
        flags.notices.memory.append("the KV cache is freed during training")
    elif is_tight and not moves and "kv_cache_management_mode" not in flags.given:
        flags.skip_default("the KV cache stays during training, in half of the free memory", str(obstacle))
    if not moves:  # an evaluation may want more than training's requests do
        most = max(staying, beside_bins) if needs.room > 0 else math.inf
        return flags, Memory(most_cache_bytes=most, engine_bytes=engine_bytes)
    if wanted > needs.room + needs.gradients and not flags.rl_generator_ranks:
        flags = _offload_optimizer(flags, needs)
    return flags, Memory(
        frees_gradients=wanted > needs.room and not flags.rl_generator_ranks, engine_bytes=engine_bytes
    )


def _why_the_cache_stays(flags: Flags, graphs: Graphs | None) -> str | None:
    keeps_graphs = (graphs is not None and graphs.in_training) or flags.static_kv_memory_pointers
    can_keep = has_memory_saver() and (
        flags.static_kv_memory_pointers or "static_kv_memory_pointers" not in flags.given
    )
    named = ("kv_cache_management_mode", "inference_dynamic_batching_unified_memory_level")
    return first_obstacle(
        {flags.given[name]: True for name in named if name in flags.given}
        | {
            "graphs that only torch_memory_saver could keep": graphs and keeps_graphs and not can_keep,
            "expandable_segments:True beside torch_memory_saver": graphs and saver_conflicts(),
        }
    )


def _fit_bins(flags: Flags, needs: _Needs, cache: float, graphs: Graphs | None) -> Flags:
    """Beside a `cache` of so many bytes."""
    trains_in_graphs = graphs is not None and graphs.in_training
    chose_recomputation = any(name in flags.given for name in RECOMPUTE)
    if needs.room_beside_bins(flags) < cache and not chose_recomputation:
        if trains_in_graphs:
            flags.skip_default("activations are not recomputed, though they may not fit", "--rl-training-cuda-graphs")
        else:
            flags = flags.with_defaults(
                recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1
            )
            flags.notices.memory.append("activations are recomputed, since a bin's would not fit")
    if "seq_length" in flags.given or not flags.rl_use_sequence_packing or trains_in_graphs:  # those bins are padded
        return flags
    multiple = _BIN_MULTIPLE * flags.context_parallel_size
    most = min(_BIN_TOKENS * flags.context_parallel_size, flags.max_position_embeddings)
    larger = range(most // multiple * multiple, flags.seq_length, -multiple)
    first = bisect_left(larger, True, key=lambda n: needs.room_beside_bins(flags.with_values(seq_length=n)) >= cache)
    size = [*larger, flags.seq_length][first]
    # Checkpoints keep the length that was not fitted, for --use-checkpoint-args.
    flags = flags.with_values(seq_length_before_fitting=flags.seq_length, seq_length=size)
    flags.notices.memory.append(f"bins of {flags.seq_length} tokens")
    return flags


def _offload_optimizer(flags: Flags, needs: _Needs) -> Flags:
    gains_little = needs.optimizer < _LEAST_GAIN * (needs.room + needs.gradients)
    if gains_little or "rl_offload_optimizer_during_inference" in flags.given:
        return flags
    # torch rounds each pinned allocation up to a power of two, and the ranks need host memory of their own.
    has_no_room = 3 * needs.optimizer * machine.local_ranks(flags.world_size) > machine.host_memory_bytes()
    if obstacle := first_obstacle(
        {"MXFP8 parameters": gathers_in_gradients(flags), "too little host memory": has_no_room}
    ):
        flags.skip_default("the optimizer stays on the GPU during generation", obstacle)
        return flags
    flags.notices.memory.append("the optimizer is offloaded during generation")
    return flags.with_values(rl_offload_optimizer_during_inference=True)
