// Interprets a chain of functions on one tile of the result at a time, with its terms in L1.
#include "core/curves.h"
#include "core/pack.h"
#include "graph/passes/elementary.h"
#include "graph/passes/table.h"

namespace kp::KP_ISA {
namespace {

using graph::Chain;
using graph::Op;
using V = Vec<float>;

constexpr Index kTile = 1024;           // Elements.
constexpr Index kTransposedEdge = 64;   // The most columns in a tile that is read down its columns.
constexpr Index kSmallTile = 64;        // Below this, finding a tile costs more than computing it.

// A term's values in a tile: element i is data[i & mask]. With a mask of 0, one vector serves all.
struct Source {
  const float* data;
  Index mask;
};

// Where the next tile is likely to be read and written. A slow function fetches it meanwhile.
struct NextTile {
  const float *input, *result;
};

constexpr bool is_slow(Op op) { return op >= Op::sqrt && graph::is_function(op); }

template <bool kFetches, class Function>
KP_INLINE void apply(float* to, Source a, Source b, Index count, NextTile next, const Function& function) {
  each_vector<float>(count, [&](Index i, auto part) KP_LAMBDA {
    if constexpr (kFetches) prefetch_to_l1(next.input + i), prefetch_to_l1(next.result + i);
    part.store(to + i, function(part.load(a.data + (i & a.mask)), part.load(b.data + (i & b.mask))));
  });
}

template <class Function>
KP_INLINE void apply_curve(float* to, Source a, Index count, NextTile next, const Function& function) {
  if (!a.mask) std::fill_n(to, count, *a.data), a.data = to;
  curves::apply_abreast(to, a.data, 1, count, 0, function,
                        [&](Index i) KP_LAMBDA { prefetch_to_l1(next.input + i), prefetch_to_l1(next.result + i); });
}

template <bool kCosine>
void apply_wave(float* to, Source a, Index count, NextTile next) {
  int is_far = 0;
  for (Index i = 0; i < (a.mask ? count : 1); ++i) is_far |= std::abs(a.data[i]) > kLargestAngle;
  if (!is_far) return apply<true>(to, a, a, count, next, [](V x, V) KP_LAMBDA { return wave<kCosine>(x); });
  for (Index i = 0; i < count; ++i) to[i] = kCosine ? std::cos(a.data[i & a.mask]) : std::sin(a.data[i & a.mask]);
}

void compute(Op op, float* to, Source first, Source second, Index count, NextTile next) {
#define KP_CASE(name, formula) \
  case Op::name:               \
    return apply<is_slow(Op::name)>(to, first, second, count, next, [](V a, [[maybe_unused]] V b) KP_LAMBDA { return formula; })
#define KP_CURVE(name) \
  case Op::name: return apply_curve(to, first, count, next, [](auto& x) KP_LAMBDA { curves::name(x); })
  switch (op) {
    KP_CASE(add, a + b);
    KP_CASE(subtract, a - b);
    KP_CASE(multiply, a * b);
    KP_CASE(divide, a / b);
    KP_CASE(maximum, pool_max(a, b));
    KP_CASE(minimum, a != a ? a : a < b ? a : b);
    KP_CASE(leaky_relu, a > 0.f ? a : a * b);
    KP_CASE(keep_if, b != 0.f ? a : splat(-0.f));
    KP_CASE(keep_unless, b == 0.f ? a : splat(-0.f));
    KP_CASE(nan_to_zero, a == a ? a : V{});
    KP_CASE(abs, curves::magnitude(a));
    KP_CASE(sqrt, curves::sqrt(a));
    KP_CASE(log, logarithm(a));
    case Op::sin: return apply_wave<false>(to, first, count, next);
    case Op::cos: return apply_wave<true>(to, first, count, next);
    KP_CASE(exp, curves::exp(a));
    KP_CASE(erf, curves::erf(a));
    KP_CASE(tanh, curves::tanh(a));
    KP_CURVE(sigmoid);
    KP_CURVE(silu);
    KP_CURVE(gelu);
    KP_CURVE(gelu_tanh);
    KP_CASE(hardswish, curves::hardswish(a));
    default: return;
  }
}

// How a tensor moves from one row of a tile to the next, and from one column to the next.
struct Steps {
  Index row, column;
};

void move_tile(float* to, Steps out, const float* from, Steps in, Index rows, Index columns) {
  if (out.column == 1 && (in.column == 1 || (in.column && in.row == 1 && rows > 1)))
    return pack(to, out.row, Operand<float>{from, in.column == 1 ? in.row : in.column, in.column != 1}, rows, columns, false);
  for (; rows; --rows, to += out.row, from += in.row) {
    if (out.column == 1 && !in.column) {
      each_vector<float>(columns, [to, value = splat(*from)](Index j, auto part) KP_LAMBDA { part.store(to + j, value); });
    } else {
      for (Index j = 0; j < columns; ++j) to[j * out.column] = from[j * in.column];
    }
  }
}

class ChainRunner final : public Runner {
 public:
  ChainRunner(const Chain& chain, int threads) : terms_(chain.terms), inputs_(int(chain.strides.size())) {
    find_axes(chain);
    choose_tiles();
    assign_registers();
    double cost = 6;
    for (const Chain::Term& term : terms_) cost += is_slow(term.op) ? 24 : 2;
    threads_ = team_for(cost * graph::elements(chain.result.shape), threads);
  }

