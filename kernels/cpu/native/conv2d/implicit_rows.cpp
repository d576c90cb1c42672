// Implicit GEMM for few channels, as in a network's stem. The S*C values under a row of the filter
// are one run of the input, so only windows that reach into the padding are copied.
#include "core/lowered.h"

namespace kp::KP_ISA {
namespace {

template <class T>
struct RowPointers {
  static constexpr bool kChannelsLast = true;
  ConvSetup<T> g;
  Index segments, length;
  std::vector<T> zeros;

  explicit RowPointers(const ConvSetup<T>& setup)
      : g(setup), segments(g.r), length(g.s * g.c), zeros(length) {}

  const T* padding() const { return zeros.data(); }
  Index room(Index pixels) const { return pixels * segments * length; }
  Index tap_order(Index r, Index s) const { return r * g.s + s; }

  void lower(const T* x, Range pixels, const T** table, Index pitch, T* room) const {
    const Index step = g.stride_w * g.c, first_inside = ceil_div(g.pad_left, g.stride_w);
    const Index end_inside = ceil_div(g.w + g.pad_left - g.s + 1, g.stride_w);
    Pixel at(pixels.begin, g.out_h, g.out_w);
    for (Index done = 0; done < pixels.size();) {
      const Index count = std::min(pixels.size() - done, g.out_w - at.column);
      const Index begin = std::clamp<Index>(first_inside - at.column, 0, count);
      const Index end = std::clamp<Index>(end_inside - at.column, begin, count);
      const Index left = at.column * g.stride_w - g.pad_left;
      for (Index r = 0; r < g.r; ++r) {
        const T** entry = table + r * pitch + done;
        const Index h = at.row * g.stride_h - g.pad_top + r * g.dilation_h;
        if (!inside(h, g.h)) {
          std::fill_n(entry, count, zeros.data());
          continue;
        }
        const T* line = x + (at.image * g.h + h) * g.w * g.c;
        for (Index i = begin; i < end; ++i) entry[i] = line + left * g.c + i * step;
        for (const Range edge : {Range{0, begin}, Range{end, count}})
          for (Index i = edge.begin; i < edge.end; ++i, room += length)
            entry[i] = clipped(room, line, left + i * g.stride_w);
      }
      done += count;
      at.advance(count, g.out_h, g.out_w);
    }
  }

  const T* clipped(T* to, const T* line, Index left) const {
    const Index begin = std::clamp<Index>(-left, 0, g.s), end = std::clamp(g.w - left, begin, g.s);
    zero(to, length);
    copy(to + begin * g.c, line + (left + begin) * g.c, (end - begin) * g.c);
    return to;
  }
};

template <class T>
using ImplicitRows = Lowered<T, RowPointers<T>>;

class ImplicitRowsKernel final : public LoweredKernel {
 public:
  explicit ImplicitRowsKernel(Precision precision)
      : LoweredKernel("implicit_gemm", "rows.", {192, LoweredTuning::by_pixels}, precision) {}

 private:
  Reason refuses(const Conv2d& p, const Machine& machine) const override {
    if (p.groups > 1 || p.dilation_w > 1) return "it needs groups=1, and no dilation across";
    if (p.c > 32 || p.s == 1) return "it needs at most 32 input channels, and a filter wider than 1";
    return LoweredKernel::refuses(p, machine);
  }
  double scratch(const Conv2d& p, const Machine& machine) const override {
    return table_bytes(p, p.r) + machine.block_bytes(0) + machine.block_bytes(block(p) * p.depth()) + pair_bytes(p, machine, p.r);
  }
  double cycles(const Conv2d& p, const Machine& machine) const override {
    return lowered_cycles(p, machine, p.r, p.r);
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override {
    return staged_in_any_type<ImplicitRows>(spec, tuning);
  }
};

}  // namespace

void add_implicit_rows(Catalog& catalog) {
  for (const Precision precision : {Precision::full, Precision::int16, Precision::bfloat16})
    catalog.add<ImplicitRowsKernel>(precision);
}

}  // namespace kp::KP_ISA
