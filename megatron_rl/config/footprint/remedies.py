"""What to change in a job that does not fit. Each change is set up as a run would, and ranked by what it frees."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from megatron_rl.config import layout
from megatron_rl.config.flags import Flags
from megatron_rl.config.footprint.phases import Job, footprint_of
from megatron_rl.device import machine
from megatron_rl.errors import UserError

_LEAST_SHARE, _SAFE_SHARE = 0.02, 0.8
_DOUBLED = """
    tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size expert_model_parallel_size
    rl_inference_tensor_model_parallel_size"""
_LORA_RANK, _SHORTEST = 32, 1024

type Values = Mapping[str, object]
"""Flags by argument name."""


class Remedy(NamedTuple):
    words: str
    needed: float
    """The bytes that the phases then need."""


def remedies(
    job: Job,
    with_flags: Callable[[Values], Job],
    total: float,
    phases: set[str] | None = None,
    has_checkpoint: bool = False,
) -> list[Remedy]:
    """For the phases of these names, or for all. Those that suffice come first, the least drastic of them first."""

    def need(own: Job) -> float:
        found = footprint_of(own, total).phases
        return max((each.needed for each in found if phases is None or each.name in phases), default=0.0)

    before, usable, found = need(job), footprint_of(job, total).usable, []
    if before <= usable:  # it has run out of memory against its plan
        usable = before * _SAFE_SHARE
    for words, values in _changes(job, has_checkpoint):
        try:
            needed = need(with_flags(values))
        except UserError:  # a run would refuse it
            continue
        if needed < before * (1 - _LEAST_SHARE):
            found.append(Remedy(words, needed))
    return sorted(found, key=lambda remedy: max(remedy.needed, usable))


def _typed(**values: object) -> tuple[str, Values]:
    words = (f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}") for name, value in values.items())
    return " ".join(words), values


def _changes(job: Job, has_checkpoint: bool) -> Iterator[tuple[str, Values]]:
    """A checkpoint loads only into the kind of optimizer, and the adapters, that it was saved with."""
    flags, unit = job.flags, 2 * job.flags.context_parallel_size
    if not has_checkpoint:
        yield _typed(use_distributed_optimizer=True)
    yield _typed(sequence_parallel=True)
    shortest = -(-flags.inference_max_seq_length // unit) * unit
    yield _typed(seq_length=shortest)
    yield from _for_generation(flags)
    if machine.has_gpu():
        for name in dict.fromkeys(other.offloading_flag for other in job.models.others if other.offloading_flag):
            yield _typed(**{name: True})
    yield _typed(recompute_granularity="full")
    yield from (_typed(**{name: 2 * flags[name]}) for name in _DOUBLED.split() if flags[name])
    if machine.has_gpu() and not has_checkpoint:
        yield _typed(optimizer_cpu_offload=True)
    if (half := shortest // 2 // unit * unit) >= _SHORTEST:
        words, values = _typed(seq_length=half, inference_max_seq_length=half)
        yield f"sequences of half the length ({words})", values
    if not (flags.rl_lora_rank or has_checkpoint):
        words, values = _typed(rl_lora_rank=_LORA_RANK)
        yield f"LoRA ({words})", values


def _for_generation(flags: Flags) -> Iterator[tuple[str, Values]]:
    if layout.shares_ranks(flags):
        yield "--rl-kv-cache-management-mode recompute", {"kv_cache_management_mode": "recompute"}
        if machine.has_gpu():
            yield _typed(rl_offload_optimizer_during_inference=True)
    if "inference_dynamic_batching_buffer_size_gb" in flags.given:
        yield _typed(inference_dynamic_batching_buffer_size_gb=flags.inference_dynamic_batching_buffer_size_gb / 2)
    yield _typed(rl_inference_layers="training")
    yield "--no-rl-push-changes", {"rl_push_changes": False}
