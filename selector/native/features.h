// What a model sees of a problem. features.py names the values, in this order.
//
// Sizes are at most 2^31 and tensors at most 2^48 elements, so whole numbers fit in 64 bits.
// Quantities that may not, such as FLOPs, are doubles.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace kernelpick {

using Size = std::int64_t;
using Pair = std::array<Size, 2>;
using Shape = std::array<Size, 4>;
using Features = std::vector<float>;

struct Element {
  Size bytes;
  bool bfloat16;
};

inline Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }
inline Size alignment(Size size) { return size & -size; }
inline double fill(Size size, Size tile) { return double(size) / (ceil_div(size, tile) * tile); }

template <typename... Values>
void append(Features& features, Values... values) {
  features.insert(features.end(), {static_cast<float>(values)...});
}

// Of the equivalent batch of products. A wave is one tile of the result for each of the device's
// `units`, its threads or multiprocessors.
inline Features product_features(Size m, Size n, Size k, Size count, double bytes, Element element,
                                 Size units) {
  Features features;
  features.reserve(96);
  const double flops = 2.0 * m * n * k * count;
  append(features, m, n, k, count, flops, bytes, flops / bytes, element.bytes, element.bfloat16);
  append(features, alignment(m), alignment(n), alignment(k), fill(n, 16), fill(n, 64), fill(m, 64));
  for (const Size tile : {64, 128}) {
    const Size tiles = count * ceil_div(m, tile) * ceil_div(n, tile);
    append(features, double(tiles) / units, double((tiles - 1) % units + 1) / units);
  }
  append(features, fill(m, 128) * fill(n, 128));
  return features;
}

inline Features conv_features(Shape input, Shape weight, Shape output, Pair stride,
                              std::array<Pair, 2> padding, Pair dilation, Size groups, bool nhwc,
                              bool max_pool, Element element, Size units) {
  const Size n = std::max<Size>(input[0], 1), c = input[1], h = input[2], w = input[3];
  const auto [k, group_c, r, s] = weight;
  const Size pixels = output[2] * output[3], group_k = k / groups, depth = group_c * r * s;
  const Size x_bytes = n * c * h * w * element.bytes, w_bytes = k * depth * element.bytes;
  const Size y_bytes = n * k * pixels * element.bytes;
  // A dilated convolution is tiled as that many interleaved smaller ones.
  const double phases = double(dilation[0]) * dilation[1];
  const auto tiles = [&](Size side) {
    return phases * ceil_div(ceil_div(output[2], dilation[0]), side) *
           ceil_div(ceil_div(output[3], dilation[1]), side);
  };

  Features features = product_features(n * pixels, group_k, depth, groups,
                                       x_bytes + w_bytes + y_bytes, element, units);
  append(features, n, c, h, w, k, r, s, stride[0], stride[1], padding[0][0], padding[1][0], phases);
  append(features, groups, nhwc, max_pool, group_c, r * s, output[2], output[3], pixels);
  append(features, x_bytes, w_bytes, y_bytes, alignment(n), alignment(group_c), alignment(pixels));
  append(features, double(group_k) / group_c, double(group_c) * group_k / (group_c + group_k));
  append(features, n * tiles(2), n * tiles(4), n * tiles(6));
  for (Size side = 2; side <= 6; ++side) append(features, pixels / (side * side * tiles(side)));
  append(features, tiles(4) / tiles(6), tiles(4) / tiles(5), tiles(6) / tiles(5));
  append(features, double(pixels) * depth * groups * element.bytes);
  // A tree cannot divide, and libraries' rules turn on such products and ratios.
  const double rows = n * pixels, area = h * w, flops = 2 * rows * k * depth;
  append(features, flops / n, double(x_bytes + w_bytes + y_bytes) / n, pixels * group_k, rows * k);
  append(features, rows * depth * groups, depth / rows, group_k / rows, double(depth) / group_k);
  append(features, double(pixels) / n, double(depth) / pixels, double(group_k) / pixels, area);
  append(features, double(h) / w, flops / (r * s), n * c, n * k, double(output[2]) * stride[0] / h);
  append(features, fill(pixels, 64), fill(group_c, 8), fill(group_k, 32), fill(r, 3) * fill(s, 3));
  append(features, fill(r, 2) * fill(s, 2), alignment(group_c | group_k));
  return features;
}

inline Features matmul_features(Shape sizes, bool trans_a, bool trans_b, bool constant_b,
                                Element element, Size units) {
  for (Size& size : sizes) size = std::max<Size>(size, 1);
  const auto [batch, m, n, k] = sizes;
  const double bytes = double(batch) * (m * k + k * n + m * n) * element.bytes;
  Features features = product_features(m, n, k, batch, bytes, element, units);
  append(features, trans_a, trans_b, constant_b, m * k, k * n, m * n, double(m) * n * k);
  append(features, std::min({m, n, k}), std::max({m, n, k}), double(k) * k / (m * n), double(m) / n);
  return features;
}

}  // namespace kernelpick
