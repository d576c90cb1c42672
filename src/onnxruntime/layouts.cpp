#include "src/onnxruntime/layouts.h"

namespace kp::onnx {
namespace {

constexpr double kCyclesToTurnAnElement = 0.8;
// Beside more arithmetic than this, turning costs too little to plan the graph again.
constexpr double kMostFlopsAnElement = 256;

// One channel, or one pixel, is the same in both layouts, and does not count.
bool is_planar(const Form& form) { return form.shape.size() > 2 && form.shape[1] > 1 && form.strides[1] > 1; }

// The elements that passes read in one layout and write in the other.
double turned_elements(const graph::Schedule& schedule) {
  double turned = 0;
  for (const graph::Instruction& step : schedule.instructions()) {
    const auto turns = [&](const Form& operand) {
      const bool whole = operand.shape == step.result.shape && operand.shape.size() > 2 && operand.strides[1];
      return whole && is_planar(operand) != is_planar(step.result);
    };
    const bool is_chain = step.name == std::string_view("copy") || step.name == std::string_view("element-wise");
    if (is_chain && std::any_of(step.operands.begin(), step.operands.end(), turns)) turned += graph::elements(step.result.shape);
  }
  return turned;
}

// By the kernels' estimates, which are on one scale with the price of turning. A model knows which
// kernel wins a problem far better than it knows how two problems' times compare.
double price_ms(const Planned& planned, const Device& device) {
  double ms = Machine(device, Dtype::float32).to_ms(kCyclesToTurnAnElement * turned_elements(planned.schedule));
  for (const Selection& each : planned.selections) ms += each.estimate_ms(device);
  return ms;
}

bool planar_may_win(const Planned& usual) {
  double flops = 0;
  bool convolves = false;
  for (const Selection& each : usual.selections) {
    if (each.source == Source::pinned) return false;
    flops += each.problem().flops, convolves |= each.problem().op.substr(0, 4) == "conv" || each.problem().op == "mobile_block";
  }
  return convolves && flops <= kMostFlopsAnElement * turned_elements(usual.schedule);
}

}  // namespace

Planned plan_in_cheaper_layout(const Lowered& lowered, const std::vector<Input>& inputs, const Choosing& choosing, KeptWeights& kept) {
  const Device& device = choosing.selector.device();
  std::vector<Form> forms;
  for (const int input : lowered.inputs) forms.push_back(graph::dense(inputs[input].shape, graph::row_major(inputs[input].shape.size())));
  const auto plan = [&](bool planar) {
    Layers layers(lowered, inputs, choosing, kept, planar);
    graph::Schedule schedule = graph::plan(lowered.graph, forms, lowered.sizes, device, layers);
    return Planned{std::move(schedule), std::move(layers.selections), layers.reusable};
  };
  Planned usual = plan(false);
  if (!planar_may_win(usual)) return usual;
  Planned planar = plan(true);
  return std::move(price_ms(planar, device) < price_ms(usual, device) ? planar : usual);
}

}  // namespace kp::onnx
