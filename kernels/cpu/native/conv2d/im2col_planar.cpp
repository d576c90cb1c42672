// im2col for NCHW, with no change of layout: the filters are A as they stand, and a panel of B
// holds NR output pixels across. Panels are gathered one at a time, in cache.
#include "core/conv.h"

namespace kp::KP_ISA {
namespace {

constexpr Index kKC = 256;

template <class T>
class Planar final : public ConvAlgorithm<T> {
 public:
  static constexpr bool kChannelsLast = false;

  explicit Planar(const ConvSetup<T>& setup)
      : g(setup),
        depth_(g.group_c() * g.taps()),
        filters_(g.weights->template get<T>(
            g.k * depth_, [&](T* to) { std::copy_n(g.filters, g.k * depth_, to); })),
        panels_({0, g.pixels()}, kNR<T>, kLanes<T>),
        slices_({0, g.group_c()}, std::max<Index>(1, kKC / g.taps())),
        grid_(Grid::over(ceil_div(g.group_k(), kMR), g.n * g.groups * panels_.count(), g.threads,
                         true)),
        room_(round_up(slices_[0].size() * g.taps() * kNR<T> * sizeof(T), kCacheLine)) {}

  Index workspace() const override { return grid_.size() * room_; }

  void run(Index images, const T* x, const T* residual, T* y, std::byte* scratch) const override {
    parallel(grid_.size(), [&](int thread) {
      T* b = reinterpret_cast<T*>(scratch + thread * room_);
      const Range rows = grid_.rows(g.group_k(), thread);
      const Range tasks = grid_.columns(images * g.groups * panels_.count(), thread);
      for (Index task = tasks.begin; task < tasks.end && rows.size(); ++task) {
        const Index plane = task / panels_.count(), image = plane / g.groups;
        const Range pixels = panels_[task % panels_.count()];
        const Index first = plane % g.groups * g.group_k() + rows.begin;
        const Index at = image * g.k * g.pixels();
        const Output<T> whole{y + at,       g.pixels(), nullptr, residual ? residual + at : nullptr,
                              g.activation, g.biases};
        for (const Range slice : slices_) {
          gather(b, x + (plane * g.group_c() + slice.begin) * g.h * g.w, slice.size(), pixels);
          multiply(rows.size(),
                   StridedRows<T>{filters_ + first * depth_ + slice.begin * g.taps(), depth_},
                   Panel<T>{b, slice.size() * g.taps(), pixels.size()},
                   whole.at(first, pixels.begin).slice(slice.begin == 0, slice.end == g.group_c()));
        }
      }
    });
  }

 private:
  void gather(T* b, const T* x, Index channels, Range pixels) const {
    const Index pitch = round_up(pixels.size(), kLanes<T>), plane = g.h * g.w;
    const Index step = g.taps() * pitch, stride = g.stride_w;
    if (g.taps() == 1 && g.stride_h * stride == 1 && g.out_h == g.h && g.out_w == g.w) {
      for (Index c = 0; c < channels; ++c, b += pitch, x += plane)
        each_vector<T>(pixels.size(), [&](Index i, auto part) KP_LAMBDA {
          store(b + i, part.load(x + pixels.begin + i));
        });
      return;
    }
    zero(b, channels * step);
    Pixel at(pixels.begin, g.out_h, g.out_w);
    for (Index done = 0; done < pixels.size();) {
      const Index count = std::min(pixels.size() - done, g.out_w - at.column);
      for (Index s = 0; s < g.s; ++s) {
        const Index left = at.column * stride - g.pad_left + s * g.dilation_w;
        const Index begin = std::clamp<Index>(ceil_div(-left, stride), 0, count);
        const Index size = std::clamp<Index>(ceil_div(g.w - left, stride), begin, count) - begin;
        for (Index r = 0; r < g.r && size; ++r) {
          const Index h = at.row * g.stride_h - g.pad_top + r * g.dilation_h;
          if (!inside(h, g.h)) continue;
          const T* from = x + h * g.w + left + begin * stride;
          T* to = b + (r * g.s + s) * pitch + done + begin;
          for (Index c = 0; c < channels; ++c) take(to + c * step, from + c * plane, size, stride);
        }
      }
      done += count;
      at.advance(count, g.out_h, g.out_w);
    }
  }

  struct Even {
    static constexpr int lane(int i) { return 2 * i; }
  };

  static KP_INLINE void take(T* to, const T* from, Index count, Index stride) {
    constexpr int L = kLanes<T>;
    if (stride == 1) return copy(to, from, count);
    if (stride == 2)
      return each_vector<T>(count, [&](Index i, auto part) KP_LAMBDA {
        const Index left = 2 * (count - i) - 1;
        const Vec<T> second = left > L ? Part<T>(left - L).load(from + 2 * i + L) : Vec<T>{};
        part.store(to + i, shuffle<Even>(Part<T>(left).load(from + 2 * i), second));
      });
    for (Index i = 0; i < count; ++i) to[i] = from[i * stride];
  }

  ConvSetup<T> g;
  Index depth_;
  const T* filters_;
  Blocks panels_, slices_;
  Grid grid_;
  Index room_;
};

class PlanarKernel final : public ConvKernel {
 public:
  PlanarKernel() : ConvKernel("im2col", "planar", kFloatingPoint) {}

 private:
  static Index slice_depth(const Conv2d& p) { return std::max(kKC, p.taps()); }

  bool channels_last(const Conv2d&) const override { return false; }
  double error_bound(const Conv2d& p) const override { return sum_error(p.dtype, sliced_terms(p.depth(), slice_depth(p))); }
  double packed_weights(const Conv2d& p, const Machine&) const override { return p.k * p.depth(); }
  double scratch(const Conv2d& p, const Machine& machine) const override {
    return machine.block_bytes(std::min(p.depth(), slice_depth(p)) * machine.nr);
  }
  double cycles(const Conv2d& p, const Machine& machine) const override {
    const double products = machine.product_cycles(p.k, p.pixels(), p.depth(), 1 + p.depth() / kKC);
    const double runs = p.out_h * machine.vectors(p.out_w) * (p.taps() == 1 ? 1 : 5);
    return p.n * (products + runs * p.depth() * p.groups * p.stride_w * p.stride_w);
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override { return staged_in_any_type<Planar>(spec); }
};

}  // namespace

void add_im2col_planar(Catalog& catalog) { catalog.add<PlanarKernel>(); }

}  // namespace kp::KP_ISA
