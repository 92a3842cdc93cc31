"""What a GPU holds in each phase of a step, part by part."""

from collections.abc import Iterator
from dataclasses import dataclass

from megatron_rl.config import layout
from megatron_rl.config.flags import Flags
from megatron_rl.config.footprint import activations, resident, shapes
from megatron_rl.config.footprint.cache import Cache, cache_of, dispatch_bytes, step_bytes
from megatron_rl.config.footprint.resident import GENERATION_WEIGHTS, GRADIENTS, OPTIMIZER, WEIGHTS, Models, Parts
from megatron_rl.config.footprint.shapes import Stage
from megatron_rl.rollouts.offload import Memory

GENERATION, SCORING, TRAINING = "generation", "log-probs", "training"
ACTIVATIONS, CACHE, BUFFERS = "activations", "KV cache", "experts' buffers"


@dataclass(frozen=True)
class Job:
    """All that decides a run's memory, with every default derived."""

    flags: Flags
    models: Models
    memory: Memory


@dataclass(frozen=True)
class Phase:
    name: str
    stage: int
    parts: Parts
    spare: float = 0.0
    """What the KV cache has taken only because it was free."""
    is_on_generator_ranks: bool = False

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    @property
    def needed(self) -> float:
        return self.total - self.spare


@dataclass(frozen=True)
class Footprint:
    phases: list[Phase]
    usable: float
    cache: Cache | None
    cache_bytes: float

    @property
    def fullest(self) -> Phase:
        return max(self.phases, key=lambda phase: phase.needed)

    @property
    def fits(self) -> bool:
        return self.fullest.needed <= self.usable


def footprint_of(job: Job, total: float) -> Footprint:
    """On GPUs of `total` bytes."""
    flags, stages = job.flags, shapes.stages_of(job.flags)
    held = [resident.resident_parts(flags, job.models, stage) for stage in stages]
    phases = [each for stage, parts in zip(stages, held, strict=True) for each in _passes(job, stage, parts)]
    if not layout.uses_engine(flags):
        return Footprint(phases, resident.usable_bytes(total), None, 0.0)
    cache = cache_of(flags)
    generation, has_own_ranks = cache.generation, not layout.shares_ranks(flags)
    if has_own_ranks:
        stages = shapes.stages_of(generation)
        held = [{WEIGHTS: resident.generation_weights(generation, stage)} for stage in stages]
    stays = not has_own_ranks and not job.memory.moves_cache
    leaving = {GRADIENTS: job.memory.frees_gradients, OPTIMIZER: job.memory.offloads_optimizer}
    generating = [{name: size for name, size in parts.items() if not leaving.get(name)} for parts in held]
    taken = max(sum(parts.values()) for parts in (held if stays else generating)) + dispatch_bytes(generation)
    size = cache.size(job.memory.room_for_cache(resident.free_bytes(total) - taken, stays))

    def with_engine(name: str, stage: Stage, parts: Parts) -> Phase:
        own = [stage] if has_own_ranks else resident.beside(flags, stage)
        full, least = (max(cache.on_stage(each, one) for one in own) for each in (size, cache.least))
        if name == GENERATION:
            parts = parts | {ACTIVATIONS: max(step_bytes(generation, one) for one in own)}
        elif not stays:
            full = least = 0.0
        parts = {
            key: value for key, value in (parts | {BUFFERS: dispatch_bytes(generation), CACHE: full}).items() if value
        }
        # A cache that stays is sized before any bin is seen, and does not give way to one.
        return Phase(name, stage.number, parts, full - least if name == GENERATION else 0.0, has_own_ranks)

    if not has_own_ranks:
        phases = [with_engine(phase.name, stages[phase.stage], phase.parts) for phase in phases]
    engines = [with_engine(GENERATION, stage, parts) for stage, parts in zip(stages, generating, strict=True)]
    return Footprint([*engines, *phases], resident.usable_bytes(total), cache, size)


def _passes(job: Job, stage: Stage, held: Parts) -> Iterator[Phase]:
    flags, others = job.flags, job.models.others
    if job.memory.offloads_weights:
        held = {name: size for name, size in held.items() if name != GENERATION_WEIGHTS}
    by_role = {other.role: (own := other.flags_beside(flags), shapes.stages_of(own)[stage.number]) for other in others}
    # Offloaded models come to the GPU one at a time.
    visitors = {
        f"{other.role}'s {WEIGHTS}": resident.state_of_other(flags, other, stage.number).weights
        for other in others
        if other.is_offloaded(flags)
    }
    largest = dict(sorted(visitors.items(), key=lambda item: item[1])[-1:])
    if others or not (job.models.trains or flags.generates):
        size = max(activations.forward_bytes(*own) for own in [(flags, stage), *by_role.values()])
        yield Phase(SCORING, stage.number, held | largest | {ACTIVATIONS: size})
    if job.models.trains:
        trained = [(flags, stage), *(by_role[other.role] for other in others if other.has_optimizer)]
        size = max(activations.training_bytes(*own) for own in trained)
        yield Phase(TRAINING, stage.number, held | {ACTIVATIONS: size})
    elif not (others or layout.shares_ranks(flags)) and flags.generates:  # it only hands its weights on
        yield Phase(SCORING, stage.number, held)
