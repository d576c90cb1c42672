// Fused Winograd. A thread takes a block of tiles through the input transform, one small product
// for each position in the tile, and the output transform, without leaving its cache.
#include <numeric>

#include "core/filters.h"
#include "core/tile_transforms.h"

namespace kp::KP_ISA {
namespace {

constexpr Index kKC = 256;

// What the threads divide.
enum class Split { tiles, channels, images };
constexpr const char* kSplitNames[] = {"tiles", "channels", "images"};

struct Tuning {
  Index block;  // Tiles.
  Split split;
};

class Winograd final : public ConvAlgorithm<float> {
 public:
  Winograd(const ConvSetup<float>& setup, const TileTransforms& tile, Tuning tuning)
      : g(setup),
        tiling_(g, tile),
        filters_(g, tiling_.transforms.weights,
                 [&](float* panel, Index pitch, Index c, const float* taps) {
                   tiling_.transforms.filter(taps, pitch, panel + c * pitch, g.group_c() * pitch);
                 }),
        split_(tuning.split),
        grid_(split_ == Split::images
                  ? Grid{g.threads, 1}
                  : Grid::over(g.n * tiling_.per_image(), filters_.count(), g.threads,
                               split_ == Split::channels)),
        block_(std::min<Index>(tuning.block, round_up(g.n * tiling_.per_image(), kMR))),
        input_pitch_(round_up(g.c, kLanes<float>)),
        input_step_(odd_pitch<float>(block_ * input_pitch_)),
        product_pitch_(filters_[0].pitch),
        product_step_(odd_pitch<float>(block_ * product_pitch_)),
        inputs_(layout_.add<float>(tiling_.transforms.products * input_step_)),
        products_(layout_.add<float>(tiling_.transforms.products * product_step_)),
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
      float* inputs = inputs_.in(scratch + thread * layout_.bytes());
      float* products = products_.in(scratch + thread * layout_.bytes());
      const auto& panel = filters_[cell.panel];
      if (cell.fresh) tiling_.transform_input(x, cell.rows, inputs, input_pitch_, input_step_);
      Runs next;
      if (fetches_)
        tiling_.list_memory(x, output, {cell.rows.end, std::min(cuts.count, cell.rows.end + cell.rows.size())}, next);
      multiply_positions(inputs + panel.group * g.group_c(), cell, products, next);
      tiling_.transform_output(products, cell.rows, product_pitch_, product_step_, panel.width,
                               output.at(0, panel.first));
    });
  }

 private:
  // Over all the panels, the `next` block's memory is fetched.
  void multiply_positions(const float* inputs, Cell cell, float* products, const Runs& next) const {
    const auto& panel = filters_[cell.panel];
    const Index positions = order_.size();
    Index piece = cell.panel * positions;
    const Index channels = g.group_c();
    const Blocks slices({0, channels}, kKC);
    for (const int position : order_) {
      Output<float> output{products + position * product_step_, product_pitch_};
      output.cached = true;
      Ahead wanted = fetches_ ? next.piece(piece++, filters_.count() * positions) : Ahead{};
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
  Filters<float> filters_;
  Split split_;
  Grid grid_;
  Index block_, input_pitch_, input_step_, product_pitch_, product_step_;
  Layout layout_;
  Slot<float> inputs_, products_;
  bool fetches_;
  std::vector<int> order_;  // Positions that share a weight follow each other, while it is in cache.
};

class WinogradKernel final : public TiledKernel {
 public:
  WinogradKernel(const TileTransforms& tile, Tuning tuning)
      : TiledKernel(tile, "b" + std::to_string(tuning.block) + "." + kSplitNames[int(tuning.split)]), tuning_(tuning) {
    packing = "winograd." + name_of(tile);
  }

 private:
  double error_bound(const Conv2d& p) const override { return tiled_error(p, kKC); }
  Index tasks(const Conv2d& p, const Machine&) const override { return tuning_.split == Split::images ? p.n : 0; }
  double packed_weights(const Conv2d& p, const Machine& machine) const override {
    return double(tile.weights) * p.c * machine.padded(p.group_k());
  }
  double scratch(const Conv2d& p, const Machine& machine) const override {
    const double block = std::min(tuning_.block, round_up(tiles(p), kMR));
    return tile.products * (machine.block_bytes(block * machine.padded(p.c)) + machine.block_bytes(block * machine.nr));
  }
  double cycles(const Conv2d& p, const Machine& machine) const override {
    const Index across = tuning_.split == Split::channels ? std::min(machine.threads, ceil_div(p.k, machine.nr)) : 1;
    const Index down = machine.threads / across, count = tiles(p);
    const double products = p.groups * tile.products * machine.product_cycles(count, p.group_k(), p.group_c());
    const double weights = packed_weights(p, machine) * machine.itemsize, own = scratch(p, machine);
    const double passes = down * ceil_div(ceil_div(count, down), tuning_.block);
    const double streaming = machine.weight_cycles(weights, passes, weights + own);
    const double spills = machine.stream_cycles(passes * across * own, own);
    const double transforms = transform_cycles(p, machine, across * p.c + p.groups * machine.padded(p.group_k()));
    return overlapped(products, streaming) + transforms + spills;
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override {
    return staged<Winograd>(spec, fuses_pooling(spec), tile, tuning_);
  }

  Tuning tuning_;
};

}  // namespace

void add_winograd(Catalog& catalog) {
  constexpr Split tiles = Split::tiles, channels = Split::channels, images = Split::images;
  const auto add = [&](const TileTransforms& tile, std::initializer_list<Tuning> tunings) {
    for (const Tuning& tuning : tunings) catalog.add<WinogradKernel>(tile, tuning);
  };
  add(square_tile<2, 3>(), {{24, tiles}, {54, channels}});
  add(square_tile<3, 3>(), {{54, channels}});
  add(square_tile<4, 3>(), {{12, tiles}, {24, tiles}, {54, tiles}, {54, channels}, {24, images}});
  add(square_tile<5, 3>(), {{24, tiles}, {54, channels}});
  add(square_tile<6, 3>(), {{12, tiles}, {36, tiles}, {54, channels}});
  add(square_tile<2, 5>(), {{54, channels}});
  add(square_tile<4, 5>(), {{24, tiles}, {54, channels}});
  add(square_tile<2, 3, 2>(), {{54, channels}});
  add(square_tile<4, 3, 2>(), {{12, tiles}, {54, channels}});
  add(square_tile<4, 5, 2>(), {{12, tiles}});
  add(square_tile<4, 7, 2>(), {{12, tiles}});
  add(row_tile<2, 7>(), {{96, tiles}});
  add(column_tile<2, 7>(), {{96, tiles}});
  add(row_tile<6, 3>(), {{54, channels}});
  add(column_tile<6, 3>(), {{54, channels}});
}

}  // namespace kp::KP_ISA
