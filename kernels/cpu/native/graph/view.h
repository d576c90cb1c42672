// Shapes, memory orders and strided views. Sizes and strides count elements, and no size is zero.
// A stride is negative only after a flip.
#pragma once

#include <optional>
#include <vector>

#include "kernels/native/numbers.h"

namespace kp::graph {

using Shape = std::vector<Index>;
using Order = std::vector<int>;  // A tensor's axes, from the outermost in memory.

struct Form {
  Shape shape, strides;
};

// Part of one of a schedule's buffers.
struct View : Form {
  int buffer = -1;
  Index offset = 0;
};

// Throws std::invalid_argument.
void require(bool condition, const char* rule);

// The product of the sizes from axis `first` on.
Index elements(const Shape&, std::size_t first = 0);
// By NumPy's rule.
Shape broadcast_shape(const Shape&, const Shape&);

Order row_major(std::size_t rank);
Order channels_last(std::size_t rank);
// `order`, with `axes` moved to the inside.
Order with_innermost(Order order, const Order& axes);
// Axes that do not move through memory come first.
Order order_of(const Form&);
bool is_order(const Order&, std::size_t rank);

Form dense(const Shape&, const Order&);
// Whether two forms of one shape have the same strides on every axis on which they matter.
bool same_strides(const Form&, const Form&);
inline bool is_dense(const Form& form, const Order& order) { return same_strides(form, dense(form.shape, order)); }

// Absent if no strides give that shape the same elements in the same row-major order.
std::optional<View> reshaped(const View&, const Shape&);
View expanded(const View&, const Shape&);
View permuted(const View&, const Order& axes);
View sliced(View, int axis, Index first, Index count, Index step = 1);

}  // namespace kp::graph
