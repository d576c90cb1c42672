// Fused Winograd. A thread takes a block of tiles through the input transform, one small product
// for each position in the tile, and the output transform, without leaving its cache.
#include <numeric>

#include "core/filters.h"
#include "core/tiling.h"

namespace kp::KP_ISA {
namespace {

enum class Split { tiles, channels, images };

// tuning: {a tile's outputs down, outputs across, tiles in a block, Split}
class Winograd final : public Conv<float> {
  static constexpr Index kKC = 256;

 public:
  static bool pools(const ConvSpec& spec) {
    return Tiling::pools(spec, spec.tuning.at(0), spec.tuning.at(1));
  }

  explicit Winograd(const ConvSetup<float>& setup)
      : g(setup),
        tiling_(g, g.tuning.at(0), g.tuning.at(1)),
        filters_(g, tiling_.transforms.weights,
                 [&](float* panel, Index pitch, Index c, const float* taps) {
                   tiling_.transforms.filter(taps, pitch, panel + c * pitch, g.group_c() * pitch);
                 }),
        split_(Split(g.tuning.at(3))),
        grid_(split_ == Split::images
                  ? Grid{g.threads, 1}
                  : Grid::over(g.n * tiling_.per_image(), filters_.count(), g.threads,
                               split_ == Split::channels)),
        block_(std::min<Index>(g.tuning.at(2), round_up(g.n * tiling_.per_image(), kMR))),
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

}  // namespace

std::unique_ptr<ConvOp> make_winograd(const ConvSpec& spec) { return staged<Winograd>(spec); }

}  // namespace kp::KP_ISA
