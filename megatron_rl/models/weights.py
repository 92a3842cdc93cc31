"""Hugging Face tensors into a rank's share of a Megatron model, one parameter at a time."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_rl.errors import UserError
from megatron_rl.models.families import Source, Split
from megatron_rl.models.huggingface import HuggingFaceModel


@torch.no_grad()
def load_weights(model: HuggingFaceModel, chunks: list[Any]) -> list[Any]:
    """Fill unwrapped model chunks, in the shape of one of Megatron's pre-wrap hooks."""
    for chunk in chunks:
        for parameter, source, group in mapped_parameters(model, chunk):
            tensors = [model.tensor(name) for name in source.names]
            try:
                if source.split == "vocabulary" and len(tensors[0]) != model.config.vocab_size:
                    raise RuntimeError("wrong vocabulary size")
                shard = _cut(tensors, source.split, model.config.num_key_value_heads, parameter, group)
                if shard.shape != parameter.shape:
                    raise RuntimeError("wrong shape")
            except RuntimeError as error:
                shapes = ", ".join(f"{n} is {list(t.shape)}" for n, t in zip(source.names, tensors, strict=True))
                raise UserError(f"model {model.name}: {shapes}; its config and weights must match") from error
            parameter.copy_(shard)
    return chunks


def mapped_parameters(model: HuggingFaceModel, chunk: Any) -> Iterator[tuple[Tensor, Source, Any]]:
    """Each parameter, the tensors it is made of, and the process group across which it is cut."""
    for name, parameter in chunk.named_parameters():
        if name == "output_layer.weight" and chunk.share_embeddings_and_output_weights:
            name = "embedding.word_embeddings.weight"  # the last pipeline stage's own copy
        numbers = [int(number) for number in re.findall(r"\.(\d+)\.", name)]
        if numbers:
            numbers[0] = chunk.decoder.layers[numbers[0]].layer_number - 1
        source = model.family.tensors[re.sub(r"\.\d+\.", ".{}.", name)]
        names = tuple(pattern.format(*numbers) for pattern in source.names)
        yield parameter, Source(names, source.split), chunk.pg_collection.tp


def _cut(tensors: list[Tensor], split: Split, query_groups: int, like: Tensor, group: Any) -> Tensor:
    rank, ranks = group.rank(), group.size()
    match split:
        case "whole":
            return tensors[0]
        case "vocabulary":
            real = tensors[0][rank * len(like) : (rank + 1) * len(like)]
            return torch.cat([real, real.new_zeros(len(like) - len(real), real.shape[1])])
        case "rows":
            return torch.cat([tensor.chunk(ranks)[rank] for tensor in tensors])
        case "columns":
            return tensors[0].chunk(ranks, dim=1)[rank]
        case "qkv":
            fused = torch.cat([tensor.unflatten(0, (query_groups, -1)) for tensor in tensors], dim=1)
            return fused.flatten(0, 1).chunk(ranks)[rank]


def scale_rope(model: HuggingFaceModel, chunks: list[Any]) -> list[Any]:
    """A pre-wrap hook: Megatron's flags carry only the factor of Llama 3's four RoPE settings."""
    rope = model.config.rope_parameters
    if rope.get("rope_type") == "llama3":
        width = model.flags["kv_channels"]
        plain = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
        names = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        for rotary in (chunk.rotary_pos_emb for chunk in chunks):
            rotary.inv_freq = rotary._apply_scaling(plain, **{name: rope[name] for name in names})
    return chunks
