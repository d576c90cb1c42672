// Depthwise convolution, with channels across the lanes. A run of outputs along a row stays in
// registers, and each input that it needs is loaded once for each row of the filter.
#include "core/channelwise.h"

namespace kp::KP_ISA {
namespace {

constexpr int L = kLanes<float>;

// The run's inputs are `dilation` apart. So are its outputs, since then the stride is 1.
template <int S, int Stride, int Width, bool Edge>
void convolve_run(const ConvSetup<float>& g, const float* filters, const Run<float>& run) {
  constexpr int kInputs = kRunInputs<S, Stride, Width>;
  const Index across = g.dilation_w * g.c, down = g.dilation_h * g.w * g.c, taps = g.r * S;
  std::uint64_t present = 0;
  for (int j = 0; j < kInputs && Edge; ++j)
    present |= std::uint64_t(inside(run.left + j * g.dilation_w, g.w)) << j;
  for (Index c = run.channels.begin; c < run.channels.end; c += L) {
    const Part<float> part(run.channels.end - c);
    run.next.fetch();
    Vec<float> sum[Width] = {};
    const float *weights = filters + c * taps + run.filter_rows.begin * S * L, *line = run.x + c;
    for (Index rows = run.filter_rows.size(); rows > 0; --rows, weights += S * L, line += down) {
      Vec<float> weight[S];
      KP_UNROLL for (int s = 0; s < S; ++s) weight[s] = load(weights + s * L);
      const float* at = line;
      const std::uint64_t wanted = opaque(present);
      _Pragma("GCC unroll 64") for (int j = 0; j < kInputs; ++j, at = opaque(at + across)) {
        if (Edge && __builtin_expect(!(wanted >> j & 1), 0)) continue;
        add_taps<Stride>(sum, weight, j, part.load(at));
      }
    }
    finish(g, sum, run, c, across, part);
  }
}

class Depthwise final : public Channelwise<float> {
 public:
  explicit Depthwise(const ConvSetup<float>& setup)
      : Channelwise(setup, 1, [](Index c, Index) { return std::pair(c, 0); }) {
    with_run_width([&](auto width) { choose<decltype(width)::value>(); });
  }

 private:
  template <int Width>
  void choose() {
    with_constant<3>(g.s / 2, [&](auto half) {
      with_constant<2>(g.stride_w, [&](auto stride) {
        constexpr int S = 2 * decltype(half)::value + 1, Stride = decltype(stride)::value;
        use(Width, g.dilation_w, convolve_run<S, Stride, Width, false>, convolve_run<S, Stride, Width, true>);
      });
    });
  }
};

class DepthwiseKernel final : public ChannelwiseKernel {
 public:
  DepthwiseKernel() : ChannelwiseKernel("depthwise", "runs", kSummedInFloat32) {}

 private:
  Reason refuses(const Conv2d& p, const Machine&) const override {
    if (p.k != p.groups || p.c != p.groups) return "it needs one input and one output channel in each group";
    if ((p.s != 3 && p.s != 5 && p.s != 7) || !steps_suit_a_run(p))
      return "it needs a filter 3, 5 or 7 wide, and stride 1, or 2 with no dilation";
    return {};
  }
  double cycles(const Conv2d& p, const Machine& machine) const override {
    return vectors(p, machine) * (0.6 * p.depth() + 2);
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override { return staged<Depthwise>(spec); }
};

}  // namespace

void add_depthwise(Catalog& catalog) { catalog.add<DepthwiseKernel>(); }

}  // namespace kp::KP_ISA
