"""From the QKV projection to attention in one launch: split, QK-norm, RoPE, and the append to the KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ELEMENTS = 2048


@torch.library.custom_op("megatron_rl::norm_rope_append", mutates_args=("key_cache", "value_cache"))
def norm_rope_append(
    mixed: Tensor,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    angles: Tensor,
    positions: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    blocks: Tensor,
    slots: Tensor,
    interleaved: bool,
    dummy_block: int,
) -> Tensor:
    """The queries [rows, heads, head_dim]. Row r's keys and values go to `cache[blocks[r], slots[r]]`. No gradient.

    `mixed` is [rows, groups, heads of a group + 2, head_dim]: a group's queries, then its key, then its value. The
    weights are RMSNorm's, or both None. `angles` is [positions, rotary_dim], and the caches are
    [blocks, block size, groups, head_dim]. Nothing is written to `dummy_block`.
    """
    rows, groups, members, head_dim = mixed.shape
    pairs = angles.shape[1] // 2
    query = mixed.new_empty((rows, groups * (members - 2), head_dim))
    if not rows:
        return query
    assert (query_weight is None) == (key_weight is None)
    assert angles.dtype == torch.float32 and angles.is_contiguous() and 0 < 2 * pairs == angles.shape[1] <= head_dim
    assert key_cache.shape[2:] == value_cache.shape[2:] == (groups, head_dim)
    assert key_cache.stride() == value_cache.stride() and key_cache.stride(3) == 1
    assert all(len(each) >= rows and each.is_contiguous() for each in (positions, blocks, slots))
    if query_weight is not None and key_weight is not None:
        query_weight, key_weight = query_weight.contiguous(), key_weight.contiguous()
    if not mixed[0].is_contiguous():
        mixed = mixed.contiguous()
    tile_heads = max(1, _TILE_ELEMENTS // triton.next_power_of_2(head_dim))
    _norm_rope_append[rows, triton.cdiv(groups * members, tile_heads)](
        *(mixed, query_weight, key_weight, angles, positions, key_cache, value_cache, blocks, slots, query),
        *(eps, dummy_block, mixed.stride(0), *key_cache.stride()[:3], groups, members - 2, head_dim, pairs),
        *(triton.next_power_of_2(pairs), triton.next_power_of_2(max(1, head_dim - 2 * pairs)), tile_heads, interleaved),
        num_warps=4,
        enable_fp_fusion=True,
    )
    return query


@norm_rope_append.register_fake
def _(mixed: Tensor, *others: object) -> Tensor:
    rows, groups, members, head_dim = mixed.shape
    return mixed.new_empty((rows, groups * (members - 2), head_dim))


@triton.jit
def _normed(x, scale, query_weight, key_weight, columns, inside, kinds):
    """Rounded to the type of `x`, as between separate kernels. Values pass unchanged."""
    if query_weight is not None:
        for_query = tl.load(query_weight + columns, inside, other=0.0).to(tl.float32)
        for_key = tl.load(key_weight + columns, inside, other=0.0).to(tl.float32)
        normed = x.to(tl.float32) * scale * tl.where(kinds < 0, for_query, for_key)
        x = tl.where(kinds == 1, x, normed.to(x.dtype))
    return x.to(tl.float32)


@triton.jit(do_not_specialize=["dummy_block"])
def _norm_rope_append(
    mixed,
    query_weight,
    key_weight,
    angles,
    positions,
    key_cache,
    value_cache,
    blocks,
    slots,
    query,
    eps,
    dummy_block,
    row_stride,
    block_stride,
    slot_stride,
    group_stride,
    GROUPS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
    PADDED_REST: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    """A program takes some of one row's heads, of all three kinds. A head is its pairs' two sides, and a rest."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    groups = heads // (GROUP_HEADS + 2)
    kinds = heads % (GROUP_HEADS + 2) - GROUP_HEADS  # negative for a query, 0 for a key, 1 for a value
    block = tl.load(blocks + row).to(tl.int64)
    real = (groups < GROUPS) & (tl.where(kinds < 0, dummy_block + 1, block) != dummy_block)  # all queries are wanted
    cached = block * block_stride + tl.load(slots + row).to(tl.int64) * slot_stride + groups.to(tl.int64) * group_stride
    queried = ((row * GROUPS + groups) * GROUP_HEADS + kinds + GROUP_HEADS) * HEAD_DIM
    source = mixed + row * row_stride + heads * HEAD_DIM

    pairs = tl.arange(0, PADDED_PAIRS)[None, :]
    if INTERLEAVED:
        left = 2 * pairs
        right = left + 1
    else:
        left = pairs
        right = left + PAIRS
    rest = 2 * PAIRS + tl.arange(0, PADDED_REST)[None, :]
    a = tl.load(source + left, real & (pairs < PAIRS), other=0.0)
    b = tl.load(source + right, real & (pairs < PAIRS), other=0.0)
    squares = tl.sum(a.to(tl.float32) * a.to(tl.float32) + b.to(tl.float32) * b.to(tl.float32), 1)
    if 2 * PAIRS < HEAD_DIM:
        c = tl.load(source + rest, real & (rest < HEAD_DIM), other=0.0)
        squares += tl.sum(c.to(tl.float32) * c.to(tl.float32), 1)
    scale = tl.rsqrt(squares / HEAD_DIM + eps)[:, None]
    a = _normed(a, scale, query_weight, key_weight, left, pairs < PAIRS, kinds)
    b = _normed(b, scale, query_weight, key_weight, right, pairs < PAIRS, kinds)

    # A sine takes dozens of instructions. Through a gather the threads share them, where each would compute its own.
    turning = tl.arange(0, 2 * PADDED_PAIRS)
    line = angles + tl.load(positions + row).to(tl.int64) * (2 * PAIRS)
    angle = tl.load(line + turning, turning < 2 * PAIRS, other=0.0)
    cos = tl.cos(angle)
    sin = tl.sin(angle)
    new_a = tl.where(kinds == 1, a, a * _at(cos, left) - b * _at(sin, left))
    new_b = tl.where(kinds == 1, b, b * _at(cos, right) + a * _at(sin, right))

    targets = query + queried, key_cache + cached, value_cache + cached
    _deliver(new_a, targets, left, real & (pairs < PAIRS), kinds)
    _deliver(new_b, targets, right, real & (pairs < PAIRS), kinds)
    if 2 * PAIRS < HEAD_DIM:
        c = _normed(c, scale, query_weight, key_weight, rest, rest < HEAD_DIM, kinds)
        _deliver(c, targets, rest, real & (rest < HEAD_DIM), kinds)


@triton.jit
def _at(line, columns):
    return tl.gather(line, tl.ravel(columns), 0)[None, :]


@triton.jit
def _deliver(x, targets, columns, inside, kinds):
    queries, keys, values = targets
    tl.store(queries + columns, x.to(queries.dtype.element_ty), inside & (kinds < 0))
    tl.store(keys + columns, x.to(keys.dtype.element_ty), inside & (kinds == 0))
    tl.store(values + columns, x.to(values.dtype.element_ty), inside & (kinds == 1))
