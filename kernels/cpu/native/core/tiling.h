// Winograd's tiles: where they lie, and what the kernels that use them say alike of themselves.
#pragma once

#include "core/conv.h"
#include "core/paired.h"

namespace kp::KP_ISA {

// One axis of the tiling. A dilated convolution is `dilation` interleaved undilated ones, each
// tiled by itself; then the stride is 1.
struct TileAxis {
  Index outputs, dilation, size;

  Index count() const { return ceil_div(ceil_div(size, dilation), outputs) * phases(); }
  Index phases() const { return std::min(dilation, size); }
  Index first_output(Index tile) const {
    return dilation == 1 ? tile * outputs : tile / phases() * outputs * dilation + tile % phases();
  }
  // How many of a tile's outputs lie in the result.
  Index valid(Index first) const {
    return std::min(outputs, dilation == 1 ? size - first : ceil_div(size - first, dilation));
  }
};

// The transforms of one tile shape. `step` separates a tile's positions in transformed memory.
struct TileTransforms {
  struct Axis {
    Index outputs, taps, stride;
  } down, across;
  double amplification;  // Of the products' rounding errors, over a direct sum's.
  Index products;
  Index weights;               // Distinct transformed filter taps.
  std::vector<int> weight_of;  // By product.

  // Reads the channels of the pixels under a tile; writes whole vectors.
  void (*input)(const ConvSetup<float>& g, const float* image, Index top, Index left,
                const float* zeros, float* to, Index step, Index vector_step);
  // The same for some of the channels, each times its equaliser. A row is a position.
  void (*measured_input)(const ConvSetup<float>& g, const float* image, Index top, Index left, const float* zeros,
                         Range channels, const float* equalisers, const MeasuredRows& to);
  // Reads R*S rows of `pitch` weights.
  void (*filter)(const float* taps, Index pitch, float* to, Index step);
  // Writes rows x columns pixels of `width` channels, fewer if pooled. `corner` is the first.
  void (*output)(const ConvSetup<float>& g, const float* from, Index step, Index width,
                 const Output<float>& corner, Index rows, Index columns);
};

// Runs of memory, handed out in so many pieces.
class Runs {
 public:
  Runs() {}

  void add(const float* begin, Index count) {
    if (count_ == kMost || count <= 0) return;
    runs_[count_++] = {begin, count * Index(sizeof(float))};
  }

  // Call this after the last `add`, and then `take` once for each piece.
  void cut(Index pieces) { each_ = count_ ? std::max<Index>(1, pieces / count_) : 1; }

  Ahead take() {
    if (run_ >= count_) return {};
    const Ahead& run = runs_[run_];
    if (!size_) size_ = ceil_div(run.bytes, each_);
    const Ahead piece{static_cast<const char*>(run.begin) + piece_ * size_, size_};
    if (++piece_ == each_) ++run_, piece_ = size_ = 0;
    return piece;
  }

 private:
  static constexpr int kMost = 64;
  union {
    Ahead runs_[kMost];  // Left uninitialised.
  };
  Index count_ = 0, each_ = 1, run_ = 0, piece_ = 0, size_ = 0;
};

class Tiling {
 public:
  Tiling(const ConvSetup<float>& setup, const TileTransforms& tile)
      : transforms(tile),
        g(setup),
        window_(g.max_pool ? 2 : 1),
        down_{tile.down.outputs, g.dilation_h, g.out_h / window_ * window_},
        across_{tile.across.outputs, g.dilation_w, g.out_w / window_ * window_},
        rows_(down_.count()),
        columns_(across_.count()),
        zeros_(g.c) {}

  Index per_image() const { return rows_ * columns_; }

  // Vector v of tile i of `tiles` goes to to[product * step + i * pitch + v * vector_step].
  void transform_input(const float* x, Range tiles, float* to, Index pitch, Index step,
                       Index vector_step = kLanes<float>) const {
    each_input(x, tiles, [&](Index i, const float* image, Index top, Index left) KP_LAMBDA {
      transforms.input(g, image, top, left, zeros_.data(), to + i * pitch, step, vector_step);
    });
  }

