"""Attention over a paged cache, of keys and values or of latents. Not yet run on a GPU.

A CUDA graph can capture it: lengths are read on the device alone.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_WARPS, _STAGES, _MOST_TILE_KEYS = 4, 2, 64
_TILE_BYTES = 2**14
"""Of keys, and of values. Two of each and a tile of queries fit the 99 KiB of shared memory of an L4."""
_DECODE_PROGRAMS = 4096
"""Far more than a GPU holds at once, since most requests of a step may be padding or short."""
_MOST_SPLITS = 32
_SPLIT_MULTIPLE = 256
_LOG2_E = tl.constexpr(math.log2(math.e))
_LATENT_WARPS, _LATENT_TILE_ROWS = 8, 32
"""The rows' float32 sums over 512 columns then take 64 of each thread's registers."""
_LATENT_DECODE_PROGRAMS = 1024
"""Fewer, since each leaves a result of many wide heads in memory."""


class _Tiling(NamedTuple):
    rows: int
    heads: int
    """Of one group. A tile's rows are these heads, for as many queries as fit."""
    keys: int
    warps: int
    decode_programs: int


@torch.library.custom_op("megatron_rl::paged_attention", mutates_args=())
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    query_starts: Tensor,
    key_lengths: Tensor,
    block_table: Tensor,
    scale: float,
    most_queries: int,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """As the CPU's `paged_attention`. No request may have more than `most_queries` queries."""
    group_heads, width = query.shape[1] // key_cache.shape[2], max(key_cache.shape[3], value_cache.shape[3])
    # Float32 matmuls do without tensor cores, and hold their operands in registers.
    rows = max(16 if most_queries == 1 or query.dtype == torch.float32 else 64, _padded(group_heads))
    tiling = _Tiling(rows, group_heads, _tile_keys(width, query, _TILE_BYTES), _WARPS, _DECODE_PROGRAMS)
    step = query_starts, key_lengths, block_table, scale, most_queries
    return _launch(query, key_cache, value_cache, *step, tiling, window=window, sinks=sinks)


@paged_attention.register_fake
def _(query: Tensor, key_cache: Tensor, value_cache: Tensor, *others: object) -> Tensor:
    return query.new_empty(*query.shape[:2], value_cache.shape[3])


@torch.library.custom_op("megatron_rl::latent_attention", mutates_args=())
def latent_attention(
    query: Tensor,
    cache: Tensor,
    query_starts: Tensor,
    key_lengths: Tensor,
    block_table: Tensor,
    scale: float,
    most_queries: int,
    value_head_dim: int,
) -> Tensor:
    """`cache` is [blocks, block size, head_dim]: one key for all heads, whose first columns are the value."""
    heads, keys = query.shape[1], cache.unsqueeze(2)
    is_small = query.dtype == torch.float32 or (most_queries == 1 and heads <= 16)
    rows = 16 if is_small else _LATENT_TILE_ROWS
    # A prompt has queries enough to fill a tile's rows with a number of heads that leaves none over.
    tile_heads = min(heads, rows) if most_queries == 1 else math.gcd(heads, rows)
    tile_keys = _tile_keys(value_head_dim, query, 2 * _TILE_BYTES)  # one tile is both the keys and the values
    tiling = _Tiling(rows, tile_heads, tile_keys, _LATENT_WARPS, _LATENT_DECODE_PROGRAMS)
    step = query_starts, key_lengths, block_table, scale, most_queries
    return _launch(query, keys, keys[..., :value_head_dim], *step, tiling, is_latent=True)


@latent_attention.register_fake
def _(query: Tensor, *others: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], others[-1])


def _padded(side: int) -> int:
    return max(16, 1 << (side - 1).bit_length())  # `tl.dot` takes no side under 16


