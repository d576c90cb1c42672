// Decides whether a node's convolutions work on planar images, as ONNX has them.
//
// Channels-last kernels are the faster on most layers, but the images must be turned on the way in
// and out. Around a few cheap layers, such as an image filter's, that costs more than it gains.
#pragma once

#include "src/onnxruntime/layers.h"

namespace kp::onnx {

struct Planned {
  graph::Schedule schedule;
  std::vector<Selection> selections;
  bool reusable;
};

Planned plan_in_cheaper_layout(const Lowered&, const std::vector<Input>&, const Choosing&, KeptWeights&);

}  // namespace kp::onnx
