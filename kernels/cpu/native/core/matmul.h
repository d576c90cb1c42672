// A matmul algorithm computes in float32 or float64. Staging adapts it to the half types.
#pragma once

#include <functional>

#include "core/microkernel.h"
#include "core/pack.h"
#include "kernels/cpu/native/matmul_kernel.h"

namespace kp::KP_ISA {

template <class T>
struct Matrices {
  const T* data;
  Index step, batch_step;
  bool transposed;

  Operand<T> operator[](Index index) const { return {data + index * batch_step, step, transposed}; }
  Matrices from(Index index) const { return {data + index * batch_step, step, batch_step, transposed}; }
  Index row_step() const { return transposed ? 1 : step; }
  Index column_step() const { return transposed ? step : 1; }
};

// A MatmulSpec in the arithmetic type, for as many products as one `run` gets at most.
template <class T>
struct MatmulSetup : MatmulSpec {
  Matrices<T> constant;  // Valid during construction, for an algorithm that packs constants.
  const T* biases;       // Null, or valid for the algorithm's life.

  MatmulSetup(const MatmulSpec& spec, Matrices<T> constant, const T* biases)
      : MatmulSpec(spec), constant(constant), biases(biases) {}

  Output<T> output(T* c, Index index, const T* residual = nullptr) const {
    return {c + index * m * n, n, biases, residual ? residual + index * m * n : nullptr, activation};
  }

  // Bias and activation, for whole rows of an algorithm that cannot fuse them.
  void finish(T* c, Index rows) const {
    if (!biases && activation == Activation::none) return;
    const Clamp<T> clamp(activation);
    for (T* row = c; row < c + rows * n; row += n) {
      each_vector<T>(n, [&](Index j, auto part) KP_LAMBDA {
        part.store(row + j, clamp(part.load(row + j) + (biases ? part.load(biases + j) : Vec<T>{})));
      });
      if (is_curved(activation)) activate(activation, row, 1, n, 0);
    }
  }

  void finish_in_parallel(T* c, Index rows) const {
    if (!biases && activation == Activation::none) return;
    parallel(threads, [&](int thread) {
      const Range mine = share({0, rows}, threads, thread);
      finish(c + mine.begin * n, mine.size());
    });
  }
};

template <class T>
struct MatmulAlgorithm {
  // An algorithm that declares this true keeps its own form of a constant b, and ignores the b of
  // `run`. The others are handed a plain copy.
  static constexpr bool kPacksConstant = false;

  virtual ~MatmulAlgorithm() = default;
  virtual Index workspace() const = 0;
  virtual void run(Index batch, Matrices<T> a, Matrices<T> b, T* c, std::byte* scratch) const = 0;

  // Whether it has `run_adding`: `run` with its constant b, and a residual or null.
  virtual bool adds() const { return false; }
  virtual void run_adding(Index, Matrices<T>, const T* /*residual*/, T*, std::byte*) const {}
};

template <class T>
struct MatmulFactory {
  bool packs_constant;
  std::function<MatmulAlgorithm<T>*(const MatmulSetup<T>&)> make;
};

std::unique_ptr<Runner> stage(const MatmulSpec& spec, const MatmulFactory<float>& factory);
std::unique_ptr<Runner> stage(const MatmulSpec& spec, const MatmulFactory<double>& factory);

// The algorithm is constructed from a MatmulSetup and `tuning`.
template <class Algorithm, class T = float, class... Tuning>
std::unique_ptr<Runner> staged(const MatmulSpec& spec, const Tuning&... tuning) {
  const auto make = [&](const MatmulSetup<T>& setup) { return new Algorithm(setup, tuning...); };
  return stage(spec, MatmulFactory<T>{Algorithm::kPacksConstant, make});
}

template <template <class> class Algorithm, class... Tuning>
std::unique_ptr<Runner> staged_in_any_type(const MatmulSpec& spec, const Tuning&... tuning) {
  if (spec.dtype == Dtype::float64) return staged<Algorithm<double>, double>(spec, tuning...);
  return staged<Algorithm<float>>(spec, tuning...);
}

// A packed product takes so many rows of A at a time, and a slice of the depth that makes a row so
// many bytes long. Each slice's sum starts from zero.
constexpr Index kMC = 24 * kMR, kSliceBytes = 2048;
template <class T>
constexpr Index kKC = kSliceBytes / sizeof(T);

// A skinny product has at most so many rows or columns. It sums slices of this depth, in at least
// four interleaved runs each, so that its error is no more than a packed product's.
constexpr Index kSkinnyMost = 32;
template <class T>
constexpr Index kSkinnySlice = 4 * kKC<T> / (sizeof(T) / 4);

inline double packed_terms(const Matmul& p) {
  return sliced_terms(p.k, kSliceBytes / traits(traits(p.dtype).accumulator).bytes);
}
inline double packed_product_error(const Matmul& p) { return sum_error(p.dtype, packed_terms(p)); }

}  // namespace kp::KP_ISA
