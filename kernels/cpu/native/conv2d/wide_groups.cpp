// Groups of one vector, under a filter 3 wide. As in the depthwise kernel, a run of outputs stays
// in registers, so one broadcast of an input serves three taps, where a product would need three.
#include "core/channelwise.h"

namespace kp::KP_ISA {
namespace {

constexpr int L = kLanes<float>, S = 3;

template <int Stride, int Width>
void convolve_run(const ConvSetup<float>& g, const float* filters, const Run<float>& run) {
  constexpr int kInputs = kRunInputs<S, Stride, Width>;
  const Index across = g.dilation_w * g.c, down = g.dilation_h * g.w * g.c;
  // Pixels are often a power of two apart, and would share a set of the cache. So they are copied.
  alignas(kCacheLine) float held[kInputs * L] = {};
  Index first = 0, last = kInputs;
  while (first < last && run.left + first * g.dilation_w < 0) ++first;
  while (first < last && run.left + (last - 1) * g.dilation_w >= g.w) --last;
  for (Index c = run.channels.begin; c < run.channels.end; c += L) {
    run.next.fetch();
    Vec<float> sum[Width] = {};
    const float *weights = filters + (c * g.r + run.filter_rows.begin * L) * S * L, *line = run.x + c;
    for (Index rows = run.filter_rows.size(); rows > 0; --rows, weights += S * L * L, line += down) {
      for (Index j = first; j < last; ++j) store(held + j * L, load(line + j * across));
      const float* next = rows > 1 ? line + down : run.x + c + L;
      _Pragma("GCC unroll 1") for (int lane = 0; lane < L; ++lane) {
        for (int i = 0; i < ceil_div(kInputs, L); ++i, next += across) prefetch_to_l1(next);
        const float* inputs = opaque(held + lane);
        Vec<float> weight[S];
        KP_UNROLL for (int s = 0; s < S; ++s) {
          weight[s] = in_register(load(weights + (s * L + lane) * L));
          prefetch_to_l1(weights + ((S + s) * L + lane) * L);
        }
        KP_UNROLL for (int j = 0; j < kInputs; ++j) add_taps<Stride>(sum, weight, j, splat(inputs[j * L]));
      }
    }
    finish(g, sum, run, c, across, Part<float>(L));
  }
}

class WideGroups final : public Channelwise<float> {
 public:
  explicit WideGroups(const ConvSetup<float>& setup)
      : Channelwise(setup, kLanes<float>, [](Index k, Index j) { return std::pair(k, j); }) {
    with_run_width([&](auto width) {
      with_constant<2>(g.stride_w, [&](auto stride) {
        const Convolve convolve = convolve_run<decltype(stride)::value, decltype(width)::value>;
        use(width, g.dilation_w, convolve, convolve);
      });
    });
  }
};

class WideGroupsKernel final : public ChannelwiseKernel {
 public:
  WideGroupsKernel() : ChannelwiseKernel("grouped", "wide", kSummedInFloat32) {}

 private:
  Reason refuses(const Conv2d& p, const Machine& machine) const override {
    if (p.k != p.c || p.group_c() != machine.lanes)
      return {"it needs groups of %g inputs and %g outputs", double(machine.lanes), double(machine.lanes)};
    if (p.s != S || !steps_suit_a_run(p)) return "it needs a filter 3 wide, and stride 1, or 2 with no dilation";
    return {};
  }
  double cycles(const Conv2d& p, const Machine&) const override {
    const Index each = ceil_div(p.out_w, p.dilation_w);
    const double outputs = double(p.dilation_w) * std::min(round_up(each, 7), round_up(each, 8));
    return outputs * p.n * p.out_h * p.groups * (0.55 * p.depth() + 4);
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override { return staged<WideGroups>(spec); }
};

}  // namespace

void add_wide_groups(Catalog& catalog) { catalog.add<WideGroupsKernel>(); }

}  // namespace kp::KP_ISA
