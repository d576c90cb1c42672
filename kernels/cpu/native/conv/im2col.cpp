// im2col, channels-last: each window is copied out as [r][s][c], a block at a time. One group.
#include "core/lowered.h"

namespace kp::KP_ISA {
namespace {

template <class T>
struct Copies {
  static constexpr bool kChannelsLast = true;
  ConvSetup<T> g;
  Index segments = 1, length;

  explicit Copies(const ConvSetup<T>& setup) : g(setup), length(g.taps() * g.c) {}

  const T* padding() const { return nullptr; }
  Index room(Index pixels) const { return pixels * odd_pitch<T>(length); }
  Index tap_order(Index r, Index s) const { return r * g.s + s; }

  void lower(const T* x, Range pixels, const T** table, Index, T* room) const {
    const Index channels = g.c, run = g.s * channels, pitch = odd_pitch<T>(length);
    Pixel at(pixels.begin, g.out_h, g.out_w);
    for (Index i = 0; i < pixels.size(); ++i, at.advance(1, g.out_h, g.out_w)) {
      T* to = room + i * pitch;
      table[i] = to;
      const Index left = at.column * g.stride_w - g.pad_left;
      const bool whole = g.dilation_w == 1 && left >= 0 && left + g.s <= g.w;
      for (Index r = 0; r < g.r; ++r, to += run) {
        const Index h = at.row * g.stride_h - g.pad_top + r * g.dilation_h;
        const Index line = (at.image * g.h + h) * g.w;
        if (!inside(h, g.h)) zero(to, run);
        else if (whole) copy(to, x + (line + left) * channels, run);
        else
          for (Index s = 0, w = left; s < g.s; ++s, w += g.dilation_w)
            inside(w, g.w) ? copy(to + s * channels, x + (line + w) * channels, channels)
                           : zero(to + s * channels, channels);
      }
    }
  }
};

template <class T>
using Im2col = Lowered<T, Copies<T>>;

}  // namespace

std::unique_ptr<ConvOp> make_im2col(const ConvSpec& spec) {
  return staged_in_any_type<Im2col>(spec);
}

}  // namespace kp::KP_ISA
