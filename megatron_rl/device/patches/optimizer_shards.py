"""Saving and loading the distributed optimizer in Megatron's fully reshardable format, with nothing gathered.

The format holds each state as a tensor of its parameter's shape. A rank owns a range of the flattened parameter, so
Megatron first gathers the whole data-parallel group's state on every rank's host. But such a range is also a few
rectangular blocks, and a checkpoint takes blocks of any size. So here each rank writes and reads its own, as views of
the optimizer's tensors. The stored names, shapes and types stay Megatron's. Not yet run on a GPU.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import (
    ShardedStateDict,
    ShardedTensor,
    ShardedTensorFactory,
    get_checkpoint_parameter_id,
    is_main_replica,
)
from megatron.core.optimizer import HybridDeviceOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer, Range
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata

from megatron_rl.device.patching import intercept, replace

_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
_VALIDATION = "megatron.core.dist_checkpointing.strategies.global_plan_validation"

Shape = tuple[int, ...]
type Described = dict[int, dict[str, list[ShardedTensor]]]
type Weight = ShardedTensor | ShardedTensorFactory


def adapt_megatron() -> None:
    intercept(f"{_OPTIMIZER}.sharded_param_state_fully_reshardable", _describe_state)
    replace(f"{_OPTIMIZER}.load_parameter_state_from_fully_reshardable", _load_own_state)
    # Among uneven blocks Megatron compares every pair, and one tensor of a 30B model's experts has 12,288 blocks.
    intercept(f"{_VALIDATION}:find_overlapping_chunks", _within_each_layer_and_expert)


def rectangles(shape: Shape, start: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """Elements `start` to `end` of a flattened tensor, in order, as (corner, shape) of contiguous blocks.

    In a matrix they are the end of one row, some whole rows, and the beginning of another.
    """
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < end:
        corner = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= end - start)
        count = min((end - start) // strides[axis], shape[axis] - corner[axis])
        yield corner, (*[1] * axis, count, *shape[axis + 1 :])
        start += count * strides[axis]


def _describe_state(
    gather: Callable[..., object],
    optimizer: DistributedOptimizer,
    model_state: ShardedStateDict,
    is_loading: bool,
    metadata: dict,
) -> object:
    if metadata.get("distrib_optim_fully_reshardable_mem_efficient") and not is_loading:
        return gather(optimizer, model_state, is_loading, metadata)
    return _describe_own_state(optimizer, model_state)


def _describe_own_state(optimizer: DistributedOptimizer, model_state: ShardedStateDict) -> Described:
    weights = {
        get_checkpoint_parameter_id(entry.data): entry
        for entry in nested_values(model_state)
        if isinstance(entry, ShardedTensor | ShardedTensorFactory)
    }
    written = _written_by_this_group(optimizer, weights)
    described: Described = {}
    for index, (parameter, owned) in enumerate(_owned_ranges(optimizer)):
        blocks = list(_blocks(weights[id(parameter)], owned.start, owned.end))
        sizes = [math.prod(block.local_shape) for block in blocks]
        described[index] = {
            name: [
                dataclasses.replace(
                    block,
                    key=f"optimizer.state.{name}.{block.key}",
                    data=values.view(block.local_shape),
                    dtype=values.dtype,
                    replica_id=0 if id(parameter) in written else 1,
                )
                for block, values in zip(blocks, state.split(sizes), strict=True)
            ]
            for name, state in _states_in_float32(optimizer, parameter).items()
        }
    return described


def _load_own_state(optimizer: DistributedOptimizer, loaded: dict[int, dict[str, list[Tensor]]]) -> None:
    for index, (parameter, _) in enumerate(_owned_ranges(optimizer)):
        states = {name: torch.cat([block.flatten() for block in blocks]) for name, blocks in loaded[index].items()}
        optimizer._set_main_param_and_optimizer_states(parameter, states)
    if isinstance(optimizer.optimizer, HybridDeviceOptimizer):
        optimizer.optimizer._sync_hdo_state_to_sub_optimizers()


def _owned_ranges(optimizer: DistributedOptimizer) -> Iterator[tuple[Tensor, Range]]:
    """Each parameter that this rank holds state for, and for which of its elements."""
    for by_dtype in optimizer.gbuf_ranges:
        for buckets in by_dtype.values():
            for bucket in buckets:
                for parameter, ranges in bucket["param_map"].items():
                    yield parameter, ranges["param"]


def _written_by_this_group(optimizer: DistributedOptimizer, weights: dict[int, Weight]) -> set[int]:
    """Several groups may hold a parameter, as they do a norm. The one with the weight's main copy writes its state."""
    ids = [id(parameter) for buffer in optimizer.buffers for parameter in buffer.param_index_map]
    group = optimizer.data_parallel_group
    by_rank: list[list[bool]] = [[] for _ in range(group.size())]
    dist.all_gather_object(by_rank, [is_main_replica(weights[each].replica_id) for each in ids], group=group)
    return {each for each, *is_main in zip(ids, *by_rank, strict=True) if any(is_main)}


def _states_in_float32(optimizer: DistributedOptimizer, parameter: Tensor) -> dict[str, Tensor]:
    states = optimizer._get_main_param_and_optimizer_states(parameter)
    # A precision-aware optimizer hands out widened copies, and the device may have no room for all of them.
    device = "cpu" if optimizer.config.use_precision_aware_optimizer else None
    return {
        name: states[name].detach().to(device, torch.float32).view(-1)
        for name in ("param", *optimizer.optimizer_state_keys)
    }


def _blocks(weight: Weight, start: int, end: int) -> Iterator[ShardedTensor]:
    """Where elements `start` to `end` of a flattened weight lie in the checkpoint's tensors, without their data."""
    for offset, part in _parts(weight):
        shape, leading = tuple(part.local_shape), part.prepend_axis_num
        for corner, size in rectangles(shape, max(start - offset, 0), min(end - offset, math.prod(shape))):
            place = tuple(map(sum, zip(part.global_offset, (0,) * leading + corner, strict=True)))
            yield dataclasses.replace(part, data=None, local_shape=size, global_offset=place, axis_fragmentations=None)


def _parts(weight: Weight) -> Iterator[tuple[int, ShardedTensor]]:
    """A fused weight, such as SwiGLU's gate and up, is stored in parts. Each comes with its first element's index."""
    if isinstance(weight, ShardedTensor):
        yield 0, weight
        return
    whole = torch.empty(weight.data.shape, dtype=weight.data.dtype, device="meta")
    offset = 0
    for part in nested_values(dataclasses.replace(weight, data=whole).build()):
        is_view = part.data.untyped_storage() is whole.untyped_storage()
        if not (is_view and part.data.is_contiguous() and part.data.storage_offset() == offset):
            raise RuntimeError(f"{weight.key} is not stored as runs of rows, so its optimizer state cannot be placed")
        yield offset, part
        offset += part.data.numel()


def _within_each_layer_and_expert(
    find_overlaps: Callable[..., list[object]], blocks: Sequence[ChunkStorageMetadata]
) -> list[object]:
    """On an axis where every block has size 1, only blocks at the same index can overlap."""
    by_axis = zip(*(block.sizes for block in blocks), strict=True)
    thin_axes = [axis for axis, sizes in enumerate(by_axis) if set(sizes) == {1}]
    cells = defaultdict(list)
    for block in blocks:
        cells[tuple(block.offsets[axis] for axis in thin_axes)].append(block)
    return [pair for cell in cells.values() for pair in find_overlaps(cell)]
