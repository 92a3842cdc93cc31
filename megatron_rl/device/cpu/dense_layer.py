"""Megatron's layer, which decodes in one call of the C++ kernels where that gives the same bits.

It does for a CPU what CUDA graphs do for a GPU: in decoding, the Python between the kernels costs much of the time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from megatron_rl.device.cpu import matmul
from megatron_rl.device.cpu.attention import kernel_fits, reads_of_step
from megatron_rl.device.cpu.native import library

_OPTIONAL = {"self_attention.linear_qkv.bias", "self_attention.q_layernorm.weight", "self_attention.k_layernorm.weight"}


def suits(config: TransformerConfig) -> bool:
    """Rules out the settings whose effect the weights or the rows of one step could hide."""
    is_swiglu = config.gated_linear_unit and config.activation_func is F.silu and config.bias_activation_fusion
    is_clamped = {config.activation_func_clamp_value, config.activation_func_tanh_clamp_scale} != {None}
    is_unusual = is_clamped or config.num_moe_experts or config.qk_l2_norm or config.rotary_interleaved
    has_other_attention = config.window_size or config.multi_latent_attention or config.linear_attention_freq
    is_unusual = is_unusual or has_other_attention or config.layernorm_zero_centered_gamma
    return is_swiglu and not is_unusual and kernel_fits(config.params_dtype, config.kv_channels)


class DenseLayer(TransformerLayer):
    decodes_in_one_call: bool | None = None
    """The first decoding step decides, by going both ways."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        # To walk the modules in each step would take longer than the rest of the Python.
        self._parts = {name: part for name, part in self.named_modules() if name}
        self._names = [name.rpartition(".")[::2] for name in _shapes(self.config)]

    def forward(self, hidden: Tensor, /, *args: object, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        context, angles = kwargs.get("inference_context"), kwargs.get("rotary_pos_emb")
        if self.decodes_in_one_call is False or angles is None or not self._is_plain_decoding(hidden, context):
            return super().forward(hidden, *args, **kwargs)
        if self.decodes_in_one_call:
            return self._decode(hidden, context, angles), None
        own = self._decode(hidden, context, angles) if self._fits_the_kernel(angles) else None
        result = super().forward(hidden, *args, **kwargs)  # last, so that the cache keeps its keys
        self.decodes_in_one_call = own is not None and torch.equal(own, result[0])
        return result

    def _is_plain_decoding(self, hidden: Tensor, context: DynamicInferenceContext) -> bool:
        if context is None or self.training or not context.is_decode_only():
            return False
        has_hooks = any(part._forward_hooks or part._forward_pre_hooks for part in self._parts.values())  # as LoRA's
        return not has_hooks and library.replaces(hidden) and matmul.suits_rows(len(hidden))

    def _fits_the_kernel(self, angles: Tensor) -> bool:
        """Under tensor parallelism the shapes differ."""
        weights = dict(self.named_parameters())
        absent = _OPTIONAL - weights.keys()
        shapes = {name: shape for name, shape in _shapes(self.config).items() if name not in absent}
        fits = shapes == {name: weight.shape for name, weight in weights.items()}
        has_rope = self.self_attention.fuses_rope() and angles.shape[-1] == self.config.kv_channels
        return fits and has_rope and library.takes(angles, *weights.values())

    def _decode(self, hidden: Tensor, context: DynamicInferenceContext, angles: Tensor) -> Tensor:
        config, attention, view = self.config, self._parts["self_attention"], context.gpu_view
        number = self.layer_number - attention._get_pp_layer_offset_for_inference()
        keys, values, table = context.key_value_cache(number)
        reads = reads_of_step(context.cu_query_lengths()[0], context.cu_kv_lengths()[1], table, keys.shape[1])
        hidden, output = hidden.contiguous(), torch.empty_like(hidden, memory_format=torch.contiguous_format)
        library.call(
            "layer",
            *(hidden, output, angles.index_select(0, view.token_to_pos_ids[: len(hidden)]).flatten(1)),
            *(keys.flatten(0, 1), values.flatten(0, 1)),
            *(view.token_to_block_idx, view.token_to_local_position_within_kv_block),
            *(getattr(self._parts.get(part), name, None) for part, name in self._names),
            *reads,
            *(len(hidden), config.hidden_size, config.num_attention_heads, *keys.shape[2:], config.ffn_hidden_size),
            *(float(config.layernorm_epsilon), float(attention.kernels.spec.scale)),
        )
        return output


def _shapes(config: TransformerConfig) -> dict[str, tuple[int, ...]]:
    """In the kernel's order."""
    hidden, head_dim, inner = config.hidden_size, config.kv_channels, config.ffn_hidden_size
    mixed = (config.num_attention_heads + 2 * config.num_query_groups) * head_dim
    return {
        "input_layernorm.weight": (hidden,),
        "self_attention.linear_qkv.weight": (mixed, hidden),
        "self_attention.linear_qkv.bias": (mixed,),
        "self_attention.q_layernorm.weight": (head_dim,),
        "self_attention.k_layernorm.weight": (head_dim,),
        "self_attention.linear_proj.weight": (hidden, config.num_attention_heads * head_dim),
        "pre_mlp_layernorm.weight": (hidden,),
        "mlp.linear_fc1.weight": (2 * inner, hidden),
        "mlp.linear_fc2.weight": (hidden, inner),
    }
