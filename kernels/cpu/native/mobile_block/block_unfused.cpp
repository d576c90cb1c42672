// A block as its layers, one after another. Fusing has to beat this.
#include "mobile_block/block_layers.h"

namespace kp::KP_ISA {
namespace {

class Unfused final : public Runner {
 public:
  Unfused(const BlockKernel& kernel, const MobileBlock& block, const Device& device, const Constants& constants) {
    Index most = 0;
    kernel.each_layer(block, [&](const CpuKernel&, const BlockLayer& layer) {
      const bool last = layer.role == (block.projects() ? kProject : kDepthwise);
      layers_.push_back({kernel.plan_layer(block, layer, device, constants), layout_.add<float>(!last * layer.n * layer.output_size())});
      most = std::max(most, layers_.back().runner->workspace());
    });
    inner_ = layout_.add<std::byte>(most);
  }

  Index workspace() const override { return layout_.bytes(); }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte* scratch) const override {
    const auto* x = static_cast<const float*>(inputs[0].data);
    for (const Layer& layer : layers_) {
      const bool last = &layer == &layers_.back();
      float* y = last ? static_cast<float*>(outputs[0].data) : layer.result.in(scratch);
      run_layer(*layer.runner, x, last ? static_cast<const float*>(inputs[1].data) : nullptr, y, inner_.in(scratch));
      x = y;
    }
  }

 private:
  struct Layer {
    std::unique_ptr<Runner> runner;
    Slot<float> result;
  };

  Layout layout_;
  std::vector<Layer> layers_;
  Slot<std::byte> inner_;
};

class UnfusedKernel final : public BlockKernel {
 public:
  UnfusedKernel(const Catalog& catalog, const char* split, const char* tuning, Precision precision)
      : BlockKernel(catalog, std::string("unfused.") + split, tuning, precision) {}

  double workspace(const Problem& p, const Device& device) const override {
    return sum(p, [&](const CpuKernel& kernel, const BlockLayer& layer) {
      return kernel.workspace(layer, device) + double(layer.n) * layer.output_size() * sizeof(float) + kCacheLine;
    });
  }
  double team_ms(const Problem& p, const Device& device) const override {
    return sum(p, [&](const CpuKernel& kernel, const BlockLayer& layer) { return kernel.estimate_ms(layer, device); });
  }
  std::unique_ptr<Runner> plan_team(const Problem& p, const Device& device, const Constants& constants) const override {
    return std::make_unique<Unfused>(*this, own(p), device, constants);
  }
};

}  // namespace

void add_block_unfused(Catalog& catalog) {
  for (const Precision precision : {Precision::full, Precision::int16}) {
    catalog.add<UnfusedKernel>(catalog, "pixels", "b96.pixels", precision);
    catalog.add<UnfusedKernel>(catalog, "channels", "b192.channels", precision);
  }
}

}  // namespace kp::KP_ISA
