// What the kernels share: eight floats at a time, and the matmul of a few rows with sixteen columns.
#pragma once
#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>

using std::max, std::min;
// Twelve sums, two columns and one factor fill AVX2's registers.
constexpr long ROWS = 6, LANES = 16;
// A sum starts afresh after each stretch. With one of 768, a real model's logits are five times as far from float64's.
constexpr long STRETCH = 192;

// A tensor's address and its first two strides. Along a third dimension, numbers are adjacent.
template <class Number>
struct Strided {
  Number *data;
  long down, across;
  Number &operator()(long row, long column = 0) const { return data[row * down + column * across]; }
  Strided from(long row, long column) const { return {&(*this)(row, column), down, across}; }
  Strided transposed() const { return {data, across, down}; }
};
using Matrix = Strided<float>;

// Not a function: clang would take the reference that it returns for an aligned one.
#define eight(first) (*(__m256_u *)&(first))
inline __m256 all(float value) { return _mm256_set1_ps(value); }
inline __m256 nearest(__m256 x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
inline long parts(long count, long size) { return (count + size - 1) / size; }
inline long rounded_up(long count, long size) { return parts(count, size) * size; }

// e^x = 2^n · e^r with |r| ≤ ln 2 / 2, by Taylor's series. It is 0 below −87, keeps NaN, and is wrong above 88.
inline __m256 exponential(__m256 x) {
  __m256 n = nearest(x * 1.44269504f);
  __m256 r = _mm256_fmadd_ps(n, all(2.12194440e-4f), _mm256_fmadd_ps(n, all(-0.693359375f), x));
  __m256 series = all(1.f / 5040);
#pragma GCC unroll 7
  for (float factorial : {720, 120, 24, 6, 2, 1, 1}) series = _mm256_fmadd_ps(series, r, all(1 / factorial));
  __m256 power = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(n + 127), 23));
  return _mm256_andnot_ps(_mm256_cmp_ps(x, all(-87), _CMP_LT_OQ), series * power);
}

// out(row)[column] = in(column)[row], where both give pointers. `ahead` is told which corner is being read.
template <class Out, class In, class Ahead = void (*)(long, long)>
inline void transpose(Out out, In in, long rows, long columns, Ahead ahead = [](long, long) {}) {
  long whole_rows = rows / 4 * 4, whole_columns = columns / 8 * 8;
  for (long column = 0; column < whole_columns; column += 8)
    for (long row = 0; row < whole_rows; row += 4) {
      __m256 x[4];
#pragma GCC unroll 4
      for (long i = 0; i < 4; i++)
        x[i] = _mm256_set_m128(_mm_loadu_ps(in(column + i + 4) + row), _mm_loadu_ps(in(column + i) + row));
      ahead(row, column);
      __m256 low[] = {_mm256_unpacklo_ps(x[0], x[1]), _mm256_unpacklo_ps(x[2], x[3])};
      __m256 high[] = {_mm256_unpackhi_ps(x[0], x[1]), _mm256_unpackhi_ps(x[2], x[3])};
      float *places[] = {out(row), out(row + 1), out(row + 2), out(row + 3)};
      eight(places[0][column]) = _mm256_shuffle_ps(low[0], low[1], 0x44);
      eight(places[1][column]) = _mm256_shuffle_ps(low[0], low[1], 0xEE);
      eight(places[2][column]) = _mm256_shuffle_ps(high[0], high[1], 0x44);
      eight(places[3][column]) = _mm256_shuffle_ps(high[0], high[1], 0xEE);
    }
  for (long column = whole_rows < rows ? 0 : whole_columns; column < columns; column++)
    for (long row = column < whole_columns ? whole_rows : 0; row < rows; row++) out(row)[column] = in(column)[row];
}

// c[rows, LANES] = or += a[rows, depth] · b[depth, LANES], for at most R rows and with b and c adjacent across.
// Meanwhile it asks memory for `fetched` rows that lie like a's, from `next` on.
template <long R = ROWS>
[[gnu::always_inline]] inline void tile(Matrix c, Matrix a, Matrix b, long rows, long depth, bool adds,
                                        float *next = 0, long fetched = 0) {
  if constexpr (R > 1)
    if (rows < R) return tile<R - 1>(c, a, b, rows, depth, adds, next, fetched);
  for (long begin = 0; begin < depth; begin += STRETCH, adds = true) {
    __m256 left[R], right[R];
#pragma GCC unroll 6
    for (long row = 0; row < R; row++) left[row] = right[row] = all(0);
    auto step = [&](long k) __attribute__((always_inline)) {
      __m256 first = eight(b.data[k * b.down]), second = eight(b.data[k * b.down + 8]);
#pragma GCC unroll 6
      for (long row = 0; row < R; row++) {
        left[row] = _mm256_fmadd_ps(all(a(row, k)), first, left[row]);
        right[row] = _mm256_fmadd_ps(all(a(row, k)), second, right[row]);
      }
    };
    long k = begin, end = min(depth, begin + STRETCH);
    for (; k + 16 <= end; k += 16) {
      for (long row = 0; row < fetched; row++) __builtin_prefetch(next + row * a.down + k, 0, 2);
#pragma GCC unroll 4
      for (long i = 0; i < 16; i++) step(k + i);
    }
    for (; k < end; k++) step(k);
#pragma GCC unroll 6
    for (long row = 0; row < R; row++) {
      float *place = &c(row);
      eight(place[0]) = adds ? eight(place[0]) + left[row] : left[row];
      eight(place[8]) = adds ? eight(place[8]) + right[row] : right[row];
    }
  }
}
