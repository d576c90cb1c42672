// Small products, specialised for each depth: a vector's width of B stays in registers while the
// rows of A pass by. Nothing is packed but a transposed operand.
#include "core/batch.h"

namespace kp::KP_ISA {
namespace {

constexpr int kMostDepth = kRegisters == 32 ? 24 : 12;

// Rows rows at once cover the latency of their sums.
template <int Rows, int K, class T, class Columns>
KP_INLINE void multiply_rows(const T* a, Index a_step, const Vec<T> (&b)[K], T* c, Index n,
                             Columns columns) {
  Vec<T> sum[Rows] = {};
  KP_UNROLL for (int p = 0; p < K; ++p) {
    KP_UNROLL for (int i = 0; i < Rows; ++i) sum[i] += a[i * a_step + p] * b[p];
  }
  KP_UNROLL for (int i = 0; i < Rows; ++i) columns.store(c + i * n, sum[i]);
}

template <int K, class T, class Loaded, class Stored>
KP_INLINE void multiply_columns(Index m, Index n, const T* a, Index a_step, const T* b, Index b_step,
                                T* c, Loaded loaded, Stored stored) {
  constexpr int kRows = K + 5 <= kRegisters ? 4 : 3;
  Vec<T> held[K];
  KP_UNROLL for (int p = 0; p < K; ++p) held[p] = loaded.load(b + p * b_step);
  for (; m >= kRows; m -= kRows, a += kRows * a_step, c += kRows * n)
    multiply_rows<kRows>(a, a_step, held, c, n, stored);
  for (; m; --m, a += a_step, c += n) multiply_rows<1>(a, a_step, held, c, n, stored);
}

template <int K, class T>
__attribute__((noinline)) void multiply_all(Index count, Index m, Index n, const Matrices<T> a,
                                            const Matrices<T> b, T* c) {
  const T *left = a.data, *right = b.data;
  for (; count; --count, left += a.batch_step, right += b.batch_step, c += m * n)
    for (Index j = 0; j < n; j += kLanes<T>) {
      const Part<T> part(n - j);
      multiply_columns<K>(m, n, left, a.step, right + j, b.step, c + j, part, part);
    }
}

template <class T>
class Resident final : public Batched<T> {
  using Batched<T>::g;

 public:
  explicit Resident(const MatmulSetup<T>& s)
      : Batched<T>(s, s.trans_a * s.m * s.k + s.trans_b * s.k * s.n) {
    with_constant<kMostDepth>(g.k, [&](auto k) { all_ = multiply_all<decltype(k)::value, T>; });
  }

 private:
  static Matrices<T> upright(const Matrices<T>& from, Index rows, Index columns, T* room) {
    if (!from.transposed) return from;
    pack(room, columns, from[0], rows, columns, false);
    return {room, columns, 0, false};
  }

  void multiply(Index count, Matrices<T> a, Matrices<T> b, T* c, T* room) const override {
    if (!a.transposed && !b.transposed) return all_(count, g.m, g.n, a, b, c);
    for (Index i = 0; i < count; ++i)
      all_(1, g.m, g.n, upright(a.from(i), g.m, g.k, room),
           upright(b.from(i), g.k, g.n, room + a.transposed * g.m * g.k), c + i * g.m * g.n);
  }

  void (*all_)(Index, Index, Index, Matrices<T>, Matrices<T>, T*);
};

}  // namespace

std::unique_ptr<MatmulOp> make_resident(const MatmulSpec& spec) {
  return staged_matmul<Resident>(spec);
}

}  // namespace kp::KP_ISA
