// The packed GEMM: all threads on each matrix in turn, or a matrix to a thread.
// A b that is constant, or that the batch shares, is packed once.
#include "core/blocked.h"
#include "core/prepacked.h"

namespace kp::KP_ISA {
namespace {

template <class T>
class Packed final : public MatmulAlgorithm<T> {
 public:
  static constexpr bool kPacksConstant = true;

  // With `by_matrix`, each thread gets matrices of its own.
  Packed(const MatmulSetup<T>& setup, bool by_matrix)
      : g(setup),
        by_matrix_(by_matrix),
        grid_(by_matrix_ ? Grid{1, 1} : grid_for_product<T>(g.m, g.n, g.threads)),
        blocked_(grid_.rows(g.m, 0).size(), grid_.columns(g.n, 0, kNR<T>).size(), g.k),
        prepacked_(g) {
    const bool constant = g.constant.data, may_share = g.batch > 1 && !constant;
    layout_.add<std::byte>(std::max(constant ? 0 : g.threads * blocked_.workspace(),
                                    constant || may_share ? prepacked_.workspace() : 0));
    shared_ = layout_.add<T>(may_share * prepacked_.size());
    if (constant) constant_ = prepacked_.constant();
  }

  Index workspace() const override { return layout_.bytes(); }

  void run(Index batch, Matrices<T> a, Matrices<T> b, T* c, std::byte* scratch) const override {
    if (constant_) return run_adding(batch, a, nullptr, c, scratch);
    if (batch > 1 && !b.batch_step) {
      prepacked_.fill(shared_.in(scratch), b, 1, nullptr);
      return prepacked_.run(batch, a, shared_.in(scratch), 0, c, scratch);
    }
    const auto multiply = [&](int thread, Range matrices, int cell) {
      const Range rows = grid_.rows(g.m, cell), columns = grid_.columns(g.n, cell, kNR<T>);
      for (Index i = matrices.begin; i < matrices.end && rows.size() && columns.size(); ++i)
        blocked_.run(rows.size(), columns.size(), g.k, a[i].at(rows.begin, 0), b[i].at(0, columns.begin),
                     g.output(c, i).at(rows.begin, columns.begin), scratch + thread * blocked_.workspace());
    };
    if (by_matrix_) balanced(g.threads, batch, 1, [&](int thread, Range some) { multiply(thread, some, 0); });
    else parallel(g.threads, [&](int thread) { multiply(thread, {0, batch}, thread); });
  }

  bool adds() const override { return constant_; }

  void run_adding(Index batch, Matrices<T> a, const T* residual, T* c, std::byte* scratch) const override {
    prepacked_.run(batch, a, constant_, g.constant.batch_step ? prepacked_.size() : 0, c, scratch, residual);
  }

 private:
  MatmulSetup<T> g;
  bool by_matrix_;
  Grid grid_;
  Blocked<T> blocked_;
  Prepacked<T> prepacked_;
  Layout layout_;  // The threads' own scratch comes first.
  Slot<T> shared_;
  const T* constant_ = nullptr;
};

class PackedKernel final : public MatmulKernel {
 public:
  explicit PackedKernel(bool by_matrix) : MatmulKernel(by_matrix ? "batched" : "gemm", "packed"), by_matrix_(by_matrix) {
    packing = "packed";
  }

 private:
  double error_bound(const Matmul& p) const override { return packed_product_error(p); }
  Index tasks(const Matmul& p, const Machine&) const override { return by_matrix_ && !p.constant_b ? p.batch : 0; }
  double scratch(const Matmul& p, const Machine& machine) const override {
    const double turned = p.trans_a * std::min(p.m, kMC) * machine.block_bytes(p.k);
    if (p.constant_b) return machine.threads * turned;
    if (p.batch == 1) return machine.threads * blocked_scratch(p, machine);
    return machine.threads * std::max(blocked_scratch(p, machine), turned) + machine.block_bytes(p.k * machine.padded(p.n));
  }
  double cycles(const Matmul& p, const Machine& machine) const override {
    return blocked_cycles(p, machine) + (by_matrix_ ? 0 : 200.0 * p.batch * machine.threads);
  }
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override { return staged_in_any_type<Packed>(spec, by_matrix_); }

  bool by_matrix_;
};

}  // namespace

void add_packed(Catalog& catalog) {
  catalog.add<PackedKernel>(false);
  catalog.add<PackedKernel>(true);
}

}  // namespace kp::KP_ISA
