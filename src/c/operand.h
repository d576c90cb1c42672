// The arrays that a problem reads and writes, and callers' tensors as kernels take them.
#pragma once

#include "boundary.h"
#include "kernels/cpu/native/cpu_kernel.h"

namespace kp::c {

// Some memory, by address.
struct Span {
  std::uintptr_t begin = 0, end = 0;

  bool overlaps(const Span& other) const { return std::max(begin, other.begin) < std::min(end, other.end); }
};

// A caller's tensor, once it has been checked.
struct View : Tensor {
  Span span;
};

class Operand {
 public:
  // The strides that kernels can read, besides the dense ones. The innermost is always 1.
  enum Strides { kDense, kRowsApart, kAnyOuter };

  // `order` lists the axes from the outermost in memory to the innermost. Empty means row-major.
  Operand(const char* name, Dtype, std::vector<std::int64_t> shape, std::vector<int> order = {}, Strides = kDense);

  const char* name;
  std::vector<std::int64_t> shape;
  bool optional = false;

  // Without strides, a caller gives one element along each of the first so many axes, for them all.
  Operand& shared_along(int axes);

  Index bytes() const { return elements_ * itemsize_; }

  // Checks the address, and that the strides can be those of an array. Absent or empty gives null data.
  View view(const kp_tensor&) const;
  // The same for an input, which must also be as kernels read it.
  View input(const kp_tensor&) const;
  // The tensor itself if kernels can read it, and otherwise a dense copy, which `copy` then owns.
  Tensor readable(const Tensor&, Buffer<std::byte>& copy) const;

 private:
  bool is_readable(const Tensor&) const;
  [[noreturn]] void refuse_strides(const kp_tensor&, const std::string& rule) const;

  std::vector<int> order_;
  Strides strides_;
  Index itemsize_, elements_ = 1;
  Tensor dense_;
};

}  // namespace kp::c
