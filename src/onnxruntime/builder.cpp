#include "src/onnxruntime/builder.h"

namespace kp::onnx {

Index count_elements(const Shape& shape) {
  require(shape.size() <= 16, "a tensor may have at most 16 axes");
  // An empty tensor is held to the limit too, so that the products of its other sizes fit.
  double held = 1;
  for (const Index size : shape) {
    if (size < 0) refuse("a tensor cannot have the shape " + shape_text(shape));
    held *= std::max<Index>(size, 1);
  }
  if (held > 0x1p48) refuse("a tensor of shape " + shape_text(shape) + " would exceed 2**48 elements");
  return std::count(shape.begin(), shape.end(), 0) ? 0 : Index(held);
}

std::string shape_text(const Shape& shape) {
  std::string text;
  for (const Index size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

Shape broadcast(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast(b, a);
  Shape shape = a;
  for (std::size_t axis = 0, lead = a.size() - b.size(); axis < b.size(); ++axis) {
    Index& size = shape[lead + axis];
    if (size == 1) size = b[axis];
    else if (b[axis] != size && b[axis] != 1) refuse("the shapes " + shape_text(a) + " and " + shape_text(b) + " do not broadcast");
  }
  return shape;
}

Value Builder::add(graph::Node node, const Shape& shape, const Shape& sizes) {
  if (!count_elements(shape)) return {shape};
  for (const Index size : sizes) node.sizes.push_back(int(into_.sizes.size())), into_.sizes.push_back(size);
  return {shape, into_.graph.add(std::move(node))};
}

Value Builder::input(int number, const Shape& shape) {
  const Value value = add({Op::input, {}, {}, {}}, shape);
  if (!value.empty()) into_.inputs.push_back(number);
  return value;
}

Value Builder::layer(Layer layer, const std::vector<Value>& operands) {
  graph::Node node{Op::layer, {}, {}, {}};
  for (const Value& operand : operands) node.inputs.push_back(operand.node);
  const Value value = add(std::move(node), layer.result);
  if (!value.empty()) into_.layers.emplace(value.node, std::move(layer));
  return value;
}

Value Builder::constant(float number, const Shape& shape) { return expand(add({Op::constant, {}, {}, {}, number}, {}), shape); }

Value Builder::function(Op op, const Value& x) { return add({op, {x.node}, {}, {}}, x.shape); }

Value Builder::function(Op op, const Value& a, const Value& b) { return add({op, {a.node, b.node}, {}, {}}, broadcast(a.shape, b.shape)); }

Value Builder::activate(Activation activation, const Value& x) {
  switch (activation.kind) {
    case Activation::none: return x;
    case Activation::relu: return function(Op::maximum, x, constant(0));
    case Activation::relu6: {
      const Value positive = activate(Activation::relu, x);
      return function(Op::minimum, positive, constant(6));
    }
    case Activation::leaky_relu: return function(Op::leaky_relu, x, constant(activation.slope));
    default: return function(graph::op_named(kActivationNames[activation.kind]), x);
  }
}

Value Builder::reshape(const Value& x, const Shape& shape) {
  if (count_elements(shape) != count_elements(x.shape)) refuse("cannot reshape " + shape_text(x.shape) + " to " + shape_text(shape));
  return shape == x.shape ? x : add({Op::reshape, {x.node}, {}, {}}, shape, shape);
}

Value Builder::expand(const Value& x, const Shape& shape) {
  if (broadcast(x.shape, shape) != shape) refuse("cannot expand " + shape_text(x.shape) + " to " + shape_text(shape));
  return shape == x.shape ? x : add({Op::expand, {x.node}, {}, {}}, shape, shape);
}

Value Builder::permute(const Value& x, const Order& axes) {
  require(graph::is_order(axes, x.rank()), "a permutation must name each axis once");
  Shape shape;
  for (const int axis : axes) shape.push_back(x.shape[axis]);
  return add({Op::permute, {x.node}, axes, {}}, shape);
}

Value Builder::slice(const Value& x, int axis, Index first, Index count, Index step) {
  Shape shape = x.shape;
  shape[axis] = count;
  if (count <= 1) step = 1;
  if (step == 1 && shape == x.shape) return x;
  require(std::abs(step) <= std::numeric_limits<int>::max(), "a slice's step must be under 2**31");
  if (step < 0) return slice(add({Op::flip, {x.node}, {axis}, {}}, x.shape), axis, x.shape[axis] - 1 - first, count, -step);
  return add({Op::slice, {x.node}, {axis, int(step)}, {}}, shape, {first, count});
}

Value Builder::concat(const std::vector<Value>& parts, int axis) {
  // As in ONNX Runtime, the other sizes of an empty part do not count if any part has elements.
  const auto full = std::find_if(parts.begin(), parts.end(), [](const Value& part) { return !part.empty(); });
  const bool any_full = full != parts.end();
  Shape shape = (any_full ? *full : parts[0]).shape;
  graph::Node node{Op::concat, {}, {axis}, {}};
  Index total = 0;
  for (const Value& part : parts) {
    require(part.rank() == parts[0].rank(), "the parts differ in their number of axes");
    if (any_full && part.empty() && !part.shape[axis]) continue;
    Shape alike = part.shape;
    alike[axis] = shape[axis];
    if (alike != shape) refuse("cannot join " + shape_text(part.shape) + " to " + shape_text(shape));
    count_elements({total += part.shape[axis]});
    node.inputs.push_back(part.node);
  }
  shape[axis] = total;
  return any_full && node.inputs.size() == 1 ? *full : add(std::move(node), shape);
}

}  // namespace kp::onnx
