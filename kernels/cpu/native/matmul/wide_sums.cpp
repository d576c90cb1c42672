// The product of last resort: it needs no workspace, and meets the tightest error budget at any
// depth. Blocks are widened to float64 on the stack, and their products go into long sums.
#include "core/balance.h"
#include "core/halves.h"
#include "core/long_sum.h"
#include "core/matmul.h"

namespace kp::KP_ISA {
namespace {

constexpr Index kRows = 4 * kMR, kColumns = 32;

template <class Stored>
class WideSums final : public Runner {
  using T = Arithmetic<Stored>;

 public:
  explicit WideSums(const MatmulSpec& spec) : g(spec), biases_(widened<Stored>(g.bias.data, g.n)) {
    if (!g.weight.data) return;
    const Index count = g.weight.strides[0] ? g.batch : 1, size = g.k * g.n;
    const Stored* copy = g.weights->template get<Stored>(count * size, [&](Stored* to) {
      for (Index at = 0; at < count * size; ++at) to[at] = element(g.weight, at / size, at % size / g.n, at % g.n);
    });
    g.weight = {const_cast<Stored*>(copy), {count > 1 ? size : 0, g.n, 1}};
  }

  Index workspace() const override { return 0; }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte*) const override {
    const Blocks down({0, g.m}, kRows), across({0, g.n}, kColumns);
    const Index each = down.count() * across.count();
    balanced(threads_for(4 * g.flops, g.threads), g.batch * each, 1, [&](int, Range tasks) {
      for (Index task = tasks.begin; task < tasks.end; ++task)
        multiply_block(inputs[0], g.weight.data ? g.weight : inputs[1], static_cast<Stored*>(outputs[0].data),
                       task / each, down[task % each / across.count()], across[task % across.count()]);
    });
  }

 private:
  static Stored element(const Tensor& from, Index matrix, Index row, Index column) {
    return static_cast<const Stored*>(from.data)[matrix * from.strides[0] + row * from.strides[1] + column * from.strides[2]];
  }

  static void widen(double* to, Index pitch, const Tensor& from, Index matrix, Range rows, Range columns) {
    for (Index i = 0; i < rows.size(); ++i)
      for (Index j = 0; j < columns.size(); ++j) to[i * pitch + j] = T(element(from, matrix, rows.begin + i, columns.begin + j));
  }

  void multiply_block(const Tensor& a, const Tensor& b, Stored* c, Index matrix, Range rows, Range columns) const {
    double left[kRows * kPlainRun], right[kPlainRun * kNR<double>] = {}, products[kRows * kColumns];
    LongSum sums[kRows][kColumns];
    for (const Range depth : Blocks({0, g.k}, kPlainRun)) {
      widen(left, kPlainRun, a, matrix, rows, depth);
      for (const Range panel : Blocks(columns, kNR<double>)) {
        widen(right, round_up(panel.size(), kLanes<double>), b, matrix, depth, panel);
        multiply(rows.size(), StridedRows<double>{left, kPlainRun}, Panel<double>{right, depth.size(), panel.size()},
                 Output<double>{products + (panel.begin - columns.begin), kColumns});
      }
      for (Index i = 0; i < rows.size(); ++i)
        for (Index j = 0; j < columns.size(); ++j) sums[i][j].add(products[i * kColumns + j]);
    }
    for (Index i = rows.begin; i < rows.end; ++i)
      for (Index j = columns.begin; j < columns.end; ++j) {
        const double sum = sums[i - rows.begin][j - columns.begin].value() + (biases_ ? biases_[j] : 0);
        c[(matrix * g.m + i) * g.n + j] = Stored(T(activated(g.activation, sum)));
      }
  }

  MatmulSpec g;
  Buffer<T> biases_;
};

class WideSumsKernel final : public MatmulKernel {
 public:
  WideSumsKernel() : MatmulKernel("gemm", "wide_sums") { arithmetic = "float64"; }

 private:
  double error_bound(const Matmul& p) const override { return long_sum_error(p.dtype, p.k); }
  double workspace_bytes(const Matmul&, const Machine&) const override { return 0; }
  double cycles(const Matmul& p, const Machine& machine) const override {
    const double widening = 2.0 * p.k * (p.m * ceil_div(p.n, kColumns) + p.n * ceil_div(p.m, kRows));
    const double adding = 4.0 * p.m * p.n * (ceil_div(p.k, kPlainRun) + 2);
    return p.batch * (3 * machine.product_cycles(std::max<Index>(p.m, 4), p.n, p.k) + widening + adding + 2000);
  }
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override { return runner_in_any_type<WideSums>(spec); }
};

}  // namespace

void add_wide_sums(Catalog& catalog) { catalog.add<WideSumsKernel>(); }

}  // namespace kp::KP_ISA
