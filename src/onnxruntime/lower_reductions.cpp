// Sums, means, softmax and norms.
#include "src/onnxruntime/lowering_context.h"

namespace kp::onnx {
namespace {

constexpr float kEpsilon = 1e-5f;

Value reduce(Context& c, Op op, const Value& x) {
  const Order named = c.axes("axes", x.rank());
  Order axes;
  Shape kept = x.shape, left;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (named.empty() || std::count(named.begin(), named.end(), axis)) axes.push_back(axis), kept[axis] = 1;
    else left.push_back(x.shape[axis]);
  }
  // ONNX Runtime's mean of nothing is 0 too.
  const Value reduced = kept == x.shape ? x : x.empty() ? c.constant(0, kept) : c.add({op, {x.node}, axes, {}}, kept);
  return c.integer("keepdims", 1) ? reduced : c.reshape(reduced, left);
}

// The pass applies a scale and a shift that have the shape of a row. Any others follow it.
Value row_norm(Context& c, Op op, const Value& x) {
  const int axis = c.axis(x.rank());
  const Shape row(x.shape.begin() + axis, x.shape.end());
  graph::Node node{op, {x.node}, {x.rank() - axis}, {}, c.real("epsilon", kEpsilon)};
  std::size_t place = 1;
  for (; place < c.operands() && c.shape(place) == row; ++place) node.inputs.push_back(c.tensor(place).node);
  Value y = c.add(std::move(node), x.shape);
  for (; place < c.operands(); ++place) y = c.function(place == 1 ? Op::multiply : Op::add, y, c.expand(c.tensor(place), x.shape));
  return y;
}

Value group_norm(Context& c, const Value& x) {
  const Index groups = c.integer("num_groups");
  require(x.rank() >= 2 && groups > 0 && groups == int(groups) && x.shape[1] % groups == 0, "the groups must divide the channels");
  graph::Node node{Op::group_norm, {x.node}, {int(groups)}, {}, c.real("epsilon", kEpsilon)};
  for (std::size_t place = 1; place < c.operands(); ++place) node.inputs.push_back(c.reshape(c.tensor(place), {x.shape[1]}).node);
  return c.add(std::move(node), x.shape);
}

}  // namespace

std::optional<Value> lower_reduction(Context& c) {
  const std::string_view name = c.line().name;
  if (name == "sum" || name == "mean") return reduce(c, graph::op_named(name), c.tensor(0));
  if (name == "layer_norm" || name == "rms_norm") return row_norm(c, graph::op_named(name), c.tensor(0));
  if (name == "group_norm") return group_norm(c, c.tensor(0));
  if (name != "softmax" && name != "log_softmax") return {};
  const Value x = c.tensor(0);
  return c.add({graph::op_named(name), {x.node}, {c.axis(x.rank())}, {}}, x.shape);
}

}  // namespace kp::onnx
