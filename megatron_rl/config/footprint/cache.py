"""The engine's memory: the KV cache with any recurrent states, and a step's tensors."""

import math
from dataclasses import dataclass

from megatron_rl.config import layout, recurrent_states, sizes
from megatron_rl.config.algorithm import load
from megatron_rl.config.flags import Flags
from megatron_rl.config.footprint import activations, shapes
from megatron_rl.config.footprint.shapes import Stage

_GIB = 2**30


@dataclass(frozen=True)
class Cache:
    """The sizes are those on the pipeline stage with the most layers to cache."""

    generation: Flags
    """Its layout, with the engine's capacity."""
    wanted: float
    """For all its requests at full length."""
    least: float
    """For one, or the size that a flag gives."""
    states: float
    """The requests' recurrent states, which are part of both."""
    kept_states: float
    """Those of prefixes, likewise."""

    @property
    def slots(self) -> int:
        return self.generation.inference_dynamic_batching_max_requests

    def size(self, room: float) -> float:
        return max(self.least, min(self.wanted, room))

    def on_stage(self, size: float, stage: Stage) -> float:
        """All stages have equally many blocks, each for its own layers."""
        own, states = recurrent_states.engine_stages(self.generation)[stage.number], self.states + self.kept_states
        shares = [own.count(kind) / max(1, self._most(kind)) for kind in "*M"]
        return (size - states) * shares[0] + states * shares[1]

    def tokens(self, size: float) -> int:
        """How many it holds, besides the two blocks that the engine keeps for itself."""
        block = self.generation.inference_dynamic_batching_block_size
        block_bytes = block * shapes.cached_token_bytes(self.generation) * self._most("*")
        return (math.floor((size - self.states - self.kept_states) / block_bytes + 1e-6) - 2) * block

    def requests(self, size: float) -> int:
        """How many it holds at full length, each in whole blocks."""
        block = self.generation.inference_dynamic_batching_block_size
        return self.tokens(size) // block // math.ceil(self.generation.inference_max_seq_length / block)

    def _most(self, kind: str) -> int:
        return max(stage.count(kind) for stage in recurrent_states.engine_stages(self.generation))


def cache_of(flags: Flags) -> Cache:
    """For training's requests, as `resolve_environments` sizes it. An evaluation may have more."""
    flags, generation = flags.with_given(), layout.generation_sizes(flags) or flags
    replicas = layout.count_replicas(generation)
    prompts = math.ceil(flags.grpo_prompts_per_step * (flags.rl_oversample_factor or 1))
    samples = not (flags.skip_train or load(flags.rl_algorithm).kind.learns_from == "demonstrations")
    requests = -(-prompts // replicas) * flags.grpo_group_size if samples else 1
    sized, least_gb = sizes.resolve_engine_capacity(flags, generation, requests)
    slots = sized.inference_dynamic_batching_max_requests * replicas
    ahead = sizes.lag_of(flags, prompts * flags.grpo_group_size, slots).ahead
    if ahead and flags.rl_generator_ranks and samples and not flags.rl_replay_rollouts:
        sized, least_gb = sizes.resolve_engine_capacity(flags, generation, requests * (ahead + 1))
    capacity = {name: value for name, value in sized.values.items() if name.startswith("inference_dynamic_batching")}
    wanted_gb, states_gb, kept_gb = sized.inference_dynamic_batching_buffer_size_gb, 0.0, 0.0
    if recurrent_states.has_states(flags):
        each_gb = recurrent_states.state_gb(flags, generation)
        states_gb = (sized.inference_dynamic_batching_max_requests + 1) * each_gb
        kept_gb = each_gb and (sized.inference_dynamic_batching_prefix_caching_mamba_gb or 0.0) // each_gb * each_gb
    in_gb = wanted_gb + kept_gb, (least_gb or wanted_gb) + kept_gb, states_gb, kept_gb
    return Cache(generation.with_values(**capacity), *(each * _GIB for each in in_gb))


def step_bytes(generation: Flags, stage: Stage) -> float:
    """The tensors of a step with the most tokens, and a row of logits for each request, gathered and in float32."""
    requests, tokens = (generation[f"inference_dynamic_batching_max_{name}"] for name in ("requests", "tokens"))
    layers = activations.forward_bytes(generation, Stage(stage.number, stage.chunks, is_last=False), tokens)
    return layers + 2 * 4 * requests * generation.padded_vocab_size


def dispatch_bytes(flags: Flags) -> float:
    """Megatron's inference-optimised experts keep buffers for the most tokens that a step can bring them."""
    if not (flags.num_experts and flags.transformer_impl == "inference_optimized"):
        return 0
    ranks, hidden = shapes.expert_ranks(flags), flags.hidden_size
    rows = flags.inference_max_seq_length / flags.tensor_model_parallel_size * ranks
    return rows * (2 * flags.moe_router_topk * (2 * shapes.expert_units(flags) + hidden) + 10 * hidden)
