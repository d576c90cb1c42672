// Winograd along one axis, for 1-D filters of any length and dilation.
//
// The filter is cut into segments of as many taps as a tile has outputs. Segment j of a tile then
// meets the inputs that segment 0 of the j-th next tile meets, so each input is transformed once.
// The segments' products are summed before the output transform, which is also done once.
#include "core/filters.h"
#include "core/tile_transforms.h"

namespace kp::KP_ISA {
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>;
constexpr Index kKC = MeasuredRows::kMostDepth;
constexpr Index kMostHalo = 96;
// Rows are rounded a vector's worth of tiles at a time. This far apart are their positions.
constexpr Index kMeasuredStep = odd_pitch<float>(L * MeasuredRows::kPitch);

struct Tuning {
  Index block;  // Tiles.
  bool by_channels;
};

// The tiles of a convolution, numbered along each line of the result. A dilated line's tiles take
// the phases in turn. After a line's own tiles come those that only its later segments read.
struct Lines {
  TileAxis axis;
  Index segments, halo, per_line;

  Lines(const Conv2d& p, Index outputs, Index taps)
      : axis{outputs, p.dilation_w, p.out_w},
        segments(ceil_div(p.s, taps)),
        halo((segments - 1) * axis.phases()),
        per_line(axis.count() + halo) {}

  Index count(Index lines) const { return lines * per_line - halo; }

  // Calls body(index among the tiles, line, first output).
  template <class Body>
  KP_INLINE void each(Range tiles, const Body& body) const {
    const Index phases = axis.phases(), jump = axis.outputs * axis.dilation - phases;
    Index line = tiles.begin / per_line, tile = tiles.begin % per_line;
    Index phase = tile % phases, first = axis.first_output(tile);
    for (Index i = 0; i < tiles.size(); ++i) {
      body(i, line, first);
      if (++first, ++phase == phases) phase = 0, first += jump;
      if (++tile == per_line) ++line, tile = first = 0;
    }
  }
};

// The transforms of some tiles. Tile i's position p is at p * step + i * pitch.
struct LineTransforms {
  Index outputs, taps, positions;
  double amplification;
  void (*input)(const Conv2d&, const Lines&, Range tiles, const float* x, float* to, Index pitch, Index step);
  // The same for some channels of at most L tiles, each times its equaliser.
  void (*measured_input)(const Conv2d&, const Lines&, Range tiles, const float* x, Range channels, const float* equalisers, const MeasuredRows&);
  void (*output)(const Conv2d&, const Lines&, Range tiles, const float* from, Index pitch, Index step, Index width,
                 const Output<float>&);
  // Reads `taps` rows of `pitch` weights, of which those after the first `present` are zeros.
  void (*filter)(const float* from, Index present, Index pitch, float* to, Index step);
};

template <class F>
struct Along {
  // For each tile, calls use(index, channel within `channels`, part, inputs) for each vector of channels, and then done(index).
  template <class Use, class Done>
  static KP_INLINE void each_input(const Conv2d& g, const Lines& lines, Range tiles, const float* x, Range channels, const Use& use, const Done& done) {
    const Index pixel = g.c, gap = g.dilation_w, count = channels.size();
    Index known = -1, width = 0, start = 0;
    lines.each(tiles, [&](Index i, Index line, Index first) KP_LAMBDA {
      if (line != known) {
        const Index h = line % g.out_h - g.pad_top;
        known = line, width = inside(h, g.h) ? g.w : 0, start = (line / g.out_h * g.h + h) * g.w * pixel + channels.begin;
      }
      const Index left = first - g.pad_left;
      const auto read = [&](auto checked, Index c, auto part) KP_LAMBDA {
        V in[F::kInputs];
        Index at = start + left * pixel + c;
        KP_UNROLL for (int j = 0; j < F::kInputs; ++j, at = opaque(at + gap * pixel))
          in[j] = !checked || inside(left + j * gap, width) ? in_register(part.load(x + at)) : V{};
        use(i, c, part, in);
      };
      Index c = 0;
      if (left >= 0 && left + (F::kInputs - 1) * gap < width)
        for (; c + L <= count; c += L) read(std::false_type{}, c, Whole<float>{});
      for (; c < count; c += L) read(std::true_type{}, c, Part<float>(count - c));
      done(i);
    });
  }

