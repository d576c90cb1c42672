// Up to four filters, as in a network's last layer. They would leave most of a vector empty, so
// the channels go across the vectors, and each output is the sum of a vector's lanes.
#include "core/balance.h"
#include "core/conv.h"

namespace kp::KP_ISA {
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>, kMostFilters = 4;

// The pixels whose sums stay in registers.
constexpr Index run_width(Index filters, Index registers) { return registers / 2 / filters; }

template <int K>
class Dots final : public ConvAlgorithm<float> {
  static constexpr int kWidth = run_width(K, kRegisters), kSums = (kWidth * K + L - 1) / L * L;

 public:
  // Filters are laid out as [tap][vector of channels][filter][lane].
  explicit Dots(const ConvSetup<float>& setup) : g(setup), tap_size_(round_up(g.c, L) * K) {
    filters_ = g.weights->get<float>(g.taps() * tap_size_, [&](float* to) {
      zero(to, g.taps() * tap_size_);
      const float* from = g.filters;
      for (Index k = 0; k < K; ++k)
        for (Index c = 0; c < g.c; ++c)
          for (Index tap = 0; tap < g.taps(); ++tap) to[tap * tap_size_ + (c / L * K + k) * L + c % L] = *from++;
    });
    for (int i = 0; g.biases && i < kSums; ++i) biases_[i] = g.biases[i % K];
  }

  Index workspace() const override { return 0; }

  void run(Index images, const float* x, const float* residual, float* y, std::byte*) const override {
    const Index across = ceil_div(g.out_w, kWidth);
    balanced(g.threads, images * g.out_h * across, 1, [&](int, Range runs) {
      for (Pixel at(runs.begin, g.out_h, across); runs.size(); ++runs.begin, at.advance(1, g.out_h, across)) {
        const Index first = at.column * kWidth, left = first * g.stride_w - g.pad_left;
        const Index right = left + (kWidth - 1) * g.stride_w + (g.s - 1) * g.dilation_w;
        const float* image = x + at.image * g.h * g.w * g.c;
        V sums[kSums] = {};
        left >= 0 && right < g.w ? add_run<false>(sums, image, at.row, left) : add_run<true>(sums, image, at.row, left);
        const Index place = ((at.image * g.out_h + at.row) * g.out_w + first) * K;
        finish(sums, std::min<Index>(kWidth, g.out_w - first) * K, residual ? residual + place : nullptr, y + place);
      }
    });
  }

 private:
  template <bool AtEdge>
  KP_INLINE void add_run(V (&sums)[kSums], const float* image, Index row, Index left) const {
    const Index step = g.stride_w * g.c;
    for (Index r = 0; r < g.r; ++r) {
      const Index h = row * g.stride_h - g.pad_top + r * g.dilation_h;
      for (Index s = 0; inside(h, g.h) && s < g.s; ++s) {
        const Index w = left + s * g.dilation_w;
        const float* tap = filters_ + (r * g.s + s) * tap_size_;
        each_vector<float>(g.c, [&](Index c, auto part) KP_LAMBDA {
          V weights[K];
          KP_UNROLL for (int k = 0; k < K; ++k) weights[k] = in_register(load(tap + c * K + k * L));
          const float* pixel = image + (h * g.w + w) * g.c + c;
          KP_UNROLL for (int i = 0; i < kWidth; ++i, pixel = opaque(pixel + step)) {
            if (AtEdge && !inside(w + i * g.stride_w, g.w)) continue;
            const V values = in_register(part.load(pixel));
            KP_UNROLL for (int k = 0; k < K; ++k) sums[i * K + k] += weights[k] * values;
          }
        });
      }
    }
  }

  // The sums lie in the order of the results.
  KP_INLINE void finish(V (&sums)[kSums], Index count, const float* residual, float* y) const {
    const Clamp<float> clamp(g.activation);
    KP_UNROLL for (int i = 0; i < kSums; i += L) {
      if (i >= count) break;
      const Part<float> part(count - i);
      const V total = lane_sums<float>(sums + i) + load(biases_ + i);
      part.store(y + i, clamp(residual ? total + part.load(residual + i) : total));
    }
    if (is_curved(g.activation)) activate(g.activation, y, 1, count, 0);
  }

  ConvSetup<float> g;
  Index tap_size_;
  const float* filters_;
  float biases_[kSums] = {};
};

class DotsKernel final : public ConvKernel {
 public:
  DotsKernel() : ConvKernel("implicit_gemm", "dots", kSummedInFloat32) {}

 private:
  Reason refuses(const Conv2d& p, const Machine&) const override {
    if (p.groups > 1 || p.k > kMostFilters) return {"it needs groups=1, and at most %g filters", double(kMostFilters)};
    return {};
  }
  // No instruction set has fewer than four lanes to share the channels.
  double error_bound(const Conv2d& p) const override { return sum_error(p.dtype, p.taps() * ceil_div(p.c, 4) + 16); }
  double packed_weights(const Conv2d& p, const Machine& machine) const override { return p.k * p.taps() * machine.padded(p.c); }
  Index tasks(const Conv2d& p, const Machine& machine) const override { return p.n * p.out_h * ceil_div(p.out_w, width(p, machine)); }
  double cycles(const Conv2d& p, const Machine& machine) const override {
    const double step = std::max(0.55 * p.k, 0.8) * width(p, machine);
    return tasks(p, machine) * (p.taps() * (machine.vectors(p.c) * step + 6) + 50);
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override {
    std::unique_ptr<Runner> runner;
    with_constant<kMostFilters>(spec.k, [&](auto filters) { runner = staged<Dots<decltype(filters)::value>>(spec); });
    return runner;
  }

  static Index width(const Conv2d& p, const Machine& machine) { return run_width(std::max<Index>(p.k, 1), machine.registers); }
};

}  // namespace

void add_implicit_dots(Catalog& catalog) { catalog.add<DotsKernel>(); }

}  // namespace kp::KP_ISA
