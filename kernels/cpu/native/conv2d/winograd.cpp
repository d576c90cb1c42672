// Fused Winograd. A thread takes a block of tiles through the input transform, one small product
// for each position in the tile, and the output transform, without leaving its cache.
#include <numeric>

#include "core/filters.h"
#include "core/tile_transforms.h"

namespace kp::KP_ISA {
namespace {

constexpr Index kKC = MeasuredRows::kMostDepth;

// What the threads divide.
enum class Split { tiles, channels, images };
constexpr const char* kSplitNames[] = {"tiles", "channels", "images"};

struct Tuning {
  Index block;  // Tiles.
  Split split;
};

// No thread needs a larger block than its share of the tiles, even if the threads divide the panels first.
Index largest_block(Tuning tuning, Index tiles, Index panels, Index threads) {
  const Index share = tuning.split == Split::images ? tiles : tiles * panels / threads;
  return std::min({tuning.block, round_up(tiles, kMR), share + kMR});
}

// A tile that magnifies errors more is rounded to int16 in shallower slices.
PairedShape paired_shape(const Conv2d& p, const TileTransforms& tile) {
  return {1, p.c, p.k, tile.weights, tile.amplification > 6 ? kKC / 2 : kKC, true};
}

class Winograd final : public ConvAlgorithm<float> {
 public:
  Winograd(const ConvSetup<float>& setup, const TileTransforms& tile, Tuning tuning)
      : g(setup),
        tiling_(g, tile),
        paired_(paired_product(g.precision, paired_shape(g, tile), g.capabilities)),
        filters_(g, tiling_.transforms.weights,
                 [&](float* panel, Index pitch, Index c, const float* taps) {
                   tiling_.transforms.filter(taps, pitch, panel + c * pitch, g.group_c() * pitch);
                 }, paired_),
        split_(tuning.split),
        grid_(split_ == Split::images
                  ? Grid{g.threads, 1}
                  : Grid::over(g.n * tiling_.per_image(), filters_.count(), g.threads,
                               split_ == Split::channels)),
        block_(largest_block(tuning, g.n * tiling_.per_image(), filters_.count(), g.threads) / kMR * kMR),
        input_pitch_(paired_ ? paired_->row_size() : round_up(g.c, kLanes<float>)),
        input_step_(odd_pitch<float>(block_ * input_pitch_)),
        product_pitch_(filters_[0].pitch),
        product_step_(odd_pitch<float>(block_ * product_pitch_)),
        inputs_(layout_.add<float>(tiling_.transforms.products * input_step_)),
        products_(layout_.add<float>(tiling_.transforms.products * product_step_)),
        tile_(layout_.add<float>(paired_ ? tile.products * MeasuredRows::kPitch : 0)),
        squares_(layout_.add<Vec<float>>(paired_ ? tiling_.padded_positions() : 0)),
        norms_(layout_.add<Pair>(paired_ ? block_ * tiling_.norm_pitch(*paired_) : 0)),
        fetches_(g.dilation_h * g.dilation_w == 1 && grid_.across == 1),
        order_(tiling_.transforms.products) {
    const auto& weight_of = tiling_.transforms.weight_of;
    std::iota(order_.begin(), order_.end(), 0);
    std::stable_sort(order_.begin(), order_.end(),
                     [&](int a, int b) { return weight_of[a] < weight_of[b]; });
  }

  Index workspace() const override { return grid_.size() * layout_.bytes(); }