  static void input(const Conv2d& g, const Lines& lines, Range tiles, const float* x, float* to, Index pitch, Index step) {
    const auto transform = [&](Index i, Index c, auto, const V* in) KP_LAMBDA {
      V out[F::kProducts];
      F::input(in, out);
      float* target = to + i * pitch + c;
      KP_UNROLL for (int j = 0; j < F::kProducts; ++j, target = opaque(target + step)) store(target, out[j]);
    };
    each_input(g, lines, tiles, x, {0, g.c}, transform, [](Index) {});
  }

  static void measured_input(const Conv2d& g, const Lines& lines, Range tiles, const float* x, Range channels, const float* equalisers,
                             const MeasuredRows& to) {
    float* const values = to.values;
    V *const squares = to.squares, sums[F::kProducts] = {};
    const auto transform = [&](Index i, Index c, auto part, const V* in) KP_LAMBDA {
      const V equaliser = part.load(equalisers + channels.begin + c);
      V out[F::kProducts];
      F::input(in, out);
      KP_UNROLL for (int j = 0; j < F::kProducts; ++j) {
        const V value = out[j] * equaliser;
        store(values + j * kMeasuredStep + i * MeasuredRows::kPitch + c, value), sums[j] += value * value;
      }
    };
    each_input(g, lines, tiles, x, channels, transform, [&](Index i) KP_LAMBDA {
      KP_UNROLL for (int j = 0; j < F::kProducts; ++j) squares[j * L + i] = sums[j], sums[j] = V{};
    });
  }

  static void output(const Conv2d& g, const Lines& lines, Range tiles, const float* from, Index pitch, Index step, Index width,
                     const Output<float>& result) {
    const Clamp<float> clamp(result.activation);
    const Index across = g.dilation_w * g.k, last_whole = g.out_w - (F::kOutputs - 1) * g.dilation_w - 1;
    const float *const biases = result.bias, *const residual = result.residual;
    float* const y = result.c;
    lines.each(tiles, [&](Index i, Index line, Index first) KP_LAMBDA {
      if (first >= g.out_w) return;
      const Index corner = (line * g.out_w + first) * g.k;
      const auto transform = [&](Index outputs, Index k, auto part) KP_LAMBDA {
        V in[F::kProducts], out[F::kOutputs];
        const float* source = from + i * pitch + k;
        KP_UNROLL for (int j = 0; j < F::kProducts; ++j, source = opaque(source + step)) in[j] = in_register(load(source));
        F::output(in, out);
        const V bias = biases ? part.load(biases + k) : V{};
        Index at = corner + k;
        KP_UNROLL for (int j = 0; j < F::kOutputs; ++j, at = opaque(at + across)) {
          if (j >= outputs) break;
          const V value = out[j] + bias;
          part.store(y + at, clamp(residual ? value + part.load(residual + at) : value));
        }
      };
      const Index outputs = first <= last_whole ? F::kOutputs : lines.axis.valid(first);
      Index k = 0;
      if (outputs == F::kOutputs)
        for (; k + L <= width; k += L) transform(F::kOutputs, k, Whole<float>{});
      for (; k < width; k += L) transform(outputs, k, Part<float>(width - k));
      if (is_curved(result.activation)) activate(result.activation, y + corner, outputs, width, across);
    });
  }

  static void filter(const float* from, Index present, Index pitch, float* to, Index step) {
    for (Index k = 0; k < pitch; k += L) {
      V in[F::kTaps], out[F::kWeights];
      KP_UNROLL for (int j = 0; j < F::kTaps; ++j) in[j] = j < present ? load(from + j * pitch + k) : V{};
      F::filter(in, out);
      KP_UNROLL for (int j = 0; j < F::kWeights; ++j) store(to + j * step + k, out[j]);
    }
  }

