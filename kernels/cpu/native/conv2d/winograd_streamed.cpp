// Winograd F(4x4, 3x3) for few tiles and many channels, where transformed weights would swamp the
// cache. The weights stay 3x3, a quarter of the size, and are transformed in registers as they
// stream by: a row of six positions at a time, for up to four tiles.
#include "core/filters.h"
#include "core/tile_transforms.h"

namespace kp::KP_ISA {
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>, kSide = 6, kTiles = kRegisters / 8;
constexpr Index kPosition = kTiles * L, kVector = kSide * kSide * kPosition;
constexpr Index kBlock = 12;  // Tiles.
constexpr Index kSlice = 32;  // Channels whose weights stay in L1 for all six rows.

// Row i of the filter transform is scale[i] * (1, point[i], point[i]^2), but the last is (0, 0, 1).
// The points are 0, a, -a, b, -b.
struct Points {
  float scale[kSide], point[kSide];

  KP_INLINE Points() {
    const float first[3] = {1, 0, 0}, second[3] = {0, 1, 0};
    Transform<4, 3>::filter(first, scale);
    Transform<4, 3>::filter(second, point);
    scale[kSide - 1] = 1;
    KP_UNROLL for (int i = 0; i < kSide; ++i) point[i] /= scale[i];
  }
};

struct Pass {
  const float *inputs, *weights;
  float* products;
  Index channels;
  bool first;
  const char* ahead;
  Index ahead_step;
};

// The first and last rows take one row of the filter as it is; the others mix all three.
template <int Tiles, bool Mixed>
__attribute__((noinline)) void multiply_row(Pass& pass, int row) {
  const Points g;
  const V p = splat(g.point[row]), a = splat(g.point[1]), b = splat(g.point[3]);
  const float* weights = pass.weights + (row == kSide - 1 ? 6 * L : 0);
  const char* ahead = pass.ahead;
  const Index ahead_step = pass.ahead_step;
  V sum[kSide][Tiles] = {};
  for (Index done = 0; done < pass.channels; done += L) {
    const float* input = pass.inputs + done / L * kVector + row * kSide * kPosition;
    const float* const end = input + std::min<Index>(L, pass.channels - done);
    do {
      prefetch_to_l2(ahead), prefetch_to_l2(ahead + ahead_step);
      ahead += 2 * ahead_step;
      const auto tap = [&](int s) KP_LAMBDA {
        const V top = load(weights + s * L);
        return in_register(Mixed ? top + p * (load(weights + (3 + s) * L) + p * load(weights + (6 + s) * L)) : top);
      };
      const auto add = [&](int j, V weight) KP_LAMBDA {
        KP_UNROLL for (int t = 0; t < Tiles; ++t) sum[j][t] += input[j * kPosition + t * L] * weight;
      };
      const V left = tap(0), middle = tap(1), right = tap(2);
      add(0, left), add(5, right);
      const V near = left + g.point[1] * g.point[1] * right;
      add(1, near + a * middle), add(2, near - a * middle);
      const V far = left + g.point[3] * g.point[3] * right;
      add(3, far + b * middle), add(4, far - b * middle);
      weights = opaque(weights + 9 * L);
    } while ((input = opaque(input + 1)) < end);
  }
  pass.ahead = ahead;
  float* to = pass.products + row * kSide * kPosition;
  KP_UNROLL for (int j = 0; j < kSide; ++j) {
    const V scale = splat(g.scale[row] * g.scale[j]);
    KP_UNROLL for (int t = 0; t < Tiles; ++t) {
      float* at = to + j * kPosition + t * L;
      store(at, pass.first ? scale * sum[j][t] : load(at) + scale * sum[j][t]);
    }
  }
}

class Streamed final : public ConvAlgorithm<float> {
 public:
  Streamed(const ConvSetup<float>& setup, const TileTransforms& tile)
      : g(setup),
        tiling_(g, tile),
        filters_(g, 9, [](float* panel, Index, Index c, const float* taps) { copy(panel + c * 9 * L, taps, 9 * L); }, {}, L),
        grid_(Grid::over(ceil_div(g.n * tiling_.per_image(), kTiles), filters_.count(), g.threads, true)),
        block_(std::min<Index>(kBlock, round_up(g.n * tiling_.per_image(), kTiles))),
        input_step_(ceil_div(g.c, L) * kVector),
        inputs_(layout_.add<float>(block_ / kTiles * input_step_)),
        products_(layout_.add<float>(block_ / kTiles * kVector)) {}