  Index workspace() const override { return threads_ * registers_ * kTile * Index(sizeof(float)); }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte* scratch) const override {
    parallel(threads_, [&](int thread) {
      float* registers = reinterpret_cast<float*>(scratch) + thread * registers_ * kTile;
      run_tiles(share({0, tiles_}, threads_, thread), inputs, floats(outputs[0]), registers);
    });
  }

 private:
  struct Axis {
    Index size = 1;
    Index strides[Chain::kMostTerms + 1] = {};  // Of each input, and then of the result.
  };

  // In the result's memory order, with neighbours merged wherever every tensor allows it.
  void find_axes(const Chain& chain) {
    for (const int index : graph::order_of(chain.result)) {
      Axis axis{chain.result.shape[index]};
      if (axis.size == 1) continue;
      for (int i = 0; i < inputs_; ++i) axis.strides[i] = chain.strides[i][index];
      axis.strides[inputs_] = chain.result.strides[index];
      bool merges = !outer_.empty();
      for (int i = 0; merges && i <= inputs_; ++i) merges = outer_.back().strides[i] == axis.size * axis.strides[i];
      if (merges) axis.size *= outer_.back().size, outer_.pop_back();
      outer_.push_back(axis);
    }
  }

  // A tile's columns are the result's innermost axis. Its rows are the innermost axis of an input
  // that is laid out otherwise, or else the result's next.
  void choose_tiles() {
    const auto take = [&](std::size_t index) {
      const Axis axis = outer_[index];
      outer_.erase(outer_.begin() + index);
      return axis;
    };
    if (!outer_.empty()) across_ = take(outer_.size() - 1);
    bool transposes = false;
    if (!outer_.empty()) {
      std::size_t rows = outer_.size() - 1;
      for (std::size_t a = 0; a < outer_.size(); ++a)
        for (int i = 0; i < inputs_; ++i)
          if (across_.strides[i] > 1 && outer_[a].strides[i] == 1) rows = a, transposes = true;
      // Another axis would cost a transposed input its whole vectors, so that puts up with more.
      const Index small = transposes ? kSmallTile : kTile / 2;
      for (std::size_t a = outer_.size(); a--;)
        if (outer_[rows].size * across_.size < small && outer_[a].size > outer_[rows].size) rows = a;
      down_ = take(rows);
    }
    const Index widest = transposes ? std::max(kTransposedEdge, kTile / round_up(down_.size, 16) / 16 * 16) : kTile;
    columns_ = std::min(across_.size, round_up(ceil_div(across_.size, ceil_div(across_.size, widest)), 16));
    rows_ = kTile / columns_;
    if (transposes && rows_ > 16) rows_ -= rows_ % 16;
    // Wide rows with gaps between them are better read in place, one at a time, than gathered.
    for (int i = 0; i <= inputs_; ++i)
      if (!transposes && columns_ >= 256 && down_.strides[i] && down_.strides[i] != columns_) rows_ = 1;
    tiles_down_ = ceil_div(down_.size, rows_), tiles_across_ = ceil_div(across_.size, columns_);
    tiles_ = tiles_down_ * tiles_across_;
    for (const Axis& axis : outer_) tiles_ *= axis.size;
  }

