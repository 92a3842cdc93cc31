// Attention over blocks of keys, which may lie in pages. Sixteen queries of one key head go side by side, so the
// softmax needs no sum across a vector.
#pragma once
#include "tile.h"

constexpr long MOST_HEAD_DIM = 256, MOST_KEYS = 16 * ROWS;

// Query rows `rows[first : first + count]` see key positions `start` to `stop`, through `pages[table:]`.
// In a causal block the queries are the last of those positions. Causal blocks come first, and share no query.
struct Block {
  long first, count, table, start, stop, causal;
};

struct Attention {
  Matrix query, key, value, out, lse;
  Strided<long> blocks, rows, pages;
  long block_count, page_size, heads, groups, head_dim;
  double scale;
};

struct AttentionGradient : Attention {
  Matrix of_out, of_query, of_keys, of_values;  // the last two are [threads, keys × groups, padded head_dim]
};

namespace {
using Lanes = float[LANES];
Matrix as_matrix(Lanes *rows) { return {*rows, LANES, 1}; }

// `tile`, for any number of rows.
[[gnu::noinline]] void tiles(Matrix c, Matrix a, Matrix b, long rows, long depth, bool adds) {
  for (long top = 0; top < rows; top += ROWS) tile(c.from(top, 0), a.from(top, 0), b, rows - top, depth, adds);
}

struct Queries {
  const Attention &p;
  const Block &block;
  long group, count, row[LANES], head[LANES], stop[LANES];

  Queries(const Attention &p, const Block &block, long group, long first) : p(p), block(block), group(group) {
    long each = p.heads / p.groups;
    count = min(LANES, block.count * each - first);
    for (long lane = 0; lane < LANES; lane++) {
      long number = first + min(lane, count - 1);
      row[lane] = p.rows(block.first + number / each), head[lane] = group * each + number % each;
      stop[lane] = block.stop - (block.causal ? block.count - 1 - number / each : 0);
    }
    for (long key = 0, slot = slot_at(block.start), size = run_at(block.start); key < size; key++)
      for (long i = 0; i < p.head_dim; i += 16) __builtin_prefetch(&p.key(slot + key, group) + i, 0, 2);
  }

  float *of(Matrix tensor, long lane) const { return &tensor(row[lane], head[lane]); }

  void read(Lanes *columns, Matrix tensor, float factor = 1) const {
    if (count < LANES) std::fill_n(*columns, p.head_dim * LANES, 0.f);
    transpose([=](long i) { return columns[i]; }, [&](long lane) { return of(tensor, lane); }, p.head_dim, count);
    if (factor != 1) multiply(columns, all(factor), all(factor));
  }

  void write(Matrix tensor, Lanes *columns) const {
    transpose([&](long lane) { return of(tensor, lane); }, [=](long i) { return columns[i]; }, count, p.head_dim);
  }

  void multiply(Lanes *columns, __m256 left, __m256 right) const {
    for (long i = 0, size = p.head_dim; i < size; i++) eight(columns[i][0]) *= left, eight(columns[i][8]) *= right;
  }

  long slot_at(long position) const {
    return p.pages(block.table + position / p.page_size) * p.page_size + position % p.page_size;
  }

  // The number of adjacent keys that are taken together from here on.
  long run_at(long position) const {
    return min({MOST_KEYS, stop[LANES - 1] - position, p.page_size - position % p.page_size});
  }

