"""Attention on a CPU, over a bin and over the paged KV cache, where requests that share blocks read them once."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.device.attention import (
    Attention,
    AttentionSpec,
    StepLayout,
    add_sinks,
    at_one_width,
    sink_gradient,
    widened,
)
from megatron_rl.device.block_attention import Kernel, block_attention, hidden_keys
from megatron_rl.device.cpu import operators
from megatron_rl.device.cpu.native import library
from megatron_rl.packing.layout import Block, Layout, window_blocks

_MOST_HEAD_DIM = 256
_LANES = 16
_MOST_COPIES = 16
"""In the backward pass each thread sums into its own copy of the keys' gradient."""
_ONE_PAGE = 2**62
_MAX_GATHERED_KEYS = 2**13
_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def _masking(block: Block, query: Tensor) -> dict[str, Any]:
    if block.reach is None:
        return {"is_causal": block.causal}
    hidden = hidden_keys(block, query.device)
    return {"is_causal": False, "attn_mask": query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)}


FUSED = Kernel(
    lambda q, k, v, block, spec: _FLASH(q, k, v, 0.0, **_masking(block, q), scale=spec.scale),
    lambda grad, q, k, v, out, lse, block, spec: _FLASH_BACKWARD(
        grad, q, k, v, out, lse, 0.0, **_masking(block, q), scale=spec.scale
    ),
)
"""PyTorch's own, for what the C++ kernels do not take."""


class CpuAttention(Attention):
    apply_rope = staticmethod(operators.apply_rope)

    def over_bin(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: Layout,
        key_order: Tensor | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if key_order is not None:
            key, value = key[key_order], value[key_order]
        blocks = layout.blocks_within(self.spec.window)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if blocks is not layout.blocks or not _kernel_takes(query, key, value):
                return block_attention(query, key, value, blocks, self.spec, FUSED, sinks)
            # As a view, the values would keep the unrotated queries and keys until the backward pass.
            return _KernelAttention.apply(
                query, key, value.contiguous(), sinks, _reads_of_bin(tuple(blocks)), self.spec
            )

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
        requests = layout.query_starts, layout.key_lengths, layout.block_table
        return paged_attention(query.squeeze(1), keys, values, *requests, self.spec, sinks).unsqueeze(1)

    def over_latents(self, query: Tensor, cache: Tensor, layout: StepLayout) -> Tensor:
        keys, requests = cache.unsqueeze(2), (layout.query_starts, layout.key_lengths, layout.block_table)
        # The kernels take values as wide as the keys, so whole keys serve as values.
        return paged_attention(query, keys, keys, *requests, self.spec)[..., : self.spec.value_head_dim].contiguous()


class Reads(NamedTuple):
    """Which query rows read which keys. A row is in one causal read, and may be in others."""

    blocks: Tensor
    """A line for each read, the causal ones first: its first place in `rows`, its number of rows, its first place in
    `pages`, the start and stop of its positions in those pages, and whether the rows are the last of those."""
    rows: Tensor
    pages: Tensor
    block_count: int
    page_size: int


def kernel_fits(dtype: torch.dtype, head_dim: int) -> bool:
    return dtype == torch.float32 and head_dim <= _MOST_HEAD_DIM and library.lack() is None


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    query_starts: Tensor,
    key_lengths: Tensor,
    block_table: Tensor,
    spec: AttentionSpec,
    sinks: Tensor | None = None,
) -> Tensor:
    """Each request's queries are its last positions. Padding rows come back as zeros.

    `query` and the result are [rows, heads, width]; the caches are [blocks, block size, groups, width];
    `query_starts` is [requests + 1], `key_lengths` [requests] and `block_table` [requests, blocks].
    """
    reads = reads_of_step(query_starts, key_lengths, block_table, key_cache.shape[1], spec.window)
    caches = key_cache.flatten(0, 1), value_cache.flatten(0, 1)
    if _kernel_takes(query, *caches) and not _exceeds(reads, spec.window):
        return _attend(query, *caches, sinks, reads, spec)[0]
    value_head_dim = value_cache.shape[3]
    query = widened(query, value_head_dim)
    rows, heads, head_dim = query.shape
    plan, queries = _plan(reads, rows, heads, key_cache.shape[2]), query.reshape(-1, head_dim)

    def gather(slots: Tensor) -> list[Tensor]:
        keys = widened(_take(caches[0], slots), head_dim)
        return [keys, keys if value_cache is key_cache else widened(_take(caches[1], slots), head_dim)]

    def attend(batch: _Batch) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (each.transpose(1, 2) for each in (_take(queries, batch.heads), *gather(batch.slots)))
        part, lse = _FLASH(q, k, v, attn_mask=batch.mask.to(q.dtype), scale=spec.scale)
        return batch.places, part.transpose(1, 2).reshape(-1, head_dim).float(), lse.transpose(1, 2).reshape(-1, 1)

    merged, merged_lse = (query.new_zeros((rows + 1) * heads, each, dtype=torch.float32) for each in (head_dim, 1))
    for places, part, lse in map(attend, plan.own):
        merged.index_copy_(0, places, part)
        merged_lse.index_copy_(0, places, lse)
    for places, part, lse in map(attend, plan.shared):
        own_lse = _take(merged_lse, places)
        merged.index_copy_(0, places, _take(merged, places).lerp_(part, (lse - own_lse).sigmoid_()))
        if sinks is not None:
            merged_lse.index_copy_(0, places, torch.logaddexp(own_lse, lse))
    output = merged.view(-1, heads, head_dim)[:rows]
    if sinks is not None:
        output = add_sinks(output, merged_lse.view(-1, heads)[:rows], sinks)[0]
    for new, slots in plan.prompts:
        keys, values = gather(slots)
        blocks = _blocks_of_prompt(new.stop - new.start, len(slots), spec.window)
        output[new] = block_attention(query[new], keys, values, blocks, spec, FUSED, sinks)
    return output[..., :value_head_dim].to(query.dtype).contiguous()


