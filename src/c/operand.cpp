#include "operand.h"

#include <cstring>
#include <numeric>

#include "kernels/native/reader.h"

namespace kp::c {

Operand::Operand(const char* name, Dtype dtype, std::vector<std::int64_t> sizes, std::vector<int> order, Strides strides)
    : name(name), shape(std::move(sizes)), order_(std::move(order)), strides_(strides), itemsize_(traits(dtype).bytes) {
  if (order_.empty()) order_.resize(shape.size()), std::iota(order_.begin(), order_.end(), 0);
  for (auto axis = order_.rbegin(); axis != order_.rend(); ++axis) {
    dense_.strides[*axis] = shape[*axis] > 1 ? elements_ : 0;
    elements_ *= shape[*axis];
  }
}

Operand& Operand::shared_along(int axes) {
  std::fill_n(dense_.strides, axes, 0);
  return *this;
}

View Operand::view(const kp_tensor& given) const {
  constexpr double kMostElements = 0x1p56;
  if (!elements_ || (optional && !given.data)) return {};
  if (!given.data) refuse(std::string(name) + " is required");
  const auto address = reinterpret_cast<std::uintptr_t>(given.data);
  if (address % itemsize_) refuse(std::string(name) + "'s address must be a multiple of " + std::to_string(itemsize_));
  View view{dense_, {}};
  view.data = const_cast<void*>(given.data);
  Index last = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    const Index stride = given.strides ? given.strides[axis] : dense_.strides[axis];
    if (stride < 0 || last + double(stride) * shape[axis] > kMostElements)
      refuse_strides(given, "none may be negative, or reach past 2**56 elements");
    view.strides[axis] = stride, last += stride * (shape[axis] - 1);
  }
  view.span = {address, address + (last + 1) * itemsize_};
  return view;
}

View Operand::input(const kp_tensor& given) const {
  const View seen = view(given);
  if (!seen.data || !given.strides || is_readable(seen)) return seen;
  if (strides_ == kDense) refuse_strides(given, "it must be dense in the problem's layout, as with " + tuple_text(dense_.strides, shape.size()));
  const std::string innermost = "the stride of axis " + std::to_string(order_.back()) + " must be 1";
  if (strides_ == kAnyOuter) refuse_strides(given, innermost);
  refuse_strides(given, innermost + ", and that of axis " + std::to_string(order_.end()[-2]) + " at least " + std::to_string(shape[order_.back()]));
}

bool Operand::is_readable(const Tensor& tensor) const {
  if (strides_ == kDense) return std::equal(tensor.strides, tensor.strides + shape.size(), dense_.strides);
  const int columns = order_.back(), rows = order_.end()[-2];
  if (shape[columns] > 1 && tensor.strides[columns] != 1) return false;
  return strides_ == kAnyOuter || shape[rows] == 1 || tensor.strides[rows] >= shape[columns];
}

Tensor Operand::readable(const Tensor& from, Buffer<std::byte>& copy) const {
  if (!from.data || is_readable(from)) return from;
  Tensor to = dense_;
  Index elements = elements_;
  // A matrix that the batch shares stays one matrix.
  if (strides_ == kRowsApart && !from.strides[0]) to.strides[0] = 0, elements /= shape[0];
  copy = allocate<std::byte>(elements * itemsize_);
  to.data = copy.get();
  Index place[Tensor::kMostAxes] = {}, offset = 0;
  for (Index element = 0; element < elements; ++element) {
    std::memcpy(&copy[element * itemsize_], static_cast<const std::byte*>(from.data) + offset * itemsize_, itemsize_);
    for (auto axis = order_.rbegin(); axis != order_.rend(); ++axis) {
      offset += from.strides[*axis];
      if (++place[*axis] < shape[*axis]) break;
      offset -= from.strides[*axis] * shape[*axis], place[*axis] = 0;
    }
  }
  return to;
}

void Operand::refuse_strides(const kp_tensor& given, const std::string& rule) const {
  const std::vector<Index> strides(given.strides, given.strides + shape.size());
  refuse("cannot use " + std::string(name) + " with strides " + tuple_text(strides.data(), strides.size()) + ": " + rule);
}

}  // namespace kp::c
