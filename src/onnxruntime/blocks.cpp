// Runs a mobile network's block as one kernel, at the sizes where the selector prefers that.
#include "src/onnxruntime/layers.h"

namespace kp::onnx {
namespace {

bool is_square_filter(const Layer& layer) {
  if (layer.kind != Layer::conv || layer.windows.size() != 2 || layer.max_pool) return false;
  const auto fields = [](const Window& w) { return std::tie(w.taps, w.stride, w.dilation, w.before, w.after); };
  return fields(layer.windows[0]) == fields(layer.windows[1]) && layer.windows[0].dilation == 1;
}

bool is_pointwise(const Layer& layer) {
  if (!is_square_filter(layer)) return false;
  const Window& w = layer.windows[0];
  return w.taps == 1 && w.stride == 1 && !w.before && !w.after && layer.groups == 1;
}

bool is_depthwise(const Layer& layer, const std::vector<Input>& inputs) {
  if (!is_square_filter(layer)) return false;
  const Window& w = layer.windows[0];
  const bool usual = (w.taps == 3 || w.taps == 5 || w.taps == 7) && w.stride <= 2 && std::max(w.before, w.after) < w.taps;
  return usual && inputs[layer.weight].shape == Shape{layer.groups, 1, w.taps, w.taps};
}

// Appends an input's elements, or so many zeros if there is none.
void append(std::vector<float>& all, const std::vector<Input>& inputs, int input, Index zeros = 0) {
  if (input < 0) return all.resize(all.size() + zeros);
  const float* first = static_cast<const float*>(inputs[input].data);
  all.insert(all.end(), first, first + count_elements(inputs[input].shape));
}

}  // namespace

std::optional<PlannedLayer> Layers::block(int node, const Form& x) {
  const std::vector<graph::Node>& nodes = lowered_.graph.nodes();
  const Layer& first = lowered_.layers.at(node);
  // The layer that is this one's only reader, if it could follow it in the block.
  const auto after = [&](int at) -> const Layer* {
    const auto next = lowered_.layers.find(at + 1);
    if (next == lowered_.layers.end() || !holds_constants(next->second)) return nullptr;
    const std::vector<int>& reads = nodes[at + 1].inputs;
    const Activation::Kind between = lowered_.layers.at(at).activation;
    const bool feeds = readers_[at] == 1 && reads[0] == at && nodes[at].inputs.size() == 1;
    const bool alike = between == first.activation && between != Activation::none && between <= Activation::hardswish;
    // Only the block's own input can be its residual.
    return feeds && alike && (reads.size() == 1 || reads[1] == nodes[node].inputs[0]) ? &next->second : nullptr;
  };
  const bool expands = is_pointwise(first);
  const Layer* depthwise = expands ? after(node) : &first;
  if (!depthwise || !holds_constants(first) || !is_depthwise(*depthwise, inputs_)) return {};
  std::vector<const Layer*> parts{&first};
  if (expands) parts.push_back(depthwise);
  if (const Layer* next = after(node + expands); next && is_pointwise(*next)) parts.push_back(next);
  if (parts.size() == 1) return {};

  const Layer& last = *parts.back();
  const Window& w = depthwise->windows[0];
  const bool projects = &last != depthwise;
  CheckedProblem problem = check_problem(
      "mobile_block", {kp::Argument::sizes(x.shape.data(), 4), {expands ? depthwise->groups : 0}, {projects ? last.result[1] : 0}, {w.taps}, {w.stride},
                       {kp::Argument::List{{w.before}, {w.after}}}, {kActivationNames[first.activation]}, {"float32"}});
  WeightForms& forms = kept_[{first.line, projects ? Way::block : Way::block_without_projection}];
  std::optional<Selection> selection = choosing_.try_select(first.line, problem, &forms);
  if (!selection || selection->kernel->name.find(".unfused") != std::string::npos) return {};

  std::vector<float> weights, biases;
  const Shape* image = &x.shape;
  for (const Layer* part : parts) {
    // A layer's pin holds.
    CheckedProblem alone = convolution_problem(*part, *image, inputs_[part->weight].shape, false);
    if (const auto own = choosing_.try_select(part->line, alone); own && own->source == Source::pinned) return {};
    append(weights, inputs_, part->weight), append(biases, inputs_, part->bias, part->result[1]);
    image = &part->result;
  }
  PlannedLayer planned = image_layer({x}, last.result, false);
  planned.followers = int(parts.size()) - 1;
  if (nodes[node + planned.followers].inputs.size() > 1) planned.arguments[1] = planned.arguments[0];
  planned.runner = choosing_.plan(*selection, {{weights.data(), {1}}, {biases.data(), {1}}, last.activation}, &forms);
  selections.push_back(std::move(*selection));
  return planned;
}

}  // namespace kp::onnx