def _tile_keys(width: int, query: Tensor, size: int) -> int:
    return min(_MOST_TILE_KEYS, max(16, size // (_padded(width) * query.element_size())))


def _launch(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    query_starts: Tensor,
    key_lengths: Tensor,
    block_table: Tensor,
    scale: float,
    most_queries: int,
    tiling: _Tiling,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
    is_latent: bool = False,
) -> Tensor:
    rows, heads, head_dim = query.shape
    _, block_size, groups, value_dim = value_cache.shape
    requests = key_lengths.shape[0]
    if not rows or not requests:
        return query.new_zeros(rows, heads, value_dim)
    assert key_cache.stride(3) == value_cache.stride(3) == block_table.stride(1) == 1
    assert query_starts.is_contiguous() and key_lengths.is_contiguous() and (sinks is None or sinks.is_contiguous())
    if query.stride(2) != 1:
        query = query.contiguous()

    decode, group_heads = most_queries == 1, heads // groups
    head_tiles = groups * math.ceil(group_heads / tiling.heads)
    if decode:
        most_splits = _MOST_SPLITS if window is None else min(_MOST_SPLITS, math.ceil(window / _SPLIT_MULTIPLE))
        tiles, splits = (
            max(rows, requests),
            min(most_splits, math.ceil(tiling.decode_programs / (requests * head_tiles))),
        )
        output = query.new_empty(rows, heads, value_dim)
    else:
        tiles, splits = rows // (tiling.rows // tiling.heads) + requests, 1
        output = query.new_zeros(rows, heads, value_dim)
    parts = query.new_empty((requests, heads, splits, value_dim) if splits > 1 else 0, dtype=torch.float32)
    lses = parts.new_empty(parts.shape[:3])
    key_dim = value_dim if is_latent else head_dim
    _attend[tiles * head_tiles, splits](
        *(query, key_cache, value_cache, sinks, query_starts, key_lengths, block_table, output, parts, lses),
        *(scale * math.log2(math.e), rows, requests, *query.stride()[:2]),
        *(*key_cache.stride()[:3], *value_cache.stride()[:3], block_table.stride(0), heads, group_heads),
        *(key_dim, _padded(key_dim), head_dim - key_dim, _padded(head_dim - key_dim), value_dim, _padded(value_dim)),
        *(block_size, tiling.rows, tiling.heads, tiling.keys, _SPLIT_MULTIPLE, window, is_latent, decode),
        num_warps=tiling.warps,
        num_stages=_STAGES,
        enable_fp_fusion=True,
    )
    if splits > 1:
        _merge[requests, heads](
            *(parts, lses, query_starts, key_lengths, output, splits),
            *(heads, value_dim, _padded(value_dim), _MOST_SPLITS, _SPLIT_MULTIPLE, window),
            num_warps=tiling.warps,
            enable_fp_fusion=True,
        )
    return output


@triton.jit
def _first_seen(position, WINDOW: tl.constexpr):
    """The first key that the query at this position sees."""
    first = 0
    if WINDOW is not None:
        first = tl.maximum(position - WINDOW + 1, 0)
    return first


@triton.jit
def _split_length(length, splits, SPLIT_MULTIPLE: tl.constexpr):
    """The keys in each split of a request. A short request leaves its later splits empty."""
    return tl.cdiv(length, splits * SPLIT_MULTIPLE) * SPLIT_MULTIPLE


@triton.jit
def _request_of(tile, query_starts, requests, TILE_QUERIES: tl.constexpr):
    """Request r owns the tiles from start // TILE_QUERIES + r on, which leaves each enough for its queries."""
    low = tile * 0
    high = requests
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(query_starts + middle) // TILE_QUERIES + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit(do_not_specialize=["row_count", "requests"])
def _attend(
    query,
    key_cache,
    value_cache,
    sinks,
    query_starts,
    key_lengths,
    block_table,
    output,
    parts,
    lses,
    scale,
    row_count,
    requests,
    query_row_stride,
    query_head_stride,
    key_block_stride,
    key_slot_stride,
    key_group_stride,
    value_block_stride,
    value_slot_stride,
    value_group_stride,
    table_stride,
    HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    REST_DIM: tl.constexpr,
    PADDED_REST_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    SPLIT_MULTIPLE: tl.constexpr,
    WINDOW: tl.constexpr,
    LATENT: tl.constexpr,
    DECODE: tl.constexpr,
):
    """A tile's rows are heads of one group for a few queries, so the group's keys are read once for them.

    A latent is read in two parts: `KEY_DIM` columns that are also the value, and `REST_DIM` more. Where a decoding step
    splits the keys, a program takes one split and leaves its result for `_merge`. Logarithms are to base 2.
    """
    TILE_QUERIES: tl.constexpr = TILE_ROWS // TILE_HEADS
    GROUP_TILES: tl.constexpr = (GROUP_HEADS + TILE_HEADS - 1) // TILE_HEADS
    # A slot's groups lie side by side in the cache, so their programs run side by side.
    tile = tl.program_id(0) // (HEADS // GROUP_HEADS * GROUP_TILES)
    group = tl.program_id(0) // GROUP_TILES % (HEADS // GROUP_HEADS)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    lanes = tl.arange(0, TILE_ROWS)
    in_group = tl.program_id(0) % GROUP_TILES * TILE_HEADS + lanes % TILE_HEADS
    heads = group * GROUP_HEADS + in_group
    key_columns = tl.arange(0, PADDED_KEY_DIM)[None, :]
    rest_columns = KEY_DIM + tl.arange(0, PADDED_REST_DIM)[None, :]
    columns = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    request = tile
    if DECODE:
        if (tile >= tl.load(query_starts + requests)) & (tile < row_count) & (split == 0):  # a row of padding
            padding = output + (tile.to(tl.int64) * HEADS + heads)[:, None] * VALUE_DIM + columns
            tl.store(padding, 0.0, ((lanes < TILE_HEADS) & (in_group < GROUP_HEADS))[:, None] & (columns < VALUE_DIM))
        if tile >= requests:
            return
    else:
        request = _request_of(tile, query_starts, requests, TILE_QUERIES)
    start = tl.load(query_starts + request).to(tl.int32)
    count = tl.load(query_starts + request + 1).to(tl.int32) - start
    length = tl.load(key_lengths + request).to(tl.int32)
    if DECODE:
        unseen = _first_seen(length - 1, WINDOW)
        split_length = _split_length(length - unseen, splits, SPLIT_MULTIPLE)
        first_query = 0
        first_key = unseen + split * split_length
        stop_key = tl.minimum(length, first_key + split_length)
    else:
        first_query = (tile - start // TILE_QUERIES - request) * TILE_QUERIES
        first_key = _first_seen(length - count + first_query, WINDOW)
        stop_key = tl.minimum(length, length - count + first_query + TILE_QUERIES)
    if (first_query >= count) | (first_key >= stop_key):
        return

    queries = first_query + lanes // TILE_HEADS
    real = (lanes < TILE_QUERIES * TILE_HEADS) & (queries < count) & (in_group < GROUP_HEADS)
    rows = (start + queries).to(tl.int64)
    last_seen = tl.minimum(length - count + queries, stop_key - 1)
    own = query + (rows * query_row_stride + heads * query_head_stride)[:, None]
    q = tl.load(own + key_columns, real[:, None] & (key_columns < KEY_DIM), other=0.0)
    if LATENT:
        q_rest = tl.load(own + rest_columns, real[:, None] & (rest_columns < KEY_DIM + REST_DIM), other=0.0)

    # Finite, since a window may hide all of the first keys from a row, and −∞ − −∞ is NaN.
    top = tl.full([TILE_ROWS], -1e30, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    if sinks is not None and split == 0:  # a key with no value, which only one split may count
        top = tl.maximum(top, tl.load(sinks + heads, real, other=0.0).to(tl.float32) * _LOG2_E)
        total += 1.0
    weighted = tl.zeros([TILE_ROWS, PADDED_VALUE_DIM], tl.float32)
    table_row = block_table + request.to(tl.int64) * table_stride
    for first in range(first_key, stop_key, TILE_KEYS):
        keys = first + tl.arange(0, TILE_KEYS)
        # Unwritten cache may hold NaN, which a weight of zero would not hide.
        written = keys < stop_key
        blocks = tl.load(table_row + keys // BLOCK_SIZE, written, other=0).to(tl.int64)
        slots = keys % BLOCK_SIZE
        at_keys = key_cache + (blocks * key_block_stride + slots * key_slot_stride + group * key_group_stride)[:, None]
        k = tl.load(at_keys + key_columns, written[:, None] & (key_columns < KEY_DIM), other=0.0)
        # Triton's default would round float32 operands to TF32.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if LATENT:
            rest = tl.load(at_keys + rest_columns, written[:, None] & (rest_columns < KEY_DIM + REST_DIM), other=0.0)
            scores = tl.dot(q_rest, tl.trans(rest), scores, input_precision="ieee")
            v = k
        else:
            at_values = blocks * value_block_stride + slots * value_slot_stride + group * value_group_stride
            v = tl.load(value_cache + at_values[:, None] + columns, written[:, None] & (columns < VALUE_DIM), other=0.0)
        seen = keys[None, :] <= last_seen[:, None]
        if WINDOW is not None and not DECODE:
            seen &= keys[None, :] > last_seen[:, None] - WINDOW
        scores = tl.where(seen, scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top[:, None])
        total = total * shrink + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * shrink[:, None], input_precision="ieee")
        top = new_top

    attended = weighted / total[:, None]
    inside = real[:, None] & (columns < VALUE_DIM)
    if DECODE and splits > 1:
        places = (request.to(tl.int64) * HEADS + heads) * splits + split
        tl.store(lses + places, top + tl.log2(total), real)
        tl.store(parts + places[:, None] * VALUE_DIM + columns, attended, inside)
    else:
        places = rows * HEADS + heads
        tl.store(output + places[:, None] * VALUE_DIM + columns, attended.to(output.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts,
    lses,
    query_starts,
    key_lengths,
    output,
    splits,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    SPLIT_MULTIPLE: tl.constexpr,
    WINDOW: tl.constexpr,
):
    request = tl.program_id(0)
    head = tl.program_id(1)
    row = tl.load(query_starts + request)
    length = tl.load(key_lengths + request).to(tl.int32)
    if (tl.load(query_starts + request + 1) == row) | (length == 0):
        return
    split = tl.arange(0, MOST_SPLITS)
    seen = length - _first_seen(length - 1, WINDOW)
    written = split * _split_length(seen, splits, SPLIT_MULTIPLE) < seen
    places = (request.to(tl.int64) * HEADS + head) * splits + split
    lse = tl.load(lses + places, written, other=float("-inf"))
    weights = tl.exp2(lse - tl.max(lse, 0))
    columns = tl.arange(0, PADDED_VALUE_DIM)
    readable = written[:, None] & (columns[None, :] < VALUE_DIM)
    part = tl.load(parts + places[:, None] * VALUE_DIM + columns[None, :], readable, other=0.0)
    merged = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    place = (row.to(tl.int64) * HEADS + head) * VALUE_DIM
    tl.store(output + place + columns, merged.to(output.dtype.element_ty), columns < VALUE_DIM)
