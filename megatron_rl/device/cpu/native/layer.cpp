// A dense layer in generation: the other kernels in a row, on scratch memory that stays in the cache.
#include "attention.cpp"
#include "matmul.cpp"
#include "rows.cpp"

struct Layer {
  Matrix x, out, angles, keys, values;  // x and out are contiguous; the cache is [slots, groups, head_dim]
  Strided<long> page;                   // where each row's key and value go
  Strided<int> place;
  Matrix norm, qkv, qkv_bias, query_norm, key_norm, projection, mlp_norm, up, down;  // one that it lacks has no data
  Strided<long> blocks, readers, pages;
  long block_count, page_size, rows, hidden, heads, groups, head_dim, inner;
  double eps, scale;
};

extern "C" void layer(const Layer &p, int threads) {
  long rows = p.rows, head_dim = p.head_dim, each = p.heads / p.groups, qkv_size = (p.heads + 2 * p.groups) * head_dim;
  std::vector<std::unique_ptr<float[]>> held;
  auto scratch = [&](long count, long size = 1) {
    return Matrix{held.emplace_back(new float[rows * count * size]).get(), count * size, size};
  };
  auto linear = [&](Matrix in, long inputs, Matrix weight, long outputs) {
    Matrix out = scratch(outputs);
    matmul({out, {in.data, inputs, 1}, weight.transposed(), rows, outputs, inputs, false}, threads);
    return out;
  };
  auto normalise = [&](Matrix in, Matrix weight, long count, long size) {
    Matrix out = scratch(count, size), scales = scratch(count);
    rms_norm({{in.data, size, 1}, weight, {out.data, size, 1}, {scales.data, 1}, rows * count, size, p.eps}, threads);
    return out;
  };
  auto add = [&](Matrix out, Matrix one, Matrix other, long size) {
    for (long row = 0; row < rows; row++)
      along(size, [&](Columns c) { c.write(out(row), c.read(one(row)) + c.read(other(row))); });
  };

  // Each group has its queries, then a key and a value.
  Matrix mixed = linear(normalise(p.x, p.norm, 1, p.hidden), p.hidden, p.qkv, qkv_size);
  if (p.qkv_bias.data) add(mixed, mixed, {p.qkv_bias.data, 0, 1}, qkv_size);
  auto part = [&](long row, long group, long number) { return &mixed(row, (group * (each + 2) + number) * head_dim); };
  auto with_rope = [&](long first, long count, Matrix norm) {
    Matrix own = scratch(p.groups * count, head_dim), out = scratch(p.groups * count, head_dim);
    for (long row = 0; row < rows; row++)
      for (long group = 0; group < p.groups; group++)
        std::copy_n(part(row, group, first), count * head_dim, &own(row, group * count));
    if (norm.data) own = normalise(own, norm, p.groups * count, head_dim);
    rope({own, p.angles, out, rows, p.groups * count, head_dim, false}, threads);
    return out;
  };
  Matrix query = with_rope(0, each, p.query_norm), key = with_rope(each, 1, p.key_norm);
  for (long row = 0; row < rows; row++)
    for (long group = 0, slot = p.page(row) * p.page_size + p.place(row); group < p.groups; group++) {
      std::copy_n(&key(row, group), head_dim, &p.keys(slot, group));
      std::copy_n(part(row, group, each + 1), head_dim, &p.values(slot, group));
    }
  Matrix seen = scratch(p.heads, head_dim), lse = scratch(p.heads);
  std::fill_n(seen.data, rows * seen.down, 0.f);  // a padding row reads nothing
  attention({query, p.keys, p.values, seen, lse, p.blocks, p.readers, p.pages, p.block_count, p.page_size, p.heads,
             p.groups, head_dim, p.scale},
            threads);
  add(p.out, p.x, linear(seen, seen.down, p.projection, p.hidden), p.hidden);

  Matrix both = linear(normalise(p.out, p.mlp_norm, 1, p.hidden), p.hidden, p.up, 2 * p.inner);
  Matrix gated = scratch(p.inner);
  swiglu({both, both.from(0, p.inner), gated, rows, p.inner}, threads);
  add(p.out, p.out, linear(gated, p.inner, p.down, p.hidden), p.hidden);
}
