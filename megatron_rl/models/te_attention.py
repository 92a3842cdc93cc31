"""A bin's attention on Transformer Engine's fused kernels: cuDNN's, or flash-attn's."""

import importlib
from typing import Any, NoReturn

from torch import Tensor

from megatron_rl.errors import UserError
from megatron_rl.models.attention import BinCoreAttention
from megatron_rl.packing.spans import Spans

_NO_KERNEL = (
    "Transformer Engine has no fused attention for this model's packed sequences on this GPU "
    "(NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 says why)"
)


class TECoreAttention(BinCoreAttention):
    """Megatron's wrapper would turn on context parallelism, and the keys here are gathered already."""

    def __init__(self, config: Any, softmax_scale: float | None, pg_collection: Any, **unused: Any) -> None:
        super().__init__(config, softmax_scale, pg_collection, **unused)
        ranks = pg_collection.tp.size()
        kernel = importlib.import_module("transformer_engine.pytorch").DotProductAttention(
            num_attention_heads=config.num_attention_heads // ranks,
            kv_channels=config.kv_channels,
            num_gqa_groups=max(1, config.num_query_groups // ranks),
            qkv_format="thd",
            attn_mask_type="padding_causal_bottom_right",
            attention_type="cross",
            softmax_scale=self.scale,
        )
        kernel.unfused_attention.register_forward_pre_hook(_refuse_unfused)
        # Not a submodule. It would add a key to checkpoints, and in eval mode keep nothing for a filler bin's backward.
        self._kernel = kernel.__call__

    def takes_spans(self, query: Tensor) -> bool:
        return query.dtype.itemsize == 2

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


def _refuse_unfused(*unused: Any) -> NoReturn:
    """That fallback pads every span to the longest, and holds all the scores."""
    raise UserError(f"{_NO_KERNEL}; install flash-attn, or pass --attention-backend local")
