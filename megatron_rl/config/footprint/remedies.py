"""What to change in a job that does not fit. Each change is tried in the arithmetic, and ranked by what it frees."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from megatron_rl.config import layout
from megatron_rl.config.footprint.phases import Job, footprint_of
from megatron_rl.errors import UserError

_LEAST_SHARE, _SAFE_SHARE = 0.02, 0.8
_DOUBLED = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
_LORA_RANK, _SHORTEST = 32, 1024


class Remedy(NamedTuple):
    words: str
    needed: float
    """The bytes that the phases then need."""


def remedies(job: Job, total: float, phases: set[str] | None = None) -> list[Remedy]:
    """For the phases of these names, or for all. Those that suffice come first, the least drastic of them first."""

    def need(own: Job) -> float:
        found = footprint_of(own, total).phases
        return max((each.needed for each in found if phases is None or each.name in phases), default=0.0)

    before, usable, found = need(job), footprint_of(job, total).usable, []
    if before <= usable:  # it has run out of memory against its plan
        usable = before * _SAFE_SHARE
    for words, changed in _changes(job):
        try:
            flags = layout.resolve_training_layout(changed.flags.with_given())
            needed = need(dataclasses.replace(changed, flags=flags))
        except UserError:  # that layout does not divide
            continue
        if needed < before * (1 - _LEAST_SHARE):
            found.append(Remedy(words, needed))
    return sorted(found, key=lambda remedy: max(remedy.needed, usable))


def _changes(job: Job) -> Iterator[tuple[str, Job]]:
    flags, longest = job.flags, job.flags.inference_max_seq_length

    def with_flags(**values: object) -> Job:
        return dataclasses.replace(job, flags=flags.with_values(**values))

    def with_memory(**values: Any) -> Job:
        return dataclasses.replace(job, memory=dataclasses.replace(job.memory, **values))

    yield "--use-distributed-optimizer", with_flags(use_distributed_optimizer=True)
    yield "--sequence-parallel", with_flags(sequence_parallel=True)
    unit = 2 * flags.context_parallel_size
    shortest_bin = -(-longest // unit) * unit
    yield f"--seq-length {shortest_bin}", with_flags(seq_length=shortest_bin)
    if layout.shares_ranks(flags):
        yield "--rl-kv-cache-management-mode recompute", with_memory(moves_cache=True)
        yield "--rl-offload-optimizer-during-inference", with_memory(offloads_optimizer=True, frees_gradients=True)
    if "inference_dynamic_batching_buffer_size_gb" in flags.given:
        half = flags.inference_dynamic_batching_buffer_size_gb / 2
        yield (
            f"--inference-dynamic-batching-buffer-size-gb {half:g}",
            with_flags(inference_dynamic_batching_buffer_size_gb=half),
        )
    yield "--rl-inference-layers training", with_flags(rl_inference_layers="training")
    yield "--no-rl-push-changes", with_flags(rl_push_changes=False)
    for name in dict.fromkeys(other.offloading_flag for other in job.models.others if other.offloading_flag):
        yield f"--{name.replace('_', '-')}", with_flags(**{name: True})
    full = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    yield "--recompute-granularity full", with_flags(**full)
    for name in (*_DOUBLED, "expert_model_parallel_size", "rl_inference_tensor_model_parallel_size"):
        if flags[name] and not (flags.hybrid_layer_pattern and name == "context_parallel_size"):
            yield f"--{name.replace('_', '-')} {2 * flags[name]}", with_flags(**{name: 2 * flags[name]})
    if flags.optimizer == "adam" and not flags.fp8_param_gather:
        yield "--optimizer-cpu-offload", with_flags(optimizer_cpu_offload=True, use_distributed_optimizer=True)
    if (half := shortest_bin // 2 // unit * unit) >= _SHORTEST:
        shorter = with_flags(seq_length=half, inference_max_seq_length=half)
        yield f"sequences of half the length (--seq-length {half} --inference-max-seq-length {half})", shorter
    if flags.hf_model and not (flags.rl_lora_rank or flags.fp8_param_gather):
        targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
        lora = with_flags(rl_lora_rank=_LORA_RANK, rl_lora_targets=targets)
        # The policy without its adapters is then the reference.
        others = tuple(each for each in job.models.others if each.role != "reference" or flags.rl_reference_model)
        yield (
            f"LoRA (--rl-lora-rank {_LORA_RANK})",
            dataclasses.replace(lora, models=dataclasses.replace(job.models, others=others)),
        )