  static LineTransforms transforms() {
    LineTransforms all{F::kOutputs, F::kTaps, F::kProducts, F::kAmplification, input, nullptr, output, filter};
    // A larger transform would magnify the rounding to int16 past any useful budget.
    if constexpr (F::kAmplification < 6) all.measured_input = measured_input;
    return all;
  }
};

// There is a matrix of weights for each position and segment, in that order. The last position's
// is a segment's last tap, so a short last segment has none there.
Index matrices(const Conv2d& p, const LineTransforms& tile) {
  const Index segments = ceil_div(p.s, tile.taps);
  return tile.positions * segments - (segments > 1 && p.s % tile.taps);
}

PairedShape paired_shape(const Conv2d& p, const LineTransforms& tile) { return {1, p.c, p.k, matrices(p, tile), kKC, true}; }

class Segmented final : public ConvAlgorithm<float> {
 public:
  Segmented(const ConvSetup<float>& setup, const LineTransforms& tile, Tuning tuning)
      : g(setup),
        tile_(tile),
        lines_(g, tile.outputs, tile.taps),
        matrices_(matrices(g, tile)),
        paired_(paired_product(g.precision, paired_shape(g, tile), g.capabilities)),
        filters_(g, matrices_, [&](float* panel, Index pitch, Index c, const float* taps) { place(panel, pitch, c, taps); }, paired_),
        grid_(Grid::over(lines_.count(g.n * g.out_h), filters_.count(), g.threads, tuning.by_channels)),
        block_(std::min(tuning.block, lines_.count(g.n * g.out_h))),
        input_pitch_(paired_ ? paired_->row_size() : round_up(g.c, L)),
        input_step_(odd_pitch<float>((block_ + lines_.halo) * input_pitch_)),
        norm_step_(round_up(block_ + lines_.halo, L)),
        product_pitch_(filters_[0].pitch),
        product_step_(odd_pitch<float>(block_ * product_pitch_)),
        inputs_(layout_.add<float>(tile.positions * input_step_)),
        unrounded_(layout_.add<float>(paired_ ? tile.positions * kMeasuredStep : 0)),
        products_(layout_.add<float>(tile.positions * product_step_)),
        squares_(layout_.add<V>(paired_ ? tile.positions * L : 0)),
        norms_(layout_.add<Pair>(paired_ ? tile.positions * paired_->slices() * norm_step_ : 0)) {}

  Index workspace() const override { return grid_.size() * layout_.bytes(); }

  void run(Index images, const float* x, const float* residual, float* y, std::byte* scratch) const override {
    const Output<float> output{y, g.k, g.biases, residual, g.activation};
    const RowCuts cuts{lines_.count(images * g.out_h), kMR, block_, block_ % kMR ? 1 : kMR};
    balanced(grid_, cuts, filters_.count(), [&](int thread, Cell cell) {
      std::byte* mine = scratch + thread * layout_.bytes();
      const auto& panel = filters_[cell.panel];
      if (cell.fresh) transform_inputs(x, {cell.rows.begin, cell.rows.end + lines_.halo}, mine);
      Runs upcoming;
      list_memory(x, output, cell, upcoming);
      upcoming.cut(matrices_);
      multiply_positions(cell, upcoming, mine);
      tile_.output(g, lines_, cell.rows, products_.in(mine), product_pitch_, product_step_, panel.width, output.at(0, panel.first));
    });
  }

 private:
  void place(float* panel, Index pitch, Index c, const float* taps) const {
    constexpr Index kMostPositions = 11, kWidest = 2 * kNR<float>;
    float transformed[kMostPositions * kWidest];
    for (Index segment = 0; segment < lines_.segments; ++segment) {
      tile_.filter(taps + segment * tile_.taps * pitch, g.s - segment * tile_.taps, pitch, transformed, pitch);
      for (Index matrix = segment, position = 0; matrix < matrices_; matrix += lines_.segments, ++position)
        copy(panel + (matrix * g.group_c() + c) * pitch, transformed + position * pitch, pitch);
    }
  }

  void transform_inputs(const float* x, Range tiles, std::byte* scratch) const {
    if (!paired_) return tile_.input(g, lines_, tiles, x, inputs_.in(scratch), input_pitch_, input_step_);
    const MeasuredRows room{unrounded_.in(scratch), squares_.in(scratch)};
    for (Index done = 0; done < tiles.size(); done += L)
      for (Index slice = 0; slice < paired_->slices(); ++slice) {
        const Range some{tiles.begin + done, std::min(tiles.end, tiles.begin + done + L)};
        tile_.measured_input(g, lines_, some, x, paired_->channels_of(slice), paired_->equalisers(filters_.pairs()), room);
        for (Index position = 0; position < tile_.positions; ++position)
          paired_->pack_measured(reinterpret_cast<Pair*>(inputs_.in(scratch)) + position * input_step_ + done * input_pitch_, input_pitch_,
                                 norms_of(position, scratch) + slice * norm_step_ + done,
                                 {room.values + position * kMeasuredStep, room.squares + position * L}, some.size(), slice);
      }
  }

