// Winograd's form of Strassen's algorithm: 7 products and 15 sums, depth first. Its sums build on
// each other, so each level keeps two temporaries, and parks products in the quarters of C.
#include "core/team.h"

namespace kp::KP_ISA {
namespace {

// There are 1 or 2 levels, and every size is at least 2 to that power.
template <class T>
class StrassenWinograd final : public MatmulAlgorithm<T> {
 public:
  StrassenWinograd(const MatmulSetup<T>& setup, int levels)
      : g(setup), team_(g.m, g.n, g.k, g.threads) {
    layout_.add<std::byte>(team_.workspace());
    for (int level = 1; level <= levels; ++level) {
      const Index m = g.m >> level, n = g.n >> level, k = g.k >> level;
      temporaries_.push_back({layout_.add<T>(m * std::max(k, n)), layout_.add<T>(k * n)});
    }
  }

  Index workspace() const override { return layout_.bytes(); }

  void run(Index batch, Matrices<T> a, Matrices<T> b, T* c, std::byte* scratch) const override {
    for (Index i = 0; i < batch; ++i) multiply(0, a[i], b[i], c + i * g.m * g.n, g.n, scratch);
    g.finish_in_parallel(c, batch * g.m);
  }

 private:
  // Calls body(row, column, part) for each vector of a matrix as it is stored.
  template <class Body>
  void sweep(Index rows, Index columns, const Body& body) const {
    parallel(g.threads, [&](int thread) {
      const Range mine = share({0, rows}, g.threads, thread);
      for (Index i = mine.begin; i < mine.end; ++i)
        each_vector<T>(columns, [&](Index j, auto part) KP_LAMBDA { body(i, j, part); });
    });
  }

  // left + sign * right, stored at `to` the same way round as they are.
  Operand<T> sum(T* to, Index step, Operand<T> left, T sign, Operand<T> right, Index rows,
                 Index columns) const {
    if (left.transposed) std::swap(rows, columns);
    sweep(rows, columns, [=](Index i, Index j, auto part) KP_LAMBDA {
      part.store(to + i * step + j, part.load(left.data + i * left.step + j) +
                                        sign * part.load(right.data + i * right.step + j));
    });
    return {to, step, left.transposed};
  }

  void multiply(std::size_t level, const Operand<T>& a, const Operand<T>& b, T* c, Index step,
                std::byte* scratch) const {
    const Index all_m = g.m >> level, all_n = g.n >> level, all_k = g.k >> level;
    if (level == temporaries_.size())
      return team_.run(all_m, all_n, all_k, a, b, Targets<T>::one(c, step), scratch);
    const Index m = all_m / 2, n = all_n / 2, k = all_k / 2;
    const Operand<T> a11 = a, a12 = a.at(0, k), a21 = a.at(m, 0), a22 = a.at(m, k);
    const Operand<T> b11 = b, b12 = b.at(0, n), b21 = b.at(k, 0), b22 = b.at(k, n);
    T *c11 = c, *c12 = c + n, *c21 = c + m * step, *c22 = c21 + n;
    T *x = temporaries_[level].first.in(scratch), *y = temporaries_[level].second.in(scratch);
    const auto of_a = [&](const Operand<T>& left, T sign, const Operand<T>& right) {
      return sum(x, a.transposed ? m : k, left, sign, right, m, k);
    };
    const auto of_b = [&](const Operand<T>& left, T sign, const Operand<T>& right) {
      return sum(y, b.transposed ? k : n, left, sign, right, k, n);
    };
    const auto product = [&](T* to, const Operand<T>& left, const Operand<T>& right) {
      multiply(level + 1, left, right, to, to == x ? n : step, scratch);
    };

    product(c21, of_a(a11, -1, a21), of_b(b22, -1, b12));
    const Operand<T> s1 = of_a(a21, 1, a22), t1 = of_b(b12, -1, b11);
    product(c22, s1, t1);
    const Operand<T> s2 = of_a(s1, -1, a11), t2 = of_b(b22, -1, t1);
    product(c12, s2, t2);
    product(c11, of_a(a12, -1, s2), b22);
    product(x, a11, b11);
    sweep(m, n, [=](Index i, Index j, auto part) KP_LAMBDA {
      const Index at = i * step + j;
      const Vec<T> u2 = part.load(x + i * n + j) + part.load(c12 + at);
      const Vec<T> u3 = u2 + part.load(c21 + at), p5 = part.load(c22 + at);
      part.store(c12 + at, u2 + p5 + part.load(c11 + at));
      part.store(c21 + at, u3);
      part.store(c22 + at, u3 + p5);
    });
    product(c11, a22, of_b(t2, -1, b21));
    sum(c21, step, {c21, step}, -1, {c11, step}, m, n);
    product(c11, a12, b21);
    sum(c11, step, {c11, step}, 1, {x, n}, m, n);
    team_.run_fringes(all_m, all_n, all_k, 2 * m, 2 * n, 2 * k, a, b, c, step, scratch);
  }

  MatmulSetup<T> g;
  Team<T> team_;  // Its scratch comes first.
  Layout layout_;
  std::vector<std::pair<Slot<T>, Slot<T>>> temporaries_;
};

class StrassenWinogradKernel final : public TeamKernel {
 public:
  explicit StrassenWinogradKernel(int levels) : TeamKernel("strassen", "winograd.l" + std::to_string(levels), {levels, 3.6, 2.5}) {
    packing = "plain";
  }

 private:
  double scratch(const Matmul& p, const Machine& machine) const override {
    double total = TeamKernel::scratch(p, machine);
    for (int level = 1; level <= recursion.levels; ++level) {
      const Index m = p.m >> level, n = p.n >> level, k = p.k >> level;
      total += machine.block_bytes(m * std::max(k, n)) + machine.block_bytes(k * n);
    }
    return total;
  }
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override {
    return staged_in_any_type<StrassenWinograd>(spec, recursion.levels);
  }
};

}  // namespace

void add_strassen_winograd(Catalog& catalog) {
  for (const int levels : {1, 2}) catalog.add<StrassenWinogradKernel>(levels);
}

}  // namespace kp::KP_ISA
