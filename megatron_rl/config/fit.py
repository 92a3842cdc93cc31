"""Telling a run that it will not fit before it starts, and what to change once it has run out of memory."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.config.flags import Flags
from megatron_rl.config.footprint.host import host_parts
from megatron_rl.config.footprint.phases import GENERATION, SCORING, TRAINING, Job, footprint_of
from megatron_rl.config.footprint.remedies import Values, remedies
from megatron_rl.config.footprint.resident import Parts
from megatron_rl.config.job import planned_job
from megatron_rl.config.layout import count_launched
from megatron_rl.config.start import Start
from megatron_rl.device import machine
from megatron_rl.device.gpu.datasheets import DEFAULT_GPU, GPUS
from megatron_rl.envs.mix import Entry
from megatron_rl.errors import UserError
from megatron_rl.storage.checkpoints import CheckpointFolder

_MOST_NAMED = 3
_MORE = "megatron-rl plan shows the parts and proposes layouts"
_SMALLER_CACHE = 0.75


@dataclass(frozen=True)
class Fit:
    """A run's job, and what it takes to set that up again with other flags."""

    job: Job
    started: Flags
    """With no defaults but the architecture's."""
    start: Start
    entries: list[Entry]

    def check(self) -> str:
        """Warns if the job does not fit, and returns a dry run's line on what it needs."""
        flags = self.job.flags
        if not flags.rl_dry_run:
            flags.no_effect(["rl_dry_run_gpu"], "without --rl-dry-run")
        if not flags.rl_dry_run or (machine.gpu_memory_bytes() and not flags.rl_dry_run_gpu):
            return self._check(flags, "this GPU")
        gpu = GPUS[flags.rl_dry_run_gpu or DEFAULT_GPU]  # as on a login node
        started, start = (
            self.started.with_defaults(bf16=not flags.fp16),
            dataclasses.replace(self.start, optimizer=None),
        )
        on_gpus = dataclasses.replace(self, started=started, start=start)
        with machine.assuming(machine.Node(gpu)):
            try:
                return dataclasses.replace(on_gpus, job=on_gpus._with_flags({}))._check(flags, f"each {gpu.name}")
            except UserError as error:
                return f"on each {gpu.name}, a run would stop: {error}"

    def advice(self, is_generating: bool, is_the_host: bool) -> str:
        """For a run that has run out of memory, which its plan may not have foreseen."""
        footprint = footprint_of(self.job, self._total)
        if is_the_host and machine.gpu_memory_bytes():
            host = host_parts(self.job, footprint, self._ranks)
            return f"by its plan, a node takes {_named(host)}; {self._for_the_host}"
        names = {GENERATION} if is_generating else {SCORING, TRAINING}
        if not (phases := [each for each in footprint.phases if each.name in names]):
            return _MORE
        phase = max(phases, key=lambda each: each.total)
        if phase.spare and footprint.cache is not None:
            size = (
                max(footprint.cache.least * 1.01, footprint.cache_bytes * _SMALLER_CACHE) - footprint.cache.kept_states
            )
            change = f"give the cache less, with --inference-dynamic-batching-buffer-size-gb {size / 2**30:.3g}"
        else:
            change = self._what_to_change(names)
        return f"by its plan, {phase.name} takes {_named(phase.parts)}; {change}"

    def _check(self, warned: Flags, where: str) -> str:
        footprint = footprint_of(self.job, self._total)
        need = f"it needs {footprint.fullest.needed / 1e9:.1f} GB in {footprint.fullest.name}"
        if machine.gpu_memory_bytes() is None:
            if footprint.fullest.needed > self._total:
                room = f"this machine has {self._total / 1e9:.1f} GB for each rank"
                warned.warn(f"the job will not fit: {need}, and {room}; {self._what_to_change()}")
            return need
        line = f"{need}, and {where} has {footprint.usable / 1e9:.1f} GB for tensors"
        host = host_parts(self.job, footprint, self._ranks)
        if not footprint.fits:
            warned.warn(f"the job will not fit: {line}; {self._what_to_change()}; {_MORE}")
        elif sum(host.values()) > (room_on_host := machine.host_memory_bytes()):
            warned.warn(f"a node may need {_named(host)}, and has {room_on_host / 1e9:.0f}; {self._for_the_host}")
        return line

    @property
    def _ranks(self) -> int:
        return machine.local_ranks(count_launched(self.job.flags))

    @property
    def _total(self) -> float:
        """On CPUs, all of a machine's ranks share its memory."""
        return machine.gpu_memory_bytes() or machine.host_memory_bytes() / self._ranks

    @property
    def _for_the_host(self) -> str:
        keeps = ", or pass --no-rl-offload-optimizer-during-inference" if self.job.memory.offloads_optimizer else ""
        return f"ask for more host memory or more nodes{keeps}"

    def _with_flags(self, values: Values) -> Job:
        """With the sizes that a tokenizer or replayed files have given."""
        known = {name: self.job.flags[name] for name in ("vocab_size", "grpo_prompts_per_step", "grpo_group_size")}
        flags = self.started.with_given(**values).with_values(**known, world_size=count_launched(self.job.flags))
        return planned_job(flags, self.start, self.entries)[0]

    def _what_to_change(self, phases: set[str] | None = None) -> str:
        has_checkpoint = bool(self.start.resumes or CheckpointFolder(Path(self.job.flags.save)).steps())
        if not (found := remedies(self.job, self._with_flags, self._total, phases, has_checkpoint)):
            return "use more GPUs, or a smaller model"
        return "it would need " + ", ".join(
            f"{each.needed / 1e9:.3g} GB with {each.words}" for each in found[:_MOST_NAMED]
        )


def _named(parts: Parts) -> str:
    largest = sorted(parts.items(), key=lambda part: -part[1])[:_MOST_NAMED]
    return f"{sum(parts.values()) / 1e9:.3g} GB ({', '.join(f'{name} {size / 1e9:.3g}' for name, size in largest)})"
