// Adds tensors to a graph. A tensor may be empty, and then has no node.
#pragma once

#include "src/onnxruntime/lowering.h"

namespace kp::onnx {

using graph::Op;
using graph::Order;
using graph::require;

struct Value {
  Shape shape;
  int node = -1;

  bool empty() const { return node < 0; }
  int rank() const { return int(shape.size()); }
};

// By NumPy's rule, under which 0 and 1 give 0.
Shape broadcast(const Shape&, const Shape&);

// Shapes and axes are plain here: none is negative. Each throws std::invalid_argument if shapes do not agree.
class Builder {
 public:
  explicit Builder(Lowered& into) : into_(into) {}

  // Adds the node unless the shape is empty. `sizes` go into the graph's table.
  Value add(graph::Node, const Shape& shape, const Shape& sizes = {});
  Value input(int number, const Shape&);
  Value layer(Layer, const std::vector<Value>& operands);
  Value constant(float number, const Shape& = {});

  Value function(Op, const Value&);
  Value function(Op, const Value&, const Value&);
  Value activate(Activation, const Value&);

  Value reshape(const Value&, const Shape&);
  Value expand(const Value&, const Shape&);
  Value permute(const Value&, const Order&);
  // `count` elements from `first` on, where the step may be negative.
  Value slice(const Value&, int axis, Index first, Index count, Index step = 1);
  Value concat(const std::vector<Value>&, int axis);

 private:
  Lowered& into_;
};

}  // namespace kp::onnx
