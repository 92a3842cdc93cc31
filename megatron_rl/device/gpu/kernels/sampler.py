"""Draws a token from each row of logits, and gives its log-prob. `generation.sampler` defines the result.

One pass takes the maximum and the mass of each tile of the vocabulary. The draw then picks a tile, and only that tile
is read again. `truncation` draws for the rows that have top-k or top-p.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.device.gpu.kernels import kept_sets, truncation
from megatron_rl.device.gpu.kernels.vocabulary import CHUNK, OPTIONS, TILE, log2_scale_of, read_chunk, read_summary


@torch.library.custom_op("megatron_rl::sample", mutates_args=())
def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    draws: Tensor,
    raw_logprobs: bool,
    truncates: bool,
) -> tuple[Tensor, Tensor]:
    """Tokens [rows], and their log-probs [rows] before truncation, and before the temperature if `raw_logprobs`.

    Each row has its own settings, which 0 turns off, and its own float64 draw in [0, 1). `top_k` and `top_p` are read
    only if `truncates`. A row with NaN or +inf gets some token of the vocabulary, and NaN for its log-prob.
    """
    tokens, logprobs, _ = _sample(logits, temperature, top_k, top_p, draws, raw_logprobs, truncates)
    return tokens, logprobs


@sample.register_fake
def _(logits: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return _empty_results(logits)


@torch.library.custom_op("megatron_rl::sample_with_sets", mutates_args=())
def sample_with_sets(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, draws: Tensor, raw_logprobs: bool
) -> list[Tensor]:
    """The two results of `sample`, and then the four of `kept_sets.mark`."""
    logits, temperature = logits if logits.stride(1) == 1 else logits.contiguous(), temperature.contiguous()
    tokens, logprobs, work = _sample(logits, temperature, top_k, top_p, draws, raw_logprobs, True)
    if work is None:
        return [tokens, logprobs, *kept_sets.empty_results(logits)]
    return [tokens, logprobs, *kept_sets.mark(logits, temperature, *work, tokens, logprobs, raw_logprobs)]


@sample_with_sets.register_fake
def _(logits: Tensor, *others: object) -> list[Tensor]:
    return [*_empty_results(logits), *kept_sets.empty_results(logits)]


def _empty_results(logits: Tensor) -> tuple[Tensor, Tensor]:
    rows = logits.shape[0]
    return logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows, dtype=torch.float32)


def _sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    draws: Tensor,
    raw_logprobs: bool,
    truncates: bool,
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
    """Also the summary and the plans, if `truncation` has run."""
    rows, vocab = logits.shape
    (tokens, logprobs), work = _empty_results(logits), None
    if not rows:
        return tokens, logprobs, work
    assert draws.dtype == torch.float64 and temperature.dtype == torch.float32
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    temperature, draws = temperature.contiguous(), draws.contiguous()
    tiles = triton.cdiv(vocab, TILE.value)
    summary = logprobs.new_empty((rows, 3, tiles))
    _summarise[triton.cdiv(vocab, CHUNK.value), rows](
        logits, logits.stride(0), temperature, summary, vocab, raw_logprobs, num_warps=4, **OPTIONS
    )
    if truncates:
        plans = truncation.draw(logits, summary, temperature, top_k.contiguous(), top_p.contiguous(), draws, tokens)
        work = summary, plans
    _finish[(rows,)](
        *(logits, logits.stride(0), temperature, summary, draws, tokens, logprobs),
        *(vocab, triton.next_power_of_2(tiles), raw_logprobs, truncates),
        num_warps=4,
        **OPTIONS,
    )
    return tokens, logprobs, work


@triton.jit
def _summarise(logits, row_stride, temperature, summary, VOCAB: tl.constexpr, RAW: tl.constexpr):
    """Each tile's maximum, its Σ exp((x − maximum) / temperature), and if `RAW` the same at temperature 1."""
    TILES: tl.constexpr = (VOCAB + TILE - 1) // TILE
    chunk = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    tiles = chunk * (CHUNK // TILE) + tl.arange(0, CHUNK // TILE)
    x = read_chunk(logits + row * row_stride, chunk, tiles < TILES, VOCAB)
    tops = tl.max(x, 1)
    below = x - tl.where(tops == float("-inf"), 0.0, tops)[:, None]
    places = summary + row * (3 * TILES) + tiles
    tl.store(places, tops, tiles < TILES)
    tl.store(places + TILES, tl.sum(tl.exp2(below * log2_scale_of(tl.load(temperature + row))), 1), tiles < TILES)
    if RAW:
        tl.store(places + 2 * TILES, tl.sum(tl.exp2(below * log2_scale_of(1.0)), 1), tiles < TILES)


@triton.jit
def _invert(weights, draw, SIZE: tl.constexpr):
    """The place at which the running sum passes `draw` of the total, and how far into that place's weight it does.

    In float32 the running sum would stop noticing the rarest tokens. No rounding can choose a weight of 0.
    """
    places = tl.arange(0, SIZE)
    weights = weights.to(tl.float64)
    target = draw * tl.sum(weights, 0)
    last = tl.max(tl.where(weights > 0, places, 0), 0)
    place = tl.min(tl.where((tl.cumsum(weights, 0) > target) & (weights > 0), places, last), 0)
    before = tl.sum(tl.where(places < place, weights, 0.0), 0)
    return place, (target - before) / tl.sum(tl.where(places == place, weights, 0.0), 0)


@triton.jit
def _finish(
    logits,
    row_stride,
    temperature,
    summary,
    draws,
    tokens,
    logprobs,
    VOCAB: tl.constexpr,
    PADDED_TILES: tl.constexpr,
    RAW: tl.constexpr,
    TRUNCATES: tl.constexpr,
):
    """Draws for a row unless `truncation` has, and gives the token's log-prob."""
    row = tl.program_id(0).to(tl.int64)
    line = logits + row * row_stride
    heat = tl.load(temperature + row)
    log2_scale = log2_scale_of(heat)
    top, tops, masses = read_summary(summary, row, log2_scale, VOCAB, PADDED_TILES, False)
    token = tl.full([], -1, tl.int32)
    if TRUNCATES:
        token = tl.load(tokens + row).to(tl.int32)
    if token < 0:
        draw = tl.load(draws + row)
        if heat == 0:
            tile = tl.min(tl.where(tops == top, tl.arange(0, PADDED_TILES), PADDED_TILES), 0)
        else:
            tile, draw = _invert(masses, draw, PADDED_TILES)
        columns = tile * TILE + tl.arange(0, TILE)
        x = tl.load(line + columns, columns < VOCAB, other=float("-inf")).to(tl.float32)
        if heat == 0:
            place = tl.min(tl.where(x == top, tl.arange(0, TILE), TILE), 0)
        else:
            place, draw = _invert(tl.exp2((x - top) * log2_scale), draw, TILE)
        token = tl.minimum(tile * TILE + place, VOCAB - 1)  # NaN equals no maximum
    below = tl.load(line + token).to(tl.float32) - top
    if RAW:
        top, tops, masses = read_summary(summary, row, log2_scale_of(1.0), VOCAB, PADDED_TILES, True)
    else:
        below = below / tl.where(heat == 0, 1.0, heat)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, below - tl.log(tl.sum(masses, 0)))
