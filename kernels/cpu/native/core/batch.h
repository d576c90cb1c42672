// The frame of the algorithms for many small products: each thread takes a run of the batch.
#pragma once

#include "core/balance.h"
#include "core/matmul.h"

namespace kp::KP_ISA {

// An algorithm multiplies a few matrices at a time, which are still in L1 for their epilogue.
template <class T>
class Batched : public MatmulAlgorithm<T> {
 public:
  // How many elements ahead to fetch, where a matrix is done too soon to fetch the next one.
  static constexpr Index kAhead = 2560 / sizeof(T);

  Index workspace() const final { return g.threads * room_; }

  void run(Index batch, Matrices<T> a, Matrices<T> b, T* c, std::byte* scratch) const final {
    const bool plain = !g.biases && g.activation == Activation::none;
    const Index most = plain ? batch : round_up(ceil_div(2048, g.m * g.n), grain_);
    const Index least = round_up(ceil_div(4096, g.m * g.n + (g.m + g.n) * g.k), grain_);
    balanced(g.threads, batch, least, [&](int thread, Range piece) {
      for (const Range run : Blocks(piece, most, grain_)) {
        T* to = c + run.begin * g.m * g.n;
        multiply(run.size(), a.from(run.begin), b.from(run.begin), to,
                 reinterpret_cast<T*>(scratch + thread * room_));
        g.finish(to, run.size() * g.m);
      }
    });
  }

 protected:
  // Each thread gets `room` elements of scratch, and runs that begin at multiples of `grain`.
  Batched(const MatmulSetup<T>& setup, Index room, Index grain = 1)
      : g(setup), room_(round_up(room * sizeof(T), kCacheLine)), grain_(grain) {}

  virtual void multiply(Index count, Matrices<T> a, Matrices<T> b, T* c, T* room) const = 0;

  // Whether each matrix is one run of memory.
  static bool is_dense(const Matrices<T>& matrices, Index rows, Index columns) {
    if (matrices.transposed) std::swap(rows, columns);
    return rows == 1 || matrices.step == columns;
  }

  // A dense, row-major copy.
  static Matrices<T> copied(const Operand<T>& from, Index rows, Index columns, T* room) {
    pack(room, columns, from, rows, columns, false);
    return {room, columns, 0, false};
  }

  MatmulSetup<T> g;

 private:
  Index room_, grain_;
};

// What the kernels for many small products say alike of themselves.
class BatchedKernel : public MatmulKernel {
 protected:
  explicit BatchedKernel(const char* variant) : MatmulKernel("batched", variant) {}

  // The elements of one thread's scratch.
  virtual double room(const Matmul&, const Machine&) const = 0;

  double scratch(const Matmul& p, const Machine& machine) const final {
    return machine.threads * machine.block_bytes(room(p, machine));
  }
  double error_bound(const Matmul& p) const final { return sum_error(p.dtype, p.k); }
  Index tasks(const Matmul& p, const Machine&) const final { return p.batch; }

  // To make one product's transposed operands row-major.
  static double transposing_cycles(const Matmul& p, const Machine& machine) {
    return p.trans_a * machine.transpose_cycles(p.m, p.k) + p.trans_b * machine.transpose_cycles(p.k, p.n);
  }
};

}  // namespace kp::KP_ISA
