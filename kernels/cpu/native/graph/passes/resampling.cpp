// Pooling, resizing and edge padding of channels-last images, from tables of taps.
#include "core/activation.h"
#include "graph/passes/table.h"

namespace kp::KP_ISA {
namespace {

using V = Vec<float>;
using Tap = graph::Taps::Tap;

struct Window {
  const Tap *begin, *end;
  Window(const graph::Taps& taps, Index output)
      : begin(taps.taps.data() + taps.starts[output]), end(taps.taps.data() + taps.starts[output + 1]) {}
};

// So many vectors of one pixel's channels. Tap positions are offsets here.
template <bool kMaximum, int kVectors, class Lanes>
KP_INLINE void resample(const float* x, Window down, Window across, float* y, Lanes part) {
  V values[kVectors];
  KP_UNROLL for (V& value : values) value = splat(kMaximum ? -std::numeric_limits<float>::infinity() : -0.f);
  for (const Tap* row = down.begin; row < down.end; ++row) {
    for (const Tap* column = across.begin; column < across.end; ++column) {
      const float* pixel = x + row->position + column->position;
      KP_UNROLL for (int v = 0; v < kVectors; ++v) {
        const V value = part.load(pixel + v * kLanes<float>);
        values[v] = kMaximum ? pool_max(value, values[v]) : values[v] + row->weight * column->weight * value;
      }
    }
  }
  KP_UNROLL for (int v = 0; v < kVectors; ++v) part.store(y + v * kLanes<float>, values[v]);
}

class ResamplingRunner final : public Runner {
 public:
  ResamplingRunner(const graph::Resampling& resampling, int threads) : g(resampling) {
    for (Tap& tap : g.down.taps) tap.position *= g.x.strides[2];
    for (Tap& tap : g.across.taps) tap.position *= g.x.strides[3];
    const double taps = double(g.down.taps.size()) * g.across.taps.size();
    threads_ = threads_for(8 * taps * g.x.shape[0] * (g.x.shape[1] + kLanes<float>), threads);
  }

  Index workspace() const override { return 0; }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte*) const override {
    parallel(threads_, [&](int thread) {
      const Range mine = share({0, g.x.shape[0] * g.down.outputs() * g.across.outputs()}, threads_, thread);
      if (g.maximum) run_pixels<true>(mine, floats(inputs[0]), floats(outputs[0]));
      else run_pixels<false>(mine, floats(inputs[0]), floats(outputs[0]));
    });
  }

 private:
  template <bool kMaximum>
  void run_pixels(Range pixels, const float* x, float* y) const {
    constexpr Index L = kLanes<float>;
    const Index channels = g.x.shape[1], height = g.down.outputs(), width = g.across.outputs(), step = g.result.strides[3];
    for (Index line = pixels.begin / width; line * width < pixels.end; ++line) {
      const float* image = x + line / height * g.x.strides[0];
      float* row = y + line / height * g.result.strides[0] + line % height * g.result.strides[2];
      const Window down(g.down, line % height);
      const Index end = std::min(width, pixels.end - line * width);
      for (Index column = std::max<Index>(0, pixels.begin - line * width); column < end; ++column) {
        const Window across(g.across, column);
        float* to = row + column * step;
        Index c = 0;
        for (; c + 4 * L <= channels; c += 4 * L) resample<kMaximum, 4>(image + c, down, across, to + c, Whole<float>{});
        for (; c < channels; c += L) resample<kMaximum, 1>(image + c, down, across, to + c, Part<float>(channels - c));
      }
    }
  }

  graph::Resampling g;
  int threads_;
};

}  // namespace

std::unique_ptr<Runner> plan_resampling(const graph::Resampling& resampling, int threads) {
  return std::make_unique<ResamplingRunner>(resampling, threads);
}

}  // namespace kp::KP_ISA
