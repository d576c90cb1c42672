// A skinny product as dot products, with vectors along the depth. The large operand must lie that
// way already, as a linear layer's weight does; the small one is turned if it does not.
#include "core/matmul.h"

namespace kp::KP_ISA {
namespace {

constexpr Index kGrain = 8;  // Threads divide the many lines in multiples of this.

// Rows of A, or columns of B.
template <class T>
struct Lines {
  const T* data;
  Index step, count;

  KP_INLINE const T* operator[](Index i) const { return data + std::min(i, count - 1) * step; }
};

// The dot products of Few lines from `i` on with Many lines from `j` on, over a slice of the depth.
template <int Few, int Many, class T>
KP_INLINE void dots(const Lines<T>& few, Index i, const Lines<T>& many, Index j, Range depth,
                    T* c, Index few_step, Index many_step) {
  constexpr int L = kLanes<T>, kSums = round_up(Few * Many, L);
  Vec<T> sum[kSums] = {};
  const T *left[Few], *right[Many];
  KP_UNROLL for (int f = 0; f < Few; ++f) left[f] = few[i + f] + depth.begin;
  KP_UNROLL for (int m = 0; m < Many; ++m) right[m] = many[j + m] + depth.begin;
  const Index ahead = Many * many.step;
  each_vector<T>(depth.size(), [&](Index p, auto part) KP_LAMBDA {
    Vec<T> held[Few];
    KP_UNROLL for (int f = 0; f < Few; ++f) held[f] = part.load(left[f] + p);
    KP_UNROLL for (int m = 0; m < Many; ++m) {
      if (Few > 2) prefetch_to_l2(right[m] + p + ahead);
      const Vec<T> value = part.load(right[m] + p);
      KP_UNROLL for (int f = 0; f < Few; ++f) sum[f * Many + m] += held[f] * value;
    }
  });
  T results[kSums];
  KP_UNROLL for (int s = 0; s < kSums; s += L) store(results + s, lane_sums<T>(sum + s));
  const Index rows = std::min<Index>(Few, few.count - i), columns = std::min<Index>(Many, many.count - j);
  for (Index f = 0; f < rows; ++f)
    for (Index m = 0; m < columns; ++m) {
      T& total = c[(i + f) * few_step + (j + m) * many_step];
      total = depth.begin ? total + results[f * Many + m] : results[f * Many + m];
    }
}

template <class T>
class SkinnyDots final : public MatmulAlgorithm<T> {
  static constexpr int kMostFew = kRegisters == 32 ? 4 : 3;

 public:
  explicit SkinnyDots(const MatmulSetup<T>& setup)
      : g(setup),
        a_is_few_(g.m <= g.n),
        few_(std::min(g.m, g.n)),
        many_(std::max(g.m, g.n)),
        room_(few_ * odd_pitch<T>(g.k)) {}

  Index workspace() const override { return g.threads * room_ * sizeof(T); }

  void run(Index batch, Matrices<T> a, Matrices<T> b, T* c, std::byte* scratch) const override {
    b.transposed = !b.transposed;
    const Matrices<T>&few = a_is_few_ ? a : b, &many = a_is_few_ ? b : a;
    const Index blocks = ceil_div(many_, kGrain);
    parallel(g.threads, [&](int thread) {
      T* room = reinterpret_cast<T*>(scratch) + thread * room_;
      const Range mine = share({0, batch * blocks}, g.threads, thread);
      for (Index task = mine.begin; task < mine.end;) {
        const Index i = task / blocks, count = std::min(mine.end, (i + 1) * blocks) - task;
        const Index first = task % blocks * kGrain;
        Lines<T> small{few[i].data, few.step, few_};
        if (few.transposed && (few_ > 1 || few.step > 1)) {
          pack(room, odd_pitch<T>(g.k), few[i], few_, g.k, false);
          small = {room, odd_pitch<T>(g.k), few_};
        }
        multiply(small, {many[i].data, many.step, many_}, {first, std::min(many_, first + count * kGrain)},
                 c + i * g.m * g.n);
        task += count;
      }
    });
    g.finish_in_parallel(c, batch * g.m);
  }

 private:
  void multiply(const Lines<T>& few, const Lines<T>& many, Range wanted, T* c) const {
    const Index few_step = a_is_few_ ? g.n : 1, many_step = a_is_few_ ? 1 : g.n;
    with_constant<kMostFew>(ceil_div(few_, ceil_div(few_, kMostFew)), [&](auto constant) {
      constexpr int Few = decltype(constant)::value, Many = Few * 16 <= kRegisters ? 8 : 4;
      for (Index j = wanted.begin; j < wanted.end; j += Many)
        for (Index i = 0; i < few_; i += Few)
          for (Index p = 0; p < g.k; p += kSkinnySlice<T>)
            dots<Few, Many>(few, i, many, j, {p, std::min(g.k, p + kSkinnySlice<T>)}, c, few_step, many_step);
    });
  }

  MatmulSetup<T> g;
  bool a_is_few_;
  Index few_, many_, room_;
};

class SkinnyDotsKernel final : public MatmulKernel {
 public:
  SkinnyDotsKernel() : MatmulKernel("skinny", "dots") { packing = "plain"; }

 private:
  Reason refuses(const Matmul& p, const Machine&) const override {
    if (std::min(p.m, p.n) > kSkinnyMost) return {"it needs m or n of at most %g", kSkinnyMost};
    if (p.m <= p.n ? !p.trans_b : p.trans_a) return "it needs the larger operand to be contiguous along k";
    return {};
  }
  double error_bound(const Matmul& p) const override { return packed_product_error(p); }
  Index tasks(const Matmul& p, const Machine&) const override { return p.batch * ceil_div(std::max(p.m, p.n), kGrain); }
  double scratch(const Matmul& p, const Machine& machine) const override {
    return machine.threads * std::min(p.m, p.n) * machine.block_bytes(p.k);
  }
  double cycles(const Matmul& p, const Machine& machine) const override {
    const double few = std::min(p.m, p.n), many = std::max(p.m, p.n), each = 0.65 * machine.vectors(p.k) + 4;
    return p.batch * (std::max(few, 1.5) * std::max(many, 4.0) * each + 100);
  }
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override { return staged_in_any_type<SkinnyDots>(spec); }
};

}  // namespace

void add_skinny_dots(Catalog& catalog) { catalog.add<SkinnyDotsKernel>(); }

}  // namespace kp::KP_ISA
