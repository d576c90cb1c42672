// Plans a graph for one size: finds its shapes and layouts, fuses its functions into chains, and asks
// the host for each layer's kernel.
#pragma once

#include "kernels/cpu/native/graph/schedule.h"

namespace kp::graph {

struct PlannedLayer {
  std::shared_ptr<const Runner> runner;  // Null if the host will run it, on operands of any strides.
  Form result;                           // Dense.
  // For each operand, the order in which it must be dense, or none if it will do as it was offered.
  std::vector<std::optional<Order>> orders;
  std::vector<Argument> arguments;
  Shape result_strides;  // As the runner's problem sees them.
  // A fused block also does the work of so many of the next nodes: layers, each the only reader of the one before.
  int followers = 0;
};

// The host's part in planning: it selects kernels, and keeps their weights from size to size.
class LayerPlanner {
 public:
  virtual PlannedLayer plan(int node, const std::vector<Form>& operands) = 0;

 protected:
  ~LayerPlanner() = default;
};

// Inputs are float32, apart from those that only layers read. `sizes` is the table that nodes refer
// to. Throws std::invalid_argument if a tensor would be empty, or if shapes do not agree.
Schedule plan(const Graph&, const std::vector<Form>& inputs, const Shape& sizes, const Device&, LayerPlanner&);

}  // namespace kp::graph