  Pair* norms_of(Index position, std::byte* scratch) const { return norms_.in(scratch) + position * paired_->slices() * norm_step_; }

  // What to fetch during a cell's products, as far as its line goes: with the first panel the block's
  // results, and with the last the next block's inputs.
  void list_memory(const float* x, const Output<float>& output, Cell cell, Runs& runs) const {
    if (grid_.across > 1 || g.out_h != g.h || g.dilation_w > cell.rows.size()) return;
    const Index line = cell.rows.begin / lines_.per_line, first = lines_.axis.first_output(cell.rows.begin % lines_.per_line);
    const Index size = cell.rows.size() * tile_.outputs, unread = first + size + (g.s - 1) * g.dilation_w - g.pad_left;
    const Index at = (line * g.out_w + first) * g.k, results = cell.panel ? 0 : std::min(size, g.out_w - first) * g.k;
    runs.add(output.c + at, results);
    if (output.residual) runs.add(output.residual + at, results);
    if (cell.panel + 1 == filters_.count()) runs.add(x + (line * g.w + unread) * g.c, std::min(size, g.w - unread) * g.c);
  }

  void multiply_positions(Cell cell, Runs& upcoming, std::byte* scratch) const {
    const auto& panel = filters_[cell.panel];
    const Index channels = g.group_c(), count = cell.rows.size();
    for (Index matrix = 0, position = 0, segment = 0; matrix < matrices_; ++matrix) {
      const Index first = segment * lines_.axis.phases();
      const float* a = inputs_.in(scratch) + position * input_step_ + first * input_pitch_ + panel.group * channels;
      Output<float> sums{products_.in(scratch) + position * product_step_, product_pitch_};
      sums.cached = true, sums.accumulate = segment > 0;
      Ahead wanted = upcoming.take();
      if (paired_) {
        paired_->multiply(count, {reinterpret_cast<const Pair*>(a), input_pitch_, wanted}, filters_.pairs(), cell.panel, matrix, sums,
                          {norms_of(position, scratch) + first, 1, norm_step_});
      } else {
        for (const Range slice : Blocks({0, channels}, kKC)) {
          const Panel<float> b{filters_.row(panel, matrix * channels + slice.begin), slice.size(), panel.pitch};
          const Index size = b.depth * b.width;
          multiply(count, StridedRows<float>{a + slice.begin, input_pitch_, std::exchange(wanted, {})}, b,
                   sums.slice(slice.begin == 0, false), Ahead{b.data + size, size * Index(sizeof(float))});
        }
      }
      if (++segment == lines_.segments) segment = 0, ++position;
    }
  }

  ConvSetup<float> g;
  LineTransforms tile_;
  Lines lines_;
  Index matrices_;
  std::optional<PairedProduct> paired_;
  Filters<float> filters_;
  Grid grid_;
  Index block_, input_pitch_, input_step_, norm_step_, product_pitch_, product_step_;
  Layout layout_;
  Slot<float> inputs_, unrounded_, products_;
  Slot<V> squares_;
  Slot<Pair> norms_;
};

class SegmentedKernel final : public ConvKernel {
 public:
  SegmentedKernel(const LineTransforms& tile, Tuning tuning, Precision precision)
      : ConvKernel("winograd", name_of(tile) + ".b" + std::to_string(tuning.block) + (tuning.by_channels ? ".channels" : ".tiles"),
                   kSummedInFloat32),
        tile_(tile),
        tuning_(tuning) {
    exact = false;
    packing = "winograd." + name_of(tile);
    set_precision(precision);
  }

 private:
  static std::string name_of(const LineTransforms& tile) {
    return "segments.f" + std::to_string(tile.outputs) + "k" + std::to_string(tile.taps);
  }

  bool rounds() const { return precision == Precision::int16; }
  Lines lines(const Conv2d& p) const { return {p, tile_.outputs, tile_.taps}; }

  Reason refuses(const Conv2d& p, const Machine&) const override {
    if (p.r != 1 || p.stride_h != 1 || p.stride_w != 1) return "it needs a filter of one row, and stride 1";
    const Index least = tile_.taps <= 3 ? tile_.taps : tile_.taps - 1;
    if (p.s < least) return {"it needs at least %g taps", double(least)};
    if (p.s > tile_.taps && tile_.taps != tile_.outputs) return {"it needs at most %g taps", double(tile_.taps)};
    if (lines(p).halo > kMostHalo) return "the dilated filter reaches too far";
    return rounds() && p.groups > 1 ? "it needs groups=1" : Reason();
  }

