"""Draws under top-k and top-p with no sort, and with at most one more pass over the logits.

A token's *level* is log₂ of its weight over the row's greatest. Top-k and top-p are two *stages*, and each keeps the
tokens from some level up: the highest at which their number, or their mass, reaches the stage's target.

1. `_bracket` puts that level between two edges. For a peaked row the tiles' maxima prove them. For a flat row they
   come from a sample of the logits, as in Floyd and Rivest's selection.
2. `_collect` reads the tiles that reach the lower edge. It tallies the tokens at and over the edges, and lists the few
   that lie between them.
3. `_draw` finds the exact level in the list, and inverts the distribution function of what is kept.

If a sample misleads, `_draw` sees so, and bisects over the whole row: the same result, for some twenty more passes.
Masses are integers, so that no sum depends on the order in which programs filled a list. A token under 2⁻⁴⁴ of the
greatest weighs 0.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.device.gpu.kernels.vocabulary import CHUNK, OPTIONS, TILE, log2_scale_of, read_chunk, read_summary

_UNIT = tl.constexpr(2.0**44)
"""The mass of level 0. That of a whole row fits 63 bits."""
LOWEST = tl.constexpr(-45.0)
_OVER_ALL = tl.constexpr(1.0)
_SAMPLE = tl.constexpr(8192)
_RUN = tl.constexpr(8)
"""Neighbours that are sampled together, since memory is read 32 bytes at a time."""
_MARGIN = tl.constexpr(176)
"""Ranks of the sample on each side of an estimate, whose standard deviation is up to √(sample / 4) = 45."""
PLAN = tl.constexpr(7)
"""A row's plan is each stage's two edges, its greatest logit, its mass, and the level from which tokens are kept."""


def draw(
    logits: Tensor, summary: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, draws: Tensor, tokens: Tensor
) -> Tensor:
    """Fills `tokens`, with −1 for the rows that are greedy, keep every token or have no distribution.

    Returns the plans, in which those rows have a mass of 0.
    """
    rows, vocab = logits.shape
    assert vocab < 2**19
    chunks = triton.cdiv(vocab, CHUNK.value)
    padded_chunks, padded_tiles = triton.next_power_of_2(chunks), triton.next_power_of_2(summary.shape[2])
    # The edges hold 2 × margin × vocab / sample tokens between them, give or take 5%.
    room = max(8192, triton.next_power_of_2(int(2.4 * _MARGIN.value * vocab / _SAMPLE.value)))
    room = min(room, triton.next_power_of_2(vocab))
    plans = summary.new_empty((rows, PLAN.value))
    sizes = summary.new_empty((rows, 2), dtype=torch.int32)
    tallies = summary.new_empty((rows, 2, 4, padded_chunks), dtype=torch.long)
    listed = summary.new_empty((rows, 2, room))
    owners = summary.new_empty((rows, 2, room), dtype=torch.uint8)  # the chunk of each listed token
    inputs = logits, logits.stride(0), temperature, top_k, top_p
    lists = plans, sizes, tallies, listed, owners
    warps = max(4, room // 512)
    _bracket[(rows,)](*inputs, summary, plans, sizes, vocab, padded_tiles, room, num_warps=8, **OPTIONS)
    _collect[chunks, rows](*inputs, summary, *lists, vocab, padded_chunks, room, num_warps=8, **OPTIONS)
    _draw[(rows,)](*inputs, draws, tokens, *lists, vocab, padded_chunks, room, num_warps=min(warps, 16), **OPTIONS)
    return plans


@triton.jit
def _settings(temperature, top_k, top_p, row, VOCAB: tl.constexpr):
    """The log2_scale, k, p, and the range of the stages that the row has: 0 is top-k and 1 is top-p."""
    heat = tl.load(temperature + row)
    k = tl.load(top_k + row)
    p = tl.load(top_p + row).to(tl.float32)
    first = tl.where((k > 0) & (k < VOCAB), 0, 1)
    stop = tl.where(heat == 0, 0, tl.where((p > 0) & (p < 1), 2, 1))
    return log2_scale_of(heat), k.to(tl.int32), p, first, stop


@triton.jit
def levels_of(x, top, log2_scale):
    return tl.maximum((x - top) * log2_scale, LOWEST)


@triton.jit
def _masses(levels):
    return (tl.exp2(levels) * _UNIT).to(tl.int64)


@triton.jit
def _middle(low, high):
    """In (low, high], also where they are neighbouring floats."""
    middle = (low + high) * 0.5
    return tl.where(middle > low, middle, high)


@triton.jit
def _search(levels, amounts, target, low):
    """The highest of `levels` from which up the `amounts` reach `target`, or `low` if none over it does.

    Each step moves an end to one of the levels, so there are about log₂ of as many steps as distinct levels.
    """
    low = tl.zeros([], tl.float32) + low
    high = tl.max(levels, 0)
    while low < high:
        over = levels >= _middle(low, high)
        if tl.sum(tl.where(over, amounts, 0), 0) >= target:
            low = tl.min(tl.where(over, levels, high), 0)
        else:
            high = tl.max(tl.where(over, low, levels), 0)
    return low


@triton.jit
def _store_edges(edges, sample, rank):
    high = tl.full([], _OVER_ALL, tl.float32)
    if rank > _MARGIN:
        high = _search(sample, 1, rank - _MARGIN, LOWEST)
    tl.store(edges, _search(sample, 1, rank + _MARGIN, LOWEST))
    tl.store(edges + 1, high)


@triton.jit
def _mass_under(level, tops, masses):
    """A bound on the mass of the tokens under `level`, from each tile's highest level and its mass."""
    return tl.sum(tl.where(tops < level, masses, tl.minimum(masses - tl.exp2(tops), TILE * tl.exp2(level))), 0)


