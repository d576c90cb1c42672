// A transposed convolution as ordinary ones: phases (see TransposedAxis) with equally many taps
// read the same inputs, so they are stacked as the output channels of one convolution of stride 1.
// That is computed a brick at a time: some rows and columns of its positions, in some images.
#pragma once

#include "core/bricks.h"
#include "kernels/operations/conv_transpose2d/problem.h"

namespace kp::KP_ISA {

struct PhaseTuning {
  std::string convolution;      // The kernel that computes a brick.
  Index tile_rows, tile_columns;  // Of that kernel's tiles, or 1.
  Index tiles;                  // About as many make a brick.
  bool shared;                  // All threads work on one brick. Otherwise each has its own.

  // Winograd's tiles take one size of filter, so short phases are then filled up with zeros.
  bool tiled() const { return tile_rows * tile_columns > 1; }
};

// Some phases of an axis, each with so many taps.
struct AxisPhases {
  TransposedAxis axis;
  Range phases;
  Index taps;
  Range wanted;     // The positions at which one of the phases lands in the result.
  Range positions;  // Those of them that read some input.

  AxisPhases(const TransposedAxis& axis, Range phases) : axis(axis), phases(phases), taps(axis.taps_of(phases.begin)) {
    const auto first_from = [&](Index output, Index phase) {
      const Index distance = output - axis.output(0, phase);
      return distance > 0 ? ceil_div(distance, axis.stride) : distance / axis.stride;
    };
    wanted = {first_from(0, phases.end - 1), first_from(axis.outputs, phases.begin)};
    positions = {std::max<Index>(wanted.begin, 0), std::min(wanted.end, axis.size + reach())};
  }

  Index gap() const { return taps > 1 ? axis.gap : 1; }
  // How far before a position its first input lies.
  Index reach() const { return (taps - 1) * gap(); }
  // A dilated convolution's tiles interleave, so this many positions hold whole tiles.
  Index grain(Index tile) const { return tile > 1 ? tile * gap() : 1; }
  // Whether some outputs get no product at all.
  bool leaves_holes() const { return axis.phases() < axis.stride || positions.size() < wanted.size(); }
};

struct BrickSize {
  Index images, rows, columns;
};

// Phases of both axes. The convolution's channels are [group][phase down][phase across][channel].
struct Stack {
  AxisPhases down, across;

  Index phases() const { return down.phases.size() * across.phases.size(); }
  bool empty() const { return down.positions.size() <= 0 || across.positions.size() <= 0; }
  BrickSize whole(const Conv2d& p) const { return {std::max<Index>(p.n, 1), down.positions.size(), across.positions.size()}; }

  // Channels-last, unpadded, and in the arithmetic type.
  Conv2d convolution(const Conv2d& p, BrickSize size) const {
    Conv2d plain = p;
    plain.op = "conv2d", plain.host = nullptr, plain.dtype = traits(p.dtype).accumulator, plain.channels_last = true;
    plain.n = size.images, plain.k = p.k * phases(), plain.r = down.taps, plain.s = across.taps;
    plain.out_h = size.rows, plain.h = size.rows + down.reach(), plain.dilation_h = down.gap();
    plain.out_w = size.columns, plain.w = size.columns + across.reach(), plain.dilation_w = across.gap();
    plain.stride_h = plain.stride_w = 1;
    plain.pad_top = plain.pad_bottom = plain.pad_left = plain.pad_right = 0;
    plain.flops = 2.0 * plain.n * plain.k * plain.pixels() * plain.depth();
    plain.bytes = (elements(p, size) + double(plain.k) * plain.depth()) * traits(plain.dtype).bytes;
    return plain;
  }

