// Pooling and resizing of planar images and volumes, with vectors along the rows. For each row of the
// result, the input's rows are first combined into one. Each vector of the result then picks its
// lanes from that row by permutations, which are worked out once.
#include "graph/passes/windows.h"

namespace kp::KP_ISA {
namespace {

using V = Vec<float>;
constexpr Index L = kLanes<float>;
// A long row is cut into pieces of so many vectors of the result, which stay in the cache and can be shared out.
constexpr Index kPieceVectors = 128;

// One vector of the combined row, and the tap that it serves in each lane of a vector of the result.
struct Pick {
  Vec<std::int32_t> lanes;  // -1 where it serves none.
  V weights;
  Index position;
};

class PlanarResamplingRunner final : public Runner {
 public:
  PlanarResamplingRunner(const graph::Resampling& resampling, int threads)
      : x_(resampling.x), result_(resampling.result), maximum_(resampling.maximum), down_(row_taps(resampling)) {
    const graph::Taps& across = resampling.taps.back();
    for (Index first = 0; first < across.outputs(); first += L) add_picks(across, first);
    const Index vectors = Index(starts_.size()) - 1;
    for (Index first = 0; first < vectors; first += kPieceVectors) add_piece({first, std::min(vectors, first + kPieceVectors)});
    const double work = double(down_.taps.size()) * x_.shape.back() + 2.0 * L * picks_.size() * down_.outputs();
    threads_ = team_for(8 * work * x_.shape[0] * x_.shape[1], threads);
  }

  Index workspace() const override { return threads_ * room_ * Index(sizeof(float)); }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte* scratch) const override {
    parallel(threads_, [&](int thread) {
      const Range mine = share({0, x_.shape[0] * x_.shape[1] * down_.outputs() * Index(pieces_.size())}, threads_, thread);
      float* combined = reinterpret_cast<float*>(scratch) + thread * room_;
      zero(combined, room_);  // The last picks load lanes that no row fills.
      if (maximum_) run_pieces<true>(mine, floats(inputs[0]), floats(outputs[0]), combined);
      else run_pieces<false>(mine, floats(inputs[0]), floats(outputs[0]), combined);
    });
  }

 private:
  struct Piece {
    Range vectors;  // Of the result's row.
    Range columns;  // Of the input's.
  };

  // For the vector of outputs that starts at `first`. Each pick serves the next tap of as many lanes as it reaches.
  void add_picks(const graph::Taps& across, Index first) {
    const Index count = std::min(L, across.outputs() - first);
    Index next[L];
    std::copy_n(&across.starts[first], count, next);
    const auto waits = [&](Index lane) { return next[lane] < across.starts[first + lane + 1]; };
    for (const Index none = x_.shape.back();;) {
      Pick pick{splat<std::int32_t>(-1), V{}, none};
      for (Index lane = 0; lane < count; ++lane)
        if (waits(lane)) pick.position = std::min(pick.position, across.taps[next[lane]].position);
      if (pick.position == none) break;
      for (Index lane = 0; lane < count; ++lane) {
        if (!waits(lane) || across.taps[next[lane]].position >= pick.position + L) continue;
        const Tap& tap = across.taps[next[lane]++];
        pick.lanes[lane] = std::int32_t(tap.position - pick.position), pick.weights[lane] = tap.weight;
      }
      picks_.push_back(pick);
    }
    starts_.push_back(Index(picks_.size()));
  }

  void add_piece(Range vectors) {
    Range columns{x_.shape.back(), 0};
    for (Index i = starts_[vectors.begin]; i < starts_[vectors.end]; ++i)
      columns = {std::min(columns.begin, picks_[i].position), std::max(columns.end, picks_[i].position + L)};
    if (!columns.end) columns.begin = 0;  // Every window lies in the padding.
    room_ = std::max(room_, round_up(columns.size(), kCacheLine));
    pieces_.push_back({vectors, {columns.begin, std::min(columns.end, x_.shape.back())}});
  }

  template <bool kMaximum>
  void run_pieces(Range tasks, const float* x, float* y, float* combined) const {
    const Index count = Index(pieces_.size()), height = down_.outputs(), channels = x_.shape[1], width = result_.shape.back();
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const auto [vectors, columns] = pieces_[task % count];
      const Index row = task / count % height, channel = task / count / height % channels, image = task / count / height / channels;
      const float* from = x + image * x_.strides[0] + channel * x_.strides[1] + columns.begin;
      const Window down(down_, row);
      each_vector<float>(columns.size(), [&](Index i, auto part) KP_LAMBDA {
        V value = no_taps<kMaximum>();
        for (const Tap* tap = down.begin; tap < down.end; ++tap) value = with_tap<kMaximum>(value, part.load(from + tap->position + i), tap->weight);
        store(combined + i, value);
      });
      float* to = y + image * result_.strides[0] + channel * result_.strides[1] + row_offset(result_, row) + vectors.begin * L;
      const Index* start = &starts_[vectors.begin];
      each_vector<float>(std::min(vectors.size() * L, width - vectors.begin * L), [&, first = columns.begin](Index i, auto part) KP_LAMBDA {
        V value = no_taps<kMaximum>();
        for (const Pick *pick = picks_.data() + start[i / L], *end = picks_.data() + start[i / L + 1]; pick < end; ++pick) {
          const V picked = permute(load(combined + (pick->position - first)), pick->lanes & int(L - 1));
          value = pick->lanes >= 0 ? with_tap<kMaximum>(value, picked, pick->weights) : value;
        }
        part.store(to + i, value);
      });
    }
  }

  graph::Form x_, result_;
  bool maximum_;
  graph::Taps down_;
  std::vector<Pick> picks_;
  std::vector<Index> starts_{0};  // Where each vector's picks start, and where the last one's end.
  std::vector<Piece> pieces_;
  Index room_ = 0;  // For a thread's combined row.
  int threads_;
};

}  // namespace

std::unique_ptr<Runner> plan_planar_resampling(const graph::Resampling& resampling, int threads) {
  return std::make_unique<PlanarResamplingRunner>(resampling, threads);
}

}  // namespace kp::KP_ISA
