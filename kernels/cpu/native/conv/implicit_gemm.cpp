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

}  // namespace

std::unique_ptr<ConvOp> make_implicit_gemm(const ConvSpec& spec) {
  return staged_in_any_type<ImplicitGemm>(spec);
}

}  // namespace kp::KP_ISA
