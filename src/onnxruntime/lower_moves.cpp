// The lines that rearrange a tensor's elements.
#include "src/onnxruntime/lowering_context.h"

namespace kp::onnx {
namespace {

Value reshape(Context& c, const Value& x) {
  Shape shape = c.integers("shape");
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] || c.integer("allowzero")) continue;
    require(axis < x.shape.size(), "a 0 stands for an axis that the tensor lacks");
    shape[axis] = x.shape[axis];
  }
  if (const auto open = std::find(shape.begin(), shape.end(), -1); open != shape.end()) {
    *open = 1;
    // Where both shapes are empty, ONNX Runtime matches the products of their other sizes.
    const auto without_zeros = [](Shape sizes) { return std::replace(sizes.begin(), sizes.end(), 0, 1), count_elements(sizes); };
    const Index known = count_elements(shape);
    *open = known ? count_elements(x.shape) / known : without_zeros(x.shape) / without_zeros(shape);
  }
  return c.reshape(x, shape);
}

Value squeeze(Context& c, const Value& x) {
  const Order axes = c.axes("axes", x.rank());
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool goes = axes.empty() ? x.shape[axis] == 1 : std::count(axes.begin(), axes.end(), axis);
    require(!goes || x.shape[axis] == 1, "only an axis of size 1 can be squeezed");
    if (!goes) shape.push_back(x.shape[axis]);
  }
  return c.reshape(x, shape);
}

Value unsqueeze(Context& c, const Value& x) {
  Order axes = c.axes("axes", x.rank() + int(c.integers("axes").size()));
  std::sort(axes.begin(), axes.end());
  require(std::adjacent_find(axes.begin(), axes.end()) == axes.end(), "an axis is named twice");
  Shape shape = x.shape;
  for (const int axis : axes) shape.insert(shape.begin() + axis, 1);
  return c.reshape(x, shape);
}

Value transpose(Context& c, const Value& x) {
  Order reversed = graph::row_major(x.rank());
  std::reverse(reversed.begin(), reversed.end());
  return c.permute(x, c.has("perm") ? c.axes("perm", x.rank()) : reversed);
}

Value slice(Context& c, const Value& x) {
  const int axis = c.axis(x.rank());
  const Index size = x.shape[axis], step = std::clamp(c.integer("step", 1), -size - 1, size + 1);
  require(step, "a step cannot be 0");
  if (!size) return x;
  const auto place = [&](Index given, Index least, Index most) { return std::clamp(given < 0 ? given + size : given, least, most); };
  const Index start = place(c.integer("start"), 0, size - (step < 0)), given_end = c.integer("end");
  // ONNX Runtime reads the largest integers as "to the end" in either direction.
  const bool is_open = given_end == std::numeric_limits<Index>::max() || given_end == std::numeric_limits<int>::max();
  const Index end = step > 0 ? place(given_end, 0, size) : is_open ? -1 : place(given_end, -1, size - 1);
  const Index distance = std::max<Index>(step > 0 ? end - start : start - end, 0);
  return c.slice(x, axis, start, ceil_div(distance, std::abs(step)), step);
}

Value concat(Context& c) {
  std::vector<Value> parts;
  for (std::size_t place = 0; place < c.operands(); ++place) parts.push_back(c.tensor(place));
  return c.concat(parts, c.axis(parts[0].rank()));
}

// Repeats or reflects the ends of one axis.
Value extend(Context& c, const Value& x, int axis, Index before, Index after, bool reflects) {
  const Index size = x.shape[axis];
  require(size > 0, "an empty axis has no edge");
  require(!reflects || std::max(before, after) < size, "a reflection is wider than the tensor");
  const auto margin = [&](Index count, Index edge, Index first_reflected) {
    if (reflects) return c.slice(x, axis, first_reflected, count, -1);
    Shape shape = x.shape;
    shape[axis] = count;
    return c.expand(c.slice(x, axis, edge, 1), shape);
  };
  return c.concat({margin(before, 0, before), x, margin(after, size - 1, size - 2)}, axis);
}

Value pad(Context& c, Value x) {
  const Shape pads = c.integers("pads");
  const std::string_view mode = c.word("mode", "constant");
  const int rank = x.rank();
  require(int(pads.size()) == 2 * rank, "pads needs two sizes for each axis");
  for (const Index each : pads) require(-(Index(1) << 48) < each && each < Index(1) << 48, "padding is out of range");
  Shape shape = x.shape, margins;
  for (int axis = 0; axis < rank; ++axis) {
    const Index before = pads[axis], after = pads[rank + axis], first = std::max<Index>(-before, 0);
    shape[axis] += before + after;
    x = c.slice(x, axis, first, std::max<Index>(x.shape[axis] - first + std::min<Index>(after, 0), 0));
    margins.push_back(std::max<Index>(before, 0)), margins.push_back(std::max<Index>(after, 0));
  }
  if (!count_elements(shape)) return {shape};
  if (shape == x.shape) return x;
  if (mode == "constant")
    return x.empty() ? c.constant(c.real("value"), shape) : c.add({Op::pad, {x.node}, {}, {}, c.real("value")}, shape, margins);
  for (int axis = 0; axis < rank; ++axis)
    if (x.shape[axis] != shape[axis]) x = extend(c, x, axis, margins[2 * axis], margins[2 * axis + 1], mode == "reflect");
  return x;
}

}  // namespace

std::optional<Value> lower_move(Context& c) {
  const std::string_view name = c.line().name;
  if (name == "reshape") return reshape(c, c.tensor(0));
  if (name == "squeeze") return squeeze(c, c.tensor(0));
  if (name == "unsqueeze") return unsqueeze(c, c.tensor(0));
  if (name == "expand") return c.expand(c.tensor(0), broadcast(c.shape(0), c.integers("shape")));
  if (name == "transpose") return transpose(c, c.tensor(0));
  if (name == "slice") return slice(c, c.tensor(0));
  if (name == "concat") return concat(c);
  if (name == "pad") return pad(c, c.tensor(0));
  return {};
}

}  // namespace kp::onnx
