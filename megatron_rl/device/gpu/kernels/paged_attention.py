"""Attention over the paged KV cache that a CUDA graph can capture: lengths are read on the device alone."""

import math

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
) -> Tensor:
    """As the CPU's `paged_attention`. No request may have more than `most_queries` queries."""
    rows, heads, head_dim = query.shape
    _, block_size, groups, _ = key_cache.shape
    requests = key_lengths.shape[0]
    if not rows or not requests:
        return query.new_zeros(query.shape)
    assert key_cache.stride() == value_cache.stride() and key_cache.stride(3) == block_table.stride(1) == 1
    assert query_starts.is_contiguous() and key_lengths.is_contiguous()
    if query.stride(2) != 1:
        query = query.contiguous()

    decode, group_heads = most_queries == 1, heads // groups
    padded_dim = max(16, 1 << (head_dim - 1).bit_length())  # `tl.dot` takes no side under 16
    tile_keys = min(_MOST_TILE_KEYS, max(16, _TILE_BYTES // (padded_dim * query.element_size())))
    # Float32 matmuls do without tensor cores, and hold their operands in registers.
    tile_rows = max(16 if decode or query.dtype == torch.float32 else 64, 1 << (group_heads - 1).bit_length())
    if decode:
        tiles, splits = max(rows, requests), min(_MOST_SPLITS, math.ceil(_DECODE_PROGRAMS / (requests * groups)))
        output = query.new_empty(query.shape)
    else:
        tiles, splits = rows // (tile_rows // group_heads) + requests, 1
        output = query.new_zeros(query.shape)
    parts = query.new_empty((requests, heads, splits, head_dim) if splits > 1 else 0, dtype=torch.float32)
    lses = parts.new_empty(parts.shape[:3])
    _attend[tiles * groups, splits](
        *(query, key_cache, value_cache, query_starts, key_lengths, block_table, output, parts, lses),
        *(scale * math.log2(math.e), rows, requests, *query.stride()[:2], *key_cache.stride()[:3]),
        *(block_table.stride(0), heads, group_heads, head_dim, padded_dim, block_size),
        *(tile_rows, tile_keys, _SPLIT_MULTIPLE, decode),
        num_warps=_WARPS,
        num_stages=_STAGES,
        enable_fp_fusion=True,
    )
    if splits > 1:
        _merge[requests, heads](
            *(parts, lses, query_starts, key_lengths, output, splits),
            *(heads, head_dim, padded_dim, _MOST_SPLITS, _SPLIT_MULTIPLE),
            enable_fp_fusion=True,
        )
    return output


@paged_attention.register_fake
def _(query: Tensor, *others: object) -> Tensor:
    return query.new_empty(query.shape)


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
    block_stride,
    slot_stride,
    group_stride,
    table_stride,
    HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    SPLIT_MULTIPLE: tl.constexpr,
    DECODE: tl.constexpr,
):
    """A tile's rows are all of one group's heads for a few queries, so the group's keys are read once for them.

    Where a decoding step splits the keys, a program takes one split and leaves its result for `_merge`. Logarithms are
    to base 2.
    """
    TILE_QUERIES: tl.constexpr = TILE_ROWS // GROUP_HEADS
    # A slot's groups lie side by side in the cache, so their programs run side by side.
    tile = tl.program_id(0) // (HEADS // GROUP_HEADS)
    group = tl.program_id(0) % (HEADS // GROUP_HEADS)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    lanes = tl.arange(0, TILE_ROWS)
    heads = group * GROUP_HEADS + lanes % GROUP_HEADS
    columns = tl.arange(0, PADDED_DIM)[None, :]
    request = tile
    if DECODE:
        if (tile >= tl.load(query_starts + requests)) & (tile < row_count) & (split == 0):  # a row of padding
            padding = output + (tile.to(tl.int64) * HEADS + heads)[:, None] * HEAD_DIM + columns
            tl.store(padding, 0.0, (lanes < GROUP_HEADS)[:, None] & (columns < HEAD_DIM))
        if tile >= requests:
            return
    else:
        request = _request_of(tile, query_starts, requests, TILE_QUERIES)
    start = tl.load(query_starts + request).to(tl.int32)
    count = tl.load(query_starts + request + 1).to(tl.int32) - start
    length = tl.load(key_lengths + request).to(tl.int32)
    if DECODE:
        split_length = _split_length(length, splits, SPLIT_MULTIPLE)
        first_query = 0
        first_key = split * split_length
        stop_key = tl.minimum(length, first_key + split_length)
    else:
        first_query = (tile - start // TILE_QUERIES - request) * TILE_QUERIES
        first_key = 0
        stop_key = tl.minimum(length, length - count + first_query + TILE_QUERIES)
    if (first_query >= count) | (first_key >= stop_key):
        return

    queries = first_query + lanes // GROUP_HEADS
    real = (lanes < TILE_QUERIES * GROUP_HEADS) & (queries < count)
    rows = (start + queries).to(tl.int64)
    last_seen = tl.minimum(length - count + queries, stop_key - 1)
    inside = real[:, None] & (columns < HEAD_DIM)
    q = tl.load(query + (rows * query_row_stride + heads * query_head_stride)[:, None] + columns, inside, other=0.0)

    top = tl.full([TILE_ROWS], float("-inf"), tl.float32)  # every row sees the first key, so it does not stay so
    total = tl.zeros([TILE_ROWS], tl.float32)
    weighted = tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)
    table_row = block_table + request.to(tl.int64) * table_stride
    for first in range(first_key, stop_key, TILE_KEYS):
        keys = first + tl.arange(0, TILE_KEYS)
        # Unwritten cache may hold NaN, which a weight of zero would not hide.
        written = keys < stop_key
        blocks = tl.load(table_row + keys // BLOCK_SIZE, written, other=0).to(tl.int64)
        slots = blocks * block_stride + (keys % BLOCK_SIZE) * slot_stride + group * group_stride
        readable = written[:, None] & (columns < HEAD_DIM)
        k = tl.load(key_cache + slots[:, None] + columns, readable, other=0.0)
        v = tl.load(value_cache + slots[:, None] + columns, readable, other=0.0)
        # Triton's default would round float32 operands to TF32.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(keys[None, :] <= last_seen[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top[:, None])
        total = total * shrink + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * shrink[:, None], input_precision="ieee")
        top = new_top

    attended = weighted / total[:, None]
    if DECODE and splits > 1:
        places = (request.to(tl.int64) * HEADS + heads) * splits + split
        tl.store(lses + places, top + tl.log2(total), real)
        tl.store(parts + places[:, None] * HEAD_DIM + columns, attended, inside)
    else:
        places = rows * HEADS + heads
        tl.store(output + places[:, None] * HEAD_DIM + columns, attended.to(output.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts,
    lses,
    query_starts,
    key_lengths,
    output,
    splits,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    SPLIT_MULTIPLE: tl.constexpr,
):
    request = tl.program_id(0)
    head = tl.program_id(1)
    row = tl.load(query_starts + request)
    length = tl.load(key_lengths + request).to(tl.int32)
    if (tl.load(query_starts + request + 1) == row) | (length == 0):
        return
    split = tl.arange(0, MOST_SPLITS)
    written = split * _split_length(length, splits, SPLIT_MULTIPLE) < length
    places = (request.to(tl.int64) * HEADS + head) * splits + split
    lse = tl.load(lses + places, written, other=float("-inf"))
    weights = tl.exp2(lse - tl.max(lse, 0))
    columns = tl.arange(0, PADDED_DIM)
    readable = written[:, None] & (columns[None, :] < HEAD_DIM)
    part = tl.load(parts + places[:, None] * HEAD_DIM + columns[None, :], readable, other=0.0)
    merged = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    place = (row.to(tl.int64) * HEADS + head) * HEAD_DIM
    tl.store(output + place + columns, merged.to(output.dtype.element_ty), columns < HEAD_DIM)