  // The same into pairs, with tile i's norms from norms[i * norm_pitch(paired)] on. Each slice of a
  // tile is rounded straight after its transform, while it is in L1.
  void transform_to_pairs(const float* x, Range tiles, const PairedProduct& paired, const Pair* filters, const MeasuredRows& room,
                          Pair* to, Index step, Pair* norms) const {
    each_input(x, tiles, [&](Index i, const float* image, Index top, Index left) KP_LAMBDA {
      for (Index slice = 0; slice < paired.slices(); ++slice, norms += padded_positions()) {
        transforms.measured_input(g, image, top, left, zeros_.data(), paired.channels_of(slice), paired.equalisers(filters), room);
        paired.pack_measured(to + i * paired.row_size(), step, norms, room, transforms.products, slice);
      }
    });
  }
  Index padded_positions() const { return round_up(transforms.products, kLanes<float>); }
  Index norm_pitch(const PairedProduct& paired) const { return paired.slices() * padded_positions(); }

  // The inverse, for `width` channels. `result` starts at the first of them.
  void transform_output(const float* from, Range tiles, Index pitch, Index step, Index width,
                        const Output<float>& result) const {
    const int shift = g.max_pool;
    const Index height = g.out_h >> shift, line = g.out_w >> shift;
    Pixel at(tiles.begin, rows_, columns_);
    for (Index i = 0; i < tiles.size(); ++i, at.advance(1, rows_, columns_)) {
      const Index top = down_.first_output(at.row), left = across_.first_output(at.column);
      if (top >= down_.size || left >= across_.size) continue;
      const Index pixel = (at.image * height + (top >> shift)) * line + (left >> shift);
      transforms.output(g, from + i * pitch, step, width, result.at(pixel, 0), down_.valid(top),
                        across_.valid(left));
    }
  }

  // The input under some tiles of an undilated convolution.
  void list_input(const float* x, Range tiles, Runs& runs) const {
    each_row_of_tiles(tiles, [&](Index image, Range rows, Range columns) KP_LAMBDA {
      const Index first = std::max<Index>(0, columns.begin * g.stride_w - g.pad_left);
      const Index last = std::min(g.w, (columns.end - 1) * g.stride_w + g.s - g.pad_left);
      // The rows that the tiles above have read are passed over.
      const Index skipped = rows.begin ? std::max<Index>(0, g.r - g.stride_h) : 0;
      for (Index h = std::max<Index>(0, rows.begin * g.stride_h - g.pad_top + skipped);
           h < std::min(g.h, (rows.end - 1) * g.stride_h + g.r - g.pad_top); ++h)
        runs.add(x + ((image * g.h + h) * g.w + first) * g.c, (last - first) * g.c);
    });
  }

  // The same for their result.
  void list_result(const float* y, Range tiles, Runs& runs) const {
    const int shift = g.max_pool;
    const Index height = g.out_h >> shift, width = g.out_w >> shift;
    each_row_of_tiles(tiles, [&](Index image, Range rows, Range columns) KP_LAMBDA {
      for (Index h = rows.begin >> shift; h < rows.end >> shift; ++h)
        runs.add(y + ((image * height + h) * width + (columns.begin >> shift)) * g.k, (columns.size() >> shift) * g.k);
    });
  }

  const TileTransforms transforms;

 private:
  // Calls body(image, rows, columns) with the outputs of the tiles that lie side by side.
  template <class Body>
  KP_INLINE void each_row_of_tiles(Range tiles, const Body& body) const {
    Pixel at(tiles.begin, rows_, columns_);
    for (Index done = 0, count; done < tiles.size(); done += count, at.advance(count, rows_, columns_)) {
      count = std::min(tiles.size() - done, columns_ - at.column);
      const Index top = down_.first_output(at.row), left = across_.first_output(at.column);
      body(at.image, Range{top, top + down_.valid(top)}, Range{left, std::min(across_.size, left + count * across_.outputs)});
    }
  }

