// Sums, means and a group norm's statistics, in one sweep. Short runs are summed in float32, and the
// runs in float64. For a variance, each run is centred on its first element, so that a large mean
// costs no digits.
#include "core/pack.h"
#include "graph/passes/row_sum.h"
#include "graph/passes/table.h"

namespace kp::KP_ISA {
namespace {

using graph::Op;
using V = Vec<float>;

// Adds a run of `count` values, whose distances from `pivot` and their squares have these sums.
KP_INLINE void add_run(double& sum, double& squares, double count, double pivot, double distances, double spread) {
  sum += distances + count * pivot;
  squares += spread + pivot * (2 * distances + count * pivot);
}

template <bool kSquares>
void sum_row(const float* x, Index length, double* sum, double* squares) {
  constexpr Index kRun = 1024;
  for (Index at = 0; at < length; at += kRun, x += kRun) {
    const Index count = std::min(kRun, length - at);
    const float pivot = kSquares ? x[0] : 0;
    const auto distance = [=](Index i, auto part) KP_LAMBDA { return part.load(x + i) - pivot; };
    const auto square = [=](Index i, auto part) KP_LAMBDA { return distance(i, part) * distance(i, part); };
    if constexpr (kSquares) add_run(*sum, *squares, count, pivot, row_sum(count, distance), row_sum(count, square));
    else *sum += row_sum(count, distance);
  }
}

template <bool kSquares>
void sum_columns(const float* x, Index length, Index width, double* __restrict sums, double* __restrict squares) {
  constexpr Index kRun = 32, L = kLanes<float>;
  for (Index row = 0; row < length; row += kRun, x += kRun * width) {
    const Index count = std::min(kRun, length - row);
    const bool more = row + 2 * kRun <= length;
    each_vector<float>(width, [&](Index column, auto part) KP_LAMBDA {
      const V pivot = kSquares ? part.load(x + column) : V{};
      V distances{}, spread{};
      // The sweep goes down columns, which the hardware does not foresee. So it fetches the next run.
      const float* ahead = more ? x + kRun * (width + column) : x;
      for (Index i = 0; i < count; ++i) {
        prefetch_to_l1(ahead + i * L);
        const V distance = part.load(x + i * width + column) - pivot;
        distances += distance, spread += distance * distance;
      }
      float lanes[3][L];
      store(lanes[0], pivot), store(lanes[1], distances), store(lanes[2], spread);
      for (Index lane = 0; lane < L; ++lane) {
        if constexpr (kSquares) add_run(sums[column + lane], squares[column + lane], count, lanes[0][lane], lanes[1][lane], lanes[2][lane]);
        else sums[column + lane] += lanes[1][lane];
      }
    });
  }
}

class ReductionRunner final : public Runner {
 public:
  ReductionRunner(const graph::Reduction& reduction, int threads)
      : g(reduction),
        threads_(team_for(8.0 * g.outer * (g.length + 16) * g.inner, threads)),
        pieces_(g.outer >= 4 * threads_ || g.outer % threads_ == 0 ? 1 : std::min<Index>(threads_, g.length)),
        pitch_(g.inner == 1 ? 1 : round_up(g.inner, kLanes<float>)),
        sums_(layout_.add<double>(g.outer * pieces_ * pitch_)),
        squares_(layout_.add<double>(g.outer * pieces_ * pitch_)) {}

  Index workspace() const override { return layout_.bytes(); }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte* scratch) const override {
    double *sums = sums_.in(scratch), *squares = squares_.in(scratch);
    float* y = floats(outputs[0]);
    const bool norm = g.op == Op::group_norm, finished_apart = norm || pieces_ > 1;
    parallel(threads_, [&](int thread) {
      const Range mine = share({0, g.outer * pieces_}, threads_, thread);
      for (Index task = mine.begin; task < mine.end; ++task) {
        const Range piece = share({0, g.length}, pieces_, task % pieces_);
        const float* x = floats(inputs[0]) + (task / pieces_ * g.length + piece.begin) * g.inner;
        double *sum = sums + task * pitch_, *square = squares + task * pitch_;
        std::fill_n(sum, pitch_, 0.0), std::fill_n(square, pitch_, 0.0);
        if (g.inner == 1) (norm ? sum_row<true> : sum_row<false>)(x, piece.size(), sum, square);
        else (norm ? sum_columns<true> : sum_columns<false>)(x, piece.size(), g.inner, sum, square);
        if (!finished_apart) finish_sums(sums, task, y);
      }
    });
    if (norm) return finish_groups(sums, squares, y);
    for (Index outer = 0; finished_apart && outer < g.outer; ++outer) finish_sums(sums, outer, y);
  }

