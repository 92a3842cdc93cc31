"""Attention on a GPU: a bin's spans in one call of a fused kernel, and the paged KV cache. Not yet run on one."""

import importlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.device.attention import Attention, AttentionSpec, StepLayout
from megatron_rl.device.block_attention import TILED, block_attention
from megatron_rl.device.gpu import kernel_choice
from megatron_rl.errors import UserError
from megatron_rl.packing.layout import Layout, Spans

_NO_KERNEL = (
    "Transformer Engine has no fused attention for this model's packed sequences on this GPU "
    "(NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 says why)"
)


class GpuAttention(Attention):
    """With pip packages alone, and flash-attn where it is installed."""

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec)
        self.flash_attention_version = kernel_choice.best_flash_version()

    def apply_rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        from megatron_rl.device.gpu.kernels.rope import apply_rope

        return apply_rope(x, angles, interleaved)

    def norm_rope_append(self, *inputs: object) -> Tensor:
        from megatron_rl.device.gpu.kernels.qkv import norm_rope_append

        return norm_rope_append(*inputs)

    def split_norm_rope(self, mixed: Tensor, angles: Tensor, *weights: Tensor, eps: float) -> tuple[Tensor, ...]:
        """Megatron's kernel, which it uses only for sequences that are not packed."""
        from megatron.core.fusions.fused_qkv_qknorm_rope import fused_qkv_qknorm_rope

        group_heads = mixed.shape[3] // self.spec.head_dim - 2
        return fused_qkv_qknorm_rope(mixed, angles, None, *weights, group_heads, eps)

    def over_bin(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, key_order: Tensor | None) -> Tensor:
        if self.takes_spans(query.dtype):
            return over_spans(self.attend, query, key, value, layout.spans)
        if key_order is not None:
            key, value = key[key_order], value[key_order]
        return block_attention(query, key, value, layout.blocks, self.spec, TILED)

    def over_cache(
        self, query: Tensor, keys: Tensor, values: Tensor, layout: StepLayout, in_megatron: Callable[..., Tensor]
    ) -> Tensor:
        if kernel_choice.generation_kernel(query.dtype, self.spec.head_dim, block_size=keys.shape[1]) == "flash-attn":
            if not layout.is_decode_only:
                # A request that copies its sibling's prompt has one query, which flash-attn would take for decoding.
                layout = layout._replace(most_queries=max(layout.most_queries, 2))
            return in_megatron(query, keys, values, *layout)
        from megatron_rl.device.gpu.kernels.paged_attention import paged_attention

        inputs = query.squeeze(1), keys, values, layout.query_starts, layout.key_lengths, layout.block_table
        return paged_attention(*inputs, self.spec.scale, layout.most_queries).unsqueeze(1)

    def takes_spans(self, dtype: torch.dtype) -> bool:
        return kernel_choice.has_fused_spans(dtype, self.spec.head_dim)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> Tensor:
        """FlashAttention-2, as built into PyTorch, whose causal mask is aligned at the bottom right.

        The public `varlen_attn` takes grouped keys only after torch 2.11, and its kernel may align otherwise.
        """
        longest = max(spans.most_queries, 2), max(spans.most_keys, 2)  # at 1 it takes the call for a decoding step
        starts = spans.query_starts, spans.key_starts
        flash = torch.ops.aten._flash_attention_forward
        return flash(query, key, value, *starts, *longest, 0.0, True, False, scale=self.spec.scale)[0]


class TEAttention(GpuAttention):
    """Trains on Transformer Engine's fused kernels: cuDNN's, or flash-attn's.

    Megatron's wrapper of them would turn on context parallelism, and the keys here are gathered already.
    """

    def __init__(self, spec: AttentionSpec, heads: int, groups: int) -> None:
        super().__init__(spec)
        # No submodule of the model: it would add a key to checkpoints, and in eval mode keep nothing for a filler bin's
        # backward pass.
        self._kernel = importlib.import_module("transformer_engine.pytorch").DotProductAttention(
            num_attention_heads=heads,
            kv_channels=spec.head_dim,
            num_gqa_groups=groups,
            qkv_format="thd",
            attn_mask_type="padding_causal_bottom_right",
            attention_type="cross",
            softmax_scale=spec.scale,
        )
        self._kernel.unfused_attention.register_forward_pre_hook(_refuse_unfused)

    def takes_spans(self, dtype: torch.dtype) -> bool:
        return dtype.itemsize == 2

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> Tensor:
        try:
            return self._kernel(
                query.contiguous(),
                key.contiguous(),
                value.contiguous(),
                cu_seqlens_q=spans.query_starts,
                cu_seqlens_kv=spans.key_starts,
                max_seqlen_q=_power_of_two(spans.most_queries),
                max_seqlen_kv=_power_of_two(spans.most_keys),
            ).view(query.shape)
        except ValueError as error:
            if str(error).startswith("No dot product attention backend"):  # a named backend has no fallback
                raise UserError(f"{_NO_KERNEL}; change --attention-backend to auto or local") from error
            raise


def _power_of_two(length: int) -> int:
    """cuDNN plans anew for each greatest length, and a bound serves as well. At 1 it would plan for decoding."""
    return max(64, 1 << (length - 1).bit_length())


def _refuse_unfused(*unused: object) -> NoReturn:
    """That fallback pads every span to the longest, and holds all the scores."""
    raise UserError(f"{_NO_KERNEL}; install flash-attn, or pass --attention-backend local")


def over_spans(
    attend: Callable[[Tensor, Tensor, Tensor, Spans], Tensor], query: Tensor, key: Tensor, value: Tensor, spans: Spans
) -> Tensor:
    """Give each span its keys. The backward pass gathers them again, so no layer keeps a prompt's copies."""
    if (rows := spans.key_rows) is None:
        return attend(query, key, value, spans)
    keys, values = _Gather.apply(key, spans), _Gather.apply(value, spans)
    sources = {id(keys): key.detach(), id(values): value.detach()}

    def pack(tensor: Tensor) -> tuple[Tensor, bool]:
        return (sources[id(tensor)], True) if id(tensor) in sources else (tensor.detach(), False)

    def unpack(packed: tuple[Tensor, bool]) -> Tensor:
        return packed[0].index_select(0, rows) if packed[1] else packed[0]

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return attend(query, keys, values, spans)


class _Gather(torch.autograd.Function):
    """Sums a prompt's gradients in float32, in one pass and a fixed order. Autograd's own would round to bf16 after
    each response."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, spans: Spans) -> Tensor:
        assert spans.key_rows is not None
        ctx.spans = spans
        return source.index_select(0, spans.key_rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        sums = F.embedding_bag(ctx.spans.copy_places, grad.flatten(1), ctx.spans.copy_starts, mode="sum")
        return sums.unflatten(1, grad.shape[1:]), None