  void run(Index images, const float* x, const float* residual, float* y,
           std::byte* scratch) const override {
    const Output<float> output{y, g.k, g.biases, residual, g.activation};
    const Index grain = split_ == Split::images ? tiling_.per_image() : 1;
    const RowCuts cuts{images * tiling_.per_image(), grain, block_, 1};
    balanced(grid_, cuts, filters_.count(), [&](int thread, Cell cell) {
      std::byte* mine = scratch + thread * layout_.bytes();
      float *inputs = inputs_.in(mine), *products = products_.in(mine);
      const auto& panel = filters_[cell.panel];
      if (cell.fresh && paired_)
        tiling_.transform_to_pairs(x, cell.rows, *paired_, filters_.pairs(), {tile_.in(mine), squares_.in(mine)},
                                   reinterpret_cast<Pair*>(inputs), input_step_, norms_.in(mine));
      else if (cell.fresh) tiling_.transform_input(x, cell.rows, inputs, input_pitch_, input_step_);
      // Memory is fetched as late as it can be, or the weights would drive it out of L2 again.
      Runs next;
      if (fetches_ && cell.panel + 1 == filters_.count())
        tiling_.list_input(x, {cell.rows.end, std::min(cuts.count, cell.rows.end + cell.rows.size())}, next);
      if (fetches_ && filters_.count() == 1) tiling_.list_result(y, cell.rows, next);
      next.cut(order_.size());
      multiply_positions(inputs + panel.group * g.group_c(), norms_.in(mine), cell, products, next);
      tiling_.transform_output(products, cell.rows, product_pitch_, product_step_, panel.width,
                               output.at(0, panel.first));
    });
  }

 private:
  void multiply_positions(const float* inputs, const Pair* norms, Cell cell, float* products, Runs& next) const {
    const auto& panel = filters_[cell.panel];
    const Index channels = g.group_c();
    const Blocks slices({0, channels}, kKC);
    for (const int position : order_) {
      Output<float> output{products + position * product_step_, product_pitch_};
      output.cached = true;
      Ahead wanted = next.take();
      if (paired_) {
        const StridedRows<Pair> rows{reinterpret_cast<const Pair*>(inputs) + position * input_step_, input_pitch_, wanted};
        paired_->multiply(cell.rows.size(), rows, filters_.pairs(), cell.panel, tiling_.transforms.weight_of[position], output,
                          {norms + position, tiling_.norm_pitch(*paired_), tiling_.padded_positions()});
        continue;
      }
      for (const Range slice : slices) {
        const float* b =
            filters_.row(panel, tiling_.transforms.weight_of[position] * channels + slice.begin);
        const Index size = slice.size() * panel.pitch;
        multiply(cell.rows.size(),
                 StridedRows<float>{inputs + position * input_step_ + slice.begin, input_pitch_,
                                    std::exchange(wanted, {})},
                 Panel<float>{b, slice.size(), panel.pitch}, output.slice(slice.begin == 0, false),
                 Ahead{b + size, size * Index(sizeof(float))});
      }
    }
  }

  ConvSetup<float> g;
  Tiling tiling_;
  std::optional<PairedProduct> paired_;
  Filters<float> filters_;
  Split split_;
  Grid grid_;
  Index block_, input_pitch_, input_step_, product_pitch_, product_step_;
  Layout layout_;
  Slot<float> inputs_, products_;
  Slot<float> tile_;
  Slot<Vec<float>> squares_;
  Slot<Pair> norms_;
  bool fetches_;
  std::vector<int> order_;  // Positions that share a weight follow each other, while it is in cache.
};

class WinogradKernel final : public TiledKernel {
 public:
  WinogradKernel(const TileTransforms& tile, Tuning tuning, Precision precision)
      : TiledKernel(tile, "b" + std::to_string(tuning.block) + "." + kSplitNames[int(tuning.split)]), tuning_(tuning) {
    packing = "winograd." + name_of(tile);
    set_precision(precision);
  }

 private:
  bool rounds() const { return precision == Precision::int16; }

