// Small products, specialised for each depth: a vector's width of B stays in registers while the
// rows of A pass by. Nothing is packed but a transposed operand.
#include "core/batch.h"

namespace kp::KP_ISA {
namespace {

constexpr int most_depth(int registers) { return registers * 3 / 4; }

// Several rows at once cover the latency of their sums.
template <int Rows, int K, class T>
KP_INLINE void multiply_rows(const T*& a, Index a_step, const Vec<T> (&b)[K], T*& c, Index n,
                             Part<T> columns) {
  const T* row[Rows];
  KP_UNROLL for (int i = 0; i < Rows; ++i) row[i] = a, a = opaque(a + a_step);
  Vec<T> sum[Rows] = {};
  KP_UNROLL for (int p = 0; p < K; ++p) {
    KP_UNROLL for (int i = 0; i < Rows; ++i) sum[i] += row[i][p] * b[p];
  }
  KP_UNROLL for (int i = 0; i < Rows; ++i) columns.store(c, sum[i]), c = opaque(c + n);
}

template <int K, class T>
__attribute__((noinline)) void multiply_all(Index count, Index m, Index n, const Matrices<T> a,
                                            const Matrices<T> b, T* c) {
  constexpr int kRows = std::min(K < 12 ? 4 : 6, kRegisters - K - 1);
  const T *left = a.data, *right = b.data;
  for (; count; --count, left += a.batch_step, right += b.batch_step, c += m * n)
    for (Index j = 0; j < n; j += kLanes<T>) {
      const Part<T> columns(n - j);
      Vec<T> held[K];
      const T* from = right + j;
      KP_UNROLL for (int p = 0; p < K; ++p) {
        held[p] = columns.load(from);
        prefetch_to_l1(from + Batched<T>::kAhead);
        from = opaque(from + b.step);
      }
      from = left;
      T* to = c + j;
      Index rows = m;
      const auto some = [&](auto constant) KP_LAMBDA {
        constexpr int Rows = decltype(constant)::value;
        constexpr int line = kCacheLine / sizeof(T);
        KP_UNROLL for (int at = 0; at < Rows * K; at += line) prefetch_to_l1(from + Batched<T>::kAhead + at);
        KP_UNROLL for (int at = 0; at < Rows * K; at += line) prefetch_to_l1(to + Batched<T>::kAhead + at);
        multiply_rows<Rows>(from, a.step, held, to, n, columns);
      };
      for (; rows > kRows; rows -= kRows) some(std::integral_constant<int, kRows>{});
      with_constant<kRows>(rows, some);
    }
}

template <class T>
class Resident final : public Batched<T> {
  using Batched<T>::g;

 public:
  explicit Resident(const MatmulSetup<T>& s)
      : Batched<T>(s, s.trans_a * s.m * s.k + s.trans_b * s.k * s.n) {
    with_constant<most_depth(kRegisters)>(g.k, [&](auto k) { all_ = multiply_all<decltype(k)::value, T>; });
  }

 private:
  void multiply(Index count, Matrices<T> a, Matrices<T> b, T* c, T* room) const override {
    if (!a.transposed && !b.transposed) return all_(count, g.m, g.n, a, b, c);
    for (Index i = 0; i < count; ++i)
      all_(1, g.m, g.n, a.transposed ? this->copied(a[i], g.m, g.k, room) : a.from(i),
           b.transposed ? this->copied(b[i], g.k, g.n, room + a.transposed * g.m * g.k) : b.from(i),
           c + i * g.m * g.n);
  }

  void (*all_)(Index, Index, Index, Matrices<T>, Matrices<T>, T*);
};

class ResidentKernel final : public BatchedKernel {
 public:
  ResidentKernel() : BatchedKernel("resident") {}

 private:
  Reason refuses(const Matmul& p, const Machine& machine) const override {
    if (p.k <= most_depth(machine.registers) && std::max(p.m, p.n) <= 256) return {};
    return {"it needs k of at most %g, and m and n of at most 256", double(most_depth(machine.registers))};
  }
  double room(const Matmul& p, const Machine&) const override { return (p.trans_a * p.m + p.trans_b * p.n) * p.k; }
  double cycles(const Matmul& p, const Machine& machine) const override {
    return p.batch * (machine.vectors(p.n) * (0.6 * (p.m + 1) * (p.k + 1) + 4) + transposing_cycles(p, machine));
  }
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override { return staged_in_any_type<Resident>(spec); }
};

}  // namespace

void add_resident(Catalog& catalog) { catalog.add<ResidentKernel>(); }

}  // namespace kp::KP_ISA
