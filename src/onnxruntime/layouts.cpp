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

bool has_layout(const Selection& layer) { return layer.problem().op.substr(0, 4) == "conv" || layer.problem().op == "mobile_block"; }

// Whether a tune has timed every layer that the layout bears on.
bool is_measured(const Planned& planned) {
  return std::all_of(planned.selections.begin(), planned.selections.end(),
                     [](const Selection& each) { return !has_layout(each) || each.source == Source::measured; });
}

// By measurements, or else by the kernels' estimates, which are on one scale with the price of turning.
// A model knows which kernel wins a problem far better than it knows how two problems' times compare.
double price_ms(const Planned& planned, const Device& device) {
  const bool measured = is_measured(planned);
  double ms = Machine(device, Dtype::float32).to_ms(kCyclesToTurnAnElement * turned_elements(planned.schedule));
  for (const Selection& each : planned.selections) ms += measured && has_layout(each) ? each.ms : each.estimate_ms(device);
  return ms;
}

bool planar_may_win(const Planned& usual) {
  double flops = 0;
  bool convolves = false;
  for (const Selection& each : usual.selections) {
    if (each.source == Source::pinned) return false;
    flops += each.problem().flops, convolves |= has_layout(each);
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
  // A tune times the layout that the node had. Its winners may have poor estimates, which must not turn the node from it.
  if (is_measured(usual) != is_measured(planar)) return std::move(is_measured(usual) ? usual : planar);
  return std::move(price_ms(planar, device) < price_ms(usual, device) ? planar : usual);
}

}  // namespace kp::onnx
