// Groups of 1, 2, 4 or 8 channels, several to a vector, with any filter.
//
// Inputs stay in their lanes. Sum j collects, in lane i, what input channel i gives to output
// channel i ^ j, so the inner loop has no shuffle; a few at the end bring the sums home.
#include "core/channelwise.h"

namespace kp::KP_ISA {
namespace {

constexpr int kWidestGroup = 8;

template <int Bit>
struct Flip {
  static constexpr int lane(int i) { return i ^ Bit; }
};

template <int Count, class V>
KP_INLINE V fold(V* sums) {
  if constexpr (Count == 1) {
    return sums[0];
  } else {
    KP_UNROLL for (int j = 0; j < Count / 2; ++j)
      sums[j] += shuffle<Flip<Count / 2>>(sums[j + Count / 2], sums[j + Count / 2]);
    return fold<Count / 2>(sums);
  }
}

template <class T, int G, int Width, bool Edge>
void convolve_run(const ConvSetup<T>& g, const T* filters, const Run<T>& run) {
  constexpr int L = kLanes<T>;
  const Index channels = g.c, taps = g.taps(), columns = g.s, width = g.w, stride = g.stride_w;
  const Index across = stride * channels, dilation = g.dilation_w;
  for (Index c = run.channels.begin; c < run.channels.end; c += L) {
    const Part<T> part(channels - c);
    run.next.fetch();
    Vec<T> sum[Width][G] = {};
    const T* weights = filters + (c * taps + run.filter_rows.begin * columns * L) * G;
    for (Index r = 0; r < run.filter_rows.size(); ++r)
      for (Index s = 0; s < columns; ++s, weights += G * L) {
        const T* at = run.x + (r * g.dilation_h * width + s * dilation) * channels + c;
        Index column = run.left + s * dilation;
        const auto input = [&]() KP_LAMBDA {
          const bool present = !Edge || __builtin_expect(inside(column, width), 1);
          const Vec<T> value = present ? part.load(at) : Vec<T>{};
          at = opaque(at + across);
          if (Edge) column = opaque(column + stride);
          return value;
        };
        // The smaller of the two sets is held in registers.
        if constexpr (G < Width) {
          Vec<T> weight[G];
          KP_UNROLL for (int j = 0; j < G; ++j) weight[j] = load(weights + j * L);
          KP_UNROLL for (int i = 0; i < Width; ++i) {
            const Vec<T> value = input();
            KP_UNROLL for (int j = 0; j < G; ++j) sum[i][j] += weight[j] * value;
          }
        } else {
          Vec<T> value[Width];
          KP_UNROLL for (int i = 0; i < Width; ++i) value[i] = input();
          KP_UNROLL for (int j = 0; j < G; ++j) {
            const Vec<T> weight = in_register(load(weights + j * L));
            KP_UNROLL for (int i = 0; i < Width; ++i) sum[i][j] += weight * value[i];
          }
        }
      }
    Vec<T> results[Width];
    KP_UNROLL for (int i = 0; i < Width; ++i) results[i] = fold<G>(sum[i]);
    finish(g, results, run, c, channels, part);
  }
}

template <class T>
class NarrowGroups final : public Channelwise<T> {
 public:
  explicit NarrowGroups(const ConvSetup<T>& setup)
      : Channelwise<T>(setup, setup.group_c(),
                       [mask = setup.group_c() - 1](Index c, Index j) { return std::pair(c ^ j, c & mask); }) {
    choose<1>();
  }

 private:
  template <int G>
  void choose() {
    if constexpr (G < std::min(kWidestGroup, kLanes<T>))
      if (this->g.group_c() > G) return choose<2 * G>();
    constexpr int kWidest = std::min(8, kRegisters * 3 / 4 / G);
    constexpr int kOther = G == 4 && kRegisters == 32 ? 4 : G < 4 ? kWidest - 1 : kWidest;
    const auto work = [&](Index width) { return ceil_div(this->g.out_w, width) * (2 * width + 1); };
    if (work(kWidest) <= work(kOther))
      this->use(kWidest, 1, convolve_run<T, G, kWidest, false>, convolve_run<T, G, kWidest, true>);
    else
      this->use(kOther, 1, convolve_run<T, G, kOther, false>, convolve_run<T, G, kOther, true>);
  }
};

class NarrowGroupsKernel final : public ChannelwiseKernel {
 public:
  NarrowGroupsKernel() : ChannelwiseKernel("grouped", "narrow", kFloatingPoint) {}

 private:
  Reason refuses(const Conv2d& p, const Machine& machine) const override {
    const Index width = p.group_c(), most = std::min<Index>(kWidestGroup, machine.lanes);
    if (p.k == p.c && width <= most && !(width & (width - 1))) return {};
    return {"it needs groups with as many outputs as inputs: a power of two up to %g", double(most)};
  }
  double cycles(const Conv2d& p, const Machine& machine) const override {
    return vectors(p, machine) * (p.depth() * (0.55 + 0.4 / p.group_c()) + p.group_c() + 2);
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override { return staged_in_any_type<NarrowGroups>(spec); }
};

}  // namespace

void add_narrow_groups(Catalog& catalog) { catalog.add<NarrowGroupsKernel>(); }

}  // namespace kp::KP_ISA
