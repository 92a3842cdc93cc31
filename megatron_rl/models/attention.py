"""Megatron's attention, taught a bin's layout and a paged cache. The arithmetic is left to the device's back end."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.utils import is_layer_window_attention, make_sharded_tensors_for_checkpoint
from megatron.core.utils import ensure_params_ready, is_using_quantization_scales
from torch import Tensor

from megatron_rl.device import backend
from megatron_rl.device.attention import AttentionSpec, StepLayout
from megatron_rl.packing.bins import Bin
from megatron_rl.packing.layout import Spans
from megatron_rl.packing.levels import Levels, levels_of


@dataclass(kw_only=True)
class BinParams(PackedSeqParams):
    """Carries the layout to every layer, also when Megatron recomputes one during the backward pass."""

    bin: Bin

    @functools.cached_property
    def levels(self) -> Callable[[int, Callable[[Tensor], Tensor]], Levels]:
        """`levels_of` this bin, for recurrent layers. All of them share the answer."""
        return functools.cache(functools.partial(levels_of, self.bin.layout))


@dataclass(kw_only=True)
class FixedBinParams(PackedSeqParams):
    """The layout of a fixed-shape bin. A CUDA graph takes new values only from tensors that are fields here."""

    positions: Tensor
    starts: Tensor

    @property
    def bin(self) -> SimpleNamespace:
        spans = Spans(self.starts, self.starts, None, len(self.positions), len(self.positions))
        return SimpleNamespace(positions=self.positions, layout=SimpleNamespace(spans=spans), key_order=None)


def attention_spec(config: TransformerConfig, layer_number: int) -> AttentionSpec:
    has_window = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
    return AttentionSpec(
        scale=config.softmax_scale or config.kv_channels**-0.5,
        head_dim=config.kv_channels,
        value_head_dim=config.v_head_dim if config.multi_latent_attention else config.kv_channels,
        window=config.window_size[0] + 1 if has_window else None,  # Megatron counts the keys before the query's own
        has_sink=config.softmax_type != "vanilla",
    )


def step_layout(context: DynamicInferenceContext, block_table: Tensor) -> StepLayout:
    query_starts, most_queries = context.cu_query_lengths()
    key_starts, lengths, most_keys = context.cu_kv_lengths()
    return StepLayout(most_queries, most_keys, query_starts, key_starts, lengths, block_table, context.is_decode_only())


class BinCoreAttention(torch.nn.Module):
    """Replaces Megatron's core attention, which refuses packed sequences or does its own context parallelism."""

    def __init__(
        self, config: TransformerConfig, layer_number: int, pg_collection: ProcessGroupCollection, **unused: object
    ) -> None:
        super().__init__()
        spec = attention_spec(config, layer_number)
        self.kernels = backend.current().attention(spec, config, pg_collection.tp.size())
        self.cp_group, self.tp_group = pg_collection.cp, pg_collection.tp
        self._gains: Tensor | None = None
        self.softmax_offset: Tensor | None = None
        """Each head's sink, under Megatron's name for it."""
        if spec.has_sink:
            heads = config.num_attention_heads // pg_collection.tp.size()
            device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
            self.softmax_offset = torch.nn.Parameter(torch.zeros(heads, dtype=config.params_dtype, device=device))
            set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)

    def amplify(self, gain: float, columns: slice) -> None:
        """From now on, multiply these columns of every query."""
        if gain != 1:
            self._gains = torch.ones(self.kernels.spec.head_dim, device=torch.cuda.current_device())
            self._gains[columns] = gain

    def amplified(self, query: Tensor) -> Tensor:
        return query if self._gains is None else (query * self._gains).to(query.dtype)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: None,
        *,
        packed_seq_params: BinParams | FixedBinParams,
        **unused: object,
    ) -> Tensor:
        bin = packed_seq_params.bin
        if bin.key_order is not None:
            # The gather's backward is a reduce-scatter, which sums every shard's gradient of these keys.
            both = gather_from_sequence_parallel_region(torch.cat([key, value], dim=-1), group=self.cp_group)
            key, value = both.split([key.shape[-1], value.shape[-1]], dim=-1)
        return self.kernels.over_bin(self.amplified(query), key, value, bin.layout, bin.key_order, self.softmax_offset)

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple, metadata: dict[str, object]) -> ShardedStateDict:
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        own = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(own, prefix, {"softmax_offset": 0}, sharded_offsets, **groups)


