"""Attention on a GPU: a bin's spans in one call of a fused kernel, and the paged KV cache. Not yet run on one."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.device import machine
from megatron_rl.device.attention import Attention, AttentionSpec, StepLayout, add_sinks, at_one_width, sink_gradient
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

    takes_two_widths = False
    """Whether `attend` takes values of another width than the keys."""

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

    def over_bin(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: Layout,
        key_order: Tensor | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if self.takes_spans(query.dtype):
            spans = _spans_within(layout, self.spec.window)
            attend = functools.partial(over_spans, functools.partial(self.attend, sinks=sinks), spans=spans)
            return attend(query, key, value) if self.takes_two_widths else at_one_width(attend, query, key, value)
        if key_order is not None:
            key, value = key[key_order], value[key_order]
        blocks = layout.blocks_within(self.spec.window)
        attend = functools.partial(block_attention, blocks=blocks, spec=self.spec, kernel=TILED, sinks=sinks)
        return at_one_width(attend, query, key, value)

    def over_cache(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        layout: StepLayout,
        in_megatron: Callable[..., Tensor],
        sinks: Tensor | None = None,
    ) -> Tensor:
        kernel = kernel_choice.generation_kernel(query.dtype, self.spec.head_dim, block_size=keys.shape[1])
        if kernel == "flash-attn" and self.spec.value_head_dim == self.spec.head_dim:
            if not layout.is_decode_only:
                # A request that copies its sibling's prompt has one query, which flash-attn would take for decoding.
                layout = layout._replace(most_queries=max(layout.most_queries, 2))
            return in_megatron(query, keys, values, *layout, softmax_offset=sinks)
        from megatron_rl.device.gpu.kernels.paged_attention import paged_attention

        inputs = query.squeeze(1), keys, values, layout.query_starts, layout.key_lengths, layout.block_table
        return paged_attention(*inputs, self.spec.scale, layout.most_queries, self.spec.window, sinks).unsqueeze(1)

    def over_latents(self, query: Tensor, cache: Tensor, layout: StepLayout) -> Tensor:
        from megatron_rl.device.gpu.kernels.paged_attention import latent_attention

        inputs = query, cache, layout.query_starts, layout.key_lengths, layout.block_table
        return latent_attention(*inputs, self.spec.scale, layout.most_queries, self.spec.value_head_dim)

    def takes_spans(self, dtype: torch.dtype) -> bool:
        return kernel_choice.has_fused_spans(dtype, max(self.spec.head_dim, self.spec.value_head_dim))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, sinks: Tensor | None = None) -> Tensor:
        """FlashAttention-2, as built into PyTorch, whose causal mask and window are aligned at the bottom right.

        The public `varlen_attn` takes grouped keys only after torch 2.11, and its kernel may align otherwise.
        """
        longest = max(spans.most_queries, 2), max(spans.most_keys, 2)  # at 1 it takes the call for a decoding step
        arguments = spans.query_starts, spans.key_starts, *longest, 0.0, True  # no dropout, and causal
        options: dict[str, float] = {"scale": self.spec.scale}
        if self.spec.window is not None:
            options |= {"window_size_left": self.spec.window - 1, "window_size_right": 0}
        if sinks is not None:
            return _FlashWithSinks.apply(query, key, value, sinks, arguments, options)
        return torch.ops.aten._flash_attention_forward(query, key, value, *arguments, False, **options)[0]


class _FlashWithSinks(torch.autograd.Function):
    """The operator's log-sum-exp, [heads, rows], has no gradient in autograd, so its backward pass is called here."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, arguments: tuple, options: dict[str, float]
    ) -> Tensor:
        flash = torch.ops.aten._flash_attention_forward
        output, lse, *random_state, _ = flash(query, key, value, *arguments, False, **options)
        output, lse = add_sinks(output, lse.T, sinks)
        ctx.save_for_backward(query, key, value, output, lse.T.contiguous(), sinks)
        ctx.arguments, ctx.options = (*arguments, *random_state), options
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, lse, sinks = ctx.saved_tensors
        flash = torch.ops.aten._flash_attention_backward
        grads = flash(grad.contiguous(), *inputs, output, lse, *ctx.arguments, **ctx.options)
        return *grads, sink_gradient(grad, output, lse.T, sinks), None, None


class TEAttention(GpuAttention):
    """Trains on Transformer Engine's fused kernels: cuDNN's, or flash-attn's.

    Megatron's wrapper of them would turn on context parallelism, and the keys here are gathered already.
    """

    takes_two_widths = True

    def __init__(self, spec: AttentionSpec, heads: int, groups: int) -> None:
        super().__init__(spec)
        # No submodule of the model: it would add a key to checkpoints, and in eval mode keep nothing for a filler bin's
        # backward pass.
        self._kernel = importlib.import_module("transformer_engine.pytorch").DotProductAttention(
            num_attention_heads=heads,
            kv_channels=(spec.head_dim, spec.value_head_dim),
            num_gqa_groups=groups,
            qkv_format="thd",
            attn_mask_type="padding_causal_bottom_right",
            window_size=None if spec.window is None else (spec.window - 1, 0),
            attention_type="cross",
            softmax_scale=spec.scale,
        )
        self._kernel.unfused_attention.register_forward_pre_hook(_refuse_unfused)

    def takes_spans(self, dtype: torch.dtype) -> bool:
        return dtype.itemsize == 2

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, sinks: Tensor | None = None) -> Tensor:
        assert sinks is None, "a layer with sinks trains on GpuAttention"
        try:
            return self._kernel(
                query.contiguous(),
                key.contiguous(),
                value.contiguous(),
                cu_seqlens_q=spans.query_starts,
                cu_seqlens_kv=spans.key_starts,
                max_seqlen_q=_power_of_two(spans.most_queries),
                max_seqlen_kv=_power_of_two(spans.most_keys),
            ).view(*query.shape[:2], value.shape[2])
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


def _spans_within(layout: Layout, window: int | None) -> Spans:
    """Spans that gather nothing suit any window, and they are all that the layout of a CUDA graph holds."""
    spans = layout.spans
    if window is None or spans.key_rows is None or spans.most_keys <= window:
        return spans
    return layout.spans_within(window, machine.upload if spans.key_rows.device.type == "cuda" else lambda same: same)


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
