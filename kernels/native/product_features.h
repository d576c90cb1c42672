// The features of any operation that amounts to a batch of matrix products.
#pragma once

#include "kernels/native/problem.h"

namespace kp {

// The largest power of two that divides `size`.
inline Index alignment(Index size) { return size & -size; }

// The share of whole tiles that `size` fills.
inline double fill(Index size, Index tile) { return double(size) / round_up(size, tile); }

// A wave is one tile of the result for each of the device's `units`.
inline void describe_products(Features& f, Index m, Index n, Index k, Index count, double bytes,
                              Dtype dtype, Index units) {
  const double flops = 2.0 * m * n * k * count;
  f.add("rows", m), f.add("columns", n), f.add("depth", k), f.add("count", count);
  f.add("flops", flops), f.add("bytes", bytes), f.add("intensity", flops / bytes);
  f.add("itemsize", traits(dtype).bytes), f.add("bfloat16", dtype == Dtype::bfloat16);
  f.add("rows_alignment", alignment(m));
  f.add("columns_alignment", alignment(n));
  f.add("depth_alignment", alignment(k));
  f.add("columns_fill_16", fill(n, 16));
  f.add("columns_fill_64", fill(n, 64));
  f.add("rows_fill_64", fill(m, 64));
  const auto waves = [&](Index tile, const char* all, const char* last) {
    const Index tiles = count * ceil_div(m, tile) * ceil_div(n, tile);
    f.add(all, double(tiles) / units), f.add(last, double((tiles - 1) % units + 1) / units);
  };
  waves(64, "waves_64", "last_wave_64");
  waves(128, "waves_128", "last_wave_128");
  f.add("tile_fill_128", fill(m, 128) * fill(n, 128));
}

}  // namespace kp