  // Inputs and constants keep theirs, whose contents may serve the next tile too.
  void assign_registers() {
    int last_use[Chain::kMostTerms] = {};
    const int count = int(terms_.size());
    for (int t = 0; t < count; ++t)
      if (graph::is_function(terms_[t].op)) last_use[terms_[t].a] = last_use[terms_[t].b] = t;
    for (int t = 0; t < count; ++t) {
      register_[t] = -1;
      if (graph::is_function(terms_[t].op))
        for (const int operand : {terms_[t].a, terms_[t].b})
          if (graph::is_function(terms_[operand].op) && last_use[operand] == t) register_[t] = register_[operand];
      if (register_[t] < 0) register_[t] = registers_++;
    }
  }

  Steps steps(int tensor) const { return {down_.strides[tensor], across_.strides[tensor]}; }

  void run_tiles(Range mine, const Tensor* inputs, float* result, float* registers) const {
    const int count = int(terms_.size());
    Source sources[Chain::kMostTerms];
    struct Held {
      const float* from;
      Index rows, columns;
    } held[Chain::kMostTerms];
    for (int t = 0; t < count; ++t) {
      float* own = registers + register_[t] * kTile;
      held[t] = {}, sources[t] = {own, 0};
      if (terms_[t].op == Op::constant) store(own, splat(terms_[t].number));
    }
    for (Index tile = mine.begin; tile < mine.end; ++tile) {
      const Index column = tile % tiles_across_ * columns_, row = tile / tiles_across_ % tiles_down_ * rows_;
      const Index columns = std::min(columns_, across_.size - column), rows = std::min(rows_, down_.size - row);
      Index offsets[Chain::kMostTerms + 1] = {}, rest = tile / tiles_across_ / tiles_down_;
      for (int i = 0; i <= inputs_; ++i) offsets[i] = row * down_.strides[i] + column * across_.strides[i];
      for (auto axis = outer_.rbegin(); rest; rest /= axis->size, ++axis)
        for (int i = 0; i <= inputs_; ++i) offsets[i] += rest % axis->size * axis->strides[i];

      const auto is_dense = [&](Steps s) { return (s.column == 1 || columns == 1) && (s.row == columns || rows == 1); };
      const Steps packed{columns, 1}, out = steps(inputs_);
      float* const to = result + offsets[inputs_];
      if (count == 1) {
        if (inputs_) move_tile(to, out, floats(inputs[0]) + offsets[0], steps(0), rows, columns);
        else move_tile(to, out, sources[0].data, {0, 0}, rows, columns);
        continue;
      }
      NextTile next{registers, is_dense(out) ? to + rows * columns : registers};
      for (int t = 0, input = 0; t < count; ++t) {
        const Chain::Term& term = terms_[t];
        float* own = registers + register_[t] * kTile;
        if (term.op == Op::input) {
          const float* from = floats(inputs[input]) + offsets[input];
          const Steps in = steps(input++);
          if (is_dense(in)) {
            sources[t] = {from, -1};
            if (next.input == registers) next.input = from + rows * columns;
          } else if (!in.column && (!in.row || rows == 1)) {
            store(own, splat(*from)), sources[t] = {own, 0}, held[t] = {};
          } else {
            if (held[t].from != from || held[t].rows < rows || held[t].columns != columns)
              move_tile(own, packed, from, in, rows, columns), held[t] = {from, rows, columns};
            sources[t] = {own, -1};
          }
        } else if (term.op != Op::constant) {
          compute(term.op, t + 1 == count && is_dense(out) ? to : own, sources[term.a], sources[term.b], rows * columns, next);
          sources[t] = {own, -1};
        }
      }
      if (!is_dense(out)) move_tile(to, out, sources[count - 1].data, packed, rows, columns);
    }
  }

  std::vector<Chain::Term> terms_;
  int inputs_, threads_, registers_ = 0, register_[Chain::kMostTerms];
  std::vector<Axis> outer_;
  Axis down_, across_;
  Index rows_, columns_, tiles_down_, tiles_across_, tiles_;
};

}  // namespace

std::unique_ptr<Runner> plan_chain(const Chain& chain, int threads) { return std::make_unique<ChainRunner>(chain, threads); }

}  // namespace kp::KP_ISA
