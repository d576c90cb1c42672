// im2win: the R input rows under an output row are interleaved as [w][r][c], so that each window
// is one contiguous run and neighbouring windows overlap. Windows are built a block at a time, in
// cache, straight from either layout.
#include "core/lowered.h"

namespace kp::KP_ISA {
namespace {

// The most input columns under a block of output pixels, which may span several rows.
double window_columns(const Conv2d& p, Index pixels) {
  const Index runs = std::min(pixels, pixels / p.out_w + 2);
  return pixels * p.stride_w + runs * (p.s - p.stride_w);
}

template <class T, bool ChannelsLast>
struct Windows {
  static constexpr bool kChannelsLast = ChannelsLast;
  ConvSetup<T> g;
  Index segments = 1, length;

  explicit Windows(const ConvSetup<T>& setup) : g(setup), length(g.taps() * g.c) {}

  const T* padding() const { return nullptr; }
  Index room(Index pixels) const { return Index(window_columns(g, pixels)) * g.r * g.c; }
  Index tap_order(Index r, Index s) const { return s * g.r + r; }

  void lower(const T* x, Range pixels, const T** table, Index, T* to) const {
    const Index column = g.r * g.c;
    Pixel at(pixels.begin, g.out_h, g.out_w);
    for (Index done = 0; done < pixels.size();) {
      const Index count = std::min(pixels.size() - done, g.out_w - at.column);
      const Index left = at.column * g.stride_w - g.pad_left;
      const Index columns = (count - 1) * g.stride_w + g.s;
      const Index begin = std::clamp<Index>(-left, 0, columns);
      const Index end = std::clamp<Index>(g.w - left, begin, columns);
      zero(to, begin * column);
      zero(to + end * column, (columns - end) * column);
      for (Index r = 0; r < g.r && begin < end; ++r) {
        const Index h = at.row * g.stride_h - g.pad_top + r * g.dilation_h;
        T* target = to + begin * column + r * g.c;
        const Index image = at.image * g.h * g.w * g.c, pixel = h * g.w + left + begin;
        if (!inside(h, g.h)) interleave(target, column, nullptr, end - begin, g.c);
        else if (ChannelsLast) interleave(target, column, x + image + pixel * g.c, end - begin, g.c);
        else pack(target, column, Operand<T>{x + image + pixel, g.h * g.w, true}, end - begin, g.c, false);
      }
      for (Index i = 0; i < count; ++i) table[done + i] = to + i * g.stride_w * column;
      to += columns * column;
      done += count;
      at.advance(count, g.out_h, g.out_w);
    }
  }

  // Spreads `count` pixels `step` apart; zeros if `from` is null.
  static void interleave(T* to, Index step, const T* from, Index count, Index channels) {
    if (!from) {
      for (; count; --count, to += step) zero(to, channels);
    } else if (channels <= 4) {
      with_constant<4>(channels, [&](auto c) KP_LAMBDA {
        for (; count; --count, to += step, from += c) std::memcpy(to, from, c * sizeof(T));
      });
    } else {
      for (; count; --count, to += step, from += channels) copy(to, from, channels);
    }
  }
};

template <class T>
using ChannelsLast = Lowered<T, Windows<T, true>>;
template <class T>
using Planar = Lowered<T, Windows<T, false>>;

class Im2winKernel final : public LoweredKernel {
 public:
  explicit Im2winKernel(LoweredTuning tuning) : LoweredKernel("im2win", "", tuning) {}

 private:
  bool channels_last(const Conv2d& p) const override { return p.channels_last; }
  Reason refuses(const Conv2d& p, const Machine&) const override {
    if (p.groups > 1) return "it needs groups=1";
    if (p.dilation_w > 1 || p.stride_w > p.s)
      return "its windows must be contiguous and touch: no dilation across, stride at most S";
    return {};
  }
  double scratch(const Conv2d& p, const Machine& machine) const override {
    const double windows = machine.block_bytes(window_columns(p, block(p)) * p.r * p.c);
    const double turned = p.channels_last ? 0 : machine.block_bytes(block(p) * machine.nr);
    return windows + turned + table_bytes(p, 1);
  }
  double cycles(const Conv2d& p, const Machine& machine) const override {
    const double columns = double(p.r) * p.stride_w;
    const double copying = p.channels_last ? columns * (1 + 2.0 * p.c / machine.lanes)
                                           : 5 * (columns * machine.vectors(p.c) + machine.vectors(p.k));
    return lowered_cycles(p, machine, 1, copying);
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override {
    return spec.channels_last ? staged_in_any_type<ChannelsLast>(spec, tuning) : staged_in_any_type<Planar>(spec, tuning);
  }
};

}  // namespace

void add_im2win(Catalog& catalog) {
  catalog.add<Im2winKernel>(LoweredTuning{48, LoweredTuning::by_pixels});
  catalog.add<Im2winKernel>(LoweredTuning{96, LoweredTuning::by_channels});
}

}  // namespace kp::KP_ISA
