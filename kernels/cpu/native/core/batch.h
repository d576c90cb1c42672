// The frame of the algorithms for many small products: each thread takes a run of the batch.
#pragma once

#include "core/matmul.h"

namespace kp::KP_ISA {

// An algorithm multiplies a few matrices at a time, which are still in L1 for their epilogue.
template <class T>
class Batched : public Matmul<T> {
 public:
  Index workspace() const final { return g.threads * room_; }

  void run(Index batch, Matrices<T> a, Matrices<T> b, T* c, std::byte* scratch) const final {
    const bool plain = !g.biases && g.activation == Activation::none;
    const Index most = plain ? batch : round_up(ceil_div(2048, g.m * g.n), grain_);
    parallel(g.threads, [&](int thread) {
      for (const Range run : Blocks(share({0, batch}, g.threads, thread, grain_), most, grain_)) {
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

  MatmulSetup<T> g;

 private:
  Index room_, grain_;
};

}  // namespace kp::KP_ISA
