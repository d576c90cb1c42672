// A product of large matrices by all threads together. They pack a block of B into the cache that
// they share, then each takes blocks of A's rows until none is left.
//
// Operands may be sums of blocks, added as they are packed, and the product may be added to several
// blocks of C as it leaves the registers. That is all that Strassen's algorithm needs.
#pragma once

#include "core/matmul.h"

namespace kp::KP_ISA {

// Up to four blocks of one matrix. Each gets the product times its sign.
template <class T>
struct Targets {
  struct Block {
    T* data;
    T sign;
    bool accumulate;
  };
  Index step;
  int count;
  Block block[4];

  static Targets one(T* data, Index step, bool accumulate = false) {
    return {step, 1, {{data, 1, accumulate}}};
  }
};

template <class T>
class Team {
 public:
  // For products of at most this size.
  Team(Index m, Index n, Index k, int threads);

  Index workspace() const { return layout_.bytes(); }
  void run(Index m, Index n, Index k, const Operand<T>& a, const Operand<T>& b,
           const Targets<T>& c, std::byte* scratch) const;

  // After `run` on the leading `done_m` x `done_k` of A and `done_k` x `done_n` of B, completes C.
  void run_fringes(Index m, Index n, Index k, Index done_m, Index done_n, Index done_k,
                   const Operand<T>& a, const Operand<T>& b, T* c, Index step,
                   std::byte* scratch) const;

 private:
  void pack_b(T* to, const Operand<T>& b, Index depth, Index columns) const;

  int threads_;
  Index a_room_;
  Layout layout_;
  Slot<T> a_, b_;
};

extern template class Team<float>;
extern template class Team<double>;

// What the kernels that are built on a Team say alike of themselves.
class TeamKernel : public MatmulKernel {
 public:
  struct Recursion {
    int levels;
    double amplification;  // How much each level magnifies the rounding errors.
    double traffic;        // How many times each level multiplies the memory traffic of a product.
  };

 protected:
  TeamKernel(const char* family, const std::string& variant, Recursion recursion);

  Reason refuses(const Matmul&, const Machine&) const override;
  double error_bound(const Matmul&) const override;
  double scratch(const Matmul&, const Machine&) const override;
  double cycles(const Matmul&, const Machine&) const override;

  const Recursion recursion;
};

}  // namespace kp::KP_ISA
