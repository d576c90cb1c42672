// Pooling, resizing and edge padding of channels-last images and volumes, from tables of taps.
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

// With positions as offsets.
graph::Taps strided(graph::Taps taps, Index stride) {
  for (Tap& tap : taps.taps) tap.position *= stride;
  return taps;
}

// The taps of each row of each plane, so that a volume is read as a tall image. Positions are offsets.
graph::Taps stacked(const graph::Taps& planes, const graph::Taps& rows) {
  graph::Taps both;
  for (Index plane = 0; plane < planes.outputs(); ++plane) {
    for (Index row = 0; row < rows.outputs(); ++row) {
      const Window deep(planes, plane), down(rows, row);
      for (const Tap* a = deep.begin; a < deep.end; ++a)
        for (const Tap* b = down.begin; b < down.end; ++b) both.taps.push_back({a->position + b->position, a->weight * b->weight});
      both.starts.push_back(Index(both.taps.size()));
    }
  }
  return both;
}

class ResamplingRunner final : public Runner {
 public:
  ResamplingRunner(const graph::Resampling& resampling, int threads) : g(resampling) {
    const auto along = [&](std::size_t axis) { return strided(g.taps[axis], g.x.strides[2 + axis]); };
    down_ = g.taps.size() == 3 ? stacked(along(0), along(1)) : along(0);
    across_ = along(g.taps.size() - 1);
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
    // An image is one plane, whose stride is never used.
    const Index plane_rows = g.result.shape.end()[-2], row_step = g.result.strides.end()[-2], plane_step = g.result.strides[2];
    for (Index line = pixels.begin / width; line * width < pixels.end; ++line) {
      const float* image = x + line / height * g.x.strides[0];
      float* row = y + line / height * g.result.strides[0] + line % height / plane_rows * plane_step + line % plane_rows * row_step;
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
  return std::make_unique<ResamplingRunner>(resampling, threads);
}

}  // namespace kp::KP_ISA
