// Fits a lowered program's layers into a schedule: their problems, kernels and operands.
#pragma once

#include "kernels/cpu/native/graph/planner.h"
#include "src/onnxruntime/choosing.h"
#include "src/onnxruntime/lowering.h"

namespace kp::onnx {

using graph::Form;
using graph::PlannedLayer;

// A node's prepared weights, by a layer's line and by the way in which it is run.
enum class Way { channels_last, planar, block, block_without_projection };
using KeptWeights = std::map<std::pair<int, Way>, WeightForms>;

// It serves one planning of the graph.
class Layers final : public graph::LayerPlanner {
 public:
  // With `planar`, 2-D convolutions keep ONNX's own layout. Otherwise their channels are last.
  Layers(const Lowered&, const std::vector<Input>&, const Choosing&, KeptWeights&, bool planar);

  PlannedLayer plan(int node, const std::vector<Form>& operands) override;

  std::vector<Selection> selections;
  // False if a runner holds values that another call may not bring.
  bool reusable = true;

 private:
  PlannedLayer convolution(const Layer&, const std::vector<Form>&);
  PlannedLayer product(const Layer&, const std::vector<Form>&);
  PlannedLayer attention(const Layer&, const std::vector<Form>&);
  // blocks.cpp. Absent unless a mobile block starts at this node, and the selector prefers it to its layers.
  std::optional<PlannedLayer> block(int node, const Form& x);

  std::shared_ptr<const Runner> runner(const Layer&, CheckedProblem, const Shape& weight_strides = {});
  bool holds_constants(const Layer&) const;

  const Lowered& lowered_;
  const std::vector<Input>& inputs_;
  const Choosing& choosing_;
  KeptWeights& kept_;
  const bool planar_;
  std::vector<int> readers_;  // Of each node.
};

// Of a convolution or a transposed one, on an image of that shape.
CheckedProblem convolution_problem(const Layer&, const Shape& x, const Shape& weight, bool planar);

// All but the runner, for one that takes an image and perhaps a residual, and gives an image of that shape.
PlannedLayer image_layer(const std::vector<Form>& operands, const Shape& result, bool planar);

}  // namespace kp::onnx
