"""What a job needs of one GPU's memory, by arithmetic from its flags. The defaults that concern memory follow it."""

import math
from dataclasses import dataclass

from megatron_rl.config.flags import Flags
from megatron_rl.config.layout import count_replicas
from megatron_rl.config.recurrent_states import delta_sizes, layer_state_sizes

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
    teacher_bytes: float = 0.0
    """Teachers are counted at their own size."""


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


def estimate(flags: Flags, generation: Flags | None, models: Models, total: int) -> Footprint:
    """`generation` has the arguments of a separate model for that, if there is one. The GPU has `total` bytes."""
    dense, experts = _parameters(flags)
    weights, gradients, optimizer = _itemsize(flags) * (dense + experts), 0.0, 0.0
    whole = _training_state(flags, dense, experts) if models.trains else (0.0, 0.0)  # other models have no adapters
    if flags.rl_lora_rank:
        dense, experts = 0.0, _expert_adapters(flags)  # the others are too small to count
        weights += _itemsize(flags) * experts
    if models.trains:
        gradients, optimizer = _training_state(flags, dense, experts)
    others = weights * (models.auxiliary + int(models.has_reference)) + sum(whole) * models.trained_auxiliary
    others += models.teacher_bytes + (weights if flags.rl_push_changes else 0)  # a copy of what was last sent
    if generation is not None:
        others += weight_bytes(generation) + dispatch_bytes(generation)
    token = _activations(flags) if models.trains else 0.0
    return Footprint(total * _USABLE_SHARE - _FIXED_BYTES, weights + others, gradients, optimizer, token)


def weight_bytes(flags: Flags) -> float:
    return _itemsize(flags) * sum(_parameters(flags))


def cache_bytes(flags: Flags, requests: int) -> float:
    """Of a KV cache in this layout that holds so many requests at full length."""
    layers = (flags.num_layers - _delta_layers(flags)) / flags.pipeline_model_parallel_size
    keys = flags.inference_max_seq_length * layers * cached_token_bytes(flags)
    window, memory = layer_state_sizes(flags)
    ranks = flags.pipeline_model_parallel_size * flags.tensor_model_parallel_size
    return requests * (keys + _delta_layers(flags) * (window * _itemsize(flags) + memory * 4) / ranks)


