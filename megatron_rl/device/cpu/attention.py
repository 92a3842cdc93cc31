"""Attention on a CPU, over a bin and over the paged KV cache, where requests that share blocks read them once."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.device.attention import Attention, AttentionSpec, StepLayout
from megatron_rl.device.block_attention import Kernel, block_attention
from megatron_rl.device.cpu import operators
from megatron_rl.device.cpu.native import attention as native
from megatron_rl.packing.layout import Block, Layout

_MAX_GATHERED_KEYS = 2**13
_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

FUSED = Kernel(
    lambda q, k, v, causal, spec: _FLASH(q, k, v, 0.0, causal, scale=spec.scale),
    lambda grad, q, k, v, out, lse, causal, spec: _FLASH_BACKWARD(
        grad, q, k, v, out, lse, 0.0, causal, scale=spec.scale
    ),
)
"""PyTorch's own, for what the C++ kernels do not take."""


class CpuAttention(Attention):
    apply_rope = staticmethod(operators.apply_rope)

    def over_bin(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, key_order: Tensor | None) -> Tensor:
        if key_order is not None:
            key, value = key[key_order], value[key_order]
        if not native.takes(query, key, value):
            return block_attention(query, key, value, layout.blocks, self.spec, FUSED)
        # As a view, the values would keep the unrotated queries and keys until the backward pass.
        return native.Attention.apply(query, key, value.contiguous(), native.reads_of(tuple(layout.blocks)), self.spec)

    def over_cache(
        self, query: Tensor, keys: Tensor, values: Tensor, layout: StepLayout, in_megatron: Callable[..., Tensor]
    ) -> Tensor:
        requests = layout.query_starts, layout.key_lengths, layout.block_table
        return paged_attention(query.squeeze(1), keys, values, *requests, self.spec).unsqueeze(1)


class _Read(NamedTuple):
    """Query rows that read positions `start` to `stop` of these pages. If causal, they are the last of those."""

    rows: list[int]
    pages: tuple[int, ...]
    start: int
    stop: int
    causal: bool


