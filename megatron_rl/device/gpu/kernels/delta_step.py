"""A gated delta layer's part of an engine step, between its two projections. Lengths are read on the device alone, so a
CUDA graph can capture it.

Tokens go one after another, in prompts too. Megatron's kernels for prompts go by chunks, but they need block pointers,
which Triton 3.9 no longer has, and they take no float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_CHANNELS, _TILE_TOKENS, _TILE_VALUES = 128, 16, 32


@torch.library.custom_op("megatron_rl::delta_step", mutates_args=("output", "windows", "memories", "kept"))
def delta_step(
    projected: Tensor,
    output: Tensor,
    weights: list[Tensor],
    windows: Tensor,
    memories: Tensor,
    slots: Tensor,
    starts: Tensor | None,
    offset: Tensor | None,
    repeats: Tensor | None,
    kept: list[Tensor],
) -> None:
    """Move on the states in `slots`, of which −1 is padding, and fill their requests' rows of `output`.

    `projected` is [tokens, queries keys values gate β step], and `output` [tokens, heads × value size]. The `weights`
    are the convolution's, A_log and dt_bias. `windows` is [slots, channels, kernel size], and `memories`
    [slots, heads, key size, value size].

    Without `starts`, request r has row r. With them, it has the rows from `offset[0] + starts[r]` up to the next one's.
    These tokens count from `offset`: the `repeats`, which leave the memory as it is, and the places in `kept`. That is
    empty, or the places in rising order, their count, and the windows and memories that get the state before each.
    """
    _, channels, width = windows.shape
    _, heads, key_size, value_size = memories.shape
    conv_weight, log_rate, step_bias = weights
    places, count, kept_windows, kept_memories = kept or (None,) * 4
    assert projected.stride(1) == 1 and all(
        each.is_contiguous() for each in (output, windows, memories, *weights, *kept)
    )
    convolved = projected.new_empty(len(projected), channels)
    requests = slots, starts, offset, places, count
    _convolve[len(slots), triton.cdiv(channels, _TILE_CHANNELS)](
        *(projected, conv_weight, windows, kept_windows, convolved, *requests, projected.stride(0)),
        *(channels, width, triton.next_power_of_2(width), 1 if starts is None else _TILE_TOKENS, _TILE_CHANNELS),
        num_warps=4,
    )
    key_heads = (channels - heads * value_size) // (2 * key_size)
    _scan[len(slots), heads, triton.cdiv(value_size, _TILE_VALUES)](
        *(convolved, projected, log_rate, step_bias, memories, kept_memories, output, repeats, *requests),
        *(projected.stride(0), key_heads, heads, key_size, value_size, triton.next_power_of_2(key_size), _TILE_VALUES),
        num_warps=4,
    )


@delta_step.register_fake
def _(*inputs: object) -> None:
    return None


@triton.jit
def _tokens_of(request, starts, offset):
    """Its first token, the one after its last, and the row of token 0."""
    first = request
    stop = request + 1
    base = request * 0
    if starts is not None:
        first = tl.load(starts + request).to(tl.int32)
        stop = tl.load(starts + request + 1).to(tl.int32)
    if offset is not None:
        base = tl.load(offset).to(tl.int32)
    return first, stop, base.to(tl.int64)


@triton.jit
def _inputs(tokens, first, stop, rows, row_stride, window, inside, WIDTH: tl.constexpr):
    """Of the convolution. Those from before the request's first token are in its window."""
    own = tl.load(rows + tokens.to(tl.int64) * row_stride, inside & (tokens >= first) & (tokens < stop), other=0.0)
    earlier = tl.load(window + (WIDTH + tokens - first), inside & (tokens < first), other=0.0)
    return own.to(tl.float32) + earlier.to(tl.float32)


