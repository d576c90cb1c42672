// Depthwise convolution of planar images, with a row's pixels across the lanes, so nothing is
// transposed. A patch of a plane is first copied with its padding, and with the columns of each
// phase of the stride together. Every tap is then a plain load, at a fixed offset.
#include "core/balance.h"
#include "core/conv.h"

namespace kp::KP_ISA {
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>, kTogether = 8;  // Vectors of sums.
constexpr Index kPatchOutputs = 2048, kMostPatchBytes = 1 << 20;

// The outputs that one copy serves, and the size of that copy. A copied row has a run of `pitch`
// values for each phase.
struct Patch {
  Index columns, rows, pitch;
  double size;

  Patch(const Conv2d& p, Index lanes)
      : columns(std::min(round_up(p.out_w, lanes), kPatchOutputs / std::min<Index>(8, p.out_h) / lanes * lanes)),
        rows(std::min(p.out_h, kPatchOutputs / columns)),
        pitch(round_up(columns + (p.s - 1) * p.dilation_w / p.stride_w, lanes)),
        size(double(input_rows(p, rows)) * p.stride_w * pitch) {}

  static Index input_rows(const Conv2d& p, Index rows) { return (rows - 1) * p.stride_h + (p.r - 1) * p.dilation_h + 1; }
};

struct EvenLanes {
  static constexpr int lane(int i) { return 2 * i; }
};

class PlanarDepthwise final : public ConvAlgorithm<float> {
 public:
  static constexpr bool kChannelsLast = false;

  explicit PlanarDepthwise(const ConvSetup<float>& setup)
      : g(setup), patch_(g, L), down_({0, g.out_h}, patch_.rows), across_({0, g.out_w}, patch_.columns, L) {
    filters_ = g.weights->get<float>(g.k * g.taps(), [&](float* to) { copy(to, g.filters, g.k * g.taps()); });
    for (Index r = 0; r < g.r; ++r)
      for (Index s = 0, column = 0; s < g.s; ++s, column += g.dilation_w)
        offsets_.push_back((r * g.dilation_h * g.stride_w + column % g.stride_w) * patch_.pitch + column / g.stride_w);
    copied_ = layout_.add<float>(Index(patch_.size));
  }

  Index workspace() const override { return g.threads * layout_.bytes(); }

  void run(Index images, const float* x, const float* residual, float* y, std::byte* scratch) const override {
    balanced(g.threads, images * g.c * down_.count() * across_.count(), 1, [&](int thread, Range tasks) {
      float* copied = copied_.in(scratch + thread * layout_.bytes());
      Pixel at(tasks.begin, down_.count(), across_.count());
      for (Index task = tasks.begin; task < tasks.end; ++task, at.advance(1, down_.count(), across_.count())) {
        const Range rows = down_[at.row], columns = across_[at.column];
        copy_patch(copied, x + at.image * g.h * g.w, rows, columns);
        for (Index plane = at.image * g.group_k(); plane < (at.image + 1) * g.group_k(); ++plane) {
          const Index corner = plane * g.pixels() + rows.begin * g.out_w + columns.begin;
          convolve(copied, plane % g.k, rows.size(), columns.size(), residual ? residual + corner : nullptr, y + corner);
        }
      }
    });
  }

 private:
  void copy_patch(float* to, const float* plane, Range rows, Range columns) const {
    const Index stride = g.stride_w, pitch = patch_.pitch, top = rows.begin * g.stride_h - g.pad_top, height = Patch::input_rows(g, rows.size());
    zero(to, height * stride * pitch);
    for (Index phase = 0; phase < stride; ++phase) {
      const Index left = columns.begin * stride - g.pad_left + phase;
      const Index begin = left < 0 ? ceil_div(-left, stride) : 0, count = std::min(pitch, ceil_div(g.w - left, stride)) - begin;
      for (Index h = std::max<Index>(top, 0); h < std::min(g.h, top + height) && count > 0; ++h)
        gather(to + ((h - top) * stride + phase) * pitch + begin, plane + h * g.w + left + begin * stride, count, stride);
    }
  }