  double error_bound(const Conv2d& p) const override {
    // A tile's error does not shrink where padding leaves a sum with few of its terms.
    const double met = std::clamp<Index>(p.w / p.dilation_w, 1, p.s), amplification = tile_.amplification * std::sqrt(p.s / met);
    const double terms = sliced_terms(p.group_c(), kKC) + ceil_div(p.s, tile_.taps) * ceil_div(p.group_c(), kKC);
    // The transforms' own roundings count as so many more terms.
    const double in_float32 = std::max(varied_sum_error(p.dtype, terms + 4 * tile_.positions, amplification), equal_sum_error(p.dtype, 2 * terms));
    const double depth = std::min(p.c, kKC);
    return in_float32 + (rounds() ? std::max(amplification * varied_int16_error(depth), 2 * equal_int16_error(depth)) : 0);
  }

  double packed_weights(const Conv2d& p, const Machine& machine) const override {
    return double(matrices(p, tile_)) * p.c * machine.padded(p.group_k());
  }

  double scratch(const Conv2d& p, const Machine& machine) const override {
    const double block = std::min(tuning_.block, lines(p).count(p.n * p.out_h));
    const double row = rounds() ? paired_bytes(machine, paired_shape(p, tile_)) / machine.itemsize : machine.padded(p.c);
    const double unrounded = rounds() ? machine.block_bytes(machine.lanes * (kKC + 2 * machine.lanes + ceil_div(p.c, kKC))) : 0;
    const double width = std::min(panel_width(precision, machine), machine.padded(p.group_k()));
    return tile_.positions * (machine.block_bytes((block + lines(p).halo) * row) + machine.block_bytes(block * width) + unrounded);
  }

  double cycles(const Conv2d& p, const Machine& machine) const override {
    const Index across = tuning_.by_channels ? std::min(machine.threads, ceil_div(p.k, machine.nr)) : 1, down = machine.threads / across;
    const Index count = lines(p).count(p.n * p.out_h), blocks = down * ceil_div(ceil_div(count, down), tuning_.block);
    const PairedShape shape = paired_shape(p, tile_);
    const double products = shape.matrices * (rounds() ? paired_cycles(precision, machine, count, shape)
                                                       : p.groups * machine.product_cycles(count, p.group_k(), p.group_c()));
    const double rows = double(across) * (count + blocks * lines(p).halo) * tile_.positions;
    const double each_vector = 1 + 0.15 * tile_.positions;
    const double transforms = each_vector * (rows * machine.vectors(p.c) + double(count) * tile_.positions * p.groups * machine.vectors(p.group_k()));
    const double rounding = rounds() ? rows * pairing_cycles(precision, machine, shape) : 0;
    const double weights = packed_weights(p, machine) * (rounds() ? 2 : machine.itemsize), own = scratch(p, machine);
    return overlapped(products, machine.weight_cycles(weights, blocks, weights + own)) + transforms + rounding +
           machine.stream_cycles(blocks * across * own, own);
  }

  std::unique_ptr<Runner> make(const ConvSpec& spec) const override { return staged<Segmented>(spec, false, tile_, tuning_); }

  LineTransforms tile_;
  Tuning tuning_;
};

}  // namespace

void add_winograd_segments(Catalog& catalog) {
  for (const LineTransforms& tile : {Along<Transform<6, 3>>::transforms(), Along<Transform<4, 4>>::transforms(),
                                     Along<Transform<5, 7>>::transforms(), Along<Transform<6, 6>>::transforms()})
    for (const Tuning tuning : {Tuning{48, false}, Tuning{48, true}}) {
      catalog.add<SegmentedKernel>(tile, tuning, Precision::full);
      if (tile.measured_input) catalog.add<SegmentedKernel>(tile, tuning, Precision::int16);
    }
  // Two taps are rare, except as the phases of a transposed convolution.
  for (const Precision precision : {Precision::full, Precision::int16})
    catalog.add<SegmentedKernel>(Along<Transform<6, 2>>::transforms(), Tuning{48, true}, precision);
}

}  // namespace kp::KP_ISA
