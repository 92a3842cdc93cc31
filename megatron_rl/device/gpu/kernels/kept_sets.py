"""The set that top-k and top-p left of each row, and the drawn token's log-prob within it. Not yet run on a GPU.

`mark` reads again the tiles that reach the row's level, and leaves a bit for each token. So a set of any size outlives
the logits, in a 32nd of their room. `first_ids` turns the bits into ids.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.device.gpu.kernels.truncation import LOWEST, PLAN, levels_of
from megatron_rl.device.gpu.kernels.vocabulary import CHUNK, OPTIONS, TILE, log2_scale_of, read_chunk

_WORDS = tl.constexpr(CHUNK.value // 32)
_ROWS_AT_ONCE = tl.constexpr(256)


def empty_results(logits: Tensor) -> list[Tensor]:
    rows, chunks = logits.shape[0], triton.cdiv(logits.shape[1], CHUNK.value)
    shapes = (rows,), (rows, chunks), (rows, chunks, _WORDS.value)
    return [logits.new_empty(rows, dtype=torch.float32), *(logits.new_empty(s, dtype=torch.int32) for s in shapes)]


def mark(
    logits: Tensor, temperature: Tensor, summary: Tensor, plans: Tensor, tokens: Tensor, logprobs: Tensor, raw: bool
) -> list[Tensor]:
    """Each token's log-prob within its set, the sets' sizes, each chunk's part of those, and its bits if it has any.

    A row for which `truncation` did not draw has a size of 0, and keeps its log-prob.
    """
    within, sizes, counts, bits = results = empty_results(logits)
    rows, chunks = counts.shape
    masses = torch.empty_like(counts, dtype=torch.float32)
    inputs = logits, logits.stride(0), temperature, plans, counts, masses
    _mark[chunks, rows](*inputs, summary, bits, logits.shape[1], raw, num_warps=4, **OPTIONS)
    _total[(rows,)](*inputs, tokens, logprobs, within, sizes, chunks, triton.next_power_of_2(chunks), raw, **OPTIONS)
    return results


@torch.library.custom_op("megatron_rl::first_kept_ids", mutates_args=())
def first_ids(sizes: Tensor, counts: Tensor, bits: Tensor, room: int) -> Tensor:
    """[room]: the sets end to end, each ascending, as far as they fit. What follows the last is left unwritten."""
    ids, (rows, chunks) = sizes.new_empty(room), counts.shape
    if rows:
        _list[chunks, rows](sizes, counts, bits, ids, room, chunks, triton.next_power_of_2(chunks), num_warps=8)
    return ids


@first_ids.register_fake
def _(sizes: Tensor, counts: Tensor, bits: Tensor, room: int) -> Tensor:
    return sizes.new_empty(room)


@triton.jit
def _mark(
    logits, row_stride, temperature, plans, counts, masses, summary, bits, VOCAB: tl.constexpr, RAW: tl.constexpr
):
    """Each chunk's kept tokens, their number, and their mass, where the row's greatest logit weighs 1."""
    TILES: tl.constexpr = (VOCAB + TILE - 1) // TILE
    chunk = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    place = row * tl.num_programs(0) + chunk
    plan = plans + row * PLAN
    count = tl.zeros([], tl.int32)
    mass = tl.zeros([], tl.float32)
    if tl.load(plan + 5) != 0:
        log2_scale = log2_scale_of(tl.load(temperature + row))
        top = tl.load(plan + 4)
        level = tl.load(plan + 6)
        tiles = chunk * (CHUNK // TILE) + tl.arange(0, CHUNK // TILE)
        tops = tl.load(summary + row * (3 * TILES) + tiles, tiles < TILES, other=float("-inf"))
        tops = levels_of(tops, top, log2_scale)
        wanted = (tops >= level) & (tops > LOWEST)
        if tl.max(wanted.to(tl.int32), 0) > 0:
            x = tl.reshape(read_chunk(logits + row * row_stride, chunk, wanted, VOCAB), [_WORDS, 32])
            levels = levels_of(x, top, log2_scale)
            kept = (levels >= level) & (levels > LOWEST)
            if RAW:
                levels = (x - top) * log2_scale_of(1.0)
            count = tl.sum(tl.sum(kept.to(tl.int32), 1), 0)
            mass = tl.sum(tl.sum(tl.where(kept, tl.exp2(levels), 0.0), 1), 0)
            words = tl.sum(kept.to(tl.int32) << tl.arange(0, 32)[None, :], 1)
            tl.store(bits + place * _WORDS + tl.arange(0, _WORDS), words)
    tl.store(counts + place, count)
    tl.store(masses + place, mass)


@triton.jit
def _total(
    logits,
    row_stride,
    temperature,
    plans,
    counts,
    masses,
    tokens,
    logprobs,
    within,
    sizes,
    CHUNKS: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
    RAW: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    chunks = tl.arange(0, PADDED_CHUNKS)
    size = tl.sum(tl.load(counts + row * CHUNKS + chunks, chunks < CHUNKS, other=0), 0)
    logprob = tl.load(logprobs + row)
    if size > 0:
        below = tl.load(logits + row * row_stride + tl.load(tokens + row)).to(tl.float32)
        below -= tl.load(plans + row * PLAN + 4)
        if not RAW:
            below = below / tl.load(temperature + row)
        logprob = below - tl.log(tl.sum(tl.load(masses + row * CHUNKS + chunks, chunks < CHUNKS, other=0.0), 0))
    tl.store(sizes + row, size)
    tl.store(within + row, logprob)


@triton.jit(do_not_specialize=["room"])
def _list(sizes, counts, bits, ids, room, CHUNKS: tl.constexpr, PADDED_CHUNKS: tl.constexpr):
    chunk = tl.program_id(0)
    row = tl.program_id(1)
    if tl.load(counts + row * CHUNKS + chunk) > 0:
        chunks = tl.arange(0, PADDED_CHUNKS)
        start = tl.sum(tl.load(counts + row * CHUNKS + chunks, chunks < chunk, other=0), 0).to(tl.int64)
        for first in range(0, row, _ROWS_AT_ONCE):
            rows = first + tl.arange(0, _ROWS_AT_ONCE)
            start += tl.sum(tl.load(sizes + rows, rows < row, other=0), 0)
        words = tl.load(bits + (row * CHUNKS + chunk).to(tl.int64) * _WORDS + tl.arange(0, _WORDS))
        kept = tl.reshape((words[:, None] >> tl.arange(0, 32)[None, :]) & 1, [CHUNK])
        places = start + tl.cumsum(kept, 0) - 1
        tl.store(ids + places, chunk * CHUNK + tl.arange(0, CHUNK), (kept > 0) & (places < room))
