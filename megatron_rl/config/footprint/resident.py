"""What stays on a GPU between passes: each model's weights, gradients and optimizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_rl.config import layout
from megatron_rl.config.flags import Flags
from megatron_rl.config.footprint import parameters, shapes
from megatron_rl.config.footprint.parameters import Count
from megatron_rl.config.footprint.shapes import Stage
from megatron_rl.config.recurrent_states import dtype_bytes

WEIGHTS, GRADIENTS, OPTIMIZER, GENERATION_WEIGHTS = "weights", "gradients", "optimizer", "generation's weights"
_USABLE_SHARE, _FIXED_BYTES = 0.9, 3e9  # the rest is for fragments, NCCL, CUDA's context and graphs

type Parts = dict[str, float]


@dataclass(frozen=True)
class Other:
    """A model that has the policy's layout."""

    role: str
    architecture: Mapping[str, object] = field(default_factory=dict)
    """The arguments in which it differs from the policy."""
    has_optimizer: bool = False
    has_scores: bool = False
    offloading_flag: str | None = None

    def flags_beside(self, policy: Flags) -> Flags:
        plain = {"rl_lora_rank": None, "rl_lora_targets": None, "fp8_param_gather": False}
        return policy.with_values(**{**self.architecture, **plain})

    def is_offloaded(self, flags: Flags) -> bool:
        return bool(self.offloading_flag and flags[self.offloading_flag])


@dataclass(frozen=True)
class Models:
    trains: bool
    others: tuple[Other, ...] = ()
    whole: Mapping[str, float] = field(default_factory=dict)
    """The bytes of those that each replica's first GPU holds whole: a vision tower, and classifiers."""
    on_the_host: float = 0.0
    """Likewise, of the classifiers that run on CPUs."""


class State(NamedTuple):
    """Of one model."""

    weights: float
    gradients: float = 0.0
    optimizer: float = 0.0
    on_the_host: float = 0.0


def usable_bytes(total: float) -> float:
    """What tensors can have of a GPU's memory."""
    return total * _USABLE_SHARE - _FIXED_BYTES


def free_bytes(total: float) -> float:
    """What CUDA finds free before any tensor is made."""
    return total - _FIXED_BYTES


def resident_parts(flags: Flags, models: Models, stage: Stage) -> Parts:
    """On a GPU that trains. Offloaded models are left out, but not what leaves only between the phases."""
    own = state_of(flags, stage, models.trains)
    parts = {WEIGHTS: own.weights, GRADIENTS: own.gradients, OPTIMIZER: own.optimizer}
    if layout.shares_ranks(flags) and (generation := layout.generation_sizes(flags)):
        parts[GENERATION_WEIGHTS] = max(generation_weights(generation, each) for each in beside(flags, stage))
    for other in (each for each in models.others if not each.is_offloaded(flags)):
        state = state_of_other(flags, other, stage.number)
        parts[f"{other.role}'s {WEIGHTS}"] = state.weights
        parts[f"{other.role}'s {GRADIENTS}"], parts[f"{other.role}'s {OPTIMIZER}"] = state.gradients, state.optimizer
    if flags.rl_push_changes:
        parts["the weights last pushed"] = own.weights
    return {name: size for name, size in {**parts, **(models.whole if stage.number == 0 else {})}.items() if size}


def beside(flags: Flags, stage: Stage) -> list[Stage]:
    """Generation's stages that have ranks in this stage of training."""
    stages, count = shapes.stages_of(layout.generation_sizes(flags) or flags), flags.pipeline_model_parallel_size
    return stages[stage.number * len(stages) // count : -(-(stage.number + 1) * len(stages) // count)]


def generation_weights(generation: Flags, stage: Stage) -> float:
    """Of a separate model, which under FP8 keeps a cast of each weight."""
    own, adapters, linear = parameters.count(generation, stage)
    return shapes.itemsize(generation) * (own.total + adapters.total) + (linear if generation.fp8 else 0)


def state_of_other(flags: Flags, other: Other, number: int) -> State:
    own = other.flags_beside(flags)
    return state_of(own, shapes.stages_of(own)[number], other.has_optimizer, other.has_scores)


def state_of(flags: Flags, stage: Stage, trains: bool, has_scores: bool = False) -> State:
    own, adapters, linear = parameters.count(flags, stage, has_scores)
    size = shapes.itemsize(flags)
    weights = size * (own.total + adapters.total)
    if not trains:
        return State(weights)
    if flags.fp8:  # a cast of each weight, and one of its transpose
        weights += linear * (2 - (size if flags.fp8_param_gather else 0))
    trained = adapters if flags.rl_lora_rank else own
    shard = _shard(flags, trained) if flags.use_distributed_optimizer else trained.total
    is_narrow = size == 2 and (
        flags.grad_reduce_in_bf16 or (flags.fp16 and not flags.accumulate_allreduce_grads_in_fp32)
    )
    gradients = (2 if is_narrow else 4) * trained.total
    if is_narrow and not flags.use_precision_aware_optimizer:  # the update widens them
        gradients += 4 * shard
    optimizer = shard * _optimizer_bytes(flags)
    offloaded = flags.optimizer_offload_fraction if flags.optimizer_cpu_offload else 0
    return State(weights, gradients, optimizer * (1 - offloaded), (optimizer + 4 * shard) * offloaded)


def _shard(flags: Flags, trained: Count) -> float:
    ranks = flags.world_size / flags.pipeline_model_parallel_size / flags.num_distributed_optimizer_instances
    of_experts = shapes.expert_ranks(flags)
    return (trained.dense * flags.tensor_model_parallel_size + trained.experts * of_experts) / ranks


def _optimizer_bytes(flags: Flags) -> int:
    """For each parameter: the moments, and a master weight unless the model is in float32."""
    moments, master = [4, 4] if flags.optimizer == "adam" else [4], 4 if shapes.itemsize(flags) == 2 else 0
    if flags.use_precision_aware_optimizer and not flags.optimizer_cpu_offload:
        moments = [dtype_bytes(flags.exp_avg_dtype), dtype_bytes(flags.exp_avg_sq_dtype)]
        # Of a float32, only the 16 bits that the bf16 weight lacks are kept.
        master = min(master, 2 if flags.bf16 else dtype_bytes(flags.main_params_dtype))
    return sum(moments) + master
