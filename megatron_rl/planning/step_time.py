"""A rough time for one rollout batch, from datasheets and assumed shares of them. None was measured on a GPU."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from megatron_rl.algorithms import Algorithm
from megatron_rl.config import layout, sizes
from megatron_rl.config.flags import Flags
from megatron_rl.config.footprint import parameters, resident, shapes
from megatron_rl.config.footprint.activations import EXPERT_IMBALANCE
from megatron_rl.config.footprint.phases import Footprint, Job
from megatron_rl.config.footprint.shapes import Stage
from megatron_rl.device.machine import Node
from megatron_rl.errors import UserError

_COMPUTE_SHARE, _BANDWIDTH_SHARE = 0.45, 0.7
_NETWORK, _PCIE = 40e9, 25e9  # bytes a second, for each GPU
_BLOCK_SECONDS, _COLLECTIVE_SECONDS, _BETWEEN_NODES_SECONDS = 25e-6, 10e-6, 40e-6
_WITHOUT_GRAPHS = 10
"""How much longer the host takes to launch a block's kernels than a graph does."""
_FP8_GAIN = 1.5
_WAITING = 1.1
"""For each of pipeline and context parallelism, whose ranks wait for one another on bins that differ."""
_PROMPT_TOKENS = 512


@dataclass(frozen=True)
class Lengths:
    """In tokens."""

    prompt: int
    response: int
    longest_response: int

    @classmethod
    def of(cls, flags: Flags, prompt: int | None, response: int | None) -> "Lengths":
        """Unless they are given, a short prompt and a mean response of half the limit."""
        limit = flags.inference_max_seq_length
        prompt = prompt or max(1, min(_PROMPT_TOKENS, limit // 4))
        longest = min(flags.rl_max_new_tokens or limit, limit - prompt)
        if longest < (response or 1):
            raise UserError(
                f"a prompt of {prompt} tokens leaves {max(0, longest)} for a response; lower --prompt-tokens or "
                "--response-tokens, or raise --inference-max-seq-length and --rl-max-new-tokens"
            )
        return cls(prompt, response or max(1, longest // 2), longest)


@dataclass(frozen=True)
class StepTime:
    """In seconds, for a rollout batch and all the optimizer steps on it."""

    generation: float
    training: float
    exchange: float
    """Refitting, pushing and offloading."""
    overlaps: bool

    @property
    def total(self) -> float:
        return self.exchange + (max if self.overlaps else sum)([self.generation, self.training])


def assumptions(lengths: Lengths, node: Node) -> list[str]:
    peak = node.gpu.peak
    return [
        f"prompts of {lengths.prompt} tokens; responses of {lengths.response} on average, and "
        f"{lengths.longest_response} at most",
        f"{_COMPUTE_SHARE:.0%} of {peak.tflops:g} TFLOP/s; {_BANDWIDTH_SHARE:.0%} of memory's "
        f"{peak.memory_gb_per_s:g} GB/s and of {node.gpu.link_gb_per_s:g} GB/s between GPUs",
        f"{_NETWORK / 1e9:g} GB/s for each GPU between nodes, and {_PCIE / 1e9:g} GB/s to the host",
        "no time for rewards, tools, vLLM servers, evaluation or saving",
    ]


def step_time(job: Job, algorithm: Algorithm, footprint: Footprint, lengths: Lengths, node: Node) -> StepTime:
    flags, generation, has_lag = job.flags, 0.0, False
    if footprint.cache is not None and algorithm.learns_from != "demonstrations":
        prompts = algorithm.filter.prompts_per_round(flags.grpo_prompts_per_step)
        slots = footprint.cache.slots * layout.count_replicas(footprint.cache.generation)
        has_lag = sizes.lag_of(flags.with_given(), prompts * flags.grpo_group_size, slots).ahead > 0
        generation = _generation(footprint, prompts, has_lag, lengths, node)
    training = _training(job, algorithm, lengths, node) if job.models.trains else 0.0
    return StepTime(generation, training, _exchange(job, node), has_lag and bool(flags.rl_generator_ranks))


def _generation(footprint: Footprint, prompts: int, has_lag: bool, lengths: Lengths, node: Node) -> float:
    """Pipeline stages take turns, so their times add up."""
    assert footprint.cache is not None
    flags, bandwidth = footprint.cache.generation, node.gpu.peak.memory_gb_per_s * 1e9 * _BANDWIDTH_SHARE
    stages, replicas = shapes.stages_of(flags), layout.count_replicas(flags)
    groups, context = math.ceil(prompts / replicas), lengths.prompt + lengths.response / 2
    requests = groups * flags.grpo_group_size
    room = footprint.cache.tokens(footprint.cache_bytes) / (lengths.prompt / flags.grpo_group_size + lengths.response)
    running = max(1, min(footprint.cache.slots, room))
    # Without a lag, every engine waits for the longest response.
    steps = requests * lengths.response / running + (0 if has_lag else lengths.longest_response - lengths.response)
    if not has_lag:
        steps = max(steps, lengths.longest_response)
    batch = requests * lengths.response / steps

    dense, experts = map(sum, zip(*(parameters.count(flags, stage).own for stage in stages), strict=True))
    tokens = batch * max(1, flags.expert_model_parallel_size / flags.tensor_model_parallel_size)
    touched = 1 - (1 - flags.moe_router_topk / (flags.num_experts or flags.moe_router_topk)) ** tokens
    reading = shapes.itemsize(flags) * (dense + touched * experts) / bandwidth
    cached = sum(stage.blocks["attention"] for stage in stages) * shapes.cached_token_bytes(flags) * context
    cached += 2 * footprint.cache.states / (footprint.cache.slots + 1) * len(stages)
    per_token, per_prompt_token = (
        sum(sum(_forward(flags, stage, others, node)) for stage in stages) for others in (0, lengths.prompt / 2)
    )
    step = max(reading, batch * per_token) + batch * cached / bandwidth + _latency(flags, node)
    return steps * step + groups * lengths.prompt * per_prompt_token


def _latency(flags: Flags, node: Node) -> float:
    """Of a decoding step's launches and collectives."""

    def collectives(count: int, ranks: int) -> float:
        return count * (0 if ranks == 1 else _COLLECTIVE_SECONDS if ranks <= node.gpus else _BETWEEN_NODES_SECONDS)

    stages, of_experts = shapes.stages_of(flags), shapes.expert_ranks(flags)
    blocks, sparse = sum(stage.blocks.total() for stage in stages), sum(stage.blocks["experts"] for stage in stages)
    has_graphs = not flags.hybrid_layer_pattern and flags.typed.get("cuda_graph_impl") != "none"
    launches = (blocks + sparse) * _BLOCK_SECONDS * (1 if has_graphs else _WITHOUT_GRAPHS)
    between_stages = (len(stages) - 1) * _WITHOUT_GRAPHS * _BETWEEN_NODES_SECONDS
    return (
        launches
        + collectives(blocks, flags.tensor_model_parallel_size)
        + collectives(2 * sparse, of_experts)
        + between_stages
    )


class _Pass(NamedTuple):
    """One token's forward pass through some layers, in seconds on their tensor-parallel group."""

    computing: float
    sending: float


def _forward(flags: Flags, stage: Stage, context: float, node: Node) -> _Pass:
    """The token attends to `context` others."""
    ranks, size, heads = flags.tensor_model_parallel_size, shapes.itemsize(flags), shapes.heads_of(flags)
    blocks, own = stage.blocks, parameters.count(flags, stage).own
    of_experts = shapes.expert_ranks(flags)
    imbalance = EXPERT_IMBALANCE if flags.expert_model_parallel_size > 1 else 1
    met = parameters.active(flags, own._replace(experts=own.experts * of_experts / ranks * imbalance))
    if stage.number == 0 and (flags.untie_embeddings_and_output_weights or not stage.is_last):
        met -= flags.padded_vocab_size * flags.hidden_size / ranks  # which are only looked up
    flops = 2 * met / (_FP8_GAIN if flags.fp8 else 1) + 2 * blocks["attention"] * (heads.query + heads.output) * context
    row, shards = flags.hidden_size * size, flags.context_parallel_size
    routed = 2 * blocks["experts"] * row * flags.moe_router_topk * shapes.expert_tensor_ranks(flags) / ranks
    keys = blocks["attention"] * (heads.key + heads.value) * size * shards
    sending = _sending(2 * blocks.total() * row, ranks, ranks, node) + _sending(routed, of_experts, of_experts, node)
    sending += _sending(keys, shards, shards * ranks, node)
    return _Pass(flops / (node.gpu.peak.tflops * 1e12 * _COMPUTE_SHARE), sending)


def _sending(size: float, group: int, span: int, node: Node) -> float:
    """A collective of `size` bytes a rank, in a group that lies within `span` neighbouring ranks."""
    speed = node.gpu.link_gb_per_s * 1e9 * _BANDWIDTH_SHARE
    return size * (group - 1) / group / (speed if span <= node.gpus else min(speed, _NETWORK))


def _training(job: Job, algorithm: Algorithm, lengths: Lengths, node: Node) -> float:
    flags, replicas = job.flags, layout.count_replicas(job.flags)
    group, sharing = flags.grpo_group_size, 1.0
    if flags.rl_prefix_sharing and flags.rl_use_sequence_packing:  # among the responses in one bin
        sharing = min(group, max(1, (flags.seq_length - lengths.prompt) // lengths.response))
    rollouts = flags.grpo_prompts_per_step * group
    tokens = rollouts * (lengths.response + lengths.prompt / sharing) / replicas

    mini_batches, stages = rollouts // flags.global_batch_size, shapes.stages_of(flags)

    def passes(own: Flags, trained: int, forward_only: int) -> float:
        """On the slowest stage. A backward pass computes twice as much as a forward one, and sends as much."""
        forward = forward_only + trained * (1 + (own.recompute_granularity == "full"))
        backward = trained * (1 if own.rl_lora_rank else 2)
        each = (_forward(own, stage, lengths.prompt + lengths.response / 2, node) for stage in shapes.stages_of(own))
        slowest = max((forward + backward) * computing + (forward + trained) * sending for computing, sending in each)
        return slowest * tokens / own.context_parallel_size

    seconds = passes(flags, flags.grpo_iterations, algorithm.needs_old_logprobs and mini_batches > 1)
    for other in job.models.others:
        seconds += passes(other.flags_beside(flags), other.has_optimizer, 1)
    bins = max(1.0, tokens / mini_batches / flags.seq_length / flags.micro_batch_size)
    bubble = (len(stages) - 1) / len(stages[0].chunks) / bins
    state, copies = resident.state_of(flags, stages[0], trains=True), replicas * flags.context_parallel_size
    # A ring's traffic leaves a node through all of its GPUs' links at once.
    rings = max(1, node.gpus // flags.tensor_model_parallel_size) if flags.world_size > node.gpus else 1
    update = _sending(2 * state.gradients / rings, copies, flags.world_size, node) + state.on_the_host / _PCIE
    seconds *= _WAITING ** ((len(stages) > 1) + (flags.context_parallel_size > 1))
    return seconds * (1 + bubble) + update * mini_batches * flags.grpo_iterations


def _exchange(job: Job, node: Node) -> float:
    flags = job.flags
    state = resident.state_of(flags, shapes.stages_of(flags)[0], job.models.trains)
    seconds = 2 * state.optimizer / _PCIE if job.memory.offloads_optimizer else 0.0
    if (generation := layout.generation_sizes(flags)) and not flags.rl_lora_rank:
        launched = layout.count_launched(flags)
        seconds += _sending(
            2 * resident.generation_weights(generation, shapes.stages_of(generation)[0]), 2, launched, node
        )
    return seconds
