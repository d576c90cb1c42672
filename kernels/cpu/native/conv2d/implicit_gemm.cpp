// Implicit GEMM: rows of A are pointers into the input, one for each filter tap.
#include "core/lowered.h"

namespace kp::KP_ISA {
namespace {

template <class T>
struct Pointers {
  static constexpr bool kChannelsLast = true;
  ConvSetup<T> g;
  Index segments, length;
  std::vector<T> zeros;  // The pixel that padding reads.

  explicit Pointers(const ConvSetup<T>& setup)
      : g(setup), segments(g.taps()), length(g.group_c()), zeros(g.c) {}

  const T* padding() const { return zeros.data(); }
  Index room(Index) const { return 0; }
  Index tap_order(Index r, Index s) const { return r * g.s + s; }

  void lower(const T* x, Range pixels, const T** table, Index pitch, T*) const {
    Pixel at(pixels.begin, g.out_h, g.out_w);
    for (Index done = 0; done < pixels.size();) {
      const Index count = std::min(pixels.size() - done, g.out_w - at.column);
      const T** entry = table + done;
      for (Index r = 0; r < g.r; ++r) {
        const Index h = at.row * g.stride_h - g.pad_top + r * g.dilation_h;
        const Index line = (at.image * g.h + h) * g.w, width = inside(h, g.h) ? g.w : 0;
        for (Index s = 0; s < g.s; ++s, entry += pitch) {
          Index w = at.column * g.stride_w - g.pad_left + s * g.dilation_w;
          for (Index i = 0; i < count; ++i, w += g.stride_w)
            entry[i] = inside(w, width) ? x + (line + w) * g.c : zeros.data();
        }
      }
      done += count;
      at.advance(count, g.out_h, g.out_w);
    }
  }
};

template <class T>
using ImplicitGemm = Lowered<T, Pointers<T>>;

// A tile of MR pixels skips a tap that lies in the padding for all of them. This is the share of
// the taps along one axis that is left by the padding on one side.
double share_multiplied(Index padding, Index tile, Index taps, Index stride, Index dilation, Index outputs) {
  // Tap by tap, the outputs that read padding fall evenly from this many to none.
  const double most = std::max(0.0, double(padding) / stride - (tile - 1));
  const double reaching = std::min<double>(taps, most * stride / dilation);
  return std::max(0.3, 1 - std::min<double>(most, outputs) * (reaching + 1) / 2 / (double(taps) * outputs));
}

class ImplicitGemmKernel final : public LoweredKernel {
 public:
  ImplicitGemmKernel(LoweredTuning tuning, Precision precision) : LoweredKernel("implicit_gemm", "", tuning, precision) {}

 private:
  double scratch(const Conv2d& p, const Machine& machine) const override {
    return table_bytes(p, p.taps()) + machine.block_bytes(0) + pair_bytes(p, machine, p.taps());
  }
  double cycles(const Conv2d& p, const Machine& machine) const override {
    double share = 1;
    for (const Index side : {p.pad_top, p.pad_bottom}) share *= share_multiplied(side, 1, p.r, p.stride_h, p.dilation_h, p.out_h);
    for (const Index side : {p.pad_left, p.pad_right}) share *= share_multiplied(side, kMR, p.s, p.stride_w, p.dilation_w, p.out_w);
    return lowered_cycles(p, machine, p.taps(), 2 * p.taps(), share);
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override {
    return staged_in_any_type<ImplicitGemm>(spec, tuning);
  }
};

}  // namespace

void add_implicit_gemm(Catalog& catalog) {
  for (const Precision precision : {Precision::full, Precision::int16, Precision::bfloat16}) {
    catalog.add<ImplicitGemmKernel>(LoweredTuning{24, LoweredTuning::by_pixels}, precision);
    catalog.add<ImplicitGemmKernel>(LoweredTuning{96, LoweredTuning::by_pixels}, precision);
    catalog.add<ImplicitGemmKernel>(LoweredTuning{192, LoweredTuning::by_channels}, precision);
  }
}

}  // namespace kp::KP_ISA
