// Operators that work on each row by itself, in one pass over memory. Numbers in a row are adjacent.
#pragma once
#include "tile.h"

namespace {
template <class Work>
void for_each_row(long rows, long size, int threads, Work work) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * size > 1 << 14)
  for (long row = 0; row < rows; row++) work(row);
}

// Eight columns of a row, or the fewer that are left.
struct Columns {
  long first, count;
  __m256i mask() const {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }
  __m256 read(float &row, float padding = 0) const {
    if (count == 8) return eight((&row)[first]);
    return _mm256_blendv_ps(all(padding), _mm256_maskload_ps(&row + first, mask()), _mm256_castsi256_ps(mask()));
  }
  void write(float &row, __m256 values) const {
    if (count == 8) eight((&row)[first]) = values;
    else _mm256_maskstore_ps(&row + first, mask(), values);
  }
};

template <class Work>
[[gnu::flatten]] void along(long size, Work work) {
  for (long first = 0; first + 8 <= size; first += 8) work(Columns{first, 8});
  if (size % 8) work(Columns{size / 8 * 8, size % 8});
}

float sum(__m256 x) { return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])); }

__m256 sigmoid(__m256 x) { return 1 / (1 + exponential(_mm256_min_ps(all(88), -x))); }

struct Turn {
  __m256 cos, sin;
};

// x = n · π/2 + r, with π/2 in three parts so that large angles stay exact, and Taylor's series in r.
Turn turn(__m256 x) {
  __m256 n = nearest(x * 0.636619772f), r = x;
  for (float part : {1.57079637f, -4.37113883e-8f, -1.71512451e-15f}) r = _mm256_fnmadd_ps(n, all(part), r);
  __m256 cos = all(1), sin = all(1);
#pragma GCC unroll 5
  for (float k : {10, 8, 6, 4, 2})
    cos = 1 - cos * (r * r * (1 / (k * (k - 1)))), sin = 1 - sin * (r * r * (1 / (k * (k + 1))));
  auto bit = [](__m256 n, int place) {  // as the sign, by which a blend chooses
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(n), 31 - place));
  };
  __m256 across = _mm256_blendv_ps(cos, sin * r, bit(n, 0)), up = _mm256_blendv_ps(sin * r, cos, bit(n, 0));
  return {_mm256_blendv_ps(across, -across, bit(n + 1, 1)), _mm256_blendv_ps(up, -up, bit(n, 1))};
}
}  // namespace

struct Norm {
  Matrix x, weight, out, scale;
  long rows, size;
  double eps;
};

extern "C" void rms_norm(const Norm &p, int threads) {
  for_each_row(p.rows, p.size, threads, [=](long row) {
    __m256 squares = {};
    along(p.size, [&](Columns c) { squares += c.read(p.x(row)) * c.read(p.x(row)); });
    float scale = p.scale(row) = 1 / std::sqrt(sum(squares) / p.size + float(p.eps));
    along(p.size, [&](Columns c) { c.write(p.out(row), c.read(p.x(row)) * scale * c.read(p.weight(0))); });
  });
}

struct NormGradient {
  Matrix x, weight, scale, of_out, of_x, of_weight;  // the last has a row for each thread
  long rows, size;
};

// With y = x · scale and g = weight · ∂/∂out, ∂/∂x = scale · (g − y · mean(g · y)).
extern "C" void rms_norm_gradient(const NormGradient &p, int threads) {
  for_each_row(p.rows, p.size, threads, [=](long row) {
    float scale = p.scale(row), &of_weight = p.of_weight(omp_get_thread_num());
    __m256 dots = {};
    along(p.size, [&](Columns c) {
      __m256 own = c.read(p.of_out(row)) * c.read(p.x(row)) * scale;
      c.write(of_weight, c.read(of_weight) + own);
      dots += own * c.read(p.weight(0));
    });
    float pull = sum(dots) / p.size * scale;
    along(p.size, [&](Columns c) {
      c.write(p.of_x(row), (c.read(p.of_out(row)) * c.read(p.weight(0)) - c.read(p.x(row)) * pull) * scale);
    });
  });
}

