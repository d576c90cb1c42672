// Strassen's algorithm with no temporaries: a product's operands are summed while they are packed,
// and it is added to its blocks of C from the registers. Odd rows and columns are peeled off.
// With no levels it is the classical product, by all threads together.
#include "core/team.h"

namespace kp::KP_ISA {
namespace {

struct Term {
  int row, column, sign;
};
using Sum = std::vector<Term>;  // Of blocks. The first has sign +1.

struct Product {
  Sum a, b, c;
};

Sum nested(const Sum& outer, const Sum& inner) {
  Sum sum;
  for (const Term& o : outer)
    for (const Term& i : inner)
      sum.push_back({2 * o.row + i.row, 2 * o.column + i.column, o.sign * i.sign});
  return sum;
}

// In depth-first order.
std::vector<Product> products_of(int levels) {
  if (!levels) return {{{{0, 0, 1}}, {{0, 0, 1}}, {{0, 0, 1}}}};
  const Product seven[] = {
      {{{0, 0, 1}, {1, 1, 1}}, {{0, 0, 1}, {1, 1, 1}}, {{0, 0, 1}, {1, 1, 1}}},
      {{{1, 0, 1}, {1, 1, 1}}, {{0, 0, 1}}, {{1, 0, 1}, {1, 1, -1}}},
      {{{0, 0, 1}}, {{0, 1, 1}, {1, 1, -1}}, {{0, 1, 1}, {1, 1, 1}}},
      {{{1, 1, 1}}, {{1, 0, 1}, {0, 0, -1}}, {{0, 0, 1}, {1, 0, 1}}},
      {{{0, 0, 1}, {0, 1, 1}}, {{1, 1, 1}}, {{0, 1, 1}, {0, 0, -1}}},
      {{{1, 0, 1}, {0, 0, -1}}, {{0, 0, 1}, {0, 1, 1}}, {{1, 1, 1}}},
      {{{0, 1, 1}, {1, 1, -1}}, {{1, 0, 1}, {1, 1, 1}}, {{0, 0, 1}}},
  };
  std::vector<Product> all;
  for (const Product& outer : products_of(levels - 1))
    for (const Product& inner : seven)
      all.push_back({nested(outer.a, inner.a), nested(outer.b, inner.b), nested(outer.c, inner.c)});
  return all;
}

// There are 0 to 2 levels, and every size is at least 2 to that power.
template <class T>
class Strassen final : public MatmulAlgorithm<T> {
 public:
  Strassen(const MatmulSetup<T>& setup, int levels)
      : g(setup),
        levels_(levels),
        products_(products_of(levels_)),
        team_(g.m, g.n, g.k, g.threads) {}

  Index workspace() const override { return team_.workspace(); }

  void run(Index batch, Matrices<T> a, Matrices<T> b, T* c, std::byte* scratch) const override {
    for (Index i = 0; i < batch; ++i) multiply(a[i], b[i], c + i * g.m * g.n, scratch);
    g.finish_in_parallel(c, batch * g.m);
  }

 private:
  static Operand<T> summed(const Operand<T>& whole, const Sum& sum, Index rows, Index columns) {
    const auto offset = [&](const Term& t) { return whole.offset_of(t.row * rows, t.column * columns); };
    Operand<T> operand = whole.at(sum[0].row * rows, sum[0].column * columns);
    for (std::size_t t = 1; t < sum.size(); ++t)
      operand.other[operand.others++] = {offset(sum[t]) - offset(sum[0]), T(sum[t].sign)};
    return operand;
  }

  void multiply(const Operand<T>& a, const Operand<T>& b, T* c, std::byte* scratch) const {
    const Index m = g.m >> levels_, n = g.n >> levels_, k = g.k >> levels_;
    bool written[4][4] = {};
    for (const Product& product : products_) {
      Targets<T> targets{g.n, 0, {}};
      for (const Term& t : product.c)
        targets.block[targets.count++] = {c + t.row * m * g.n + t.column * n, T(t.sign),
                                          std::exchange(written[t.row][t.column], true)};
      team_.run(m, n, k, summed(a, product.a, m, k), summed(b, product.b, k, n), targets, scratch);
    }
    team_.run_fringes(g.m, g.n, g.k, m << levels_, n << levels_, k << levels_, a, b, c, g.n, scratch);
  }

  MatmulSetup<T> g;
  int levels_;
  std::vector<Product> products_;
  Team<T> team_;
};

class StrassenKernel final : public TeamKernel {
 public:
  StrassenKernel(const char* family, const char* variant, int levels) : TeamKernel(family, variant, {levels, 2.2, 12.0 / 7}) {
    packing = "plain";
  }

 private:
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override {
    return staged_in_any_type<Strassen>(spec, recursion.levels);
  }
};

}  // namespace

void add_strassen(Catalog& catalog) {
  catalog.add<StrassenKernel>("gemm", "shared", 0);
  catalog.add<StrassenKernel>("strassen", "fused.l1", 1);
  catalog.add<StrassenKernel>("strassen", "fused.l2", 2);
}

}  // namespace kp::KP_ISA