  static KP_INLINE void gather(float* to, const float* from, Index count, Index stride) {
    if (stride == 1) return copy(to, from, count);
    Index i = 0;
    for (Index rest; stride == 2 && (rest = 2 * (count - i) - 1) > 0; i += L) {
      const V first = Part<float>(rest).load(from + 2 * i), second = rest > L ? Part<float>(rest - L).load(from + 2 * i + L) : V{};
      Part<float>(count - i).store(to + i, shuffle<EvenLanes>(first, second));
    }
    for (; i < count; ++i) to[i] = from[i * stride];
  }

  void convolve(const float* copied, Index channel, Index rows, Index columns, const float* residual, float* y) const {
    const Clamp<float> clamp(g.activation);
    const Index taps = g.taps(), line = g.out_w, down = g.stride_h * g.stride_w * patch_.pitch, *offsets = offsets_.data();
    const float* weights = filters_ + channel * taps;
    const V bias = g.biases ? splat(g.biases[channel]) : V{};
    // Vectors are taken in the order of the result. The patch's first stands in for any past its end.
    const auto advance = [&](Index& row, Index& column) KP_LAMBDA {
      if ((column += L) >= columns) column = 0, ++row;
    };
    for (Index row = 0, column = 0; row < rows;) {
      const float* from[kTogether];
      Index next_row = row, next_column = column;
      KP_UNROLL for (int i = 0; i < kTogether; ++i, advance(next_row, next_column))
        from[i] = next_row < rows ? copied + next_row * down + next_column : copied;
      V sums[kTogether] = {};
      for (Index tap = 0; tap < taps; ++tap) {
        const V weight = splat(weights[tap]);
        const Index offset = offsets[tap];
        KP_UNROLL for (int i = 0; i < kTogether; ++i) sums[i] += weight * load(from[i] + offset);
      }
      KP_UNROLL for (int i = 0; i < kTogether; ++i, advance(row, column)) {
        if (row >= rows) break;
        const Part<float> part(columns - column);
        const Index at = row * line + column;
        part.store(y + at, clamp(residual ? sums[i] + bias + part.load(residual + at) : sums[i] + bias));
      }
    }
    if (is_curved(g.activation)) activate(g.activation, y, rows, columns, line);
  }

  ConvSetup<float> g;
  Patch patch_;
  Blocks down_, across_;
  const float* filters_;
  std::vector<Index> offsets_;  // Of each tap, in the copy.
  Layout layout_;
  Slot<float> copied_;
};

class PlanarDepthwiseKernel final : public ConvKernel {
 public:
  PlanarDepthwiseKernel() : ConvKernel("depthwise", "planar", kSummedInFloat32) {}

 private:
  Reason refuses(const Conv2d& p, const Machine& machine) const override {
    if (p.c != p.groups) return "it needs one input channel in each group";
    return scratch(p, machine) > kMostPatchBytes ? "the filter or the stride reaches too far" : Reason();
  }
  bool channels_last(const Conv2d&) const override { return false; }
  double error_bound(const Conv2d& p) const override { return sum_error(p.dtype, p.depth()); }
  double packed_weights(const Conv2d& p, const Machine&) const override { return p.k * p.depth(); }
  double scratch(const Conv2d& p, const Machine& machine) const override { return machine.block_bytes(Patch(p, machine.lanes).size); }
  double cycles(const Conv2d& p, const Machine& machine) const override {
    const Patch patch(p, machine.lanes);
    const double patches = double(p.n) * p.c * ceil_div(p.out_h, patch.rows) * ceil_div(p.out_w, patch.columns);
    const double copying = patches * (80 + patch.size / machine.lanes * (p.stride_w > 2 ? machine.lanes : 3));
    const double vectors = double(p.n) * p.k * round_up(p.out_h * machine.vectors(p.out_w), kTogether);
    return copying + vectors * (p.taps() + 4);
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override { return staged<PlanarDepthwise>(spec); }
};

}  // namespace

void add_depthwise_planar(Catalog& catalog) { catalog.add<PlanarDepthwiseKernel>(); }

}  // namespace kp::KP_ISA
