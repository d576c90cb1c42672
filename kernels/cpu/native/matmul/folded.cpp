// Small products whose rows are at most half a vector, so that a vector holds several rows of C.
// Each row of B is repeated across a register; for each step of the depth, one shuffle spreads the
// elements of A over the rows that they multiply.
#include "core/batch.h"

namespace kp::KP_ISA {
namespace {

template <class T>
class Folded final : public Batched<T> {
  using Batched<T>::g, Batched<T>::kAhead;
  using Picks = decltype(Vec<T>{} < Vec<T>{});
  static constexpr int L = kLanes<T>;

 public:
  explicit Folded(const MatmulSetup<T>& s)
      : Batched<T>(s, s.m * s.k + s.k * s.n), together_(L / std::max(s.n, s.k)) {
    for (int lane = 0; lane < together_ * g.n; ++lane)
      column_of_[lane] = lane % g.n, first_of_row_[lane] = lane / g.n * g.k;
  }

 private:
  void multiply(Index count, Matrices<T> a, Matrices<T> b, T* c, T* room) const override {
    with_constant<L / 2>(g.k, [&](auto k) {
      constexpr int K = decltype(k)::value;
      const bool ready = !a.transposed && this->is_dense(a, g.m, g.k);
      if (ready && !b.transposed) return multiply_all<K>(count, a, b, c);
      for (Index i = 0; i < count; ++i)
        multiply_all<K>(1, ready ? a.from(i) : this->copied(a[i], g.m, g.k, room),
                        b.transposed ? this->copied(b[i], g.k, g.n, room + g.m * g.k) : b.from(i),
                        c + i * g.m * g.n);
    });
  }

  template <int K>
  __attribute__((noinline)) void multiply_all(Index count, const Matrices<T> a, const Matrices<T> b, T* c) const {
    const Index n = g.n, together = together_, whole = (g.m - 1) / together, rest = g.m - whole * together;
    const Part<T> row(n), a_whole(together * K), c_whole(together * n), a_rest(rest * K), c_rest(rest * n);
    const Picks column_of = column_of_;
    Picks of_a[K];
    KP_UNROLL for (int p = 0; p < K; ++p) of_a[p] = first_of_row_ + p;
    for (const T *left = a.data, *right = b.data; count; --count, left += a.batch_step, right += b.batch_step) {
      Vec<T> held[K];
      const T* from = right;
      KP_UNROLL for (int p = 0; p < K; ++p) {
        if (p % 2 == 0) prefetch_to_l1(from + kAhead);
        held[p] = permute(row.load(from), column_of), from = opaque(from + b.step);
      }
      from = left;
      const auto some_rows = [&](Part<T> in, Part<T> out, Index rows) KP_LAMBDA {
        prefetch_to_l1(from + kAhead), prefetch_to_l1(c + kAhead);
        const Vec<T> elements = in_register(in.load(from));
        Vec<T> sum = {};
        KP_UNROLL for (int p = 0; p < K; ++p) sum += permute(elements, of_a[p]) * held[p];
        out.store(c, sum);
        from += rows * K, c += rows * n;
      };
      for (Index i = 0; i < whole; ++i) some_rows(a_whole, c_whole, together);
      some_rows(a_rest, c_rest, rest);
    }
  }

  Index together_;
  Picks column_of_ = {}, first_of_row_ = {};
};

class FoldedKernel final : public BatchedKernel {
 public:
  FoldedKernel() : BatchedKernel("folded") {}

 private:
  Reason refuses(const Matmul& p, const Machine& machine) const override {
    if (std::max(p.n, p.k) <= machine.lanes / 2 && p.m <= 256) return {};
    return {"it needs n and k of at most %g, and m of at most 256", machine.lanes / 2.0};
  }
  double room(const Matmul& p, const Machine&) const override { return (p.m + p.n) * p.k; }
  double cycles(const Matmul& p, const Machine& machine) const override {
    const double vectors = ceil_div(p.m, machine.lanes / std::clamp<Index>(std::max(p.n, p.k), 1, machine.lanes));
    return p.batch * ((vectors + 1) * (p.k + 2) + transposing_cycles(p, machine));
  }
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override { return staged_in_any_type<Folded>(spec); }
};

}  // namespace

void add_folded(Catalog& catalog) { catalog.add<FoldedKernel>(); }

}  // namespace kp::KP_ISA
