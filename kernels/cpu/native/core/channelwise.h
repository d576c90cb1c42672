// The frame of the convolutions whose groups are narrow, and have as many outputs as inputs.
// Each row of the result is cut into runs of pixels, whose sums stay in registers.
#pragma once

#include "core/balance.h"
#include "core/conv.h"

namespace kp::KP_ISA {

// Memory that a later row needs, fetched in order, a few lines for each vector of channels. The
// runs themselves stride over pixels, which the processor's own prefetcher does not follow.
struct Stream {
  const char* at;
  Index lines;

  KP_INLINE void advance() {
    for (Index i = 0; i < lines; ++i, at += kCacheLine) prefetch_to_l2(at);
  }
};

struct NextRow {
  Stream x, y;

  KP_INLINE void fetch() { x.advance(), y.advance(); }
};

template <class T>
struct Run {
  const T* x;  // In the first filter row that meets the image; it may be left of the image.
  Index left;  // That column.
  Range filter_rows, channels;
  T* y;
  const T* residual;
  Index outputs;
  NextRow& next;
};

// The inputs under a run of `Width` outputs.
template <int S, int Stride, int Width>
constexpr int kRunInputs = (Width - 1) * Stride + S;

// Adds input j of a run, times each tap of a filter row, to the outputs that the tap reaches.
template <int Stride, class V, int Width, int S>
KP_INLINE void add_taps(V (&sum)[Width], const V (&weight)[S], int j, V value) {
  KP_UNROLL for (int s = 0; s < S; ++s)
    if (j >= s && (j - s) % Stride == 0 && (j - s) / Stride < Width) sum[(j - s) / Stride] += weight[s] * value;
}

// Such a run has a stride of 1, or of 2 with no dilation.
inline bool steps_suit_a_run(const Conv2d& p) { return p.stride_w <= (p.dilation_w == 1 ? 2 : 1); }

// Adds bias and residual to the sums of one vector of channels, and stores them `step` apart.
template <class T, int Width>
KP_INLINE void finish(const ConvSetup<T>& g, Vec<T> (&sums)[Width], const Run<T>& run, Index channel,
                      Index step, Part<T> part) {
  const Index outputs = run.outputs;
  const auto each = [&](auto* pixel, const auto& body) KP_LAMBDA {
    KP_UNROLL for (int i = 0; i < Width; ++i, pixel = opaque(pixel + step))
      if (i < outputs) body(pixel, sums[i]);
  };
  if (g.biases) {
    const Vec<T> bias = part.load(g.biases + channel);
    KP_UNROLL for (int i = 0; i < Width; ++i) sums[i] += bias;
  }
  if (run.residual) each(run.residual + channel, [&](const T* at, Vec<T>& sum) KP_LAMBDA { sum += part.load(at); });
  if (g.activation != Activation::none) {
    const Clamp<T> clamp(g.activation);
    KP_UNROLL for (int i = 0; i < Width; ++i) sums[i] = clamp(sums[i]);
  }
  each(run.y + channel, [&](T* at, Vec<T>& sum) KP_LAMBDA { part.store(at, sum); });
}

// Where rows are too few for the threads, as in 1-D, each is cut into pieces of whole spans.
inline Index row_pieces(Index rows, Index spans, Index threads) {
  return threads == 1 ? 1 : std::min(spans, ceil_div(4 * threads, rows));
}

template <class T>
class Channelwise : public ConvAlgorithm<T> {
  static constexpr int L = kLanes<T>;
  static constexpr Index kFilterBytes = 12 << 10;  // Of filters, which stay in L1 along a row.
  static constexpr Index kCachedBytes = 8 << 20;

 public:
  Index workspace() const final { return 0; }

  void run(Index images, const T* x, const T* residual, T* y, std::byte*) const final {
    const Index pieces = row_pieces(images * g.out_h, ceil_div(g.out_w, span_), g.threads);
    balanced(g.threads, images * g.out_h * pieces, 1, [&](int, Range mine) {
      for (Index task = mine.begin; task < mine.end; ++task) {
        const Index row = task / pieces, at = row * g.out_w * g.k;
        const Range columns = pieces == 1 ? Range{0, g.out_w} : share({0, g.out_w}, pieces, task % pieces, span_);
        convolve_row(x + row / g.out_h * g.h * g.w * g.c, row % g.out_h, columns, y + at,
                     residual ? residual + at : nullptr);
        if (is_curved(g.activation)) activate(g.activation, y + at + columns.begin * g.k, 1, columns.size() * g.k, 0);
      }
    });
  }

 protected:
  using Convolve = void (*)(const ConvSetup<T>&, const T* filters, const Run<T>&);

