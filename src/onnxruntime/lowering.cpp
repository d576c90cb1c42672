#include <cstdint>
#include <stdexcept>

#include "src/onnxruntime/lowering_context.h"

namespace kp::onnx {
namespace {

Value lower_function(Context& c) {
  const Value first = c.tensor(0);
  if (c.operands() == 1) return c.function(graph::op_named(c.line().name), first);
  const Value second = c.tensor(1);
  if (c.operands() == 2) return c.function(graph::op_named(c.line().name), first, second);
  // `where`: adding -0 changes nothing.
  const Value kept = c.function(Op::keep_if, second, first);
  return c.function(Op::add, kept, c.function(Op::keep_unless, c.tensor(2), first));
}

Value lower_tensor(Context& c) {
  if (c.line().name == "constant") return c.constant(c.real("value"), c.integers("shape"));
  for (const auto family : {lower_layer, lower_move, lower_reduction, lower_resampling})
    if (std::optional<Value> value = family(c)) return *value;
  return lower_function(c);
}

Value lower_output(Context& c) {
  const Value x = c.tensor(0);
  c.lowered.outputs.push_back(x.shape);
  if (!x.empty()) c.lowered.graph.add_output({x.node, graph::row_major(x.rank())});
  return x;
}

}  // namespace

Index Input::integer(Index place) const {
  if (type == boolean) return static_cast<const std::uint8_t*>(data)[place] != 0;
  return type == int32 ? static_cast<const std::int32_t*>(data)[place] : static_cast<const std::int64_t*>(data)[place];
}

Value Context::tensor(Operand operand) {
  Value& value = results_[operand.number].value;
  if (const int number = program_.lines()[operand.number].input; number >= 0 && value.empty()) value = input(number, value.shape);
  return value;
}

Shape Context::integers(std::string_view name, Shape otherwise) const {
  const Option* option = line().option(name);
  if (!option) return otherwise;
  Shape values;
  for (const Operand operand : option->integers) values.push_back(size(operand));
  return values;
}

int Context::axis_among(int rank, Index axis) {
  if (axis < -rank || axis >= rank) refuse("a tensor of " + std::to_string(rank) + " axes has no axis " + std::to_string(axis));
  return int(axis < 0 ? axis + rank : axis);
}

Order Context::axes(std::string_view name, int rank) const {
  Order all;
  for (const Index axis : integers(name)) all.push_back(axis_among(rank, axis));
  return all;
}

Lowered lower(const Program& program, const std::vector<Input>& inputs) {
  require(int(inputs.size()) == program.inputs(), "a program needs a tensor for each of its input lines");
  for (const Input& input : inputs) count_elements(input.shape);
  Lowered lowered;
  Context c(program, inputs, lowered);
  for (const Line& line : program.lines()) {
    try {
      if (line.input >= 0) c.give_input();
      else if (line.gives == Line::size) c.give(lower_size(c));
      else c.give(line.gives == Line::tensor ? lower_tensor(c) : lower_output(c));
      lowered.lines.resize(lowered.graph.nodes().size(), c.number() - 1);
    } catch (const std::invalid_argument& error) {
      refuse("line " + std::to_string(c.number()) + " (" + std::string(line.name) + "): " + error.what());
    }
  }
  return lowered;
}

}  // namespace kp::onnx
