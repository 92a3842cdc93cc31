"""Between Hugging Face tensors and a rank's share of a Megatron model, one parameter at a time."""

import itertools
import re
from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_rl.errors import UserError
from megatron_rl.models.checkpoint_names import local_name
from megatron_rl.models.families.base import EMBEDDING, Source
from megatron_rl.models.head import ScoreLayer
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.quantised import fill, precise
from megatron_rl.models.weight_files import SCORE_HEAD

SCORE_SOURCE = Source((SCORE_HEAD,), "whole")


@torch.no_grad()
def load_weights(model: HuggingFaceModel, chunks: list[GPTModel]) -> list[GPTModel]:
    """Fill unwrapped model chunks, in the shape of one of Megatron's pre-wrap hooks."""
    for chunk in chunks:
        for name, parameter in itertools.chain(chunk.named_parameters(), _router_biases(chunk)):
            source = source_of(model, chunk, name)
            tensors = [model.tensor(each) for each in source.names]
            group = chunk.pg_collection.expt_tp if _is_expert(name) else chunk.pg_collection.tp
            try:
                shard = cut(tensors, source, model.flags["num_query_groups"], parameter, group)
                fits = shard.shape == parameter.shape
            except (RuntimeError, ValueError):
                fits = False
            if not fits or (source.split == "vocabulary" and len(tensors[0]) != model.flags["vocab_size"]):
                shapes = ", ".join(f"{n} is {list(t.shape)}" for n, t in zip(source.names, tensors, strict=True))
                raise UserError(f"model {model.name}: {shapes}; its config and weights must match")
            fill(parameter, shard)
    return chunks


def gather_weights(model: HuggingFaceModel, chunks: list[GPTModel]) -> Iterator[tuple[str, Tensor]]:
    """Every rank must run this to its end. Each Hugging Face tensor comes out on exactly one of them."""
    return itertools.chain.from_iterable(gather_layers(model, chunks))


def gather_layers(
    model: HuggingFaceModel, chunks: list[GPTModel], merges_adapters: bool = True
) -> Iterator[Iterator[tuple[str, Tensor]]]:
    """`gather_weights` in parts: the embedding, each layer of the whole model, and the rest.

    Every rank gets as many parts, and none is in the midst of a collective between two of them.
    """
    parts: list[list[tuple[GPTModel, str, Tensor]]] = [[] for _ in range(chunks[0].config.num_layers + 2)]
    for chunk in chunks:
        for name, own in itertools.chain(_own_parameters(chunk), _router_biases(chunk)):
            if numbers := whole_model_name(chunk, local_name(name))[1]:
                parts[1 + numbers[0]].append((chunk, name, own))
            else:
                parts[0 if name == EMBEDDING else -1].append((chunk, name, own))
    for part in parts:
        yield itertools.chain.from_iterable(_gather(model, *each, merges_adapters) for each in part)


def _gather(
    model: HuggingFaceModel, chunk: GPTModel, name: str, parameter: Tensor, merges_adapters: bool
) -> Iterator[tuple[str, Tensor]]:
    groups, own = chunk.pg_collection, _precise(chunk, name, parameter, merges_adapters)
    cut_over, copies = (groups.expt_tp, groups.expt_dp) if _is_expert(name) else (groups.tp, groups.dp_cp)
    if copies.rank() != 0 or _is_tied_copy(chunk, name):
        return
    source, shards = source_of(model, chunk, name), [own]
    if source.split != "whole" and cut_over.size() > 1:
        shards = [torch.empty_like(shards[0]) for _ in range(cut_over.size())]
        dist.all_gather(shards, own, group=cut_over)
    if cut_over.rank() != 0:
        return
    if _is_expert(name) and model.family.stacking and groups.ep.size() > 1:
        yield from _join_across_experts(model, chunk, name, torch.stack(shards))
    else:
        yield from join(model, source, shards)


