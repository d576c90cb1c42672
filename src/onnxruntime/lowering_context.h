// What the lowering of one line can see. The files lower_*.cpp each lower one family of operations.
#pragma once

#include "src/onnxruntime/builder.h"

namespace kp::onnx {

class Context : public Builder {
 public:
  Context(const Program& program, const std::vector<Input>& inputs, Lowered& into)
      : Builder(into), lowered(into), program_(program), inputs_(inputs) {}

  Lowered& lowered;

  const Line& line() const { return program_.lines()[number()]; }
  int number() const { return int(results_.size()); }
  // Each goes on to the next line.
  void give(Value value) { results_.push_back({std::move(value)}); }
  void give(Index size) { results_.push_back({{}, size}); }
  void give_input() { results_.push_back({{inputs_[line().input].shape}}); }

  // The line's operands, by their place.
  std::size_t operands() const { return line().operands.size(); }
  Value tensor(std::size_t place) { return tensor(line().operands[place]); }
  Value tensor(Operand);
  Index size(std::size_t place) const { return size(line().operands[place]); }
  const Line& source(std::size_t place) const { return program_.lines()[line().operands[place].number]; }
  // These two add no node, so a weight stays out of the graph. The first is null unless it is an `input` line.
  const Input* input_at(std::size_t place) const { return source(place).input < 0 ? nullptr : &inputs_[source(place).input]; }
  const Shape& shape(std::size_t place) const { return results_[line().operands[place].number].value.shape; }

  // The line's options, or `otherwise` for one that was left out.
  bool has(std::string_view name) const { return line().option(name); }
  Shape integers(std::string_view name, Shape otherwise = {}) const;
  Index integer(std::string_view name, Index otherwise = 0) const { return integers(name, {otherwise})[0]; }
  float real(std::string_view name, float otherwise = 0) const { return has(name) ? line().option(name)->reals[0] : otherwise; }
  std::string_view word(std::string_view name, std::string_view otherwise = "") const { return has(name) ? line().option(name)->word : otherwise; }
  // Counted from the first of so many.
  int axis(int rank, Index otherwise = -1) const { return axis_among(rank, integer("axis", otherwise)); }
  Order axes(std::string_view name, int rank) const;

 private:
  struct Result {
    Value value;
    Index size = 0;
  };

  static int axis_among(int rank, Index axis);
  Index size(Operand operand) const { return operand.is_line ? results_[operand.number].size : operand.number; }

  const Program& program_;
  const std::vector<Input>& inputs_;
  std::vector<Result> results_;
};

Index lower_size(const Context&);

// Each is absent if the line is of another family.
std::optional<Value> lower_move(Context&);
std::optional<Value> lower_reduction(Context&);
std::optional<Value> lower_resampling(Context&);
std::optional<Value> lower_layer(Context&);

// The windows of a convolution or a pooling with so many taps, on the spatial axes of x.
std::vector<Window> read_windows(const Context&, const Shape& x, const Shape& taps);

}  // namespace kp::onnx
