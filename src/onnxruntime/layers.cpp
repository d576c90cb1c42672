#include "src/onnxruntime/layers.h"

namespace kp::onnx {
namespace {

using graph::Order;

kp::Argument list_of(const Shape& sizes) { return kp::Argument::sizes(sizes.data(), sizes.size()); }

// A line of samples is an image of one row.
Shape with_rows(Shape sizes, Index filler) {
  if (sizes.size() == 3) sizes.insert(sizes.begin() + 2, filler);
  return sizes;
}

// As a runner takes them.
Shape steps(Form form) {
  for (std::size_t axis = 0; axis < form.shape.size(); ++axis) form.strides[axis] *= form.shape[axis] > 1;
  return std::move(form.strides);
}

Form plain(const Shape& shape) { return graph::dense(shape, graph::row_major(shape.size())); }

// How an operand of a product reaches the runner as (batch, rows, columns).
struct Matrices {
  std::optional<Order> order;
  Shape strides;
  bool transposed;
};

Matrices as_matrices(const Form& offered, const Shape& shape, bool may_transpose) {
  const auto fitting = [&](const Form& form) -> std::optional<Matrices> {
    const std::optional<graph::View> view = graph::reshaped({form}, shape);
    if (!view || view->strides[0] < 0) return {};
    const auto runs_along = [&](int inner, int outer) {
      return (shape[inner] == 1 || view->strides[inner] == 1) && (shape[outer] == 1 || view->strides[outer] >= shape[inner]);
    };
    if (runs_along(2, 1)) return Matrices{{}, steps(*view), false};
    if (may_transpose && runs_along(1, 2)) return Matrices{{}, steps(*view), true};
    return {};
  };
  if (const std::optional<Matrices> found = fitting(offered)) return *found;
  // A copy is quickest if it keeps the innermost axis.
  const int rank = int(offered.shape.size());
  Order order = graph::with_innermost(graph::row_major(rank), {rank - 2});
  if (offered.strides[rank - 2] != 1 || !fitting(graph::dense(offered.shape, order))) order = graph::row_major(rank);
  Matrices copied = *fitting(graph::dense(offered.shape, order));
  copied.order = order;
  return copied;
}

}  // namespace

CheckedProblem convolution_problem(const Layer& layer, const Shape& x, const Shape& weight, bool planar) {
  std::vector<Window> windows = layer.windows;
  if (windows.size() == 1) windows.insert(windows.begin(), Window{});
  kp::Argument::List strides, pads, dilations, extra;
  for (const Window& w : windows)
    strides.push_back({w.stride}), pads.push_back(list_of({w.before, w.after})), dilations.push_back({w.dilation}), extra.push_back({w.extra});
  const kp::Argument input = list_of(with_rows(x, 1)), filters = list_of(with_rows(weight, 1)), groups{layer.groups};
  const kp::Argument dtype{"float32"}, layout{planar ? "nchw" : "nhwc"};
  if (layer.kind == Layer::conv_transpose)
    return check_problem("conv_transpose2d", {input, filters, {strides}, {pads}, {extra}, groups, {dilations}, dtype, layout});
  if (windows.size() == 3) return check_problem("conv3d", {input, filters, {strides}, {pads}, {dilations}, groups, dtype, {planar ? "ncdhw" : "ndhwc"}});
  return check_problem("conv2d", {input, filters, {strides}, {pads}, {dilations}, groups, dtype, layout, {Index(layer.max_pool)}});
}

PlannedLayer image_layer(const std::vector<Form>& operands, const Shape& result, bool planar) {
  const Order order = planar ? graph::row_major(result.size()) : graph::channels_last(result.size());
  const auto strides = [&](const Shape& shape) { return with_rows(steps(graph::dense(shape, order)), 0); };
  PlannedLayer planned{nullptr, graph::dense(result, order), {}, {{}, {}}, strides(result)};
  for (int i = 0; i < int(operands.size()); ++i) planned.orders.push_back(order), planned.arguments[i] = {i, 0, strides(operands[i].shape)};
  return planned;
}

Layers::Layers(const Lowered& lowered, const std::vector<Input>& inputs, const Choosing& choosing, KeptWeights& kept, bool planar)
    : lowered_(lowered), inputs_(inputs), choosing_(choosing), kept_(kept), planar_(planar), readers_(lowered.graph.nodes().size()) {
  for (const graph::Node& node : lowered.graph.nodes())
    for (const int input : node.inputs) ++readers_[input];
  for (const graph::Output& output : lowered.graph.outputs()) ++readers_[output.node];
}

PlannedLayer Layers::plan(int node, const std::vector<Form>& operands) {
  const Layer& layer = lowered_.layers.at(node);
  try {
    if (layer.kind == Layer::attention) return attention(layer, operands);
    if (layer.kind == Layer::linear || layer.kind == Layer::product) return product(layer, operands);
    std::optional<PlannedLayer> fused = planar_ ? std::nullopt : block(node, operands[0]);
    return fused ? std::move(*fused) : convolution(layer, operands);
  } catch (const std::invalid_argument& error) {
    refuse("line " + std::to_string(layer.line) + ": " + error.what());
  }
}

bool Layers::holds_constants(const Layer& layer) const {
  return layer.weight >= 0 && inputs_[layer.weight].constant && (layer.bias < 0 || inputs_[layer.bias].constant);
}

std::shared_ptr<const Runner> Layers::runner(const Layer& layer, CheckedProblem problem, const Shape& weight_strides) {
  const auto held = [&](int input, const Shape& strides) {
    Tensor tensor{input < 0 ? nullptr : const_cast<void*>(inputs_[input].data)};
    std::copy(strides.begin(), strides.end(), tensor.strides);
    return tensor;
  };
  const Way way = planar_ && !layer.windows.empty() ? Way::planar : Way::channels_last;
  WeightForms* forms = holds_constants(layer) ? &kept_[{layer.line, way}] : nullptr;
  const bool one_shot = layer.weight >= 0 && !forms;
  reusable &= !one_shot;
  const Selection& selection = selections.emplace_back(choosing_.select(layer.line, std::move(problem), forms, one_shot));
  return choosing_.plan(selection, {held(layer.weight, weight_strides), held(layer.bias, {1}), layer.activation}, forms);
}

PlannedLayer Layers::convolution(const Layer& layer, const std::vector<Form>& operands) {
  const Shape& weight = inputs_[layer.weight].shape;
  PlannedLayer planned = image_layer(operands, layer.result, planar_);
  planned.runner = runner(layer, convolution_problem(layer, operands[0].shape, weight, planar_), steps(plain(with_rows(weight, 1))));
  return planned;
}

PlannedLayer Layers::product(const Layer& layer, const std::vector<Form>& operands) {
  // Where all of a's matrices share b, their rows are those of one matrix.
  const bool is_linear = layer.kind == Layer::linear, shares_b = is_linear || operands[1].shape.size() == 2;
  const Index k = operands[0].shape.back(), n = layer.result.back(), rows = graph::elements(layer.result) / n;
  const Index m = shares_b ? rows : layer.result.end()[-2], batch = rows / m;
  const Matrices a = as_matrices(operands[0], {batch, m, k}, true);
  const Matrices b = is_linear ? Matrices{{}, steps({{1, k, n}, layer.transpose_b ? Shape{0, 1, k} : Shape{0, n, 1}}), layer.transpose_b}
                               : as_matrices(operands[1], {batch, k, n}, true);
  PlannedLayer planned{nullptr, plain(layer.result), {a.order}, {{0, 0, a.strides}, {}}, steps(plain({batch, m, n}))};
  if (!is_linear) planned.orders.push_back(b.order), planned.arguments[1] = {1, 0, b.strides};
  const kp::Argument::List fields{{m}, {n}, {k}, {batch}, {Index(a.transposed)}, {Index(b.transposed)}, {"float32"}, {Index(is_linear)}};
  planned.runner = runner(layer, check_problem("matmul", fields), is_linear ? b.strides : Shape{});
  return planned;
}

PlannedLayer Layers::attention(const Layer& layer, const std::vector<Form>& operands) {
  PlannedLayer planned{nullptr, {}, {}, {{}, {}, {}, {}}, {}};
  for (int i = 0; i < int(operands.size()); ++i) {
    const Shape& shape = operands[i].shape;
    const Shape strides = steps(operands[i]);
    const bool suits = (shape[3] == 1 || strides[3] == 1) && *std::min_element(strides.begin(), strides.end()) >= 0;
    planned.orders.push_back(suits ? std::nullopt : std::optional(graph::row_major(4)));
    planned.arguments[i] = {i, 0, suits ? strides : steps(plain(shape))};
  }
  // Queries with their heads side by side came from a linear layer, and the result will go to one.
  const Shape& query_strides = planned.arguments[0].strides;
  const bool heads_last = 0 < query_strides[1] && query_strides[1] < query_strides[2];
  planned.result = graph::dense(layer.result, heads_last ? Order{0, 2, 1, 3} : graph::row_major(4));
  planned.result_strides = steps(planned.result);
  planned.runner = runner(layer, check_problem("attention", {list_of(operands[0].shape), list_of(operands[1].shape), list_of(operands[2].shape),
                                                             {Index(operands.size() > 3)}, {Index(layer.causal)}, {layer.scale},
                                                             {"float32"}, {heads_last ? "blhd" : "bhld"}}));
  return planned;
}

}  // namespace kp::onnx
