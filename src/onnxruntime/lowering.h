// Turns a program into a graph for inputs of one size. ONNX's rules for sizes end here, and so do
// empty tensors: the graph has none.
#pragma once

#include <map>

#include "kernels/cpu/native/cpu_kernel.h"
#include "src/onnxruntime/program.h"

namespace kp::onnx {

using graph::Shape;

// One of the node's inputs in one call. It is dense and row-major.
struct Input {
  enum Type { float32, int32, int64, boolean } type;
  Shape shape;
  const void* data;
  bool constant;  // Whether every call brings the same values.

  // Of any type but float32.
  Index integer(Index place) const;
};

// How a filter or a pooling moves along one axis.
struct Window {
  Index taps = 1, stride = 1, dilation = 1, before = 0, after = 0;
  Index extra = 0;  // A transposed convolution's output padding.

  Index span() const { return (taps - 1) * dilation + 1; }
};

// What the graph's layer nodes do. Their operands are:
//   conv, conv_transpose   x, and perhaps a residual of the result's shape
//   linear                 a of any rank, whose b is the weight
//   product                a, and b, which is one matrix or has a's leading axes
//   attention              q, k and v of one batch, and perhaps a mask with four axes and all the keys
struct Layer {
  enum Kind { conv, conv_transpose, linear, product, attention } kind;
  int line;
  Shape result = {};
  int weight = -1, bias = -1;  // Among the node's inputs.
  Activation activation = {};
  std::vector<Window> windows = {};
  Index groups = 1;
  bool max_pool = false;     // Whether 2x2 pooling follows the activation.
  bool transpose_b = false;  // Of a weight.
  bool causal = false;
  double scale = 1;
};

struct Lowered {
  graph::Graph graph;
  Shape sizes;                  // The graph's table.
  std::vector<int> inputs;      // For each of the graph's inputs, which of the node's it is.
  std::vector<int> lines;       // For each node, the line that it comes from.
  std::map<int, Layer> layers;  // By node.
  std::vector<Shape> outputs;   // The node's. Those that are not empty are the graph's.
};

// The only data that it reads is that of inputs which hold sizes. Throws std::invalid_argument, with
// the line and the cause, if the inputs do not suit the program.
Lowered lower(const Program&, const std::vector<Input>&);

// Throws std::invalid_argument for a negative size, or for too many axes or elements.
Index count_elements(const Shape&);

// As in "(3, 4)".
std::string shape_text(const Shape&);

}  // namespace kp::onnx
