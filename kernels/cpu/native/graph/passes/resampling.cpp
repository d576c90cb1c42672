// Pooling, resizing and edge padding of channels-last images and volumes, from tables of taps.
#include "graph/passes/windows.h"

namespace kp::KP_ISA {
namespace {

using V = Vec<float>;

// So many vectors of one pixel's channels. Tap positions are offsets here.
template <bool kMaximum, int kVectors, class Lanes>
KP_INLINE void resample(const float* x, Window down, Window across, float* y, Lanes part) {
  V values[kVectors];
  KP_UNROLL for (V& value : values) value = no_taps<kMaximum>();
  for (const Tap* row = down.begin; row < down.end; ++row) {
    for (const Tap* column = across.begin; column < across.end; ++column) {
      const float* pixel = x + row->position + column->position;
      KP_UNROLL for (int v = 0; v < kVectors; ++v)
        values[v] = with_tap<kMaximum>(values[v], part.load(pixel + v * kLanes<float>), row->weight * column->weight);
    }
  }
  KP_UNROLL for (int v = 0; v < kVectors; ++v) part.store(y + v * kLanes<float>, values[v]);
}

class ResamplingRunner final : public Runner {
 public:
  ResamplingRunner(const graph::Resampling& resampling, int threads)
      : g(resampling), down_(row_taps(g)), across_(strided_taps(g, g.taps.size() - 1)) {
    const double taps = double(down_.taps.size()) * across_.taps.size();
    threads_ = team_for(8 * taps * g.x.shape[0] * (g.x.shape[1] + kLanes<float>), threads);
  }

  Index workspace() const override { return 0; }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte*) const override {
    parallel(threads_, [&](int thread) {
      const Range mine = share({0, g.x.shape[0] * down_.outputs() * across_.outputs()}, threads_, thread);
      if (g.maximum) run_pixels<true>(mine, floats(inputs[0]), floats(outputs[0]));
      else run_pixels<false>(mine, floats(inputs[0]), floats(outputs[0]));
    });
  }

 private:
  template <bool kMaximum>
  void run_pixels(Range pixels, const float* x, float* y) const {
    constexpr Index L = kLanes<float>;
    const Index channels = g.x.shape[1], height = down_.outputs(), width = across_.outputs(), step = g.result.strides.back();
    for (Index line = pixels.begin / width; line * width < pixels.end; ++line) {
      const float* image = x + line / height * g.x.strides[0];
      float* row = y + line / height * g.result.strides[0] + row_offset(g.result, line % height);
      const Window down(down_, line % height);
      const Index end = std::min(width, pixels.end - line * width);
      for (Index column = std::max<Index>(0, pixels.begin - line * width); column < end; ++column) {
        const Window across(across_, column);
        float* to = row + column * step;
        Index c = 0;
        for (; c + 4 * L <= channels; c += 4 * L) resample<kMaximum, 4>(image + c, down, across, to + c, Whole<float>{});
        for (; c < channels; c += L) resample<kMaximum, 1>(image + c, down, across, to + c, Part<float>(channels - c));
      }
    }
  }

  graph::Resampling g;
  graph::Taps down_, across_;
  int threads_;
};

}  // namespace

std::unique_ptr<Runner> plan_resampling(const graph::Resampling& resampling, int threads) {
  if (resampling.planar) return plan_planar_resampling(resampling, threads);
  return std::make_unique<ResamplingRunner>(resampling, threads);
}

}  // namespace kp::KP_ISA
