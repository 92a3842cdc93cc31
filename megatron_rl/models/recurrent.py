"""What Mamba and gated delta layers have in common when they generate in plain PyTorch."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext
from torch import Tensor


class State(NamedTuple):
    window: Tensor  # [sequences, channels, the convolution's kernel size]
    memory: Tensor  # [sequences, heads, and the two sides of a head's matrix]


type Advance = Callable[[Tensor, State], tuple[Tensor, State]]
"""From [sequences, length, projection] and the states before them, to the outputs and the states after them."""


def advance_requests(
    context: DynamicInferenceContext, layer: int, projected: Tensor, size: int, advance: Advance
) -> Tensor:
    """[tokens, size], for this stage's `layer`. A step's tokens are one for each decoding request, then the prompts'
    chunks, then padding."""
    metadata, cache = context.mamba_metadata, State(*context.mamba_states_cache(layer))
    output = projected.new_zeros(len(projected), size, dtype=torch.float32)

    def take(rows: slice, slots: Tensor) -> None:
        inputs = projected[rows, 0].unflatten(0, (len(slots), -1))
        result, state = advance(inputs, State(*(part[slots].float() for part in cache)))
        output[rows] = result.flatten(0, 1)
        for part, new in zip(cache, state, strict=True):
            part[slots] = new.to(part.dtype)

    decoding, prefilling = context.batch_dimensions.decode_req_count, context.batch_dimensions.prefill_req_count
    if decoding:
        take(slice(decoding), metadata.batch_indices_decode[:decoding])
    if prefilling:
        # The prefix cache keeps the states at these places, which are the ends of KV blocks.
        kept = []
        if metadata.intermediate_ssm_out is not None:
            kept = metadata.intermediate_abs_positions[: metadata.intermediate_count].tolist()
        for request, (start, stop) in enumerate(itertools.pairwise(metadata.cu_seqlens[: prefilling + 1].tolist())):
            slot = metadata.batch_indices_prefill[request : request + 1]
            for first, last in itertools.pairwise([start, *(at for at in kept if start < at < stop), stop]):
                take(slice(decoding + first, decoding + last), slot)
                if last < stop:
                    place = context.layer_map[layer - 1], kept.index(last)
                    metadata.intermediate_conv_out[place] = cache.window[slot][0]
                    metadata.intermediate_ssm_out[place] = cache.memory[slot][0]
    return output


def convolve(inputs: Tensor, window: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`inputs` is [batch, length, channels], and `window` [batch, channels, kernel size]: the inputs before them."""
    joined = torch.cat([window, inputs.transpose(1, 2)], dim=2)
    (_, length, _), size = inputs.shape, window.shape[2]
    taps = (joined[:, :, tap + 1 : tap + 1 + length] * weight[:, :, tap] for tap in range(size))
    total = sum(taps, next(taps) if bias is None else bias.unsqueeze(1))
    return F.silu(total).transpose(1, 2), joined[:, :, -size:]
