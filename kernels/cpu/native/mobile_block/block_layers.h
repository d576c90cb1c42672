// A block's kernels are made of the convolution kernels, which they plan for its layers or for rows of them.
#pragma once

#include "core/partition.h"
#include "kernels/cpu/native/catalog.h"
#include "kernels/operations/conv2d/problem.h"
#include "kernels/operations/mobile_block/problem.h"

namespace kp::KP_ISA {

enum Role { kExpand, kDepthwise, kProject };

// The rows of a layer's input that it is planned for, and the padding above and below them.
struct Band {
  Index images, rows, above = 0, below = 0;
};

// One of a block's layers, on a band of its input.
struct BlockLayer : Conv2d {
  Role role;

  BlockLayer(const MobileBlock& block, Role role, Band band) : role(role) {
    const bool spatial = role == kDepthwise;
    op = "conv2d", dtype = block.dtype, channels_last = true, max_pool = false;
    n = band.images, h = band.rows, w = role == kProject ? block.out_w : block.w;
    c = role == kExpand ? block.c : block.hidden, k = role == kProject ? block.outputs : block.hidden;
    r = s = spatial ? block.window : 1, stride_h = stride_w = spatial ? block.stride : 1;
    dilation_h = dilation_w = 1, groups = spatial ? c : 1;
    pad_top = band.above, pad_bottom = band.below;
    pad_left = spatial * block.pad_before, pad_right = spatial * block.pad_after;
    out_h = (pad_top + h + pad_bottom - r) / stride_h + 1, out_w = role == kExpand ? block.w : block.out_w;
    flops = 2.0 * n * k * pixels() * depth();
    bytes = double(n * (input_size() + output_size()) + k * depth()) * sizeof(float);
  }
};

class BlockKernel : public CpuKernel {
 public:
  Reason declines(const Problem& p, const Device& device) const override {
    Reason reason;
    each_layer(own(p), [&](const CpuKernel& kernel, const BlockLayer& layer) {
      if (!reason) reason = kernel.declines(layer, device);
    });
    return reason;
  }

  double error(const Problem& p) const final {
    return sum(p, [](const CpuKernel& kernel, const BlockLayer& layer) { return kernel.error(layer); });
  }

  double estimate_prepare_ms(const Problem& p, const Device& device) const final {
    return sum(p, [&](const CpuKernel& kernel, const BlockLayer& layer) { return kernel.estimate_prepare_ms(layer, device); });
  }

  // Plans of one role share its transformed weights.
  std::unique_ptr<Runner> plan_layer(const MobileBlock& block, const BlockLayer& layer, const Device& device,
                                     const Constants& all) const {
    const Index weights[] = {0, block.expands * block.c, block.expands * block.c + block.window * block.window};
    const Index biases[] = {0, block.expands, block.expands + 1};
    const auto part = [&](const Tensor& whole, Index offset) {
      return Tensor{whole.data ? static_cast<float*>(whole.data) + offset * block.hidden : nullptr};
    };
    const bool last = layer.role == (block.projects() ? kProject : kDepthwise);
    const Constants constants{part(all.weight, weights[layer.role]), part(all.bias, biases[layer.role]),
                              last ? all.activation : activation_named(block.between), all.weights->part(layer.role)};
    return kernel_for(layer.role).plan(layer, device, constants);
  }

  // Calls body(kernel, layer) for each whole layer, in order.
  template <class Body>
  void each_layer(const MobileBlock& p, const Body& body) const {
    if (p.expands) body(pointwise_, BlockLayer(p, kExpand, {p.n, p.h}));
    body(depthwise_, BlockLayer(p, kDepthwise, {p.n, p.h, p.pad_before, p.pad_after}));
    if (p.projects()) body(pointwise_, BlockLayer(p, kProject, {p.n, p.out_h}));
  }

 protected:
  // `tuning` is that of the implicit GEMM which runs the 1x1 layers.
  BlockKernel(const Catalog& catalog, const std::string& variant, const std::string& tuning, Precision precision)
      : CpuKernel("mobile_block", "block", variant, {Dtype::float32}),
        pointwise_(catalog.kernel("cpu.implicit_gemm." + tuning + (precision == Precision::int16 ? ".int16" : ""))),
        depthwise_(catalog.kernel("cpu.depthwise.runs")) {
    packing = "block";
    set_precision(precision);
    dtypes = {Dtype::float32};
  }

  static const MobileBlock& own(const Problem& problem) { return static_cast<const MobileBlock&>(problem); }
  const CpuKernel& kernel_for(Role role) const { return role == kDepthwise ? depthwise_ : pointwise_; }

  template <class Body>
  double sum(const Problem& p, const Body& body) const {
    double total = 0;
    each_layer(own(p), [&](const CpuKernel& kernel, const BlockLayer& layer) { total += body(kernel, layer); });
    return total;
  }

 private:
  const CpuKernel &pointwise_, &depthwise_;
};

inline void run_layer(const Runner& runner, const float* x, const float* residual, float* y, std::byte* scratch) {
  const Tensor inputs[] = {{const_cast<float*>(x)}, {const_cast<float*>(residual)}}, result{y};
  runner.run(inputs, &result, scratch);
}

}  // namespace kp::KP_ISA