class BinSelfAttention(SelfAttention):
    _angles: Tensor | None = None  # for RoPE in the back end, during one call
    own_angles: Callable[[int], Tensor] | None = None
    """Gives the angles of so many positions, in a layer whose RoPE is not the model's."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.kernels = self.core_attention.kernels
        # Only generation reads this. In the config it would bind Transformer Engine's choice for training too.
        self.flash_attention_version = self.config.flash_attention_version or self.kernels.flash_attention_version

    def forward_pre_attn_and_core_attn(self, hidden_states: Tensor, *args: object, **kwargs: Any) -> Tensor:
        params, context, angles = map(kwargs.get, ("packed_seq_params", "inference_context", "rotary_pos_emb"))
        if angles is not None and self.own_angles is not None:
            kwargs["rotary_pos_emb"] = angles = self.own_angles(len(angles))
        if context is not None and angles is not None and self.kernels.norm_rope_append and self._has_plain_qkv():
            return self._generate(hidden_states, context, angles.flatten(1))
        if angles is not None and params is not None:
            # Megatron would count positions from each segment's start; a response continues its prompt's.
            kwargs["rotary_pos_emb"] = angles = angles.index_select(0, params.bin.positions)
        if angles is not None and self.fuses_rope():
            if context is not None:
                angles = angles.index_select(0, context.gpu_view.token_to_pos_ids[: context.padded_active_token_count])
            self._angles, kwargs["rotary_pos_emb"] = angles.flatten(1), None
        return super().forward_pre_attn_and_core_attn(hidden_states, *args, **kwargs)

    def get_query_key_value_tensors(self, *args: object, **kwargs: object) -> tuple[Tensor, ...]:
        angles, self._angles = self._angles, None
        if angles is not None and self.kernels.split_norm_rope and self._norms_and_turns_whole_heads(angles):
            mixed, _ = super().get_query_key_value_tensors(*args, **kwargs | {"split_qkv": False})
            weights = self.q_layernorm.weight, self.k_layernorm.weight
            ensure_params_ready(weights)  # an overlapped gather would wait for their modules to be called
            return self.kernels.split_norm_rope(mixed, angles, *weights, eps=self.config.layernorm_epsilon)
        query, key, *rest = super().get_query_key_value_tensors(*args, **kwargs)
        if angles is not None:
            query = self.kernels.apply_rope(query.squeeze(1), angles, self.config.rotary_interleaved).unsqueeze(1)
            key = self.kernels.apply_rope(key.squeeze(1), angles, self.config.rotary_interleaved).unsqueeze(1)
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
        layout = StepLayout(
            max_seqlen_q, max_seqlen_k, cu_seqlens_q, cu_seqlens_k, seqlens_k, block_table, is_decode_only
        )
        core = self.core_attention
        in_megatron = super().flash_decode_and_prefill
        return self.kernels.over_cache(core.amplified(q), k, v, layout, in_megatron, core.softmax_offset)

    def fuses_rope(self) -> bool:
        skips_rope = self.config.no_rope_freq and self.config.no_rope_freq[self.layer_number - 1]
        return self._yarn_concentration_factor == 1 and not skips_rope

    def _has_plain_qkv(self) -> bool:
        config = self.config
        has_other_norm = config.qk_l2_norm or (config.qk_layernorm and config.normalization != "RMSNorm")
        # With fewer key-value heads than ranks, Megatron gathers the projection first.
        is_unusual = has_other_norm or config.attention_output_gate or config.num_query_groups < self.world_size
        return self.fuses_rope() and not is_unusual

    def _norms_and_turns_whole_heads(self, angles: Tensor) -> bool:
        config = self.config
        is_whole = angles.shape[1] == config.kv_channels and config.kv_channels.bit_count() == 1
        has_plain_norm = config.qk_layernorm and not config.layernorm_zero_centered_gamma
        return has_plain_norm and is_whole and not config.rotary_interleaved and self._has_plain_qkv()

    def _generate(self, hidden_states: Tensor, context: DynamicInferenceContext, angles: Tensor) -> Tensor:
        """One kernel splits the projection, applies QK-norm and RoPE, and appends to the KV cache."""
        config, view = self.config, context.gpu_view
        mixed, _ = self.linear_qkv(hidden_states)
        keys, values, table = context.key_value_cache(self.layer_number - self._get_pp_layer_offset_for_inference())
        weights = [norm.weight for norm in (self.q_layernorm, self.k_layernorm) if hasattr(norm, "weight")]
        if config.layernorm_zero_centered_gamma:
            weights = [weight.float() + 1 for weight in weights]
        query = self.kernels.norm_rope_append(
            mixed.view(len(mixed), self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head),
            *(weights or (None, None)),
            *(config.layernorm_epsilon, angles, view.token_to_pos_ids, keys, values),
            *(view.token_to_block_idx, view.token_to_local_position_within_kv_block, config.rotary_interleaved),
            context.kv_block_allocator.dummy_block_idx,
        )
        layout = step_layout(context, table)
        output = self.flash_decode_and_prefill(query.unsqueeze(1), keys, values, *layout).flatten(2)
        if is_using_quantization_scales(config):  # padding rows would enter the next layer's scale
            context.zero_padding_tokens(output)
        return output
