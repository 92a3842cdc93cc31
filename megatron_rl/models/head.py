"""The heads, for log-probs or a token-level reward model's scores. Only rows that carry a loss are projected."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.utils import get_model_config
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_rl.models.attention import BinParams, FixedBinParams
from megatron_rl.models.image_input import deepen_bins, showing_images, turning_by_grid
from megatron_rl.models.logprobs import target_logprobs
from megatron_rl.models.set_logprobs import logprobs_within_sets
from megatron_rl.packing.bins import Bin


@dataclass(frozen=True, kw_only=True)
class Head:
    max_length: int
    """No position in a bin reaches this."""

    def __call__(self, model: Callable[..., Tensor], bin: Bin) -> Tensor:
        """A float32 for each target on the last pipeline stage; hidden states on the others."""
        packed = {"qkv_format": "thd", "max_seqlen_q": self.max_length, "max_seqlen_kv": self.max_length}
        if bin.grid_positions is not None:  # each row then has angles of its own
            bin = dataclasses.replace(bin, positions=torch.arange(len(bin.tokens), device=bin.tokens.device))
        params: BinParams | FixedBinParams = BinParams(**packed, bin=bin)
        # A teacher or a reference has no graphs, and may have layers that need the whole bin.
        if bin.layout.fixed_spans is not None and get_model_config(model).cuda_graph_impl != "none":
            params = FixedBinParams(**packed, positions=bin.positions, starts=bin.layout.spans.query_starts)
        deepen_bins(model, bin.image_features)
        with (
            showing_images(model, bin.image_index, bin.image_features),
            turning_by_grid(model, bin.grid_positions, bin.axes),
        ):
            return model(
                bin.tokens.unsqueeze(0),
                bin.positions.unsqueeze(0),
                None,
                packed_seq_params=params,
                output_processor=functools.partial(self.project, bin=bin),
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
    within_sets: bool = True
    """Whether the softmax of a target that has a sampling set is over that set."""

    def without_entropy(self) -> "LogProbHead":
        return dataclasses.replace(self, with_entropy=False)

    def plain(self) -> "LogProbHead":
        return dataclasses.replace(self, temperature=1.0, with_entropy=False, within_sets=False)

    def project(
        self,
        hidden_states: Tensor,
        output_layer: tensor_parallel.ColumnParallelLinear,
        output_weight: Tensor | None,
        bin: Bin,
        scale_logits: Callable[[Tensor], Tensor],
        **unused: object,
    ) -> Tensor:
        group = output_layer.tp_group
        weight = output_layer.weight if output_weight is None else output_weight
        # Bypassing the output layer also bypasses its communication. Either call sums the hidden
        # states' gradient over the tensor-parallel ranks, once.
        if output_layer.sequence_parallel:
            hidden_states = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, group=group)
        else:
            hidden_states = tensor_parallel.copy_to_tensor_model_parallel_region(hidden_states, group=group)
        return self.of_rows(scale_logits(hidden_states.squeeze(1).index_select(0, bin.target_rows)), weight, bin, group)

    def of_rows(self, hidden: Tensor, weight: Tensor, bin: Bin, group: ProcessGroup) -> Tensor:
        """From the hidden state that predicts each target, and this rank's rows of the output layer."""
        arguments = hidden, weight, bin.targets, self.vocab_size, self.temperature, group, self.with_entropy
        if self.within_sets and bin.sampling_sets is not None:
            return logprobs_within_sets(bin.sampling_sets, *arguments)
        return target_logprobs(*arguments)


class ScoreLayer(torch.nn.Module):
    """Hidden → 1. Each tensor-parallel rank holds all of it and sees every row, so its gradient needs no reduction."""

    def __init__(self, replaced: tensor_parallel.ColumnParallelLinear, like: Tensor) -> None:
        super().__init__()
        self.tp_group, self.sequence_parallel = replaced.tp_group, replaced.sequence_parallel
        self.weight = torch.nn.Parameter(like.new_zeros(1, len(like)))


def install_score_layer(chunks: list[GPTModel]) -> list[GPTModel]:
    """A pre-wrap hook, to follow those that load a language model's weights. A second call changes nothing."""
    for chunk in chunks:
        chunk.share_embeddings_and_output_weights = False
        if chunk.post_process and not isinstance(chunk.output_layer, ScoreLayer):
            norm = getattr(chunk.decoder, "final_norm", None) or chunk.decoder.final_layernorm  # a hybrid's, or not
            chunk.output_layer = ScoreLayer(chunk.output_layer, norm.weight)
    return chunks


class ScoreHead(Head):
    def project(self, hidden_states: Tensor, output_layer: ScoreLayer, bin: Bin, **unused: object) -> Tensor:
        if output_layer.sequence_parallel:
            hidden_states = tensor_parallel.gather_from_sequence_parallel_region(
                hidden_states, tensor_parallel_output_grad=False, group=output_layer.tp_group
            )
        hidden = hidden_states.squeeze(1).index_select(0, bin.target_rows)
        return hidden.float() @ output_layer.weight[0].float()
