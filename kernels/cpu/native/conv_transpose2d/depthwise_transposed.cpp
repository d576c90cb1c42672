// Each channel by itself, as in learned or bilinear upsampling, with channels across the lanes.
#include "conv_transpose2d/reach.h"
#include "conv_transpose2d/transposed_kernel.h"
#include "core/balance.h"

namespace kp::KP_ISA {
namespace {

constexpr int L = kLanes<float>;

class DepthwiseTransposed final : public ConvAlgorithm<float> {
 public:
  explicit DepthwiseTransposed(const ConvSetup<float>& setup) : g(setup), down_(TransposedAxis::down(g)), across_(TransposedAxis::across(g)) {
    filters_ = g.weights->get<float>(g.taps() * g.c, [&](float* to) {
      for (Index tap = 0; tap < g.taps(); ++tap)
        for (Index c = 0; c < g.c; ++c) *to++ = g.filters[c * g.taps() + tap];
    });
  }

  Index workspace() const override { return 0; }

  void run(Index images, const float* x, const float* residual, float* y, std::byte*) const override {
    balanced(g.threads, images * g.pixels(), 1, [&](int, Range some) {
      Pixel at(some.begin, g.out_h, g.out_w);
      for (Index pixel = some.begin, count; pixel < some.end; pixel += count, at.advance(count, g.out_h, g.out_w)) {
        count = std::min(some.end - pixel, g.out_w - at.column);
        run_row(x + at.image * g.input_size(), at, count, residual ? residual + pixel * g.c : nullptr, y + pixel * g.c);
      }
    });
  }

 private:
  // `count` outputs along a row.
  void run_row(const float* image, Pixel first, Index count, const float* residual, float* y) const {
    const Clamp<float> clamp(g.activation);
    const Reach::Terms rows = down_.at(first.row);
    const Index channels = g.c, up = down_.axis.gap * g.w * channels, back = across_.axis.gap * channels;
    const Index next_row = down_.axis.tap_step * g.s * channels, next_tap = across_.axis.tap_step * channels;
    const float* const biases = g.biases;
    Index strides = first.column / g.stride_w, rest = first.column % g.stride_w;
    for (Index at = 0; at < count * channels; at += channels) {
      const Reach::Terms columns = across_.at(strides, rest);
      if (++rest == g.stride_w) ++strides, rest = 0;
      const float *values = image + (rows.input * g.w + columns.input) * channels, *weights = filters_ + (rows.tap * g.s + columns.tap) * channels;
      const auto sum_vectors = [&](auto vectors, Index c, auto part) KP_LAMBDA {
        constexpr int kVectors = decltype(vectors)::value;
        Vec<float> sums[kVectors] = {};
        for (Index i = 0; i < rows.count; ++i)
          for (Index j = 0; j < columns.count; ++j) {
            const float *value = values + c - i * up - j * back, *weight = weights + c + i * next_row + j * next_tap;
            KP_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += part.load(value + v * L) * part.load(weight + v * L);
          }
        KP_UNROLL for (int v = 0; v < kVectors; ++v, c += L) {
          if (biases) sums[v] += part.load(biases + c);
          if (residual) sums[v] += part.load(residual + at + c);
          part.store(y + at + c, clamp(sums[v]));
        }
      };
      Index c = 0;
      for (; c + 4 * L <= channels; c += 4 * L) sum_vectors(std::integral_constant<int, 4>{}, c, Whole<float>{});
      for (; c < channels; c += L) sum_vectors(std::integral_constant<int, 1>{}, c, Part<float>(channels - c));
      if (is_curved(g.activation)) activate(g.activation, y + at, 1, channels, 0);
    }
  }

  ConvSetup<float> g;
  Reach down_, across_;
  const float* filters_;  // [tap][channel]
};

class DepthwiseTransposedKernel final : public TransposedKernel {
 public:
  DepthwiseTransposedKernel() : TransposedKernel("depthwise", "", kSummedInFloat32) {}

 private:
  Reason refuses(const Conv2d& p, const Machine&) const override {
    return p.k != p.groups || p.c != p.groups ? "it needs one input and one output channel in each group" : Reason();
  }
  double error_bound(const Conv2d& p) const override { return sum_error(p.dtype, transposed_depth(p)); }
  double cycles(const Conv2d& p, const Machine& machine) const override {
    return double(p.n) * machine.vectors(p.c) * (1.5 * p.h * p.w * p.taps() + 3.0 * p.pixels()) + 20.0 * p.n * p.pixels();
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override { return staged<DepthwiseTransposed>(spec); }
};

}  // namespace

void add_depthwise_transposed(Catalog& catalog) { catalog.add<DepthwiseTransposedKernel>(); }

}  // namespace kp::KP_ISA
