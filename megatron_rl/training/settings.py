"""The trainer's settings. Each part is defined beside the code that reads it, and that code gets only its part."""

from dataclasses import dataclass
from pathlib import Path

from megatron_rl.algorithms import Algorithm
from megatron_rl.generation.megatron.graphs import Graphs
from megatron_rl.models.head import LogProbHead
from megatron_rl.rollouts.data_cursor import Schedule
from megatron_rl.training.batches import Batching
from megatron_rl.training.saving import Checkpointing, Export


@dataclass(frozen=True)
class Settings:
    output_dir: Path
    seed: int
    algorithm: Algorithm
    schedule: Schedule
    batching: Batching
    head: LogProbHead
    checkpointing: Checkpointing
    export: Export | None
    max_empty_batches: int | None = None
    """In a row, with nothing to train on, at which the run stops. 0 is never, and None goes by their size too."""
    keep_rollouts: int | None = None
    profile_dir: Path | None = None
    only_collects: bool = False
    """`--rl-rollout-only`"""
    graphs: Graphs | None = None
    peak_tflops: float | None = None
    """Of one GPU, if it is known."""

    @property
    def fixed_bins(self) -> tuple[int, int] | None:
        """The rows and sequences that every bin is padded to, if training runs as CUDA graphs."""
        packer = self.batching.packer
        return (packer.max_tokens, packer.max_sequences) if self.graphs and self.graphs.in_training else None
