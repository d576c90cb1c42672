// im2win: the R input rows under an output row are interleaved as [w][r][c], so that each window
// is one contiguous run and neighbouring windows overlap. Windows are built a block at a time, in
// cache, straight from either layout. One group; no dilation across; the stride across is at most
// the filter's width.
#include "core/lowered.h"

namespace kp::KP_ISA {
namespace {

template <class T, bool ChannelsLast>
struct Windows {
  static constexpr bool kChannelsLast = ChannelsLast;
  ConvSetup<T> g;
  Index segments = 1, length;

  explicit Windows(const ConvSetup<T>& setup) : g(setup), length(g.taps() * g.c) {}

  const T* padding() const { return nullptr; }
  Index room(Index pixels) const {
    const Index runs = std::min(pixels, pixels / g.out_w + 2);
    return (pixels * g.stride_w + runs * (g.s - g.stride_w)) * g.r * g.c;
  }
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

}  // namespace

std::unique_ptr<ConvOp> make_im2win(const ConvSpec& spec) {
  return spec.channels_last ? staged_in_any_type<ChannelsLast>(spec) : staged_in_any_type<Planar>(spec);
}

}  // namespace kp::KP_ISA
