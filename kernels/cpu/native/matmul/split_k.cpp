// Split-K: each thread multiplies a stretch of the depth, and the partial results are added.
#include "core/blocked.h"

namespace kp::KP_ISA {
namespace {

constexpr Index kMostParts = 128;  // Adding up more would add to the error.

template <class T>
class SplitK final : public MatmulAlgorithm<T> {
 public:
  explicit SplitK(const MatmulSetup<T>& setup)
      : g(setup),
        parts_(int(std::min<Index>({g.threads, g.k, kMostParts}))),
        size_(odd_pitch<T>(g.m * g.n)),
        blocked_(g.m, g.n, ceil_div(g.k, parts_)),
        own_(layout_.add<std::byte>(parts_ * blocked_.workspace())),
        partial_(layout_.add<T>((parts_ - 1) * size_)) {}

  Index workspace() const override { return layout_.bytes(); }

  void run(Index batch, Matrices<T> a, Matrices<T> b, T* c, std::byte* scratch) const override {
    T* partial = partial_.in(scratch);
    const int adders = threads_for(16.0 * parts_ * g.m * g.n, g.threads);
    for (Index i = 0; i < batch; ++i, c += g.m * g.n) {
      parallel(parts_, [&](int part) {
        const Range depth = share({0, g.k}, parts_, part);
        blocked_.run(g.m, g.n, depth.size(), a[i].at(0, depth.begin), b[i].at(depth.begin, 0),
                     Output<T>{part ? partial + (part - 1) * size_ : c, g.n},
                     own_.in(scratch) + part * blocked_.workspace());
      });
      parallel(adders, [&](int thread) {
        const Range rows = share({0, g.m}, adders, thread);
        const Index first = rows.begin * g.n;
        each_vector<T>(rows.size() * g.n, [&](Index j, auto lanes) KP_LAMBDA {
          Vec<T> sum = lanes.load(c + first + j);
          for (int part = 1; part < parts_; ++part)
            sum += lanes.load(partial + (part - 1) * size_ + first + j);
          lanes.store(c + first + j, sum);
        });
        g.finish(c + first, rows.size());
      });
    }
  }

 private:
  MatmulSetup<T> g;
  int parts_;
  Index size_;
  Blocked<T> blocked_;
  Layout layout_;
  Slot<std::byte> own_;
  Slot<T> partial_;
};

class SplitKKernel final : public MatmulKernel {
 public:
  SplitKKernel() : MatmulKernel("batched", "split_k") {}

 private:
  Reason refuses(const Matmul& p, const Machine&) const override {
    if (p.k >= std::max(p.m, p.n) && !p.constant_b) return {};
    return "it needs k to be the largest size, and b to be an operand";
  }
  double error_bound(const Matmul& p) const override {
    return packed_product_error(p) + equal_sum_error(traits(p.dtype).accumulator, std::min(p.k, kMostParts));
  }
  double scratch(const Matmul& p, const Machine& machine) const override {
    return machine.threads * (blocked_scratch(p, machine) + machine.block_bytes(p.m * p.n));
  }
  double cycles(const Matmul& p, const Machine& machine) const override {
    const double adding = 4.0 * p.m * p.n / machine.lanes + 4000;
    return blocked_cycles(p, machine) + adding * p.batch * machine.threads;
  }
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override { return staged_in_any_type<SplitK>(spec); }
};

}  // namespace

void add_split_k(Catalog& catalog) { catalog.add<SplitKKernel>(); }

}  // namespace kp::KP_ISA
