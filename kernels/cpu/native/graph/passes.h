// The passes over memory that run between layers. Each is a Runner with its sizes and strides built
// in, so it reads only the addresses of its operands. passes/ is compiled for each instruction set.
#pragma once

#include "kernels/cpu/native/cpu_kernel.h"
#include "kernels/cpu/native/graph/graph.h"

namespace kp::graph {

// Functions of each element, computed a block at a time so that only the result leaves the cache.
// With one term it is a copy or a fill. The result may lie exactly over an operand.
struct Chain {
  static constexpr int kMostTerms = 32;

  struct Term {
    Op op;          // A function, the next `input`, or a `constant`.
    int a, b;       // A function's operands, which are earlier terms. With one operand, b is a.
    float number;
  };

  std::vector<Term> terms;     // The last is the result.
  std::vector<Shape> strides;  // Of each input, in the result's shape.
  Form result;
};

// Reduces a dense (outer, length, inner) tensor to (outer, inner).
struct Reduction {
  Index outer, length, inner;
  Op op;  // sum, mean or group_norm.
  // For group_norm, so many neighbouring sums are pooled. The result is each one's mean, and then
  // each one's reciprocal deviation.
  Index group = 1;
  double eps = 0;
};

// Works on each row of a dense matrix. A norm's inputs are x, and its scale and shift if it has them.
struct Rows {
  Index count, width;
  Op op;  // layer_norm, rms_norm, softmax or log_softmax.
  int inputs;
  double eps;
};

// Each pixel is a weighted sum, or the maximum, of others.
struct Resampling {
  Form x, result;          // (N, C, H, W) or (N, C, D, H, W).
  std::vector<Taps> taps;  // For each axis after the channels.
  bool maximum;
  bool planar = false;     // Whether the elements of a row are adjacent in both tensors. Otherwise the channels are.
};

struct Passes {
  std::unique_ptr<Runner> (*chain)(const Chain&, int threads);
  std::unique_ptr<Runner> (*reduction)(const Reduction&, int threads);
  std::unique_ptr<Runner> (*rows)(const Rows&, int threads);
  std::unique_ptr<Runner> (*resampling)(const Resampling&, int threads);
};

// Those of the named instruction set, which this processor must have.
const Passes& passes_of(std::string_view isa);

}  // namespace kp::graph