def _join_across_experts(
    model: HuggingFaceModel, chunk: GPTModel, name: str, shards: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """A layer's experts are stacked on one rank. The ranks take the layers in turn."""
    group, (pattern, (layer, expert)) = chunk.pg_collection.ep, whole_model_name(chunk, local_name(name))
    collector, each = layer % group.size(), model.flags["num_experts"] // group.size()
    gathered = [torch.empty_like(shards) for _ in range(group.size())] if group.rank() == collector else None
    dist.gather(shards, gathered, group=group, group_dst=collector)
    for rank, theirs in enumerate(gathered or ()):
        yield from join(model, model.source(pattern, [layer, rank * each + expert % each]), list(theirs))


def precise_parameters(chunk: GPTModel) -> Iterator[tuple[str, Tensor]]:
    """With adapters merged, and not rounded to FP8 where that can be helped. Every rank must run this to its end."""
    for name, parameter in _own_parameters(chunk):
        yield name, _precise(chunk, name, parameter, merges_adapters=True)


def _precise(chunk: GPTModel, name: str, parameter: Tensor, merges_adapters: bool) -> Tensor:
    if merges_adapters and hasattr(parameter, "adapter_change"):
        return (parameter.detach() + parameter.adapter_change()).to(parameter.dtype)
    return precise(parameter, chunk.pg_collection.expt_dp if _is_expert(name) else chunk.pg_collection.dp_cp)


def _own_parameters(chunk: GPTModel) -> Iterator[tuple[str, Tensor]]:
    """All but the adapters'."""
    return ((name, parameter) for name, parameter in chunk.named_parameters() if not name.startswith("adapters."))


def join(model: HuggingFaceModel, source: Source, shards: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The Hugging Face tensors in one Megatron parameter, given all its tensor-parallel shards."""
    flags = model.flags
    part_rows = [rows // len(shards) for parts in source.parts for rows in parts]
    match source.split:
        case "whole":
            tensors = shards[:1]
        case "vocabulary":
            tensors = [torch.cat(shards)[: flags["vocab_size"]]]
        case "rows":
            pieces = [shard.split(part_rows) if part_rows else shard.chunk(len(source.names)) for shard in shards]
            tensors = [torch.cat(piece) for piece in zip(*pieces, strict=True)]
        case "columns":
            tensors = [torch.cat(shards, dim=1)]
        case "qkv":
            queries = flags["num_attention_heads"] // flags["num_query_groups"]
            queries *= 2 if flags.get("attention_output_gate") else 1
            by_head = torch.cat(shards).unflatten(0, (flags["num_query_groups"], queries + 2, -1))
            tensors = [part.flatten(0, 2) for part in by_head.split([queries, 1, 1], dim=1)]
    if source.parts:
        tensors = list(torch.cat(tensors).split([sum(parts) for parts in source.parts]))
    for place, order in source.orders.items():
        tensors[place] = tensors[place][order.argsort().to(tensors[place].device)]
    return zip(source.names, tensors, strict=True)


def cut(tensors: list[Tensor], source: Source, query_groups: int, like: Tensor, group: dist.ProcessGroup) -> Tensor:
    """This rank's shard of the parameter that the tensors make."""
    rank, ranks, tensors = group.rank(), group.size(), list(tensors)
    for place, order in source.orders.items():
        if len(tensors[place]) != len(order):
            raise ValueError("the tensor has another number of rows")
        tensors[place] = tensors[place][order]
    if source.parts:
        tensors = [part for each, rows in zip(tensors, source.parts, strict=True) for part in each.split(rows)]
    match source.split:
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


def whole_model_name(chunk: GPTModel, name: str) -> tuple[str, list[int]]:
    """A name with `{}` for its layer and expert, and their numbers in the whole model, not on this rank."""
    numbers = [int(number) for number in re.findall(r"\.(\d+)\.", name)]
    if numbers:
        layer = chunk.decoder.layers[numbers[0]]
        numbers = [layer.layer_number - 1, *(layer.mlp.local_expert_indices[expert] for expert in numbers[1:])]
    return re.sub(r"\.\d+\.", ".{}.", name), numbers


def source_of(model: HuggingFaceModel, chunk: GPTModel, name: str) -> Source:
    if name == "output_layer.weight" and isinstance(chunk.output_layer, ScoreLayer):
        return SCORE_SOURCE
    if _is_tied_copy(chunk, name):
        name = EMBEDDING
    return model.source(*whole_model_name(chunk, local_name(name)))


def _router_biases(chunk: GPTModel) -> Iterator[tuple[str, Tensor]]:
    """The only weights that are no parameters."""
    return ((name, buffer) for name, buffer in chunk.named_buffers() if name.endswith(".router.expert_bias"))


def _is_expert(name: str) -> bool:
    return ".mlp.experts." in name


def _is_tied_copy(chunk: GPTModel, name: str) -> bool:
    """The last pipeline stage has its own copy of a tied embedding."""
    return name == "output_layer.weight" and chunk.share_embeddings_and_output_weights
