// im2col, channels-last: each window is copied out as [r][s][c], a block at a time.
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

class Im2colKernel final : public LoweredKernel {
 public:
  Im2colKernel() : LoweredKernel("im2col", "", {48, LoweredTuning::by_pixels}) {}

 private:
  Reason refuses(const Conv2d& p, const Machine&) const override { return p.groups > 1 ? "it needs groups=1" : Reason(); }
  double scratch(const Conv2d& p, const Machine& machine) const override {
    return block(p) * machine.block_bytes(p.depth()) + table_bytes(p, 1) + machine.block_bytes(0);
  }
  double cycles(const Conv2d& p, const Machine& machine) const override {
    return lowered_cycles(p, machine, 1, 6 * p.r + 2.0 * p.depth() / machine.lanes);
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override { return staged_in_any_type<Im2col>(spec, tuning); }
};

}  // namespace

void add_im2col(Catalog& catalog) { catalog.add<Im2colKernel>(); }

}  // namespace kp::KP_ISA