  // Calls visit(first slot, number of keys, the keys, their values, their scores) for each run.
  template <class Visit>
  void for_each_run(Lanes *query, Visit visit) const {
    alignas(64) Lanes scores[MOST_KEYS];
    for (long start = block.start, size; (size = run_at(start)) > 0; start += size) {
      long slot = slot_at(start), coming = run_at(start + size), next = coming ? slot_at(start + size) : 0;
      Matrix keys{&p.key(slot, group), p.key.down, 1}, values{&p.value(slot, group), p.value.down, 1};
      for (long top = 0; top < size; top += ROWS) {
        for (long key = top; key < min(size, top + ROWS); key++)
          for (long i = 0; i < p.head_dim; i += 16) __builtin_prefetch(&values(key, i), 0, 2);
        tile(as_matrix(scores + top), keys.from(top, 0), as_matrix(query), size - top, p.head_dim, false,
             &p.key(next + top, group), min(ROWS, coming - top));
      }
      for (long lane = 0; lane < count; lane++)
        for (long key = max(0L, stop[lane] - start); key < size; key++) scores[key][lane] = -INFINITY;
      visit(slot, size, keys, values, scores);
    }
  }
};

// Threads take turns, so a run repeats exactly. A block that is not causal adds to earlier ones, and waits for them.
template <class Work>
void for_all_queries(const Attention &p, int threads, Work work) {
#pragma omp parallel num_threads(threads)
  for (long number = 0, task = 0; number < p.block_count; number++) {
    const Block &block = (Block &)p.blocks(number);
    if (!block.causal) {
#pragma omp barrier
    }
    // One query's groups lie side by side in memory, which one thread reads faster.
    bool is_one_task = block.count == 1 && p.block_count >= 4 * threads;
    for (long group = 0; group < p.groups; group++)
      for (long first = 0; first < block.count * (p.heads / p.groups); first += LANES)
        if ((is_one_task ? number : task++) % omp_get_num_threads() == omp_get_thread_num())
          work(Queries(p, block, group, first));
  }
}

void attend(const Attention &p, const Queries &q) {
  // The result is sums / total, and its log-sum-exp is top + log(total).
  alignas(64) Lanes query[MOST_HEAD_DIM], sums[MOST_HEAD_DIM], top, total;
  q.read(query, p.query, p.scale);
  if (q.block.causal) std::fill_n(*sums, p.head_dim * LANES, 0.f);
  else q.read(sums, p.out);
  for (long lane = 0; lane < LANES; lane++)
    top[lane] = q.block.causal ? -INFINITY : *q.of(p.lse, lane), total[lane] = !q.block.causal;
  q.for_each_run(query, [&](long, long size, Matrix, Matrix values, Lanes *scores) {
    for (long half = 0; half < q.count; half += 8) {
      __m256 highest = eight(top[half]), sum = {};
      for (long key = 0; key < size; key++) highest = _mm256_max_ps(highest, eight(scores[key][half]));
      for (long key = 0; key < size; key++)
        sum += eight(scores[key][half]) = exponential(eight(scores[key][half]) - highest);
      __m256 shrink = exponential(eight(top[half]) - highest);
      eight(top[half]) = highest, eight(total[half]) = eight(total[half]) * shrink + sum;
      for (long i = 0; i < p.head_dim; i++) eight(sums[i][half]) *= shrink;
    }
    tiles(as_matrix(sums), values.transposed(), as_matrix(scores), p.head_dim, size, true);
  });
  q.multiply(sums, 1 / eight(total[0]), 1 / eight(total[8]));
  q.write(p.out, sums);
  for (long lane = 0; lane < q.count; lane++) *q.of(p.lse, lane) = top[lane] + std::log(total[lane]);
}

// With weights w = exp(score − lse), ∂/∂score = w · (∂/∂w − Σ out · ∂/∂out).
void differentiate(const AttentionGradient &p, const Queries &q) {
  alignas(64) Lanes query[MOST_HEAD_DIM], of_out[MOST_HEAD_DIM], of_query[MOST_HEAD_DIM], of_scores[MOST_KEYS];
  alignas(64) Lanes lse = {}, mean = {};
  alignas(64) float query_rows[LANES][MOST_HEAD_DIM], of_out_rows[LANES][MOST_HEAD_DIM];
  float scale = p.scale;
  q.read(query, p.query, scale), q.read(of_out, p.of_out);
  q.read(of_query, p.of_query);
  for (long lane = 0; lane < q.count; lane++) {
    float *own = q.of(p.query, lane), *out = q.of(p.out, lane), *grad = q.of(p.of_out, lane), sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long i = 0; i < p.head_dim; i++)
      query_rows[lane][i] = own[i], of_out_rows[lane][i] = grad[i], sum += out[i] * grad[i];
    for (long i = p.head_dim; i % LANES; i++) query_rows[lane][i] = of_out_rows[lane][i] = 0;
    lse[lane] = *q.of(p.lse, lane), mean[lane] = sum;
  }
  q.for_each_run(query, [&](long slot, long size, Matrix keys, Matrix values, Lanes *weights) {
    tiles(as_matrix(of_scores), values, as_matrix(of_out), size, p.head_dim, false);
    for (long key = 0; key < size; key++)
      for (long half = 0; half < q.count; half += 8) {
        eight(weights[key][half]) = exponential(eight(weights[key][half]) - eight(lse[half]));
        __m256 centred = eight(of_scores[key][half]) - eight(mean[half]);
        eight(of_scores[key][half]) = eight(weights[key][half]) * centred * scale;
      }
    tiles(as_matrix(of_query), keys.transposed(), as_matrix(of_scores), p.head_dim, size, true);
    auto add = [&](Matrix totals, Lanes *factors, float *rows) {
      float *first = &totals(omp_get_thread_num(), slot * p.groups + q.group);
      long down = totals.across * p.groups;
      for (long i = 0; i < p.head_dim; i += LANES)
        tiles({first + i, down, 1}, as_matrix(factors), {rows + i, MOST_HEAD_DIM, 1}, size, q.count, true);
    };
    add(p.of_keys, of_scores, *query_rows), add(p.of_values, weights, *of_out_rows);
  });
  q.write(p.of_query, of_query);
}
}  // namespace

extern "C" void attention(const Attention &p, int threads) {
  for_all_queries(p, threads, [&](const Queries &q) { attend(p, q); });
}

extern "C" void attention_gradient(const AttentionGradient &p, int threads) {
  for_all_queries(p, threads, [&](const Queries &q) { differentiate(p, q); });
}