@triton.jit
def _bracket(
    logits,
    row_stride,
    temperature,
    top_k,
    top_p,
    summary,
    plans,
    sizes,
    VOCAB: tl.constexpr,
    PADDED_TILES: tl.constexpr,
    ROOM: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    log2_scale, k, p, first, stop = _settings(temperature, top_k, top_p, row, VOCAB)
    plan = plans + row * PLAN
    if first >= stop:
        tl.store(plan + 5, 0.0)
        return
    top, tops, masses = read_summary(summary, row, log2_scale, VOCAB, PADDED_TILES, False)
    total = tl.sum(masses, 0)
    tl.store(plan + 4, top)
    tl.store(plan + 5, tl.where(total > 0, total, 0.0))  # 0 for NaN too: the later kernels leave such a row alone
    tl.store(sizes + row * 2 + tl.arange(0, 2), 0)
    if total != total:
        return

    # Fewer than n tiles have a token over the n-th greatest maximum, and at least n tokens reach it.
    FITTING: tl.constexpr = ROOM // TILE if VOCAB > ROOM else PADDED_TILES + 1
    tops = levels_of(tops, top, log2_scale)
    floor = _search(tops, 1, tl.where(first == 0, tl.minimum(k, FITTING), FITTING), LOWEST)
    spare = (1 - p) * total
    if first == 0:
        is_proved = k <= FITTING
    else:
        is_proved = _mass_under(floor, tops, masses) < spare
        for step in tl.static_range(5):  # the higher the floor, the fewer tiles are read again
            higher = tl.minimum(floor + (16 >> step), 0.0)
            floor = tl.where(_mass_under(higher, tops, masses) < spare, higher, floor)
    if is_proved | (floor == LOWEST):
        tl.store(plan + tl.arange(0, 4), tl.where(tl.arange(0, 4) % 2 == 0, floor, _OVER_ALL))
    elif VOCAB > ROOM:
        picks = tl.arange(0, _SAMPLE)
        columns = picks // _RUN * (VOCAB // _RUN) // (_SAMPLE // _RUN) * _RUN + picks % _RUN
        sample = levels_of(tl.load(logits + row * row_stride + columns).to(tl.float32), top, log2_scale)
        weights = tl.exp2(sample)
        # What is estimated is the mass that is dropped: a sample would miss the few tokens that hold most of the rest.
        dropped = spare * (_SAMPLE / VOCAB)
        if first == 0:
            rank = k * (_SAMPLE / VOCAB)
            _store_edges(plan, sample, rank)
            if stop == 2:
                level = _search(sample, 1, rank, LOWEST)
                dropped += p * (tl.sum(tl.minimum(weights, tl.exp2(level)), 0) - rank * tl.exp2(level))
        if stop == 2:
            level = _search(sample, weights, tl.sum(weights, 0) - dropped, LOWEST)
            rank = (tl.sum(tl.minimum(weights, tl.exp2(level)), 0) - dropped) / tl.exp2(level)
            _store_edges(plan + 2, sample, tl.maximum(rank, 0.0))


@triton.jit
def _list_of(stage, first, plan):
    """Top-p uses the list of top-k where their edges are the same."""
    same = (tl.load(plan + 2 * first) == tl.load(plan + 2 * stage)) & (
        tl.load(plan + 2 * first + 1) == tl.load(plan + 2 * stage + 1)
    )
    return tl.where(same, first, stage)


@triton.jit
def _collect(
    logits,
    row_stride,
    temperature,
    top_k,
    top_p,
    summary,
    plans,
    sizes,
    tallies,
    listed,
    owners,
    VOCAB: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
    ROOM: tl.constexpr,
):
    TILES: tl.constexpr = (VOCAB + TILE - 1) // TILE
    chunk = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    plan = plans + row * PLAN
    if tl.load(plan + 5) == 0:
        return
    log2_scale, _, _, first, stop = _settings(temperature, top_k, top_p, row, VOCAB)
    stop = _list_of(stop - 1, first, plan) + 1
    top = tl.load(plan + 4)
    tiles = chunk * (CHUNK // TILE) + tl.arange(0, CHUNK // TILE)
    tops = levels_of(tl.load(summary + row * (3 * TILES) + tiles, tiles < TILES, other=float("-inf")), top, log2_scale)
    wanted = (tops >= tl.minimum(tl.load(plan + 2 * first), tl.load(plan + 2 * stop - 2))) & (tops > LOWEST)
    if tl.max(wanted.to(tl.int32), 0) == 0:
        tl.store(tallies + (row * 8 + tl.arange(0, 8)) * PADDED_CHUNKS + chunk, 0)
        return
    levels = levels_of(
        tl.reshape(read_chunk(logits + row * row_stride, chunk, wanted, VOCAB), [CHUNK]), top, log2_scale
    )
    for stage in tl.static_range(2):  # a real loop would keep the masses in registers, and few programs would fit
        if (first <= stage) & (stage < stop):
            target = row * 2 + stage
            low = tl.load(plan + 2 * stage)
            high = tl.load(plan + 2 * stage + 1)
            _tally(levels, low, high, tallies + target * 4 * PADDED_CHUNKS + chunk, PADDED_CHUNKS)
            between = (levels > low) & (levels < high)
            _append(levels, between, chunk, sizes + target, listed + target * ROOM, owners + target * ROOM, ROOM)


@triton.jit
def _tally(levels, low, high, tally, PADDED_CHUNKS: tl.constexpr):
    """The mass and the number from the upper edge up, and the numbers on the upper and on the lower edge.

    Tokens on an edge are counted and not listed, because any number of them may tie.
    """
    if high < _OVER_ALL:
        tl.store(tally, tl.sum(tl.where(levels >= high, _masses(levels), 0), 0))
        tl.store(tally + PADDED_CHUNKS, tl.sum((levels >= high).to(tl.int32), 0))
        tl.store(tally + 2 * PADDED_CHUNKS, tl.sum((levels == high).to(tl.int32), 0))
    else:
        tl.store(tally + tl.arange(0, 4) * PADDED_CHUNKS, 0, tl.arange(0, 4) < 3)
    tl.store(tally + 3 * PADDED_CHUNKS, tl.sum(((levels == low) & (levels < high)).to(tl.int32), 0))


@triton.jit
def _append(levels, chosen, chunk, size, listed, owners, ROOM: tl.constexpr):
    """`size` also counts the tokens that find no room."""
    count = tl.sum(chosen.to(tl.int32), 0)
    if count > 0:
        places = tl.atomic_add(size, count, sem="relaxed") + tl.cumsum(chosen.to(tl.int32), 0) - 1
        places = tl.where(chosen, places, ROOM)
        tl.store(listed + places, levels, places < ROOM)
        tl.store(owners + places, chunk.to(tl.uint8), places < ROOM)


@triton.jit
def _chunk_levels(line, chunk, top, log2_scale, VOCAB: tl.constexpr):
    columns = chunk * CHUNK + tl.arange(0, CHUNK)
    return levels_of(tl.load(line + columns, columns < VOCAB, other=float("-inf")).to(tl.float32), top, log2_scale)


@triton.jit
def _search_row(line, top, log2_scale, stage, target, VOCAB: tl.constexpr, PADDED_CHUNKS: tl.constexpr):
    """As `_search`, with a pass over the row for each step. Also each chunk's kept mass, and the number kept."""
    low = tl.full([], LOWEST, tl.float32)
    high = tl.zeros([], tl.float32)
    while low < high:
        middle = _middle(low, high)
        amount = tl.zeros([], tl.int64)
        next_low = high
        next_high = low
        for chunk in range((VOCAB + CHUNK - 1) // CHUNK):
            levels = _chunk_levels(line, chunk, top, log2_scale, VOCAB)
            amount += tl.sum(tl.where(levels >= middle, tl.where(stage == 0, 1, _masses(levels)), 0), 0)
            next_low = tl.min(tl.where(levels >= middle, tl.minimum(levels, next_low), next_low), 0)
            next_high = tl.max(tl.where(levels >= middle, next_high, tl.maximum(levels, next_high)), 0)
        low = tl.where(amount >= target, next_low, low)
        high = tl.where(amount >= target, high, next_high)
    masses = tl.zeros([PADDED_CHUNKS], tl.int64)
    count = tl.zeros([], tl.int64)
    for chunk in range((VOCAB + CHUNK - 1) // CHUNK):
        levels = _chunk_levels(line, chunk, top, log2_scale, VOCAB)
        mass = tl.sum(tl.where(levels >= low, _masses(levels), 0), 0)
        masses = tl.where(tl.arange(0, PADDED_CHUNKS) == chunk, mass, masses)
        count += tl.sum((levels >= low).to(tl.int32), 0)
    return low, masses, count


@triton.jit
def _draw(
    logits,
    row_stride,
    temperature,
    top_k,
    top_p,
    draws,
    tokens,
    plans,
    sizes,
    tallies,
    listed,
    owners,
    VOCAB: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
    ROOM: tl.constexpr,
):
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    row = tl.program_id(0).to(tl.int64)
    plan = plans + row * PLAN
    if tl.load(plan + 5) == 0:
        tl.store(tokens + row, -1)
        return
    line = logits + row * row_stride
    log2_scale, k, p, first, stop = _settings(temperature, top_k, top_p, row, VOCAB)
    top = tl.load(plan + 4)
    chunks = tl.arange(0, PADDED_CHUNKS)
    places = tl.arange(0, ROOM)

    # What a stage keeps is its `level`, each chunk's mass outside the list, and the mass of each listed token.
    level = tl.zeros([], tl.float32)
    unlisted = tl.zeros([PADDED_CHUNKS], tl.int64)
    kept = tl.zeros([ROOM], tl.int64)
    whole = tl.load(plan + 5).to(tl.float64) * _UNIT  # of which top-p takes its share
    stage = first
    while stage < stop:
        target = tl.where(stage == 0, k.to(tl.int64), tl.maximum(tl.ceil(whole * p.to(tl.float64)).to(tl.int64), 1))
        low = tl.load(plan + 2 * stage)
        high = tl.load(plan + 2 * stage + 1)
        source = row * 2 + _list_of(stage, first, plan)
        size = tl.load(sizes + source)
        levels = tl.load(listed + source * ROOM + places, places < size, other=LOWEST)
        tally = tallies + source * 4 * PADDED_CHUNKS + chunks
        unlisted = tl.load(tally, chunks < CHUNKS, other=0)
        count = tl.sum(tl.load(tally + PADDED_CHUNKS, chunks < CHUNKS, other=0), 0)
        over = tl.where(stage == 0, count, tl.sum(unlisted, 0))
        kept = _masses(levels)
        if over >= target:
            level = high
            tied = tl.sum(tl.load(tally + 2 * PADDED_CHUNKS, chunks < CHUNKS, other=0), 0)
            is_exact = over - tied * tl.where(stage == 0, 1, _masses(high)) < target
        elif stage == 0:
            level = _search(levels, 1, target - over, low)
            is_exact = size <= ROOM
        else:
            level = _search(levels, kept, target - over, low)
            is_exact = size <= ROOM
        kept = tl.where(levels >= level, kept, 0)
        count += tl.sum((levels >= level).to(tl.int32), 0)
        if level == low:
            ties = tl.load(tally + 3 * PADDED_CHUNKS, chunks < CHUNKS, other=0)
            unlisted += ties * _masses(low)
            count += tl.sum(ties, 0)
            reached = tl.where(stage == 0, count, tl.sum(unlisted, 0) + tl.sum(kept, 0))
            is_exact = is_exact & ((reached >= target) | (low == LOWEST))
        if is_exact.to(tl.int32) == 0:
            level, unlisted, count = _search_row(line, top, log2_scale, stage, target, VOCAB, PADDED_CHUNKS)
            kept = tl.zeros([ROOM], tl.int64)
        # Tokens that tie with the k-th are kept, but top-p takes its share of k tokens.
        whole = (tl.sum(unlisted, 0) + tl.sum(kept, 0) - (count - k) * _masses(level)).to(tl.float64)
        stage += 1

    tl.store(plan + 6, level)
    source = row * 2 + _list_of(stop - 1, first, plan)
    owner = tl.load(owners + source * ROOM + places, kept > 0, other=0).to(tl.int32)
    total = tl.sum(unlisted, 0) + tl.sum(kept, 0)
    point = tl.minimum((tl.load(draws + row) * total.to(tl.float64)).to(tl.int64), total - 1)
    chunk = tl.zeros([], tl.int32)
    before = tl.zeros([], tl.int64)
    step = tl.full([], PADDED_CHUNKS // 2, tl.int32)
    while step > 0:
        later = chunk + step
        mass = tl.sum(tl.where(chunks < later, unlisted, 0), 0) + tl.sum(tl.where(owner < later, kept, 0), 0)
        chunk = tl.where(mass <= point, later, chunk)
        before = tl.where(mass <= point, mass, before)
        step = step // 2
    last = _chunk_levels(line, chunk, top, log2_scale, VOCAB)
    running = tl.cumsum(tl.where(last >= level, _masses(last), 0), 0)
    tl.store(tokens + row, chunk * CHUNK + tl.sum((running <= point - before).to(tl.int32), 0))
