"""One layout's plan, from the words of a training command."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch.distributed import HashStore

from megatron_rl.config import layout, megatron_args, models
from megatron_rl.config.algorithm import load
from megatron_rl.config.datasets import EnvironmentFile
from megatron_rl.config.flags import Flags
from megatron_rl.config.folders import resolve_output_dir
from megatron_rl.config.footprint.host import host_parts
from megatron_rl.config.footprint.phases import Footprint, Job, footprint_of
from megatron_rl.config.footprint.remedies import Remedy, Values, remedies
from megatron_rl.config.footprint.resident import Parts
from megatron_rl.config.job import planned_job
from megatron_rl.config.parsing import parse_flags
from megatron_rl.config.start import Start, resolve_start, start_from_config
from megatron_rl.device import machine
from megatron_rl.device.install import install
from megatron_rl.device.machine import Node
from megatron_rl.envs.mix import Entry
from megatron_rl.errors import UserError
from megatron_rl.planning.step_time import Lengths, StepTime, step_time
from megatron_rl.runtime.launch import FirstRank


@dataclass(frozen=True)
class Plan:
    job: Job
    added: Values
    """The flags that a proposal has beyond the user's."""
    footprint: Footprint
    host: Parts
    """Of the fullest node."""
    lengths: Lengths
    time: StepTime
    node: Node

    @property
    def fits_the_host(self) -> bool:
        return sum(self.host.values()) <= self.node.host_gb * 1e9

    @property
    def fits(self) -> bool:
        return self.footprint.fits and self.fits_the_host


@dataclass(frozen=True)
class Planner:
    flags: Flags
    """As the user gave them, with the model's architecture."""
    start: Start
    entries: list[Entry]
    node: Node
    prompt_tokens: int | None
    response_tokens: int | None

    @classmethod
    def of(cls, words: Sequence[str], gpus: int, node: Node, lengths: tuple[int | None, int | None]) -> "Planner":
        install()
        with machine.assuming(node):
            flags = parse_flags(words)
            flags.no_effect(["rl_dry_run", "rl_dry_run_gpu"], "in a plan, which takes --gpus and --gpu")
            flags, start = _with_architecture(flags.with_values(rank=0, world_size=gpus, rl_dry_run=gpus))
        entries = EnvironmentFile(flags, load(flags.rl_algorithm).kind).entries
        return cls(flags, start, entries, node, *lengths)

    def plan(self, added: Values) -> Plan:
        with machine.assuming(self.node):
            job, algorithm = planned_job(self.flags.with_given(**added), self.start, self.entries)
            footprint = footprint_of(job, self.node.gpu.memory_gb * 1e9)
        lengths = Lengths.of(job.flags, self.prompt_tokens, self.response_tokens)
        time = step_time(job, algorithm, footprint, lengths, self.node)
        host = host_parts(job, footprint, min(self.node.gpus, job.flags.world_size))
        return Plan(job, added, footprint, host, lengths, time, self.node)

    def remedies(self, plan: Plan) -> list[Remedy]:
        if plan.footprint.fits:
            return []
        with machine.assuming(self.node):
            return remedies(plan.job, lambda more: self.plan({**plan.added, **more}).job, self.node.gpu.memory_gb * 1e9)

    def check_with_megatron(self, added: Values) -> None:
        """Its own checks, for this machine as in a dry run: they would ask for the GPU's libraries."""
        flags = self.flags.with_given(**added)
        if not machine.has_gpu():
            flags = flags.with_defaults(distributed_backend="gloo", use_cpu_initialization=True)
        flags = planned_job(flags, self.start, self.entries)[0].flags
        for own in filter(None, [flags, layout.inference_layout(flags)]):
            with megatron_args.megatron_checks():
                models.config_without_weights(megatron_args.validated(own), self.start.huggingface)


def _with_architecture(flags: Flags) -> tuple[Flags, Start]:
    if flags.hf_model:
        return start_from_config(flags)
    alone = FirstRank(HashStore(), 0)
    flags, _ = resolve_output_dir(flags, alone)
    flags, start = resolve_start(flags, Path(flags.save).parent, alone)
    if flags.vocab_size is None and flags.padded_vocab_size is None:
        raise UserError("a plan reads no tokenizer, so it needs the vocabulary's size; pass --vocab-size N")
    return flags.with_values(vocab_size=flags.vocab_size or flags.padded_vocab_size), start
