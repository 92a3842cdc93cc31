"""The log-prob head: only rows that carry a loss are projected."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor

from megatron_rl.models.attention import BinParams, FixedBinParams
from megatron_rl.models.image_input import showing_images
from megatron_rl.models.logprobs import target_logprobs
from megatron_rl.packing.bins import Bin


@dataclass(frozen=True, kw_only=True)
class Head:
    max_length: int
    """No position in a bin reaches this."""

    def __call__(self, model: Callable[..., Tensor], bin: Bin) -> Tensor:
        """A float32 for each target on the last pipeline stage; hidden states on the others."""
        packed: dict[str, object] = {
            "qkv_format": "thd",
            "max_seqlen_q": self.max_length,
            "max_seqlen_kv": self.max_length,
        }
        params = BinParams(**packed, bin=bin)
        fixed = (
            FixedBinParams(**packed, positions=bin.positions, starts=bin.layout.spans.query_starts)
            if bin.layout.fixed_spans
            else None
        )
        with showing_images(model, bin.image_index, bin.image_features):
            return model(
                bin.tokens.unsqueeze(0),
                bin.positions.unsqueeze(0),
                None,
                packed_seq_params=fixed or params,
                output_processor=lambda **given: self.project(**given | {"packed_seq_params": params}),
            )

    def project(self, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class LogProbHead(Head):
    vocab_size: int
    """Without padding. Padded rows are outside every softmax."""
    temperature: float
    with_entropy: bool = False
    """If so, the result is [2, targets]: log-probs and entropies."""

    def without_entropy(self) -> "LogProbHead":
        return dataclasses.replace(self, with_entropy=False)

    def plain(self) -> "LogProbHead":
        return dataclasses.replace(self, temperature=1.0, with_entropy=False)

    def project(
        self,
        hidden_states: Tensor,
        output_layer: tensor_parallel.ColumnParallelLinear,
        output_weight: Tensor | None,
        packed_seq_params: BinParams,
        scale_logits: Callable[[Tensor], Tensor],
        **unused: object,
    ) -> Tensor:
        bin, group = packed_seq_params.bin, output_layer.tp_group
        weight = output_layer.weight if output_weight is None else output_weight
        # Bypassing the output layer also bypasses its communication. Either call sums the hidden
        # states' gradient over the tensor-parallel ranks, once.
        if output_layer.sequence_parallel:
            hidden_states = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, group=group)
        else:
            hidden_states = tensor_parallel.copy_to_tensor_model_parallel_region(hidden_states, group=group)
        hidden = scale_logits(hidden_states.squeeze(1).index_select(0, bin.target_rows))
        return target_logprobs(hidden, weight, bin.targets, self.vocab_size, self.temperature, group, self.with_entropy)
