"""Megatron's attention modules, taught a bin's layout for training and a paged cache for generation."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.attention import SelfAttention
from megatron.core.utils import is_using_quantization_scales
from torch import Tensor

from megatron_rl.device import machine
from megatron_rl.device.block_attention import block_attention
from megatron_rl.device.cpu import operators as cpu_math
from megatron_rl.device.cpu.paged_attention import paged_attention
from megatron_rl.device.gpu import kernel_choice
from megatron_rl.device.gpu.attention import over_spans, torch_attention
from megatron_rl.packing.bins import Bin
from megatron_rl.packing.spans import Spans


@dataclass(kw_only=True)
class BinParams(PackedSeqParams):
    """Carries the layout to every layer, also when Megatron recomputes one during the backward pass."""

    bin: Bin


@dataclass(kw_only=True)
class FixedBinParams(PackedSeqParams):
    """The same for a bin of fixed shape. A CUDA graph takes new values only from tensors that are fields here."""

    positions: Tensor
    starts: Tensor

    @property
    def bin(self) -> Any:
        spans = Spans(self.starts, self.starts, None, len(self.positions), len(self.positions))
        return SimpleNamespace(positions=self.positions, spans=spans, key_order=None)


class BinSelfAttention(SelfAttention):
    _angles: Tensor | None = None  # for the fused rotation, during one call

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Only generation reads this. In the config it would bind Transformer Engine's choice for training too.
        self.flash_attention_version = self.config.flash_attention_version or kernel_choice.best_flash_version()

    def forward_pre_attn_and_core_attn(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        params, context, angles = map(kwargs.get, ("packed_seq_params", "inference_context", "rotary_pos_emb"))
        if context is not None and angles is not None and self._fuses_qkv():
            return self._generate(hidden_states, context, angles.flatten(1))
        if angles is not None and params is not None:
            # Megatron would count positions from each segment's start; a response continues its prompt's.
            kwargs["rotary_pos_emb"] = angles = angles.index_select(0, params.bin.positions)
        if angles is not None and self.fuses_rotation():
            if context is not None:
                angles = angles.index_select(0, context.gpu_view.token_to_pos_ids[: context.padded_active_token_count])
            self._angles, kwargs["rotary_pos_emb"] = angles.flatten(1), None
        return super().forward_pre_attn_and_core_attn(hidden_states, *args, **kwargs)

    def get_query_key_value_tensors(self, *args: Any, **kwargs: Any) -> Any:
        query, key, *rest = super().get_query_key_value_tensors(*args, **kwargs)
        if self._angles is not None:
            rotate, angles, self._angles = _rotation(), self._angles, None
            query, key = (
                rotate(x.squeeze(1), angles, self.config.rotary_interleaved).unsqueeze(1) for x in (query, key)
            )
        return query, key, *rest

    def flash_decode_and_prefill(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        seqlens_k: Tensor,
        block_table: Tensor,
        is_decode_only: bool,
        softmax_offset: Tensor | None = None,
    ) -> Tensor:
        kernel = kernel_choice.generation_kernel(q.dtype, q.shape[-1], block_size=k.shape[1])
        if kernel == "flash-attn":
            # A request that copies its sibling's prompt has one query, which flash-attn would take for decoding.
            longest = max_seqlen_q if is_decode_only else max(max_seqlen_q, 2)
            layout = longest, max_seqlen_k, cu_seqlens_q, cu_seqlens_k, seqlens_k, block_table, is_decode_only
            return super().flash_decode_and_prefill(q, k, v, *layout)
        inputs = q.squeeze(1), k, v, cu_seqlens_q, seqlens_k, block_table, self.get_softmax_scale(q)
        if kernel == "Triton":
            from megatron_rl.device.gpu.kernels.paged_attention import paged_attention as in_triton

            return in_triton(*inputs, max_seqlen_q).unsqueeze(1)
        return paged_attention(*inputs).unsqueeze(1)

    def fuses_rotation(self) -> bool:
        skips_rotation = self.config.no_rope_freq and self.config.no_rope_freq[self.layer_number - 1]
        return self._yarn_concentration_factor == 1 and not skips_rotation

    def _fuses_qkv(self) -> bool:
        config = self.config
        has_other_norm = config.qk_l2_norm or (config.qk_layernorm and config.normalization != "RMSNorm")
        # With fewer key-value heads than ranks, Megatron gathers the projection first.
        is_unusual = has_other_norm or config.attention_output_gate or config.num_query_groups < self.world_size
        return machine.has_gpu() and self.fuses_rotation() and not is_unusual

    def _generate(self, hidden_states: Tensor, context: Any, angles: Tensor) -> Tensor:
        """One kernel splits the projection, norms and rotates queries and keys, and appends to the KV cache."""
        from megatron_rl.device.gpu.kernels import qkv

        config, view = self.config, context.gpu_view
        mixed, _ = self.linear_qkv(hidden_states)
        keys, values, table = context.key_value_cache(self.layer_number - self._get_pp_layer_offset_for_inference())
        query = qkv.norm_rotate_append(
            mixed.view(len(mixed), self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head),
            *(getattr(norm, "weight", None) for norm in (self.q_layernorm, self.k_layernorm)),
            *(config.layernorm_epsilon, angles, view.token_to_pos_ids, keys, values),
            *(view.token_to_block_idx, view.token_to_local_position_within_kv_block, config.rotary_interleaved),
            context.kv_block_allocator.dummy_block_idx,
        )
        query_starts, most_queries = context.cu_query_lengths()
        key_starts, lengths, most_keys = context.cu_kv_lengths()
        layout = most_queries, most_keys, query_starts, key_starts, lengths, table, context.is_decode_only()
        output = self.flash_decode_and_prefill(query.unsqueeze(1), keys, values, *layout).flatten(2)
        if is_using_quantization_scales(config):  # padding rows would enter the next layer's scale
            context.zero_padding_tokens(output)
        return output


def _rotation() -> Callable[[Tensor, Tensor, bool], Tensor]:
    if not machine.has_gpu():
        return cpu_math.rotate
    from megatron_rl.device.gpu.kernels.rope import rotate

    return rotate


class BinCoreAttention(torch.nn.Module):
    """Replaces Megatron's local core attention, which refuses packed sequences and context parallelism."""

    def __init__(self, config: Any, softmax_scale: float | None, pg_collection: Any, **unused: Any) -> None:
        super().__init__()
        self.scale = softmax_scale or config.kv_channels**-0.5
        self.cp_group = pg_collection.cp

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: None,
        *,
        packed_seq_params: BinParams | FixedBinParams,
        **unused: Any,
    ) -> Tensor:
        layout = packed_seq_params.bin
        if layout.key_order is not None:
            # The gather's backward is a reduce-scatter, which sums every shard's gradient of these keys.
            both = gather_from_sequence_parallel_region(torch.stack([key, value], dim=1), group=self.cp_group)
            key, value = both.unbind(dim=1)
        if self.takes_spans(query):
            return over_spans(self.attend, query, key, value, layout.spans)
        if layout.key_order is not None:
            key, value = key[layout.key_order], value[layout.key_order]
        return block_attention(query, key, value, layout.blocks, self.scale)

    def takes_spans(self, query: Tensor) -> bool:
        return kernel_choice.has_fused_spans(query.dtype, query.shape[-1])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> Tensor:
        """[rows, heads, width], from the spans' keys and values as [keys, groups, width]."""
        return torch_attention(query, key, value, spans, self.scale)
