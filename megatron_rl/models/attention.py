"""Megatron's attention modules, taught a bin's layout for training and a paged cache for generation."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from megatron_rl.models.block_attention import block_attention
from megatron_rl.models.paged_attention import paged_attention
from megatron_rl.packing.bins import Bin
from megatron_rl.packing.spans import Spans


@dataclass(kw_only=True)
class BinParams(PackedSeqParams):
    """Carries the layout to every layer, also when Megatron recomputes one during the backward pass."""

    bin: Bin


class BinSelfAttention(SelfAttention):
    def forward_pre_attn_and_core_attn(self, *args: Any, **kwargs: Any) -> Tensor:
        # Megatron would count positions from each segment's start; a response continues its prompt's.
        params, angles = kwargs.get("packed_seq_params"), kwargs.get("rotary_pos_emb")
        if params is not None and angles is not None:
            kwargs["rotary_pos_emb"] = angles[params.bin.positions]
        return super().forward_pre_attn_and_core_attn(*args, **kwargs)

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
        scale = self.get_softmax_scale(q)
        return paged_attention(q.squeeze(1), k, v, cu_seqlens_q, seqlens_k, block_table, scale).unsqueeze(1)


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
        packed_seq_params: BinParams,
        **unused: Any,
    ) -> Tensor:
        layout = packed_seq_params.bin
        if layout.key_order is not None:
            # The gather's backward is a reduce-scatter, which sums every shard's gradient of these keys.
            both = gather_from_sequence_parallel_region(torch.stack([key, value], dim=1), group=self.cp_group)
            key, value = both.unbind(dim=1)
        if self.takes_spans(query):
            rows = layout.spans.key_rows
            return self.attend(query, *((key, value) if rows is None else (key[rows], value[rows])), layout.spans)
        if layout.key_order is not None:
            key, value = key[layout.key_order], value[layout.key_order]
        return block_attention(query, key, value, layout.blocks, self.scale)

    def takes_spans(self, query: Tensor) -> bool:
        return False

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> Tensor:
        """[rows, heads, width], from the spans' keys and values as [keys, groups, width]."""
        raise NotImplementedError
