"""A hidden → 1 head in place of the vocabulary's, which makes a language model a token-level reward model."""

from dataclasses import dataclass

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_rl.models.attention import BinParams
from megatron_rl.models.checkpoint_names import saved_tensors
from megatron_rl.models.head import Head


class ScoreLayer(torch.nn.Module):
    """Every tensor-parallel rank holds all of it and sees every row, so its gradient needs no reduction."""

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


def has_score_layer(checkpoint: str, step: int | None) -> bool | None:
    """Megatron would pad or cut either head into the other. None for the legacy format, whose load checks shapes."""
    if (tensors := saved_tensors(checkpoint, step)) is None:
        return None
    head = tensors.get("output_layer.weight")
    return head is not None and head.size[0] == 1


@dataclass(frozen=True, kw_only=True)
class ScoreHead(Head):
    def project(
        self, hidden_states: Tensor, output_layer: ScoreLayer, packed_seq_params: BinParams, **unused: object
    ) -> Tensor:
        if output_layer.sequence_parallel:
            hidden_states = tensor_parallel.gather_from_sequence_parallel_region(
                hidden_states, tensor_parallel_output_grad=False, group=output_layer.tp_group
            )
        hidden = hidden_states.squeeze(1).index_select(0, packed_seq_params.bin.target_rows)
        return hidden.float() @ output_layer.weight[0].float()