  // Of a brick's input and its result together.
  double elements(const Conv2d& p, BrickSize size) const {
    const double inputs = double(size.rows + down.reach()) * (size.columns + across.reach()) * p.c;
    return size.images * (inputs + double(size.rows) * size.columns * p.k * phases());
  }
};

// Calls body(number, stack) for at most four stacks, whose numbers do not depend on the input's size.
template <class Body>
void each_stack(const Conv2d& p, const PhaseTuning& tuning, const Body& body) {
  const auto phases = [&](const TransposedAxis& axis, bool shorter) {
    const Index longer = tuning.tiled() ? axis.phases() : axis.taps - (axis.taps_of(0) - 1) * axis.tap_step;
    return shorter ? Range{longer, axis.phases()} : Range{0, longer};
  };
  const TransposedAxis down = TransposedAxis::down(p), across = TransposedAxis::across(p);
  for (int number = 0; number < 4; ++number) {
    const Range rows = phases(down, number & 2), columns = phases(across, number & 1);
    if (rows.size() && columns.size()) body(number, Stack{{down, rows}, {across, columns}});
  }
}

// How a stack's positions are cut, as a kernel's description and its runner agree.
class PhaseBricks {
 public:
  PhaseBricks(const Conv2d& p, const Stack& stack, const PhaseTuning& tuning, Index threads)
      : PhaseBricks(stack, tuning, stack.whole(p), size_for(p, stack, tuning, even_tiles(p, stack, tuning, threads))) {}

  // No brick is larger, with any number of threads or with fewer images.
  static BrickSize largest(const Conv2d& p, const Stack& stack, const PhaseTuning& tuning) {
    return size_for(p, stack, tuning, most_tiles(p, stack, tuning));
  }
  static double tiles(BrickSize size, const PhaseTuning& tuning) {
    return double(size.images) * ceil_div(size.rows, tuning.tile_rows) * ceil_div(size.columns, tuning.tile_columns);
  }

  Index count() const { return images.parts() * rows.parts() * columns.parts(); }
  BrickSize size() const { return {images.step, rows.step, columns.step}; }

  Cut images, rows, columns;

 private:
  PhaseBricks(const Stack& stack, const PhaseTuning& tuning, BrickSize whole, BrickSize most)
      : images(whole.images, most.images),
        rows(cut(whole.rows, most.rows, stack.down.grain(tuning.tile_rows))),
        columns(cut(whole.columns, most.columns, stack.across.grain(tuning.tile_columns))) {}

  static Cut cut(Index count, Index most, Index grain) { return {count, ceil_div(most, grain), grain}; }

  // With few channels a brick takes more tiles, or starting it would cost more than computing it.
  static Index most_tiles(const Conv2d& p, const Stack& stack, const PhaseTuning& tuning) {
    constexpr Index kLeastElements = 1 << 14;
    return std::max(tuning.tiles, kLeastElements / (tuning.tile_rows * tuning.tile_columns * (p.c + p.k * stack.phases())));
  }

  // As many as give each thread the same number of bricks.
  static Index even_tiles(const Conv2d& p, const Stack& stack, const PhaseTuning& tuning, Index threads) {
    const double all = tiles(stack.whole(p), tuning), team = tuning.shared ? 1 : threads;
    return Index(std::ceil(all / (team * std::ceil(all / (team * most_tiles(p, stack, tuning))))));
  }

  // Part of a row of tiles, or whole rows, or whole images.
  static BrickSize size_for(const Conv2d& p, const Stack& stack, const PhaseTuning& tuning, Index tiles) {
    const BrickSize whole = stack.whole(p);
    const Index down = stack.down.grain(tuning.tile_rows), across = stack.across.grain(tuning.tile_columns);
    const Index columns = ceil_div(tiles, down / tuning.tile_rows * (across / tuning.tile_columns));
    const Index rows = ceil_div(columns, ceil_div(whole.columns, across)), images = ceil_div(rows, ceil_div(whole.rows, down));
    return {std::min(whole.images, images), std::min(whole.rows, rows * down), std::min(whole.columns, columns * across)};
  }
};

}  // namespace kp::KP_ISA
