"""What a job needs of one GPU's memory, by arithmetic from its flags. The defaults that concern memory follow it."""

import argparse
import math
from dataclasses import dataclass

from megatron_rl.config.layout import count_replicas

_USABLE_SHARE, _FIXED_BYTES = 0.9, 3e9  # the rest is for fragments, NCCL, CUDA's context and the head's tiles
_EXPERT_IMBALANCE = 1.25


@dataclass(frozen=True)
class Models:
    """Which ones stay on the GPU beside the policy. Each is taken to have the policy's size."""

    trains: bool
    has_reference: bool = False
    auxiliary: int = 0
    trained_auxiliary: int = 0
    """Those among them that have an optimizer."""


@dataclass(frozen=True)
class Footprint:
    """In bytes, on the fullest GPU."""

    usable: float
    weights: float
    """Of all models, with any state that cannot leave."""
    gradients: float
    optimizer: float
    """Both are the policy's."""
    token: float
    """A training pass's activations, for each token of a bin, without recomputation."""

    @property
    def room(self) -> float:
        """For activations and the KV cache."""
        return self.usable - self.weights - self.gradients - self.optimizer


def estimate(args: argparse.Namespace, generation: argparse.Namespace | None, models: Models, total: int) -> Footprint:
    """`generation` has the arguments of a separate model for that, if there is one. The GPU has `total` bytes."""
    dense, experts = _parameters(args)
    weights, gradients, optimizer = _itemsize(args) * (dense + experts), 0.0, 0.0
    if models.trains and not args.rl_lora_rank:
        gradients = 4 * (dense + experts)
        if args.use_distributed_optimizer:
            dense /= count_replicas(args) * args.context_parallel_size
            experts /= args.world_size / (_expert_ranks(args) * args.pipeline_model_parallel_size)
        # Two moments, and master weights unless the model is in float32.
        optimizer = 0 if args.optimizer_cpu_offload else (12 if _itemsize(args) == 2 else 8) * (dense + experts)
    others = (
        weights * (models.auxiliary + int(models.has_reference)) + (gradients + optimizer) * models.trained_auxiliary
    )
    if generation is not None:
        others += _itemsize(args) * sum(_parameters(generation)) + dispatch_bytes(generation)
    token = _activations(args) if models.trains else 0.0
    return Footprint(total * _USABLE_SHARE - _FIXED_BYTES, weights + others, gradients, optimizer, token)


def cache_bytes(args: argparse.Namespace, requests: int) -> float:
    """Of a KV cache in this layout that holds so many requests at full length."""
    groups = max(1, _query_groups(args) // args.tensor_model_parallel_size)
    layers = args.num_layers / args.pipeline_model_parallel_size
    return requests * args.inference_max_seq_length * layers * 2 * groups * _head_size(args) * _itemsize(args)


def _parameters(args: argparse.Namespace) -> tuple[float, float]:
    """Outside the experts, and in them."""
    hidden, stages = args.hidden_size, args.pipeline_model_parallel_size
    matrices, sparse = (3 if args.swiglu else 2), _expert_layers(args)
    attention = args.num_layers * 2 * (args.num_attention_heads + _query_groups(args)) * _head_size(args)
    units = (args.num_layers - sparse) * _mlp_units(args) + sparse * (args.moe_shared_expert_intermediate_size or 0)
    embeddings = args.vocab_size * (2 if args.untie_embeddings_and_output_weights and stages == 1 else 1)
    dense = hidden * ((attention + matrices * units) / stages + embeddings) / args.tensor_model_parallel_size
    experts = sparse * (args.num_experts or 0) * matrices * hidden * _expert_units(args)
    return dense, experts / stages / _expert_ranks(args)


def _activations(args: argparse.Namespace) -> float:
    """The first pipeline stage holds as many bins as there are stages, and so all layers' worth."""
    hidden, ranks, sparse = args.hidden_size, args.tensor_model_parallel_size, _expert_layers(args)
    queries, keys = (count * _head_size(args) for count in (args.num_attention_heads, _query_groups(args)))
    kept = 3 if args.swiglu else 2  # for each unit of an MLP
    # Each norm's input and output; the projection, its rotated and normed copies, and attention's output.
    around = 4 * hidden * (1 if args.sequence_parallel else ranks)
    attention = queries + 2 * keys + (queries + keys) * (2 if args.qk_layernorm else 1) + queries
    routed = args.moe_router_topk * (3 * hidden + kept * _expert_units(args)) * _EXPERT_IMBALANCE
    shared = kept * (args.moe_shared_expert_intermediate_size or 0)
    mlps = (args.num_layers - sparse) * kept * _mlp_units(args) + sparse * (routed + shared)
    return _itemsize(args) * (args.num_layers * (around + attention) + mlps) / ranks / args.context_parallel_size


def dispatch_bytes(args: argparse.Namespace) -> float:
    """Megatron's inference-optimised experts keep buffers for the most tokens that a step can bring them."""
    if not (args.num_experts and args.transformer_impl == "inference_optimized"):
        return 0
    rows = args.inference_max_seq_length / args.tensor_model_parallel_size * _expert_ranks(args)
    return rows * (2 * args.moe_router_topk * (2 * _expert_units(args) + args.hidden_size) + 10 * args.hidden_size)


def _itemsize(args: argparse.Namespace) -> int:
    return 2 if args.bf16 or args.fp16 else 4


def _head_size(args: argparse.Namespace) -> int:
    return args.kv_channels or args.hidden_size // args.num_attention_heads


def _query_groups(args: argparse.Namespace) -> int:
    return args.num_query_groups if args.group_query_attention else args.num_attention_heads


def _mlp_units(args: argparse.Namespace) -> int:
    return args.ffn_hidden_size or 4 * args.hidden_size


def _expert_units(args: argparse.Namespace) -> int:
    return args.moe_ffn_hidden_size or _mlp_units(args)


def _expert_layers(args: argparse.Namespace) -> int:
    if not args.num_experts:
        return 0
    pattern = args.moe_layer_freq
    return math.ceil(args.num_layers / pattern) if isinstance(pattern, int) else sum(pattern)


def _expert_ranks(args: argparse.Namespace) -> int:
    return args.expert_model_parallel_size * (args.expert_tensor_parallel_size or args.tensor_model_parallel_size)