  Index workspace() const override { return grid_.size() * layout_.bytes(); }

  void run(Index images, const float* x, const float* residual, float* y,
           std::byte* scratch) const override {
    const Output<float> output{y, g.k, g.biases, residual, g.activation};
    const RowCuts cuts{images * tiling_.per_image(), kTiles, block_, kTiles};
    balanced(grid_, cuts, filters_.count(), [&](int thread, Cell cell) {
      float* inputs = inputs_.in(scratch + thread * layout_.bytes());
      float* products = products_.in(scratch + thread * layout_.bytes());
      const Blocks groups(cell.rows, kTiles, kTiles);
      for (Index i = 0; i < groups.count() && cell.fresh; ++i)
        tiling_.transform_input(x, groups[i], inputs + i * input_step_, L, kPosition, kVector);
      const auto& panel = filters_[cell.panel];
      multiply(inputs, groups, filters_.row(panel, 0), products);
      for (Index i = 0; i < groups.count(); ++i)
        tiling_.transform_output(products + i * kVector, groups[i], L, kPosition, panel.width,
                                 output.at(0, panel.first));
    });
  }

 private:
  void multiply(const float* inputs, const Blocks& groups, const float* weights, float* products) const {
    const Index ahead_step = ceil_div(9 * kVectorBytes, 2 * kSide * groups.count());
    for (Index c = 0; c < g.c; c += kSlice, weights += kSlice * 9 * L) {
      Pass pass{nullptr, weights, nullptr, std::min(kSlice, g.c - c), c == 0,
                reinterpret_cast<const char*>(weights + kSlice * 9 * L), ahead_step};
      for (Index i = 0; i < groups.count(); ++i) {
        pass.inputs = inputs + i * input_step_ + c / L * kVector;
        pass.products = products + i * kVector;
        with_constant<kTiles>(groups[i].size(), [&](auto tiles) KP_LAMBDA {
          constexpr int Tiles = decltype(tiles)::value;
          for (int row = 1; row < kSide - 1; ++row) multiply_row<Tiles, true>(pass, row);
          multiply_row<Tiles, false>(pass, 0), multiply_row<Tiles, false>(pass, kSide - 1);
        });
      }
    }
  }

  ConvSetup<float> g;
  Tiling tiling_;
  Filters<float> filters_;
  Grid grid_;
  Index block_, input_step_;
  Layout layout_;
  Slot<float> inputs_, products_;
};

class StreamedKernel final : public TiledKernel {
 public:
  StreamedKernel() : TiledKernel(square_tile<4, 3>(), "streamed") {}

 private:
  Reason refuses(const Conv2d& p, const Machine& machine) const override {
    if (Reason reason = TiledKernel::refuses(p, machine)) return reason;
    return p.groups > 1 ? "it needs groups=1" : Reason();
  }
  // Transforming the weights in registers rounds about as much as a slice eight times as deep.
  double error_bound(const Conv2d& p) const override {
    return std::max(tiled_error(p, kSlice), tiled_error(p, 8 * kSlice));
  }
  double scratch(const Conv2d& p, const Machine& machine) const override {
    return machine.block_bytes(tile.products * std::min(kBlock, tiles(p) + 3) * (machine.padded(p.c) + machine.lanes));
  }
  double cycles(const Conv2d& p, const Machine& machine) const override {
    const Index count = tiles(p);
    const double steps = 20.0 * count + 34.0 * ceil_div(count, machine.registers / 8);
    const double weights = packed_weights(p, machine) * machine.itemsize;
    const double streaming = machine.weight_cycles(weights, ceil_div(count, kBlock), weights);
    return overlapped(steps * p.c * machine.vectors(p.k), streaming) + transform_cycles(p, machine, machine.threads * p.c + p.k);
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override {
    return staged<Streamed>(spec, fuses_pooling(spec), tile);
  }
};

}  // namespace

void add_winograd_streamed(Catalog& catalog) { catalog.add<StreamedKernel>(); }

}  // namespace kp::KP_ISA
