// The frame of the algorithms for many small products: each thread takes a run of the batch.
#pragma once

#include "core/balance.h"
#include "core/matmul.h"

namespace kp::KP_ISA {

// An algorithm multiplies a few matrices at a time, which are still in L1 for their epilogue.
template <class T>
class Batched : public Matmul<T> {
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

}  // namespace kp::KP_ISA