  Reason refuses(const Conv2d& p, const Machine& machine) const override {
    if (Reason reason = TiledKernel::refuses(p, machine)) return reason;
    return rounds() && p.groups > 1 ? "it needs groups=1" : Reason();
  }
  double error_bound(const Conv2d& p) const override {
    if (!rounds()) return tiled_error(p, kKC);
    const double depth = std::min(p.c, paired_shape(p, tile).slice_depth);
    return tiled_error(p, kKC) + std::max(amplification(p) * varied_int16_error(depth), 2 * equal_int16_error(depth));
  }
  // Threads without an image of their own help their neighbours.
  Index tasks(const Conv2d& p, const Machine& machine) const override {
    const Index busy = p.n + ThreadPool::kNeighbours;
    return tuning_.split == Split::images && busy < machine.threads ? busy : 0;
  }
  double packed_weights(const Conv2d& p, const Machine& machine) const override {
    return double(tile.weights) * p.c * machine.padded(p.group_k());
  }
  double scratch(const Conv2d& p, const Machine& machine) const override {
    const Index panels = p.groups * ceil_div(p.group_k(), panel_width(precision, machine));
    const double block = largest_block(tuning_, tiles(p), panels, machine.threads);
    const double row = rounds() ? paired_bytes(machine, paired_shape(p, tile)) / machine.itemsize : machine.padded(p.c);
    const double one_tile = rounds() ? machine.block_bytes(kKC + 4 * machine.lanes) : 0;
    return tile.products * (machine.block_bytes(block * row) + machine.block_bytes(block * panel_width(precision, machine)) + one_tile);
  }
  double cycles(const Conv2d& p, const Machine& machine) const override {
    const Index across = tuning_.split == Split::channels ? std::min(machine.threads, ceil_div(p.k, machine.nr)) : 1;
    const Index down = machine.threads / across, count = tiles(p);
    const PairedShape shape = paired_shape(p, tile);
    const double products = tile.products * (rounds() ? paired_cycles(precision, machine, count, shape)
                                                      : p.groups * machine.product_cycles(count, p.group_k(), p.group_c()));
    const double rounding = rounds() ? pairing_cycles(precision, machine, shape) * across * count * tile.products : 0;
    const double weights = packed_weights(p, machine) * (rounds() ? 2 : machine.itemsize), own = scratch(p, machine);
    const double passes = down * ceil_div(ceil_div(count, down), tuning_.block);
    const double streaming = machine.weight_cycles(weights, passes, weights + own);
    const double spills = machine.stream_cycles(passes * across * own, own);
    const double transforms = transform_cycles(p, machine, across * p.c + p.groups * machine.padded(p.group_k()));
    return overlapped(products, streaming) + transforms + rounding + spills;
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override {
    return staged<Winograd>(spec, fuses_pooling(spec), tile, tuning_);
  }

  Tuning tuning_;
};

}  // namespace

void add_winograd(Catalog& catalog) {
  constexpr Split tiles = Split::tiles, channels = Split::channels, images = Split::images;
  constexpr bool int16 = true;
  struct Variant {
    Index block;
    Split split;
    bool also_int16 = false;  // The largest tiles would magnify its rounding past any useful budget.
  };
  const auto add = [&](const TileTransforms& tile, std::initializer_list<Variant> variants) {
    for (const auto [block, split, also_int16] : variants) {
      catalog.add<WinogradKernel>(tile, Tuning{block, split}, Precision::full);
      if (also_int16) catalog.add<WinogradKernel>(tile, Tuning{block, split}, Precision::int16);
    }
  };
  add(square_tile<2, 3>(), {{24, tiles}, {54, channels, int16}});
  add(square_tile<3, 3>(), {{54, channels, int16}});
  add(square_tile<4, 3>(), {{12, tiles, int16}, {24, tiles, int16}, {54, tiles, int16}, {54, channels, int16}, {24, images}});
  add(square_tile<5, 3>(), {{24, tiles, int16}, {54, channels, int16}});
  add(square_tile<6, 3>(), {{12, tiles}, {36, tiles}, {54, channels}});
  add(square_tile<3, 2>(), {{54, channels, int16}});
  add(square_tile<5, 2>(), {{54, channels, int16}});
  add(square_tile<2, 5>(), {{54, channels, int16}});
  add(square_tile<4, 5>(), {{24, tiles}, {54, channels}});
  add(square_tile<2, 3, 2>(), {{54, channels, int16}});
  add(square_tile<4, 3, 2>(), {{12, tiles, int16}, {54, channels, int16}});
  add(square_tile<4, 5, 2>(), {{12, tiles, int16}});
  add(square_tile<4, 7, 2>(), {{12, tiles}});
  add(row_tile<2, 7>(), {{96, tiles, int16}});
  add(column_tile<2, 7>(), {{96, tiles, int16}});
  add(row_tile<6, 3>(), {{54, channels, int16}});
  add(column_tile<6, 3>(), {{54, channels, int16}});
}

}  // namespace kp::KP_ISA
