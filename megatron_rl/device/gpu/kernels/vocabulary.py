"""How the sampler's kernels divide a row of logits, and how they read it and its summary."""

import triton
import triton.language as tl

TILE = tl.constexpr(128)
"""The logits that share an entry of the summary."""
CHUNK = tl.constexpr(4096)
"""The logits that a program reads at once."""
# Several kernels weigh the same logit, and must round it alike.
OPTIONS = {"enable_fp_fusion": False}


@triton.jit
def log2_scale_of(temperature):
    """The factor from logits to base-2 logarithms of weights. A greedy row is weighed at temperature 1."""
    return 1.4426950408889634 / tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def read_chunk(line, chunk, wanted, VOCAB: tl.constexpr):
    """Float32 [tiles, TILE], with −inf past the vocabulary and in each tile that is not `wanted`."""
    columns = chunk * CHUNK + tl.arange(0, CHUNK // TILE)[:, None] * TILE + tl.arange(0, TILE)[None, :]
    # A mask that may end at any column rules out wide loads, so only the last chunk has one.
    if chunk < VOCAB // CHUNK:
        x = tl.load(line + columns, wanted[:, None], other=float("-inf"))
    else:
        x = tl.load(line + columns, wanted[:, None] & (columns < VOCAB), other=float("-inf"))
    return x.to(tl.float32)


@triton.jit
def read_summary(summary, row, log2_scale, VOCAB: tl.constexpr, PADDED_TILES: tl.constexpr, RAW: tl.constexpr):
    """The row's greatest logit, each tile's, and each tile's mass, where the greatest logit weighs 1."""
    TILES: tl.constexpr = (VOCAB + TILE - 1) // TILE
    tiles = tl.arange(0, PADDED_TILES)
    places = summary + row * (3 * TILES) + tiles
    tops = tl.load(places, tiles < TILES, other=float("-inf"))
    sums = tl.load(places + (2 * TILES if RAW else TILES), tiles < TILES, other=0.0)
    top = tl.max(tops, 0)
    return top, tops, sums * tl.exp2((tops - top) * log2_scale)
