"""Latent attention, with the parameter names of Megatron's.

Megatron's own counts positions from each sequence's start, and generates only with Transformer Engine and FlashMLA,
from up-projections that it sets aside once and would keep after an update. Here every step reads today's weights.
"""

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.fp8_utils import is_float8tensor
from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, MLATransformerConfig
from megatron.core.transformer.multi_latent_attention import MLASelfAttentionSubmodules
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.core.utils import is_using_quantization_scales
from torch import Tensor, nn

from megatron_rl.device import backend
from megatron_rl.device.attention import AttentionSpec
from megatron_rl.device.machine import current_device
from megatron_rl.models.attention import BinCoreAttention, BinParams, FixedBinParams, step_layout
from megatron_rl.models.rope import Rope


class WholeLinear(nn.Module):
    """Every tensor-parallel rank holds all of it. Under sequence parallelism each projects its own tokens, so that
    only the narrow result is gathered."""

    def __init__(self, inputs: int, outputs: int, config: MLATransformerConfig) -> None:
        super().__init__()
        device = "cpu" if config.use_cpu_initialization else current_device()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs, dtype=config.params_dtype, device=device))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return F.linear(x, self.weight), None


class LatentAttention(MegatronModule):
    def __init__(
        self,
        config: MLATransformerConfig,
        submodules: MLASelfAttentionSubmodules,
        layer_number: int,
        pg_collection: ProcessGroupCollection,
        **unused: object,
    ) -> None:
        super().__init__(config)
        self.layer_number, self.pg_collection, self.tp_group = layer_number, pg_collection, pg_collection.tp
        hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        linear = {"config": config, "bias": False, "is_expert": False, "tp_group": self.tp_group}
        by_rows = linear | {"init_method": config.init_method, "gather_output": False, "skip_bias_add": False}
        by_columns = linear | {"init_method": config.init_method, "input_is_parallel": True, "skip_bias_add": True}
        norm = {"config": config, "eps": config.attention_latent_norm_epsilon}

        if config.q_lora_rank is None:
            self.linear_q_proj = submodules.linear_q_proj(hidden, heads * config.kv_channels, **by_rows)
        else:
            self.linear_q_down_proj = WholeLinear(hidden, config.q_lora_rank, config)
            self.q_layernorm = submodules.q_layernorm(hidden_size=config.q_lora_rank, **norm)
            self.linear_q_up_proj = submodules.linear_q_proj(config.q_lora_rank, heads * config.kv_channels, **by_rows)
        self.linear_kv_down_proj = WholeLinear(hidden, rank + config.qk_pos_emb_head_dim, config)
        self.kv_layernorm = submodules.kv_layernorm(hidden_size=rank, **norm)
        self.linear_kv_up_proj = submodules.linear_q_proj(
            rank, heads * (config.qk_head_dim + config.v_head_dim), **by_rows
        )
        self.core_attention = BinCoreAttention(config, layer_number, pg_collection)
        self.linear_proj = submodules.linear_proj(heads * config.v_head_dim, hidden, **by_columns)

        scale, width = self.core_attention.kernels.spec.scale, rank + config.qk_pos_emb_head_dim
        over_latents = AttentionSpec(scale=scale, head_dim=width, value_head_dim=rank)
        self.kernels = backend.current().attention(over_latents, config, self.tp_group.size())

    def set_rope(self, rope: Rope, is_interleaved: bool) -> None:
        """The family calls this before the first pass."""
        frequencies = rope.frequencies.repeat_interleave(2) if is_interleaved else rope.frequencies.repeat(2)
        self._frequencies, self._is_interleaved = frequencies.to(current_device()), is_interleaved
        self.core_attention.amplify(rope.gain, slice(self.config.qk_head_dim, None))

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: None,
        inference_context: DynamicInferenceContext | None = None,
        packed_seq_params: BinParams | FixedBinParams | None = None,
        **unused: object,
    ) -> tuple[Tensor, Tensor | None]:
        config, context = self.config, inference_context
        if packed_seq_params is not None:
            positions = packed_seq_params.bin.positions
        else:
            assert context is not None
            positions = context.gpu_view.token_to_pos_ids[: context.padded_active_token_count]
        angles = positions[:, None] * self._frequencies

        if config.q_lora_rank is None:
            query, _ = self.linear_q_proj(hidden_states)
        else:
            query, _ = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden_states)[0]))
        query = query.view(len(query), -1, config.kv_channels)
        plain, rotated = query.split([config.qk_head_dim, config.qk_pos_emb_head_dim], dim=-1)
        query = torch.cat([plain, self.kernels.apply_rope(rotated, angles, self._is_interleaved)], dim=-1)

        down, _ = self.linear_kv_down_proj(hidden_states)
        latent, shared_key = down.split([config.kv_lora_rank, config.qk_pos_emb_head_dim], dim=-1)
        latent = self.kv_layernorm(latent.contiguous())
        shared_key = self.kernels.apply_rope(self._for_all_heads(shared_key), angles, self._is_interleaved)
        if packed_seq_params is not None:
            output = self._over_bin(query, latent, shared_key, packed_seq_params)
        else:
            output = self._over_cache(query, self._for_all_heads(latent), shared_key, context)
        return self.linear_proj(output.reshape(len(output), 1, -1))

    def _for_all_heads(self, x: Tensor) -> Tensor:
        """Of every token, and with a gradient that is summed over the ranks' heads."""
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(x, group=self.tp_group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(x, group=self.tp_group)

    def _over_bin(
        self, query: Tensor, latent: Tensor, shared_key: Tensor, params: BinParams | FixedBinParams
    ) -> Tensor:
        config, heads = self.config, query.shape[1]
        expanded, _ = self.linear_kv_up_proj(latent)
        key, value = expanded.view(len(query), heads, -1).split([config.qk_head_dim, config.v_head_dim], dim=-1)
        key = torch.cat([key, shared_key.expand(-1, heads, -1)], dim=-1)

        def attend(*inputs: Tensor) -> Tensor:
            return self.core_attention(*inputs, None, packed_seq_params=params)

        if self.training and config.recompute_granularity == "selective" and "core_attn" in config.recompute_modules:
            return tensor_parallel.checkpoint(attend, False, query, key, value)
        return attend(query, key, value)

    def _over_cache(
        self, query: Tensor, latent: Tensor, shared_key: Tensor, context: DynamicInferenceContext
    ) -> Tensor:
        """The cache holds latents alone. The up-projection takes queries down to them, and brings the result up."""
        config = self.config
        layer = self.layer_number - get_transformer_layer_offset(config, None, self.pg_collection.pp.rank())
        context.append_key_value_cache(layer, torch.cat([latent, shared_key], dim=-1), None)
        cache, _, table = context.key_value_cache(layer)

        weight = self.linear_kv_up_proj.weight
        for_keys, for_values = self._by_head(weight.dequantize() if is_float8tensor(weight) else weight)
        plain, rotated = self.core_attention.amplified(query).split(
            [config.qk_head_dim, config.qk_pos_emb_head_dim], -1
        )
        lowered = torch.einsum("thk,hkl->thl", plain, for_keys)
        if is_adapted := hasattr(weight, "adapter_factors"):  # beside the weight, as their sum would be a copy a step
            down, up, scale = weight.adapter_factors()
            down, (up_to_keys, up_to_values) = scale * down, self._by_head(up)
            lowered = lowered + torch.einsum("thk,hkr->thr", plain, up_to_keys) @ down
        attended = self.kernels.over_latents(torch.cat([lowered, rotated], dim=-1), cache, step_layout(context, table))
        output = torch.einsum("thl,hvl->thv", attended, for_values)
        if is_adapted:
            output = output + torch.einsum("thr,hvr->thv", F.linear(attended, down), up_to_values)
        output = output.reshape(len(query), 1, -1)
        if is_using_quantization_scales(config):  # padding rows would enter the next layer's scale
            context.zero_padding_tokens(output)
        return output

    def _by_head(self, rows: Tensor) -> tuple[Tensor, ...]:
        """The up-projection's rows for each head's keys, and those for its values."""
        sizes = [self.config.qk_head_dim, self.config.v_head_dim]
        return rows.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)
