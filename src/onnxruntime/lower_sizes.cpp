// The lines whose value is one integer.
#include "src/onnxruntime/lowering_context.h"

namespace kp::onnx {
namespace {

Index element(const Input& input, Index index) {
  require(input.type == Input::int32 || input.type == Input::int64, "sizes must be int32 or int64");
  const Index count = count_elements(input.shape);
  if (index < -count || index >= count) refuse("a tensor of shape " + shape_text(input.shape) + " has no element " + std::to_string(index));
  return input.integer(index < 0 ? index + count : index);
}

Index scaled(Index size, float factor) {
  const float product = std::floor(float(size) * factor);
  require(std::abs(product) < 0x1p63f, "the product is not a 64-bit integer");
  return Index(product);
}

// It wraps around, as ONNX Runtime's does: a slice's end may be the largest integer.
Index arithmetic(std::string_view name, Index a, Index b) {
  const std::size_t first = a, second = b;
  if (name == "size_add") return Index(first + second);
  if (name == "size_subtract") return Index(first - second);
  if (name == "size_multiply") return Index(first * second);
  if (name == "size_minimum") return std::min(a, b);
  if (name == "size_maximum") return std::max(a, b);
  if (name == "size_equal") return a == b;
  if (name == "size_less") return a < b;
  require(b, "cannot divide by zero");
  if (name == "size_divide") return b == -1 ? Index(-first) : a / b;
  const Index rest = b == -1 ? 0 : a % b;
  return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

}  // namespace

Index lower_size(const Context& c) {
  const std::string_view name = c.line().name;
  if (name == "dim") return c.shape(0)[c.axis(int(c.shape(0).size()))];
  if (name == "element") return element(*c.input_at(0), c.integer("index"));
  if (name == "size_scale") return scaled(c.size(0), c.real("by"));
  if (name == "size_where") return c.size(c.size(0) ? 1 : 2);
  return arithmetic(name, c.size(0), c.size(1));
}

}  // namespace kp::onnx