  // Calls body(index, image, top, left) for each tile.
  template <class Body>
  KP_INLINE void each_input(const float* x, Range tiles, const Body& body) const {
    Pixel at(tiles.begin, rows_, columns_);
    for (Index i = 0; i < tiles.size(); ++i, at.advance(1, rows_, columns_))
      body(i, x + at.image * g.h * g.w * g.c, down_.first_output(at.row) * g.stride_h - g.pad_top,
           across_.first_output(at.column) * g.stride_w - g.pad_left);
  }

  ConvSetup<float> g;
  Index window_;
  TileAxis down_, across_;
  Index rows_, columns_;
  std::vector<float> zeros_;  // The pixel that padding reads.
};

class TiledKernel : public ConvKernel {
 protected:
  TiledKernel(const TileTransforms& tile, const std::string& variant)
      : ConvKernel("winograd", name_of(tile) + "." + variant, kSummedInFloat32), tile(tile) {
    exact = false;
  }

  // Such as f4, f4s2, f2k5x5 or f1x6k1x3.
  static std::string name_of(const TileTransforms& tile) {
    const auto both = [](Index down, Index across) { return std::to_string(down) + "x" + std::to_string(across); };
    const auto &down = tile.down, &across = tile.across;
    return "f" + (down.outputs == across.outputs ? std::to_string(down.outputs) : both(down.outputs, across.outputs)) +
           (down.taps == 3 && across.taps == 3 ? "" : "k" + both(down.taps, across.taps)) + (down.stride == 2 ? "s2" : "");
  }

  Reason refuses(const Conv2d& p, const Machine&) const override {
    if (p.r != tile.down.taps || p.s != tile.across.taps)
      return {"it needs a %gx%g filter", double(tile.down.taps), double(tile.across.taps)};
    if (p.stride_h != tile.down.stride || p.stride_w != tile.across.stride) return {"it needs stride %g", double(tile.down.stride)};
    if (p.stride_h > 1 && (p.dilation_h > 1 || p.dilation_w > 1)) return "it cannot combine stride with dilation";
    return {};
  }

  // A tile's error does not shrink where padding leaves a sum with few of its terms.
  double amplification(const Conv2d& p) const {
    const auto thinning = [](Index taps, Index size, Index dilation) {
      return double(taps) / std::clamp<Index>(size / dilation, 1, taps);
    };
    return tile.amplification * std::sqrt(thinning(p.r, p.h, p.dilation_h) * thinning(p.s, p.w, p.dilation_w));
  }

  // For channels that are summed in slices. Where they are all equal, the output transform hardly
  // cancels, so it magnifies their error far less than that of varied data.
  double tiled_error(const Conv2d& p, double slice_depth) const {
    const double terms = sliced_terms(p.group_c(), slice_depth);
    return std::max(varied_sum_error(p.dtype, terms, amplification(p)), equal_sum_error(p.dtype, 2 * terms));
  }

  bool pools(const Conv2d&) const override { return tile.down.outputs % 2 == 0 && tile.across.outputs % 2 == 0; }

  // Pooling is fused where each window lies within one tile.
  bool fuses_pooling(const ConvSpec& spec) const {
    return pools(spec) && spec.dilation_h * spec.dilation_w == 1 && !is_curved(spec.activation);
  }

  Index tiles(const Conv2d& p) const {
    return p.n * TileAxis{tile.down.outputs, p.dilation_h, p.out_h}.count() *
           TileAxis{tile.across.outputs, p.dilation_w, p.out_w}.count();
  }

  double transform_cycles(const Conv2d& p, const Machine& machine, Index channels) const {
    return 3.5 * tile.products * tiles(p) * machine.vectors(channels);
  }

  const TileTransforms tile;
};

}  // namespace kp::KP_ISA
