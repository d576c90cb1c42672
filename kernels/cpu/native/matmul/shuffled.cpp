// Products whose matrices each fit in a vector. A vector takes as many of them as it holds, just as
// they lie in memory; for each step of the depth, two shuffles line up the factors of every output.
#include "core/batch.h"

namespace kp::KP_ISA {
namespace {

constexpr int kMostDepth = 4;

template <class T>
class Shuffled final : public Batched<T> {
  using Batched<T>::g;
  using Picks = decltype(Vec<T>{} < Vec<T>{});
  static constexpr int L = kLanes<T>;

 public:
  explicit Shuffled(const MatmulSetup<T>& setup) : Batched<T>(setup, 2 * L, L) {}

 private:
  // Matrices that do not follow each other in memory are first copied together.
  struct Source {
    Matrices<T> from;
    Index rows, columns;  // As stored.
    bool gapless;

    Source(const Matrices<T>& matrices, Index down, Index across)
        : from(matrices),
          rows(from.transposed ? across : down),
          columns(from.transposed ? down : across),
          gapless(Batched<T>::is_dense(from, down, across) &&
                  (from.batch_step == rows * columns || !from.batch_step)) {}

    Index size() const { return rows * columns; }
    Index lane(Index matrix, Index i, Index j) const {
      return (from.batch_step ? matrix * size() : 0) + (from.transposed ? j * columns + i : i * columns + j);
    }
    Vec<T> read(Index first, Index count, T* room) const {
      if (!from.batch_step) count = 1;
      const T* data = from[first].data;
      for (Index row = 0; row < count * rows && !gapless; ++row)
        copy(room + row * columns, data + row / rows * from.batch_step + row % rows * from.step, columns);
      return Part<T>(count * size()).load(gapless ? data : room);
    }
  };

  void multiply(Index count, Matrices<T> a, Matrices<T> b, T* c, T* room) const override {
    with_constant<kMostDepth>(g.k, [&](auto k) {
      this->template multiply<decltype(k)::value>(count, Source(a, g.m, g.k), Source(b, g.k, g.n), c, room);
    });
  }

  template <int K>
  void multiply(Index count, const Source a, const Source b, T* c, T* room) const {
    const Index size = g.m * g.n, together = L / std::max({a.size(), b.size(), size});
    Picks of_a[K] = {}, of_b[K] = {};
    for (Index matrix = 0, lane = 0; matrix < together; ++matrix)
      for (Index i = 0; i < g.m; ++i)
        for (Index j = 0; j < g.n; ++j, ++lane)
          for (int p = 0; p < K; ++p)
            of_a[p][lane] = a.lane(matrix, i, p), of_b[p][lane] = b.lane(matrix, p, j);
    const auto product = [&](Vec<T> left, Vec<T> right) KP_LAMBDA {
      left = in_register(left), right = in_register(right);
      Vec<T> sum = {};
      KP_UNROLL for (int p = 0; p < K; ++p) sum += permute(left, of_a[p]) * permute(right, of_b[p]);
      return sum;
    };
    Index done = 0;
    // Whole vectors reach into the next matrices, whose results then overwrite the excess.
    if (a.gapless && b.gapless) {
      const Vec<T> first_a = a.read(0, 1, room), first_b = b.read(0, 1, room);
      const Index a_step = a.from.batch_step, b_step = b.from.batch_step;
      for (; done + L <= count; done += together)
        store(c + done * size, product(a_step ? load(a.from.data + done * a_step) : first_a,
                                       b_step ? load(b.from.data + done * b_step) : first_b));
    }
    for (; done < count; done += together) {
      const Index some = std::min(together, count - done);
      Part<T>(some * size).store(c + done * size, product(a.read(done, some, room), b.read(done, some, room + L)));
    }
  }
};

class ShuffledKernel final : public BatchedKernel {
 public:
  ShuffledKernel() : BatchedKernel("shuffled") {}

 private:
  Reason refuses(const Matmul& p, const Machine& machine) const override {
    if (p.largest_matrix() <= machine.lanes && p.k <= kMostDepth) return {};
    return {"it needs matrices of at most %g elements, and k of at most %g", double(machine.lanes), kMostDepth};
  }
  double room(const Matmul&, const Machine& machine) const override { return 2 * machine.lanes; }
  double cycles(const Matmul& p, const Machine& machine) const override {
    const Index together = machine.lanes / std::clamp<Index>(p.largest_matrix(), 1, machine.lanes);
    return double(p.batch) / together * (2 + 1.5 * p.k);
  }
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override { return staged_in_any_type<Shuffled>(spec); }
};

}  // namespace

void add_shuffled(Catalog& catalog) { catalog.add<ShuffledKernel>(); }

}  // namespace kp::KP_ISA