  // Filters are laid out as [vector of channels][tap][j][lane]. For a lane's channel and j,
  // `source` gives the weight's output channel, and its input channel within the group.
  template <class Source>
  Channelwise(const ConvSetup<T>& setup, Index group, Source source)
      : g(setup), slices_({0, g.c}, std::max<Index>(1, kFilterBytes / (g.taps() * group * kVectorBytes)) * L, L) {
    const Index taps = g.taps(), size = round_up(g.c, L) * taps * group;
    filters_ = g.weights->template get<T>(size, [&](T* to) {
      zero(to, size);
      for (Index c = 0; c < g.c; ++c)
        for (Index j = 0; j < group; ++j) {
          const auto [output, input] = source(c, j);
          const T* from = g.filters + (output * group + input) * taps;
          T* lane = to + (c / L * taps * group + j) * L + c % L;
          for (Index tap = 0; tap < taps; ++tap) lane[tap * group * L] = from[tap];
        }
    });
  }

  // Calls body(width) with the constant that takes fewest loads, if each input is loaded once.
  template <class Body>
  void with_run_width(const Body& body) const {
    const Index outputs = ceil_div(g.out_w, g.dilation_w);
    const auto loads = [&](Index width) { return ceil_div(outputs, width) * (width + 2); };
    if constexpr (kRegisters == 32)
      if (loads(14) <= std::min(loads(7), loads(8))) return body(std::integral_constant<int, 14>{});
    if (loads(7) <= loads(8)) body(std::integral_constant<int, 7>{});
    else body(std::integral_constant<int, 8>{});
  }

  // A run has `width` outputs, `spacing` apart. `edge` must test every column that it reads.
  void use(Index width, Index spacing, Convolve interior, Convolve edge) {
    span_ = width * spacing;
    for (Index block = 0; block < g.out_w; block += span_)
      for (Index first = block; first < std::min(g.out_w, block + spacing); ++first) {
        const Index left = first * g.stride_w - g.pad_left;
        const Index right = left + (width - 1) * spacing * g.stride_w + (g.s - 1) * g.dilation_w;
        runs_.push_back({first, left, std::min(width, ceil_div(g.out_w - first, spacing)),
                         left >= 0 && right < g.w ? interior : edge});
      }
    const Index steps = runs_.size() * ceil_div(g.c, L), line = kCacheLine / sizeof(T);
    // Fetching what is already in cache costs a third of a 3x3 depthwise layer's time.
    const Index bytes = g.n * (g.h * g.w * g.c + g.out_h * g.out_w * g.k) * sizeof(T);
    if (bytes > kCachedBytes || g.group_c() > 1)
      x_lines_ = ceil_div(std::min(g.stride_h, g.r) * g.w * g.c, steps * line);
    if (bytes > 2 * kCachedBytes) y_lines_ = ceil_div(g.out_w * g.k, steps * line);
  }

  ConvSetup<T> g;

 private:
  struct Place {
    Index first, left, outputs;
    Convolve convolve;
  };

  void convolve_row(const T* image, Index row, Range columns, T* y, const T* residual) const {
    const Index top = row * g.stride_h - g.pad_top;
    const Index begin = std::min(g.r, ceil_div(std::max<Index>(0, -top), g.dilation_h));
    const Index end = std::clamp(ceil_div(g.h - top, g.dilation_h), begin, g.r);
    const Index line = (top + begin * g.dilation_h) * g.w;
    const Index fresh = top + (g.r - 1) * g.dilation_h + 1;
    NextRow next{{reinterpret_cast<const char*>(image + fresh * g.w * g.c), x_lines_},
                 {reinterpret_cast<const char*>(y + g.out_w * g.k), y_lines_}};
    const auto first = std::partition_point(runs_.begin(), runs_.end(), [&](const Place& place) { return place.first < columns.begin; });
    for (const Range channels : slices_)
      for (auto place = first; place != runs_.end() && place->first < columns.end; ++place)
        place->convolve(g, filters_,
                        {image + (line + place->left) * g.c, place->left, {begin, end}, channels,
                         y + place->first * g.k, residual ? residual + place->first * g.k : nullptr, place->outputs, next});
  }

  Blocks slices_;
  const T* filters_;
  std::vector<Place> runs_;
  Index span_ = 1;  // The columns that a set of interleaved runs covers.
  Index x_lines_ = 0, y_lines_ = 0;
};

// What the channelwise kernels say alike of themselves.
class ChannelwiseKernel : public ConvKernel {
 protected:
  using ConvKernel::ConvKernel;

  double error_bound(const Conv2d& p) const override { return sum_error(p.dtype, p.depth()); }
  double packed_weights(const Conv2d& p, const Machine&) const override { return p.k * p.depth(); }
  Index tasks(const Conv2d& p, const Machine& machine) const override {
    const Index rows = std::max<Index>(p.n * p.out_h, 1);
    return rows * row_pieces(rows, ceil_div(p.out_w, 8 * p.dilation_w), machine.threads);
  }

  // Of the result. A very short row costs as much as a whole run.
  static double vectors(const Conv2d& p, const Machine& machine) {
    return double(p.n) * p.out_h * std::max<Index>(p.out_w, 6) * machine.vectors(p.k);
  }
};

}  // namespace kp::KP_ISA