def _exceeds(reads: Reads, window: int | None) -> bool:
    """Whether a read has keys that the window hides from some of its rows. A decoding request's never has."""
    return window is not None and bool((reads.blocks[:, 4] - reads.blocks[:, 3] > window).any())


def _blocks_of_prompt(queries: int, keys: int, window: int | None) -> list[Block]:
    if window is not None and keys > window:
        return list(window_blocks(range(queries), [range(keys)], window))
    rows, cached = slice(0, queries), keys - queries
    own = Block(rows, slice(cached, keys), causal=True)
    return [own, Block(rows, slice(0, cached), causal=False)] if cached else [own]


def reads_of_step(starts: Tensor, lengths: Tensor, table: Tensor, page_size: int, window: int | None = None) -> Reads:
    """A step's layers ask for the same, with a window or without, so two answers are kept, by the tensors' bytes."""
    in_use = table.numpy()[:, : -(-int(lengths.numpy().max()) // page_size)]
    as_bytes = [each.astype(np.int32, copy=False).tobytes() for each in (starts.numpy(), lengths.numpy(), in_use)]
    return _reads_of_requests(page_size, window, *as_bytes)


@functools.lru_cache(maxsize=2)
def _reads_of_requests(size: int, window: int | None, *as_bytes: bytes) -> Reads:
    """What each request reads alone, and then what decoding requests share."""
    starts, lengths, pages = (np.frombuffer(each, np.int32).astype(np.int64) for each in as_bytes)
    counts, table = np.diff(starts), pages.reshape(len(lengths), -1)
    first_pages = np.arange(len(table)) * table.shape[1]
    unseen = np.zeros_like(lengths) if window is None else np.maximum(lengths - counts - window + 1, 0)
    # A request joins those with which it has the most leading blocks in common. Its last key stays its own.
    # One whose window has left its first key behind reads alone.
    leading = np.arange(table.shape[1]) < np.where((counts == 1) & (unseen == 0), (lengths - 1) // size, 0)[:, None]
    is_shared = np.zeros_like(leading)
    is_shared[leading] = np.bincount(table[leading])[table[leading]] > 1
    shared_blocks = np.logical_and.accumulate(is_shared, axis=1).sum(axis=1)
    first_keys = np.maximum(shared_blocks * size, unseen)
    own = np.stack([starts[:-1], counts, first_pages, first_keys, lengths, np.ones_like(counts)], axis=1)

    readers = np.flatnonzero(shared_blocks)
    last_shared = table[readers, shared_blocks[readers] - 1]
    readers = readers[np.argsort(last_shared, kind="stable")]
    _, places, sizes = np.unique(np.sort(last_shared), return_index=True, return_counts=True)
    firsts, zeros = readers[places], np.zeros_like(places)
    shared = np.stack([starts[-1] + places, sizes, first_pages[firsts], zeros, shared_blocks[firsts] * size, zeros], 1)
    rows = np.concatenate([np.arange(starts[-1]), starts[readers]])
    blocks = np.concatenate([own[counts > 0], shared])
    return Reads(torch.from_numpy(blocks), torch.from_numpy(rows), torch.from_numpy(pages), len(blocks), size)


@functools.lru_cache(maxsize=1)  # every layer asks for the same
def _reads_of_bin(blocks: tuple[Block, ...]) -> Reads:
    """A bin's keys lie in one page."""
    lines = [(rows.start, rows.stop - rows.start, 0, keys.start, keys.stop, causal) for rows, keys, causal, _ in blocks]
    every_row = torch.arange(max(block.queries.stop for block in blocks))
    return Reads(torch.tensor(lines), every_row, torch.zeros(1, dtype=torch.long), len(lines), _ONE_PAGE)


def _kernel_takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    is_adjacent = query.stride(2) == key.stride(2) == value.stride(2) == 1
    return is_adjacent and query.shape[2] == value.shape[2] <= _MOST_HEAD_DIM and library.takes(query, key, value)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, reads: Reads, spec: AttentionSpec
) -> tuple[Tensor, Tensor]:
    """In C++. The output, with zeros in rows that read nothing, and each head's log-sum-exp."""
    output, lse = query.new_zeros(query.shape), query.new_zeros(query.shape[:2])
    library.call("attention", *_fields(query, key, value, output, lse, reads, spec))
    return (output, lse) if sinks is None else add_sinks(output, lse, sinks)


class _KernelAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, reads: Reads, spec: AttentionSpec
    ) -> Tensor:
        output, lse = _attend(query, key, value, sinks, reads, spec)
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        ctx.reads, ctx.spec = reads, spec
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, sinks = ctx.saved_tensors
        (slots, groups, head_dim), threads = key.shape, min(torch.get_num_threads(), _MOST_COPIES)
        of_query = torch.zeros_like(output)
        copies = [key.new_zeros(threads, slots * groups, head_dim + -head_dim % _LANES) for _ in range(2)]
        inputs = _fields(query, key, value, output, lse, ctx.reads, ctx.spec)
        library.call("attention_gradient", *inputs, grad.contiguous(), of_query, *copies, threads=threads)
        of_sinks = None if sinks is None else sink_gradient(grad, output, lse, sinks)
        return of_query, *(each[..., :head_dim].sum(dim=0).view(key.shape) for each in copies), of_sinks, None, None


def _fields(
    query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, reads: Reads, spec: AttentionSpec
) -> tuple[Tensor | int | float, ...]:
    return query, key, value, output, lse, *reads, query.shape[1], *key.shape[1:], float(spec.scale)


class _Batch(NamedTuple):
    """Reads, padded to one shape for PyTorch's kernel."""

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


@functools.lru_cache(maxsize=2)  # a step has one `reads` for its layers with a window, and one for the others
def _plan(reads: Reads, rows: int, heads: int, groups: int) -> _Plan:
    places = torch.arange((rows + 1) * heads).view(rows + 1, groups, -1).mT
    _, counts, *_, causal = reads.blocks.T
    is_causal = causal.bool()
    own = list(_batches(reads.blocks[is_causal & (counts == 1)], reads, places))
    shared = list(_batches(reads.blocks[~is_causal], reads, places))
    prompts = []
    for line in reads.blocks[is_causal & (counts > 1)]:
        first, count = line[:2].tolist()
        prompts.append((slice(first, first + count), _batch(line[None], reads, places).slots[0]))
    return _Plan(own, shared, prompts)


def _batches(lines: Tensor, reads: Reads, places: Tensor) -> Iterator[_Batch]:
    """Reads of like lengths go together, so that little is padding."""
    *_, starts, stops, _ = lines.T
    lengths, order = (stops - starts).sort(descending=True, stable=True)
    first = 0
    while first < len(lines):
        count = max(1, _MAX_GATHERED_KEYS // int(lengths[first]))
        yield _batch(lines[order[first : first + count]], reads, places)
        first += count


def _batch(lines: Tensor, reads: Reads, places: Tensor) -> _Batch:
    """`lines` are of `reads.blocks`. `places` numbers the heads of every row, and of one more for padding."""
    first_row, count, first_page, start, stop, _ = lines.T[..., None]
    numbers, padding_row = torch.arange(int(count.max())), len(places) - 1
    rows = torch.where(numbers < count, reads.rows[first_row + numbers.minimum(count - 1)], padding_row)
    positions = start + torch.arange(int((stop - start).max()))
    # Past its end a read takes its last key again: unwritten cache may hold NaN, which no mask hides.
    taken = positions.minimum(stop - 1)
    slots = reads.pages[first_page + taken // reads.page_size] * reads.page_size + taken % reads.page_size
    mask = torch.where(positions < stop, 0.0, -torch.inf)[:, None, None]
    return _Batch(places[rows % padding_row].flatten(1, 2), places[rows].flatten(), slots, mask)


def _take(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor[indices]`, which would copy number by number."""
    return tensor.index_select(0, indices.flatten()).view(*indices.shape, *tensor.shape[1:])
