"""Telling a run that it will not fit before it starts, and what to change once it has run out of memory."""

import dataclasses

from megatron_rl.config.flags import Flags
from megatron_rl.config.footprint.phases import GENERATION, SCORING, TRAINING, Footprint, Job, footprint_of
from megatron_rl.config.footprint.remedies import remedies
from megatron_rl.config.job import planned_job
from megatron_rl.config.start import Start
from megatron_rl.device import machine
from megatron_rl.device.gpu.datasheets import DEFAULT_GPU, GPUS
from megatron_rl.envs.mix import Entry
from megatron_rl.errors import UserError

_MOST_NAMED = 3
_MORE = "megatron-rl plan shows the parts and proposes layouts"


def check_fit(job: Job, started: Flags, start: Start, entries: list[Entry]) -> str:
    """Warns if the job does not fit, and returns what it needs. `started` has no defaults but the architecture's."""
    flags, total, where = job.flags, machine.gpu_memory_bytes(), "this GPU"
    if not flags.rl_dry_run:
        flags.no_effect(["rl_dry_run_gpu"], "without --rl-dry-run")
    if flags.rl_dry_run and (flags.rl_dry_run_gpu or total is None):  # as on a login node
        gpu = GPUS[flags.rl_dry_run_gpu or DEFAULT_GPU]
        total, where = round(gpu.memory_gb * 1e9), f"each {gpu.name}"
        try:
            with machine.assuming(machine.Node(gpu)):
                job, _ = planned_job(_for_a_gpu(started, flags), dataclasses.replace(start, optimizer=None), entries)
        except UserError as error:
            return f"on {where}, a run would stop: {error}"
    if total is None:
        _check_host(job)
        return ""
    footprint = footprint_of(job, total)
    need = f"{footprint.fullest.needed / 1e9:.1f} GB in {footprint.fullest.name}"
    room = f"{where} has {footprint.usable / 1e9:.1f} GB for tensors"
    if not footprint.fits:
        flags.warn(f"the job will not fit: it needs {need}, and {room}; {what_to_change(job, total)}; {_MORE}")
    return f"it needs {need}, and {room}"


def _for_a_gpu(started: Flags, resolved: Flags) -> Flags:
    """With the sizes that a tokenizer or replayed files have given."""
    known = {name: resolved[name] for name in ("vocab_size", "grpo_prompts_per_step", "grpo_group_size")}
    launched = resolved.world_size + (resolved.rl_generator_ranks or 0)
    return started.with_given().with_values(**known, world_size=launched).with_defaults(bf16=not started.fp16)


def _check_host(job: Job) -> None:
    """On CPUs, all of a machine's ranks share its memory."""
    ranks = machine.local_ranks(job.flags.world_size + (job.flags.rl_generator_ranks or 0))
    total = machine.host_memory_bytes() / ranks
    if (needed := footprint_of(job, total).fullest.needed) > total:
        job.flags.warn(
            f"the job will not fit: a rank needs {needed / 1e9:.1f} GB, and this machine has {total / 1e9:.1f} GB for "
            f"each; {what_to_change(job, total)}"
        )


def what_to_change(job: Job, total: float, phases: set[str] | None = None) -> str:
    found = remedies(job, total, phases)[:_MOST_NAMED]
    if not found:
        return "use more GPUs, or a smaller model"
    return "it would need " + ", ".join(f"{each.needed / 1e9:.3g} GB with {each.words}" for each in found)


def advice(job: Job, is_generating: bool) -> str:
    """For a run that has run out of memory, which its plan may not have foreseen."""
    total = machine.gpu_memory_bytes() or machine.host_memory_bytes() / machine.local_ranks(job.flags.world_size)
    footprint, names = footprint_of(job, total), {GENERATION} if is_generating else {SCORING, TRAINING}
    phase = max((each for each in footprint.phases if each.name in names), key=lambda e: e.total, default=None)
    if phase is None:
        return _MORE
    largest = sorted(phase.parts.items(), key=lambda part: -part[1])[:_MOST_NAMED]
    parts = ", ".join(f"{name} {size / 1e9:.3g}" for name, size in largest)
    change = _smaller_cache(footprint) if phase.spare else what_to_change(job, total, names)
    return f"by its plan, {phase.name} takes {phase.total / 1e9:.3g} GB ({parts}); {change}"


def _smaller_cache(footprint: Footprint) -> str:
    assert footprint.cache is not None
    size = max(footprint.cache.least * 1.01, footprint.cache_bytes * 0.75) - footprint.cache.kept_states
    return f"give the cache less, with --inference-dynamic-batching-buffer-size-gb {size / 2**30:.3g}"