class _Requests(NamedTuple):
    """A step's requests as bytes, so that a plan can be looked up by them."""

    starts: bytes
    lengths: bytes
    table: bytes
    block: int

    @classmethod
    def of(cls, starts: Tensor, lengths: Tensor, table: Tensor, block: int) -> "_Requests":
        in_use = table.numpy()[:, : -(-int(lengths.numpy().max()) // block)]
        arrays = starts.numpy(), lengths.numpy(), in_use
        first, second, third = (each.astype(np.int32, copy=False).tobytes() for each in arrays)
        return cls(first, second, third, block)

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        starts, lengths, table = (np.frombuffer(each, np.int32).astype(np.int64) for each in self[:3])
        return starts, lengths, table.reshape(len(lengths), -1)


class _Sizes(NamedTuple):
    rows: int
    heads: int
    groups: int
    block: int


class _Batch(NamedTuple):
    """Reads, padded to one shape."""

    heads: Tensor
    """[reads, queries, groups], in [rows × heads]. A group's query heads stand in as its sequence."""
    places: Tensor
    """`heads` flattened, but with padding in a row after the last."""
    slots: Tensor
    """[reads, most keys], in a layer's cache."""
    mask: Tensor


class _Plan(NamedTuple):
    own: list[_Batch]
    """The keys that each decoding request reads alone."""
    shared: list[_Batch]
    prompts: list[tuple[slice, Tensor]]
    """The rows and slots of each request with several queries."""


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    query_starts: Tensor,
    key_lengths: Tensor,
    block_table: Tensor,
    spec: AttentionSpec,
) -> Tensor:
    """Each request's queries are its last positions. Padding rows come back as zeros.

    `query` and the result are [rows, heads, head_dim]; the caches are [blocks, block size, groups, head_dim];
    `query_starts` is [requests + 1], `key_lengths` [requests] and `block_table` [requests, blocks].
    """
    (rows, heads, head_dim), (_, size, groups, _) = query.shape, key_cache.shape
    requests = query_starts, key_lengths, block_table, size
    caches = key_cache.flatten(0, 1), value_cache.flatten(0, 1)
    if native.takes(query, *caches):
        return native.attend(query, *caches, native_reads(*requests), spec)[0]
    plan, queries = _plan(_Requests.of(*requests), _Sizes(rows, heads, groups, size)), query.reshape(-1, head_dim)

    def gather(slots: Tensor) -> list[Tensor]:
        return [_take(cache, slots) for cache in caches]

    def attend(batch: _Batch) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (each.transpose(1, 2) for each in (_take(queries, batch.heads), *gather(batch.slots)))
        part, lse = _FLASH(q, k, v, attn_mask=batch.mask.to(q.dtype), scale=spec.scale)
        return batch.places, part.transpose(1, 2).reshape(-1, head_dim).float(), lse.transpose(1, 2).reshape(-1, 1)

    merged, own_lse = (query.new_zeros((rows + 1) * heads, each, dtype=torch.float32) for each in (head_dim, 1))
    for places, part, lse in map(attend, plan.own):
        merged.index_copy_(0, places, part)
        own_lse.index_copy_(0, places, lse)
    for places, part, lse in map(attend, plan.shared):
        merged.index_copy_(0, places, _take(merged, places).lerp_(part, (lse - _take(own_lse, places)).sigmoid_()))
    output = merged.view(-1, heads, head_dim)[:rows]
    for new, slots in plan.prompts:
        count, (keys, values) = new.stop - new.start, gather(slots)
        cached = len(slots) - count
        blocks = [Block(slice(0, count), slice(cached, cached + count), causal=True)]
        if cached:
            blocks.append(Block(slice(0, count), slice(0, cached), causal=False))
        output[new] = block_attention(query[new], keys, values, blocks, spec, FUSED)
    return output.to(query.dtype)


def native_reads(starts: Tensor, lengths: Tensor, table: Tensor, size: int) -> native.Reads:
    return _native_plan(_Requests.of(starts, lengths, table, size))


def _take(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor[indices]`, which would copy number by number."""
    return tensor.index_select(0, indices.flatten()).view(*indices.shape, *tensor.shape[1:])


@functools.lru_cache(maxsize=1)  # every layer of a step asks for the same
def _plan(requests: _Requests, sizes: _Sizes) -> _Plan:
    blocks, rows, pages = (each.tolist() for each in _reads(requests))
    reads = [
        _Read(rows[row : row + count], tuple(pages[page : page + -(-stop // sizes.block)]), start, stop, bool(causal))
        for row, count, page, start, stop, causal in blocks
    ]
    own = [read for read in reads if read.causal and len(read.rows) == 1]
    shared = [read for read in reads if not read.causal]
    prompts = [read for read in reads if read.causal and len(read.rows) > 1]
    slots = [(slice(read.rows[0], read.rows[-1] + 1), _batch([read], sizes).slots[0]) for read in prompts]
    return _Plan([*_batches(own, sizes)], [*_batches(shared, sizes)], slots)


@functools.lru_cache(maxsize=1)
def _native_plan(requests: _Requests) -> native.Reads:
    blocks, rows, pages = map(torch.from_numpy, _reads(requests))
    return native.Reads(blocks, rows, pages, len(blocks), requests.block)


def _reads(requests: _Requests) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tables of `native.Reads`: what each request reads alone, and then what decoding requests share."""
    starts, lengths, table = requests.arrays()
    counts, size = np.diff(starts), requests.block
    first_pages = np.arange(len(table)) * table.shape[1]
    # A request joins those with which it has the most leading blocks in common. Its last key stays its own.
    leading = np.arange(table.shape[1]) < np.where(counts == 1, (lengths - 1) // size, 0)[:, None]
    is_shared = np.zeros_like(leading)
    is_shared[leading] = np.bincount(table[leading])[table[leading]] > 1
    shared_blocks = np.logical_and.accumulate(is_shared, axis=1).sum(axis=1)
    own = np.stack([starts[:-1], counts, first_pages, shared_blocks * size, lengths, np.ones_like(counts)], axis=1)

    readers = np.flatnonzero(shared_blocks)
    last_shared = table[readers, shared_blocks[readers] - 1]
    readers = readers[np.argsort(last_shared, kind="stable")]
    _, places, sizes = np.unique(np.sort(last_shared), return_index=True, return_counts=True)
    firsts, zeros = readers[places], np.zeros_like(places)
    shared = np.stack([starts[-1] + places, sizes, first_pages[firsts], zeros, shared_blocks[firsts] * size, zeros], 1)
    rows = np.concatenate([np.arange(starts[-1]), starts[readers]])
    return np.concatenate([own[counts > 0], shared]), rows, table.ravel()


def _batches(reads: list[_Read], sizes: _Sizes) -> Iterator[_Batch]:
    """Reads of like lengths go together, so that little is padding."""
    reads = sorted(reads, key=lambda read: read.start - read.stop)
    while reads:
        count = max(1, _MAX_GATHERED_KEYS // (reads[0].stop - reads[0].start))
        yield _batch(reads[:count], sizes)
        del reads[:count]


def _batch(reads: list[_Read], sizes: _Sizes) -> _Batch:
    most_rows, most_blocks = max(len(read.rows) for read in reads), max(len(read.pages) for read in reads)
    rows = torch.tensor([[*read.rows, *[sizes.rows] * (most_rows - len(read.rows))] for read in reads])
    table = torch.tensor([read.pages + (0,) * (most_blocks - len(read.pages)) for read in reads])
    start, stop = torch.tensor([(read.start, read.stop) for read in reads]).T[..., None]
    positions = start + torch.arange(int((stop - start).max()))
    # Past its end a read takes its last key again: unwritten cache may hold NaN, which no mask hides.
    taken = positions.minimum(stop - 1)
    slots = table.gather(1, taken // sizes.block) * sizes.block + taken % sizes.block
    mask = torch.where(positions < stop, 0.0, -torch.inf)[:, None, None]
    places = (rows[..., None, None] * sizes.heads + torch.arange(sizes.heads).view(sizes.groups, -1).T).flatten(1, 2)
    return _Batch(places % (sizes.rows * sizes.heads), places.flatten(), slots, mask)
