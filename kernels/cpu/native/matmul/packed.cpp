// The packed GEMM: all threads on each matrix in turn, or a matrix to a thread.
// A b that is constant, or that the batch shares, is packed once.
#include "core/blocked.h"

namespace kp::KP_ISA {
namespace {

// tuning: {1 to give each thread matrices of its own}
template <class T>
class Packed final : public Matmul<T> {
 public:
  static constexpr bool kPacksConstant = true;

  explicit Packed(const MatmulSetup<T>& setup)
      : g(setup),
        by_matrix_(g.tuning.at(0)),
        grid_(by_matrix_ ? Grid{1, 1} : grid_for_product<T>(g.m, g.n, g.threads)),
        blocked_(grid_.rows(g.m, 0).size(), grid_.columns(g.n, 0, kNR<T>).size(), g.k,
                 !g.constant.data),
        panels_(g.k, g.n),
        own_(layout_.add<std::byte>(g.threads * blocked_.workspace())),
        shared_(layout_.add<T>(g.batch > 1 && !g.constant.data ? panels_.size() : 0)) {
    if (!g.constant.data) return;
    const Index count = g.constant.batch_step ? g.batch : 1;
    constant_ = g.weights->template get<T>(count * panels_.size(), [&](T* to) {
      parallel(g.threads, [&](int thread) {
        for (Index i = 0; i < count; ++i)
          panels_.fill(to + i * panels_.size(), g.constant[i], g.threads, thread);
      });
    });
  }

  Index workspace() const override { return layout_.bytes(); }

  void run(Index batch, Matrices<T> a, Matrices<T> b, T* c, std::byte* scratch) const override {
    const T* packed = constant_;
    if (!packed && batch > 1 && !b.batch_step) {
      parallel(g.threads, [&](int t) { panels_.fill(shared_.in(scratch), b[0], g.threads, t); });
      packed = shared_.in(scratch);
    }
    const Index packed_step = g.constant.batch_step ? panels_.size() : 0;
    parallel(g.threads, [&](int thread) {
      std::byte* mine = own_.in(scratch) + thread * blocked_.workspace();
      const Range matrices = by_matrix_ ? share({0, batch}, g.threads, thread) : Range{0, batch};
      const int cell = by_matrix_ ? 0 : thread;
      const Range rows = grid_.rows(g.m, cell), columns = grid_.columns(g.n, cell, kNR<T>);
      if (!rows.size() || !columns.size()) return;
      for (Index i = matrices.begin; i < matrices.end; ++i) {
        const Operand<T> left = a[i].at(rows.begin, 0);
        const Output<T> output = g.output(c, i).at(rows.begin, 0);
        if (packed)
          blocked_.run(rows.size(), columns, g.k, left, panels_, packed + i * packed_step, output, mine);
        else
          blocked_.run(rows.size(), columns.size(), g.k, left, b[i].at(0, columns.begin),
                       output.at(0, columns.begin), mine);
      }
    });
  }

 private:
  MatmulSetup<T> g;
  bool by_matrix_;
  Grid grid_;
  Blocked<T> blocked_;
  PackedB<T> panels_;
  Layout layout_;
  Slot<std::byte> own_;
  Slot<T> shared_;
  const T* constant_ = nullptr;
};

}  // namespace

std::unique_ptr<MatmulOp> make_packed(const MatmulSpec& spec) { return staged_matmul<Packed>(spec); }

}  // namespace kp::KP_ISA
