// Matmuls. Each number is summed in the same order, whatever the number of rows or threads.
#pragma once
#include <atomic>
#include <memory>
#include <vector>

#include "tile.h"

namespace {
struct alignas(64) Count : std::atomic<long> {};
constexpr long MOST_DEPTH = 4 * STRETCH, FEW_ROWS = 96;
constexpr long PACKED = 6 * LANES * MOST_DEPTH;  // about half of a core's second cache

// out[rows, columns] = in, where out is adjacent across. It is quick if `in` is adjacent down.
void rearrange(Matrix out, Matrix in, long rows, long columns) {
  auto fetch = [=](long row, long column) {
    for (long i = 0; i < 2; i++) __builtin_prefetch(&in(row / 16 * 16, column + 8 + row % 16 / 2 + i));
  };
  auto source = [=](long column) { return &in(0, column); };
  if (in.down == 1) return transpose([=](long row) { return &out(row); }, source, rows, columns, fetch);
  for (long row = 0; row < rows; row++)
    for (long column = 0; column < columns; column++) out(row, column) = in(row, column);
}

// b[depth, columns] as panels of [depth, LANES], the last filled up with zeros.
void pack(float *panels, Matrix b, long depth, long columns) {
  long copied = b.across == 1 ? columns / LANES * LANES : 0;
  for (long k = 0; k < depth; k++)
    for (long column = 0; column < copied; column += LANES) {
      float *out = panels + column * depth + k * LANES, *in = &b(k) + column;
      __builtin_prefetch(in + 16 * b.down, 0, 2);
      eight(out[0]) = eight(in[0]), eight(out[8]) = eight(in[8]);
    }
  for (long column = copied; column < columns; column += LANES) {
    if (columns - column < LANES) std::fill_n(panels + column * depth, LANES * depth, 0.f);
    rearrange({panels + column * depth, LANES, 1}, b.from(0, column), depth, min(LANES, columns - column));
  }
}

// A few rows of a, times all the panels. Each panel asks for its share of a's next rows.
void strip(Matrix c, Matrix a, float *panels, long rows, long columns, long depth, bool adds) {
  float edge[ROWS * LANES] = {};
  long share = parts(ROWS, parts(columns, LANES));
  for (long first = 0, asked = 0; first < columns; first += LANES, asked += share) {
    Matrix out = c.from(0, first);
    long lanes = min(LANES, columns - first);
    bool is_direct = lanes == LANES && c.across == 1;
    Matrix sums = is_direct ? out : Matrix{edge, LANES, 1};
    auto copy = [=](Matrix to, Matrix from) {
      for (long lane = 0; lane < lanes; lane++)
#pragma GCC unroll 6
        for (long row = 0; row < ROWS; row++)
          if (row < rows) to(row, lane) = from(row, lane);
    };
    for (long row = 0; is_direct && row < rows; row++) __builtin_prefetch(&out(row, LANES - 1));
    if (adds && !is_direct) copy(sums, out);
    tile(sums, {a.data, a.down, 1}, {panels + first * depth, LANES, 1}, rows, depth, adds, &a(ROWS + asked),
         min(share, ROWS - asked));
    if (!is_direct) copy(out, sums);
  }
}

// Threads start at different blocks of b's columns, and help with the others' once they are done. A packed block
// stays in the cache while the rows of a stream past it. `taken` counts each block's rows.
void multiply(Matrix c, Matrix a, Matrix b, long rows, long columns, long depth, bool adds, long span, Count *taken) {
  alignas(64) float panels[PACKED];
  long blocks = parts(columns, span), threads = omp_get_num_threads();
  for (long turn = 0; turn < blocks; turn++) {
    long block = (omp_get_thread_num() * blocks / threads + turn) % blocks;
    long left = block * span, count = min(span, columns - left);
    for (bool is_packed = false; taken[block] < rows; is_packed = true) {
      long share = rounded_up(max(1L, (rows - taken[block]) / (2 * threads)), 8 * ROWS);
      long top = taken[block].fetch_add(share), stop = min(rows, top + share);
      if (top < stop && !is_packed) pack(panels, b.from(0, left), depth, count);
      for (; top < stop; top += ROWS)
        strip(c.from(top, left), a.from(top, 0), panels, min(ROWS, stop - top), count, depth, adds);
    }
  }
}
}  // namespace

// c = or += a · b
struct Matmul {
  Matrix c, a, b;
  long rows, columns, depth, adds;
};

extern "C" void matmul(const Matmul &given, int threads) {
  Matmul p = given;
  // With few rows, packing the weights would take as long as multiplying. As the left factor they need none.
  if (p.rows <= FEW_ROWS && p.b.down == 1)
    p = {p.c.transposed(), p.b.transposed(), p.a.transposed(), p.columns, p.rows, p.depth, p.adds};
  long steps = parts(p.depth, MOST_DEPTH), step = min(p.depth, rounded_up(parts(p.depth, steps), STRETCH));
  long blocks = parts(p.columns, PACKED / step / LANES * LANES);
  if (p.columns > FEW_ROWS) blocks = rounded_up(blocks, threads);
  long span = rounded_up(parts(p.columns, blocks), LANES);
  std::vector<Count> taken(steps * blocks);
  long stride = rounded_up(step, LANES) | LANES;  // an odd number of cache lines spreads rows over the cache's sets
  std::unique_ptr<float[]> copy(p.a.across == 1 ? nullptr : new float[p.rows * stride]);
#pragma omp parallel num_threads(threads)
  for (long start = 0; start < p.depth; start += step) {
    long depth = min(step, p.depth - start);
    Matrix a = copy ? Matrix{copy.get(), stride, 1} : p.a.from(0, start);
    if (start) {
#pragma omp barrier
    }
    if (copy) {
#pragma omp for
      for (long top = 0; top < p.rows; top += 96)
        rearrange(a.from(top, 0), p.a.from(top, start), min(96L, p.rows - top), depth);
    }
    Count *counts = &taken[start / step * blocks];
    multiply(p.c, a, p.b.from(start, 0), p.rows, p.columns, depth, p.adds || start, span, counts);
  }
}
