// Tiny products with the batch across the lanes. A vector's worth of matrices is transposed, so
// that each vector holds one element of all of them, and multiplied as if they were scalars.
#include "core/batch.h"

namespace kp::KP_ISA {
namespace {

template <class T>
class Lanes final : public Batched<T> {
  using Batched<T>::g;
  static constexpr int L = kLanes<T>;

 public:
  explicit Lanes(const MatmulSetup<T>& s) : Batched<T>(s, (s.m * s.k + s.k * s.n + s.m * s.n) * L, L) {}

 private:
  void spread(T* to, const Matrices<T>& from, Index count, Index rows, Index columns) const {
    const bool dense = this->is_dense(from, rows, columns);
    if (from.transposed) std::swap(rows, columns);
    if (dense) columns *= rows, rows = 1;
    for (Index i = 0; i < rows; ++i)
      pack(to + i * columns * L, L, Operand<T>{from.data + i * from.step, from.batch_step, true},
           columns, count, true);
  }

  void multiply(Index count, Matrices<T> a, Matrices<T> b, T* c, T* room) const override {
    const Index m = g.m, n = g.n, k = g.k;
    T *left = room, *right = left + m * k * L, *result = right + k * n * L;
    const Index a_row = (a.transposed ? 1 : k) * L, a_column = (a.transposed ? m : 1) * L;
    const Index b_row = (b.transposed ? 1 : n) * L, b_column = (b.transposed ? k : 1) * L;
    for (Index done = 0; done < count; done += L) {
      const Index some = std::min<Index>(L, count - done);
      spread(left, a.from(done), some, m, k);
      spread(right, b.from(done), some, k, n);
      for (const Range columns : Blocks({0, n}, 8))
        with_constant<8>(columns.size(), [&](auto constant) KP_LAMBDA {
          constexpr int width = decltype(constant)::value;
          for (Index i = 0; i < m; ++i) {
            Vec<T> sum[width] = {};
            for (Index p = 0; p < k; ++p) {
              const Vec<T> element = load(left + i * a_row + p * a_column);
              const T* row = right + p * b_row + columns.begin * b_column;
              KP_UNROLL for (int j = 0; j < width; ++j) sum[j] += element * load(row + j * b_column);
            }
            KP_UNROLL for (int j = 0; j < width; ++j)
              store(result + (i * n + columns.begin + j) * L, sum[j]);
          }
        });
      pack(c + done * m * n, m * n, Operand<T>{result, L, true}, some, m * n, false);
    }
  }
};

class LanesKernel final : public BatchedKernel {
 public:
  LanesKernel() : BatchedKernel("lanes") {}

 private:
  Reason refuses(const Matmul& p, const Machine&) const override {
    return p.largest_matrix() > 144 ? "it needs matrices of at most 144 elements" : Reason();
  }
  double room(const Matmul& p, const Machine& machine) const override { return 3 * p.largest_matrix() * machine.lanes; }
  double cycles(const Matmul& p, const Machine& machine) const override {
    double each = 0.8 * p.m * (p.n + 1) * p.k;
    for (const Index size : {p.m * p.k, p.k * p.n, p.m * p.n}) each += machine.transpose_cycles(size, 1);
    return machine.vectors(p.batch) * each;
  }
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override { return staged_in_any_type<Lanes>(spec); }
};

}  // namespace

void add_lanes(Catalog& catalog) { catalog.add<LanesKernel>(); }

}  // namespace kp::KP_ISA
