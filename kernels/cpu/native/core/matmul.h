// A matmul algorithm computes in float32 or float64. Staging adapts it to the half types.
#pragma once

#include "core/microkernel.h"
#include "core/pack.h"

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

  Output<T> output(T* c, Index index) const {
    return {c + index * m * n, n, biases, nullptr, activation};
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
struct Matmul {
  // An algorithm that declares this true keeps its own form of a constant b, and ignores the b of
  // `run`. The others are handed a plain copy.
  static constexpr bool kPacksConstant = false;

  virtual ~Matmul() = default;
  virtual Index workspace() const = 0;
  virtual void run(Index batch, Matrices<T> a, Matrices<T> b, T* c, std::byte* scratch) const = 0;
};

template <class T>
struct MatmulFactory {
  bool packs_constant;
  std::unique_ptr<Matmul<T>> (*make)(const MatmulSetup<T>&);
};

std::unique_ptr<MatmulOp> stage(const MatmulSpec& spec, const MatmulFactory<float>& single,
                                const MatmulFactory<double>& twice);

template <template <class> class Algorithm, class T>
MatmulFactory<T> factory_of() {
  return {Algorithm<T>::kPacksConstant,
          [](const MatmulSetup<T>& setup) -> std::unique_ptr<Matmul<T>> {
            return std::make_unique<Algorithm<T>>(setup);
          }};
}

template <template <class> class Algorithm>
std::unique_ptr<MatmulOp> staged_matmul(const MatmulSpec& spec) {
  return stage(spec, factory_of<Algorithm, float>(), factory_of<Algorithm, double>());
}

}  // namespace kp::KP_ISA