@triton.jit
def _convolve(
    projected,
    weight,
    windows,
    kept_windows,
    convolved,
    slots,
    starts,
    offset,
    places,
    count,
    row_stride,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
):
    """A program takes some channels of one request."""
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    if slot < 0:
        return
    first, stop, base = _tokens_of(tl.program_id(0), starts, offset)
    channels = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    inside = channels < CHANNELS
    rows = projected + base * row_stride + channels
    window = windows + (slot * CHANNELS + channels) * WIDTH
    for tile in range(first, stop, TILE_TOKENS):
        tokens = tile + tl.arange(0, TILE_TOKENS)[:, None]
        total = tl.zeros([TILE_TOKENS, TILE_CHANNELS], tl.float32)
        for tap in tl.static_range(WIDTH):
            x = _inputs(tokens + (tap + 1 - WIDTH), first, stop, rows, row_stride, window, inside, WIDTH)
            total += x * tl.load(weight + channels * WIDTH + tap, inside, other=0.0).to(tl.float32)
        result = (total * tl.sigmoid(total)).to(convolved.dtype.element_ty)
        tl.store(convolved + (base + tokens) * CHANNELS + channels, result, inside & (tokens < stop))

    columns = tl.arange(0, PADDED_WIDTH)[:, None]
    in_window = inside & (columns < WIDTH)
    if places is not None:
        for number in range(tl.load(count)):
            place = tl.load(places + number)
            if (place > first) & (place < stop):
                before = _inputs(place - WIDTH + columns, first, stop, rows, row_stride, window, in_window, WIDTH)
                target = kept_windows + (number * CHANNELS + channels) * WIDTH + columns
                tl.store(target, before.to(kept_windows.dtype.element_ty), in_window)
    last = _inputs(stop - WIDTH + columns, first, stop, rows, row_stride, window, in_window, WIDTH)
    tl.debug_barrier()  # other threads may still be reading the window
    tl.store(window + columns, last.to(windows.dtype.element_ty), in_window)


@triton.jit
def _unit(x):
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)


@triton.jit
def _scan(
    convolved,
    projected,
    log_rate,
    step_bias,
    memories,
    kept_memories,
    output,
    repeats,
    slots,
    starts,
    offset,
    places,
    count,
    row_stride,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_KEYS: tl.constexpr,
    TILE_VALUES: tl.constexpr,
):
    """A program holds some columns of one head's memory in its registers, for all of a request's tokens."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_SIZE
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    if slot < 0:
        return
    first, stop, base = _tokens_of(tl.program_id(0), starts, offset)
    head = tl.program_id(1)
    keys = tl.arange(0, PADDED_KEYS)
    values = tl.program_id(2) * TILE_VALUES + tl.arange(0, TILE_VALUES)
    cells = (head * KEY_SIZE + keys[:, None]) * VALUE_SIZE + values[None, :]
    inside = (keys[:, None] < KEY_SIZE) & (values[None, :] < VALUE_SIZE)
    size = tl.full([], HEADS * KEY_SIZE * VALUE_SIZE, tl.int64)
    memory = tl.load(memories + slot * size + cells, inside, other=0.0).to(tl.float32)
    rate = tl.exp(tl.load(log_rate + head).to(tl.float32))
    bias = tl.load(step_bias + head).to(tl.float32)
    if places is not None:
        kept_count = tl.load(count)
        number = kept_count * 0
        for earlier in range(kept_count):
            number += (tl.load(places + earlier) <= first).to(tl.int32)
        place = tl.load(places + number, number < kept_count, other=-1)

    own_keys = head // (HEADS // KEY_HEADS) * KEY_SIZE + keys
    for token in range(first, stop):
        if places is not None:  # noqa: SIM102 (the first is decided when it is compiled)
            if place == token:
                tl.store(kept_memories + number * size + cells, memory.to(kept_memories.dtype.element_ty), inside)
                number += 1
                place = tl.load(places + number, number < kept_count, other=-1)
        row = convolved + (base + token) * CHANNELS
        query = _unit(tl.load(row + own_keys, keys < KEY_SIZE, other=0.0)) * KEY_SIZE**-0.5
        key = _unit(tl.load(row + KEYS + own_keys, keys < KEY_SIZE, other=0.0))
        value = tl.load(row + 2 * KEYS + head * VALUE_SIZE + values, values < VALUE_SIZE, other=0.0).to(tl.float32)
        gates = projected + (base + token) * row_stride + CHANNELS + HEADS * VALUE_SIZE + head
        beta = tl.sigmoid(tl.load(gates).to(tl.float32))
        step = tl.load(gates + HEADS).to(tl.float32) + bias
        decay = tl.exp(-rate * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))  # of its softplus
        if repeats is not None:
            is_repeat = tl.load(repeats + token) != 0
            beta = tl.where(is_repeat, 0.0, beta)
            decay = tl.where(is_repeat, 1.0, decay)
        memory *= decay
        memory += key[:, None] * (beta * (value - tl.sum(memory * key[:, None], 0)))[None, :]
        result = tl.sum(memory * query[:, None], 0).to(output.dtype.element_ty)
        tl.store(output + ((base + token) * HEADS + head) * VALUE_SIZE + values, result, values < VALUE_SIZE)
    tl.store(memories + slot * size + cells, memory.to(memories.dtype.element_ty), inside)
