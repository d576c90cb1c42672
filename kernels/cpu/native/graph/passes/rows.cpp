// Layer norm, RMS norm and softmax: a few sweeps over each row, while it is in the cache.
#include "core/curves.h"
#include "core/pack.h"
#include "graph/passes/row_sum.h"
#include "graph/passes/table.h"

namespace kp::KP_ISA {
namespace {

using graph::Op;
using V = Vec<float>;

void normalize(const graph::Rows& g, const float* x, const float* scale, const float* shift, float* y) {
  const auto element = [=](Index i, auto part) KP_LAMBDA { return part.load(x + i); };
  const float mean = g.op == Op::layer_norm ? row_sum(g.width, element) / g.width : 0;
  const double squares = row_sum(g.width, [=](Index i, auto part) KP_LAMBDA {
    const V centred = part.load(x + i) - mean;
    return centred * centred;
  });
  const float gain = 1 / std::sqrt(float(squares / g.width + g.eps));
  each_vector<float>(g.width, [=](Index i, auto part) KP_LAMBDA {
    V value = (part.load(x + i) - mean) * gain;
    if (scale) value *= part.load(scale + i);
    if (shift) value += part.load(shift + i);
    part.store(y + i, value);
  });
}

void softmax(const graph::Rows& g, const float* x, float* y) {
  // A NaN is passed over here, and spreads through the sum.
  const auto larger = [](V a, V b) KP_LAMBDA { return b > a ? b : a; };
  V most = splat(-std::numeric_limits<float>::infinity());
  each_vector<float>(g.width, [&](Index i, auto part) KP_LAMBDA {
    most = larger(most, first_lanes(g.width - i, part.load(x + i), most));
  });
  const float largest = across_lanes(most, larger);
  const bool logarithm = g.op == Op::log_softmax;
  const float total = row_sum(g.width, [=](Index i, auto part) KP_LAMBDA {
    const V lowered = part.load(x + i) - largest, weight = curves::exp_of_negative(lowered);
    part.store(y + i, logarithm ? lowered : weight);
    return weight;
  });
  const float gain = logarithm ? 1 : 1 / total, offset = logarithm ? std::log(total) : 0;
  each_vector<float>(g.width, [=](Index i, auto part) KP_LAMBDA { part.store(y + i, part.load(y + i) * gain - offset); });
}

// Rows that would fill at most a vector each are turned, so that each lane has a row of its own.
void softmax_of_short_rows(const graph::Rows& g, Range rows, const float* x, float* y) {
  constexpr Index L = kLanes<float>, kRows = 8 * L;
  alignas(kCacheLine) float turned[L * kRows] = {};
  for (Index first = rows.begin; first < rows.end; first += kRows) {
    const Index count = std::min(kRows, rows.end - first), end = g.width * kRows;
    pack(turned, kRows, Operand<float>{x + first * g.width, g.width, true}, g.width, count, false);
    for (float* column = turned; column < turned + count; column += L) {
      V largest = load(column), total{};
      for (Index i = kRows; i < end; i += kRows) largest = load(column + i) > largest ? load(column + i) : largest;
      for (Index i = 0; i < end; i += kRows) {
        const V weight = curves::exp_of_negative(load(column + i) - largest);
        store(column + i, weight), total += weight;
      }
      const V gain = 1.f / total;
      for (Index i = 0; i < end; i += kRows) store(column + i, load(column + i) * gain);
    }
    pack(y + first * g.width, g.width, Operand<float>{turned, kRows, true}, count, g.width, false);
  }
}

class RowsRunner final : public Runner {
 public:
  RowsRunner(const graph::Rows& rows, int threads)
      : g(rows), threads_(team_for((is_norm() ? 16.0 : 32.0) * g.count * (g.width + 64), threads)) {}

  Index workspace() const override { return 0; }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte*) const override {
    const float *scale = g.inputs > 1 ? floats(inputs[1]) : nullptr, *shift = g.inputs > 2 ? floats(inputs[2]) : nullptr;
    parallel(threads_, [&](int thread) {
      const Range mine = share({0, g.count}, threads_, thread);
      if (g.op == Op::softmax && g.width <= kLanes<float> && g.count >= kLanes<float>)
        return softmax_of_short_rows(g, mine, floats(inputs[0]), floats(outputs[0]));
      for (Index at = mine.begin * g.width; at < mine.end * g.width; at += g.width) {
        if (is_norm()) normalize(g, floats(inputs[0]) + at, scale, shift, floats(outputs[0]) + at);
        else softmax(g, floats(inputs[0]) + at, floats(outputs[0]) + at);
      }
    });
  }

 private:
  bool is_norm() const { return g.op == Op::layer_norm || g.op == Op::rms_norm; }

  graph::Rows g;
  int threads_;
};

}  // namespace

std::unique_ptr<Runner> plan_rows(const graph::Rows& rows, int threads) { return std::make_unique<RowsRunner>(rows, threads); }

}  // namespace kp::KP_ISA
