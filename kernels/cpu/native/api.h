// What the kernels of every instruction set look like from outside.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

namespace kp {

using Index = std::ptrdiff_t;

enum class Dtype { float32, float64, float16, bfloat16 };
enum class Activation { none, relu, relu6, silu, gelu, hardswish };

class Weights;

// What both operations fix when they are planned. The arrays are read during planning only.
struct Spec {
  Dtype dtype;
  Activation activation;
  int threads;
  std::vector<int> tuning;  // Each algorithm documents its own.
  const void* bias;         // May be null.
  std::shared_ptr<Weights> weights;
};

struct ConvSpec : Spec {
  Index n, c, h, w, k, r, s, out_h, out_w;  // The output size is before pooling.
  Index stride_h, stride_w, pad_top, pad_left, dilation_h, dilation_w, groups;
  bool channels_last, max_pool;
  const void* weight;  // Row-major (K, C/groups, R, S).
};

// Matrices as they are stored: `step` elements between rows, `batch_step` between matrices.
struct Stack {
  const void* data;
  Index step, batch_step;
};

struct MatmulSpec : Spec {
  Index batch, m, n, k;
  bool trans_a, trans_b;
  Stack weight;  // A constant b, or null data.
};

struct PoolSpec {
  Index n, c, h, w, out_h, out_w, r, s, stride_h, stride_w, pad_top, pad_left;
  int threads;
};

// Operations are immutable: any number of threads may run one, each with its own scratch of
// `workspace()` bytes on a cache-line boundary. No size is zero. Results are dense and overlap
// nothing. Operands need only their element's alignment, and are never read past their ends.
struct ConvOp {
  virtual ~ConvOp() = default;
  virtual Index workspace() const = 0;
  virtual void run(const void* x, const void* residual, void* y, std::byte* scratch) const = 0;
};

struct MatmulOp {
  virtual ~MatmulOp() = default;
  virtual Index workspace() const = 0;
  virtual void run(Stack a, Stack b, void* c, std::byte* scratch) const = 0;
};

// The algorithms of one instruction set, by the name of their source file.
struct Catalog {
  const char* isa;
  std::unique_ptr<ConvOp> (*conv)(const std::string& algorithm, const ConvSpec&);
  std::unique_ptr<MatmulOp> (*matmul)(const std::string& algorithm, const MatmulSpec&);
  // For the results of other libraries: in place, on dense float32 or float64.
  void (*activate)(Activation, Dtype, void* values, Index count);
  // For the layers between convolutions: dense and channels-last.
  void (*max_pool)(const PoolSpec&, const float* x, float* y);
};

// Those that this processor runs, best first.
std::vector<const Catalog*> catalogs();

}  // namespace kp
