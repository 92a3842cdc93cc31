"""A run's settings, read once from the flags."""

import enum
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from megatron_rl.algorithms import Algorithm
from megatron_rl.envs.agent import Agent
from megatron_rl.envs.images import Vision
from megatron_rl.generation.megatron.graphs import Graphs
from megatron_rl.generation.protocol import Sampling
from megatron_rl.models.head import LogProbHead
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.lora import Lora
from megatron_rl.packing.plan import Packer
from megatron_rl.storage.bank import BankSettings
from megatron_rl.storage.state import Identity, Position


@dataclass(frozen=True)
class Schedule:
    """A collection is `prompts` groups, cut into batches and trained on `passes` times over."""

    prompts: int
    group_size: int
    batch_size: int
    """Rollouts in one optimizer step."""
    passes: int
    iterations: int
    is_in_samples: bool = False
    """Whether the run's length and its learning-rate schedule were given in samples, and not in steps."""

    @property
    def batches(self) -> int:
        return self.prompts * self.group_size // self.batch_size

    @property
    def steps_per_rollout_batch(self) -> int:
        return self.batches * self.passes


@dataclass(frozen=True)
class Lag:
    """How far generation runs ahead of training. R is a rollout, G a group and B a collection."""

    batches: float = 0.0
    """This many collections, and one, are in flight."""
    submission: Literal["R", "G", "B"] = "B"
    consumption: Literal["G", "B"] = "B"
    push_delay: int = 0
    """Steps by which the generator's weights may trail the policy's."""

    @property
    def ahead(self) -> int:
        """A group starts at most so many collections before its own."""
        return max(0, math.floor(self.batches) if self.submission == "B" else math.ceil(self.batches))

    @property
    def patience(self) -> int:
        """And is waited for once it is so many late."""
        return self.ahead if self.consumption == "G" else 0

    def staleness(self, steps_per_rollout_batch: int) -> int:
        """The most steps between a token's sampling and its collection's first step."""
        return (self.ahead + self.patience) * steps_per_rollout_batch + self.push_delay


class Draw(enum.IntEnum):
    """The second word of a seed, which keeps these three kinds apart."""

    TRAINING = 0
    EVALUATION = 1
    KEEPING = 2


@dataclass(frozen=True)
class Evaluation:
    prompts: int
    """From each environment."""
    samples: int | None
    """For each prompt, in place of the environment's `max_k`."""
    sampling: Sampling
    repeated_sampling: Sampling
    """For more than one sample."""
    before_training: bool

    def samples_for(self, agent: Agent) -> int:
        return self.samples or agent.max_k

    def sampling_for(self, samples: int) -> Sampling:
        return self.sampling if samples == 1 else self.repeated_sampling


@dataclass(frozen=True)
class Export:
    model: HuggingFaceModel
    interval: int
    """The last iteration is exported too."""
    adapter: Lora | None = None
    """If set, only the adapters are."""


@dataclass(frozen=True)
class Checkpointing:
    in_background: bool = False
    keep_last: int | None = None
    keep_every: int | None = None
    """With neither, all are kept."""
    interval_minutes: float = 0.0
    """After so long without a checkpoint, one is saved. 0 is never."""


@dataclass(frozen=True)
class Continuation:
    """Where this attempt takes up the run."""

    identity: Identity
    position: Position
    collection: tuple[Path, list[int]] | None
    """The folder that holds the collection at hand, and `RunState.collection_files`."""
    is_own: bool
    """Whether the checkpoint is in this run's own folder."""
    bank: BankSettings | None


@dataclass(frozen=True)
class Settings:
    output_dir: Path
    seed: int
    algorithm: Algorithm
    schedule: Schedule
    packer: Packer
    head: LogProbHead
    sampling: Sampling
    evaluation: Evaluation
    max_failed_share: float
    """Of a collection's or an evaluation's responses. Beyond it the run stops."""
    export: Export | None
    route_shape: tuple[int, int] | None
    """With router replay, (layers with experts, top-k)."""
    checkpointing: Checkpointing = Checkpointing()
    max_empty_batches: int | None = None
    """In a row, with nothing to train on, at which the run stops. 0 is never, and None goes by their size too."""
    export_files: dict[str, bytes] = field(default_factory=dict)
    """Those that go beside exported weights, if they are not the starting model's own. Checkpoints keep them."""
    keep_rollouts: int | None = None
    keep_exports: int | None = None
    profile_dir: Path | None = None
    only_collects: bool = False
    """`--rl-rollout-only`"""
    graphs: Graphs | None = None
    peak_tflops: float | None = None
    """Of one GPU, if it is known."""
    vision: Vision | None = None

    @property
    def fixed_bins(self) -> tuple[int, int] | None:
        """The rows and sequences that every bin is padded to, if training runs as CUDA graphs."""
        return (self.packer.max_tokens, self.packer.max_sequences) if self.graphs and self.graphs.in_training else None