struct Swiglu {
  Matrix gate, linear, out;
  long rows, size;
};

extern "C" void swiglu(const Swiglu &p, int threads) {
  for_each_row(p.rows, p.size, threads, [=](long row) {
    along(p.size, [&](Columns c) {
      __m256 gate = c.read(p.gate(row));
      c.write(p.out(row), gate * sigmoid(gate) * c.read(p.linear(row)));
    });
  });
}

struct SwigluGradient {
  Matrix gate, linear, of_out, of_gate, of_linear;
  long rows, size;
};

extern "C" void swiglu_gradient(const SwigluGradient &p, int threads) {
  for_each_row(p.rows, p.size, threads, [=](long row) {
    along(p.size, [&](Columns c) {
      __m256 gate = c.read(p.gate(row)), share = sigmoid(gate), grad = c.read(p.of_out(row)) * share;
      c.write(p.of_gate(row), grad * c.read(p.linear(row)) * (1 + gate * (1 - share)));
      c.write(p.of_linear(row), grad * gate);
    });
  });
}

struct Rope {
  Matrix x, angles, out;
  long rows, heads, head_dim, is_transposed;
};

// Column i is paired with column i + head_dim / 2.
extern "C" void rope(const Rope &p, int threads) {
  for_each_row(p.rows, p.heads * p.head_dim, threads, [=](long row) {
    long half = p.head_dim / 2;
    along(half, [&](Columns c) {
      Turn low = turn(c.read(p.angles(row))), high = turn(c.read(p.angles(row, half)));
      __m256 down = p.is_transposed ? high.sin : -low.sin, up = p.is_transposed ? -low.sin : high.sin;
      for (long head = 0; head < p.heads; head++) {
        float *x = &p.x(row, head), *out = &p.out(row, head);
        c.write(out[0], c.read(x[0]) * low.cos + c.read(x[half]) * down);
        c.write(out[half], c.read(x[half]) * high.cos + c.read(x[0]) * up);
      }
    });
  });
}

// models/logprobs.py defines what these two compute.
struct Logits {
  Matrix logits;
  Strided<long> targets;
  Matrix terms;
  long rows, size;
  double temperature;
};

extern "C" void logit_statistics(const Logits &p, int threads) {
  for_each_row(p.rows, p.size, threads, [=](long row) {
    float logit_scale = 1 / p.temperature, &logits = p.logits(row), top = -INFINITY;
    __m256 tops = all(top), total = {}, moment = {};
    along(p.size, [&](Columns c) { tops = _mm256_max_ps(tops, c.read(logits, -INFINITY)); });
    for (long lane = 0; lane < 8; lane++) top = max(top, tops[lane] * logit_scale);
    double totals = 0, moments = 0;  // a long sum in float32 would stop noticing the rarest tokens
    for (long first = 0; first < p.size; first += 256, total = moment = all(0)) {
      along(min(256L, p.size - first), [&](Columns c) {
        __m256 below = _mm256_max_ps(all(-100), c.read((&logits)[first], -INFINITY) * logit_scale - top);
        __m256 weight = exponential(below);
        total += weight, moment += weight * below;
      });
      totals += sum(total), moments += sum(moment);
    }
    long target = p.targets(row);
    p.terms(0, row) = 0 <= target && target < p.size ? p.logits(row, target) * logit_scale : 0;
    p.terms(1, row) = top, p.terms(2, row) = totals, p.terms(3, row) = moments;
  });
}

extern "C" void logit_gradient(const Logits &p, int threads) {
  for_each_row(p.rows, p.size, threads, [=](long row) {
    float logit_scale = 1 / p.temperature, shift = p.terms(1, row), scale = p.terms(2, row);
    float mean = p.terms(3, row), slope = p.terms(4, row);
    along(p.size, [&](Columns c) {
      __m256 z = c.read(p.logits(row)) * logit_scale;
      c.write(p.logits(row), exponential(z - shift) * (scale + (z - mean) * slope));
    });
    long target = p.targets(row);
    if (0 <= target && target < p.size) p.logits(row, target) += p.terms(0, row);
  });
}
