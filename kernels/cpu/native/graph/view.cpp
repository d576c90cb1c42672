#include "kernels/cpu/native/graph/view.h"

#include <numeric>
#include <stdexcept>

namespace kp::graph {

void require(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(rule);
}

Index elements(const Shape& shape, std::size_t first) {
  constexpr Index kMost = Index(1) << 48;
  Index count = 1;
  for (std::size_t axis = first; axis < shape.size(); ++axis) {
    require(shape[axis] > 0, "a tensor is empty");
    require(!__builtin_mul_overflow(count, shape[axis], &count) && count <= kMost, "a tensor is too large");
  }
  return count;
}

Shape broadcast_shape(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shape(b, a);
  Shape shape = a;
  for (std::size_t axis = 0, lead = a.size() - b.size(); axis < b.size(); ++axis) {
    Index& size = shape[lead + axis];
    require(size == b[axis] || size == 1 || b[axis] == 1, "two shapes do not broadcast");
    size = std::max(size, b[axis]);
  }
  return shape;
}

Order row_major(std::size_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Order channels_last(std::size_t rank) { return with_innermost(row_major(rank), {1}); }

Order with_innermost(Order order, const Order& axes) {
  for (const int axis : axes) {
    order.erase(std::find(order.begin(), order.end(), axis));
    order.push_back(axis);
  }
  return order;
}

Order order_of(const Form& form) {
  const auto reach = [&](int axis) {
    return form.shape[axis] > 1 && form.strides[axis] ? std::abs(form.strides[axis]) : Index(1) << 62;
  };
  Order order = row_major(form.shape.size());
  std::sort(order.begin(), order.end(), [&](int a, int b) { return reach(a) != reach(b) ? reach(a) > reach(b) : a < b; });
  return order;
}

bool is_order(const Order& order, std::size_t rank) {
  return order.size() == rank && std::is_permutation(order.begin(), order.end(), row_major(rank).begin());
}

Form dense(const Shape& shape, const Order& order) {
  Form form{shape, Shape(shape.size())};
  Index stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) form.strides[*axis] = stride, stride *= shape[*axis];
  return form;
}

bool same_strides(const Form& a, const Form& b) {
  for (std::size_t axis = 0; axis < a.shape.size(); ++axis)
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  return true;
}

std::optional<View> reshaped(const View& from, const Shape& shape) {
  View to{{shape, Shape(shape.size())}, from.buffer, from.offset};
  // From the inside out, `run` elements that are `stride` apart wait to be shared among new axes.
  Index run = 1, stride = 1;
  std::size_t source = from.shape.size();
  for (std::size_t axis = shape.size(); axis--;) {
    while (run % shape[axis]) {
      if (from.shape[--source] == 1) continue;
      if (run == 1) stride = from.strides[source];
      else if (from.strides[source] != run * stride) return {};
      run *= from.shape[source];
    }
    to.strides[axis] = stride;
    run /= shape[axis], stride *= shape[axis];
  }
  return to;
}

View expanded(const View& from, const Shape& shape) {
  View to{{shape, Shape(shape.size())}, from.buffer, from.offset};
  for (std::size_t axis = 0, lead = shape.size() - from.shape.size(); axis < from.shape.size(); ++axis)
    if (from.shape[axis] == shape[lead + axis]) to.strides[lead + axis] = from.strides[axis];
  return to;
}

View permuted(const View& from, const Order& axes) {
  View to = from;
  for (std::size_t axis = 0; axis < axes.size(); ++axis)
    to.shape[axis] = from.shape[axes[axis]], to.strides[axis] = from.strides[axes[axis]];
  return to;
}

View sliced(View view, int axis, Index first, Index count, Index step) {
  view.offset += first * view.strides[axis];
  view.shape[axis] = count;
  if (count > 1) view.strides[axis] *= step;
  return view;
}

}  // namespace kp::graph