 private:
  double total(const double* sums, Index outer, Index inner) const {
    double sum = 0;
    for (Index piece = 0; piece < pieces_; ++piece) sum += sums[(outer * pieces_ + piece) * pitch_ + inner];
    return sum;
  }

  void finish_sums(const double* sums, Index outer, float* y) const {
    const double gain = g.op == Op::mean ? 1.0 / g.length : 1;
    for (Index inner = 0; inner < g.inner; ++inner) y[outer * g.inner + inner] = total(sums, outer, inner) * gain;
  }

  void finish_groups(const double* sums, const double* squares, float* y) const {
    const Index count = g.outer * g.inner;
    for (Index first = 0; first < count; first += g.group) {
      double sum = 0, square = 0;
      for (Index i = first; i < first + g.group; ++i)
        sum += total(sums, i / g.inner, i % g.inner), square += total(squares, i / g.inner, i % g.inner);
      const double mean = sum / (g.length * g.group), variance = square / (g.length * g.group) - mean * mean;
      std::fill_n(y + first, g.group, mean);
      std::fill_n(y + count + first, g.group, 1 / std::sqrt((variance < 0 ? 0 : variance) + g.eps));
    }
  }

  graph::Reduction g;
  int threads_;
  Index pieces_, pitch_;  // Each sum is cut into pieces if there are too few to share out.
  Layout layout_;
  Slot<double> sums_, squares_;
};

// Sums of so few terms that they are one run each, and go straight to the result.
class ShortSumsRunner final : public Runner {
 public:
  static constexpr Index kLongest = 16;

  ShortSumsRunner(const graph::Reduction& reduction, int threads)
      : g(reduction), threads_(team_for(8.0 * g.outer * (g.length + 1) * g.inner, threads)) {}

  Index workspace() const override { return 0; }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte*) const override {
    const float* x = floats(inputs[0]);
    float* y = floats(outputs[0]);
    parallel(threads_, [&](int thread) {
      const Range mine = share({0, g.outer * g.inner}, threads_, thread, kLanes<float>);
      if (g.inner == 1) return sum_rows(mine, x, y);
      for (Index at = mine.begin, count; at < mine.end; at += count) {
        count = std::min(g.inner - at % g.inner, mine.end - at);
        add_up(x + at / g.inner * g.length * g.inner + at % g.inner, g.inner, count, y + at);
      }
    });
  }

 private:
  // Sums `count` columns, whose terms are `step` apart.
  void add_up(const float* x, Index step, Index count, float* y) const {
    const float divisor = g.op == Op::mean ? g.length : 1;
    each_vector<float>(count, [&](Index column, auto part) KP_LAMBDA {
      V sum{};
      for (Index i = 0; i < g.length; ++i) sum += part.load(x + i * step + column);
      part.store(y + column, sum / divisor);
    });
  }

  // The rows are turned, so that each lane has one of its own.
  void sum_rows(Range rows, const float* x, float* y) const {
    constexpr Index kRows = 128;
    alignas(kCacheLine) float turned[kLongest * kRows];
    for (Index first = rows.begin; first < rows.end; first += kRows) {
      const Index count = std::min(kRows, rows.end - first);
      pack(turned, kRows, Operand<float>{x + first * g.length, g.length, true}, g.length, count, false);
      add_up(turned, kRows, count, y + first);
    }
  }

  graph::Reduction g;
  int threads_;
};

}  // namespace

std::unique_ptr<Runner> plan_reduction(const graph::Reduction& reduction, int threads) {
  if (reduction.op != Op::group_norm && reduction.length <= ShortSumsRunner::kLongest) return std::make_unique<ShortSumsRunner>(reduction, threads);
  return std::make_unique<ReductionRunner>(reduction, threads);
}

}  // namespace kp::KP_ISA