def cached_token_bytes(flags: Flags) -> int:
    """In one layer, on one rank. Every rank holds a token's whole latent."""
    if flags.multi_latent_attention:
        return (flags.kv_lora_rank + flags.qk_pos_emb_head_dim) * _itemsize(flags)
    return 2 * max(1, _query_groups(flags) // flags.tensor_model_parallel_size) * _head_size(flags) * _itemsize(flags)


def _parameters(flags: Flags) -> tuple[float, float]:
    """Outside the experts, and in them."""
    hidden, stages = flags.hidden_size, flags.pipeline_model_parallel_size
    matrices, sparse = (3 if _is_gated(flags) else 2), _expert_layers(flags)
    delta, (keys, values) = _delta_layers(flags), delta_sizes(flags)
    attention = (flags.num_layers - delta) * _attention_weights(flags) / hidden + delta * (2 * keys + 3 * values)
    units = (flags.num_layers - sparse) * _mlp_units(flags) + sparse * (flags.moe_shared_expert_intermediate_size or 0)
    embeddings = flags.vocab_size * (2 if flags.untie_embeddings_and_output_weights and stages == 1 else 1)
    dense = hidden * ((attention + matrices * units) / stages + embeddings) / flags.tensor_model_parallel_size
    experts = sparse * (flags.num_experts or 0) * matrices * hidden * _expert_units(flags)
    return dense, experts / stages / _expert_ranks(flags)


def _training_state(flags: Flags, dense: float, experts: float) -> tuple[float, float]:
    """The bytes of these parameters' gradients, and of their optimizer."""
    gradients = 4 * (dense + experts)
    if flags.use_distributed_optimizer:
        dense /= count_replicas(flags) * flags.context_parallel_size
        experts /= flags.world_size / (_expert_ranks(flags) * flags.pipeline_model_parallel_size)
    # Two moments, and master weights unless the model is in float32.
    return gradients, 0 if flags.optimizer_cpu_offload else (12 if _itemsize(flags) == 2 else 8) * (dense + experts)


def _expert_adapters(flags: Flags) -> float:
    """Their parameters, which tensor parallelism does not cut."""
    if "experts" not in (flags.rl_lora_targets or ()):
        return 0.0
    each = flags.rl_lora_rank * (2 * flags.hidden_size + (3 if _is_gated(flags) else 2) * _expert_units(flags))
    ranks = flags.expert_model_parallel_size * flags.pipeline_model_parallel_size
    return _expert_layers(flags) * flags.num_experts * each / ranks


def _activations(flags: Flags) -> float:
    """The first pipeline stage holds as many bins as there are stages, and so all layers' worth."""
    hidden, ranks, sparse = flags.hidden_size, flags.tensor_model_parallel_size, _expert_layers(flags)
    queries, keys = (count * _head_size(flags) for count in (flags.num_attention_heads, _query_groups(flags)))
    kept = 3 if _is_gated(flags) else 2  # for each unit of an MLP
    # Each norm's input and output; the projection, its rotated and normed copies, and attention's output.
    around = 4 * hidden * (1 if flags.sequence_parallel else ranks)
    attention = queries + 2 * keys + (queries + keys) * (2 if flags.qk_layernorm else 1) + queries
    attention += 2 * queries if flags.attention_output_gate else 0
    # The projection, the convolution's input, the rule's inputs and chunks, and its output before and after the gate.
    delta, (delta_keys, delta_values) = _delta_layers(flags), delta_sizes(flags)
    mixers = (flags.num_layers - delta) * attention + delta * (8 * delta_keys + 8 * delta_values)
    routed = flags.moe_router_topk * (3 * hidden + kept * _expert_units(flags)) * _EXPERT_IMBALANCE
    shared = kept * (flags.moe_shared_expert_intermediate_size or 0)
    mlps = (flags.num_layers - sparse) * kept * _mlp_units(flags) + sparse * (routed + shared)
    return _itemsize(flags) * (flags.num_layers * around + mixers + mlps) / ranks / flags.context_parallel_size


def _attention_weights(flags: Flags) -> int:
    """Of one layer. Those that tensor parallelism does not cut count once for each rank."""
    hidden, heads = flags.hidden_size, flags.num_attention_heads
    if not flags.multi_latent_attention:
        return (
            hidden * ((3 if flags.attention_output_gate else 2) * heads + 2 * _query_groups(flags)) * _head_size(flags)
        )
    down = hidden * ((flags.q_lora_rank or 0) + flags.kv_lora_rank + flags.qk_pos_emb_head_dim)
    up = (flags.q_lora_rank or hidden) * _head_size(flags) + flags.kv_lora_rank * (flags.qk_head_dim + flags.v_head_dim)
    return down * flags.tensor_model_parallel_size + heads * (up + flags.v_head_dim * hidden)


def _delta_layers(flags: Flags) -> int:
    return sum(flags.linear_attention_freq or ())


def _is_gated(flags: Flags) -> bool:
    return flags.swiglu or flags.quick_geglu


def dispatch_bytes(flags: Flags) -> float:
    """Megatron's inference-optimised experts keep buffers for the most tokens that a step can bring them."""
    if not (flags.num_experts and flags.transformer_impl == "inference_optimized"):
        return 0
    rows = flags.inference_max_seq_length / flags.tensor_model_parallel_size * _expert_ranks(flags)
    return rows * (2 * flags.moe_router_topk * (2 * _expert_units(flags) + flags.hidden_size) + 10 * flags.hidden_size)


def _itemsize(flags: Flags) -> int:
    return 2 if flags.bf16 or flags.fp16 else 4


def _head_size(flags: Flags) -> int:
    return flags.kv_channels or flags.hidden_size // flags.num_attention_heads


def _query_groups(flags: Flags) -> int:
    return flags.num_query_groups if flags.group_query_attention else flags.num_attention_heads


def _mlp_units(flags: Flags) -> int:
    return flags.ffn_hidden_size or 4 * flags.hidden_size


def _expert_units(flags: Flags) -> int:
    return flags.moe_ffn_hidden_size or _mlp_units(flags)


def _expert_layers(flags: Flags) -> int:
    if not flags.num_experts:
        return 0
    pattern = flags.moe_layer_freq
    return math.ceil(flags.num_layers / pattern) if isinstance(pattern, int) else sum(pattern)


def _expert_ranks(flags: Flags) -> int:
    return flags.expert_model_parallel_size * (flags.expert_tensor_parallel_size or flags.tensor_model_parallel_size)
