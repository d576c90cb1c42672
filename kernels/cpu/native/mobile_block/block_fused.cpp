// A block a row at a time, so that its wide hidden images never leave a core's own cache.
//
// Each thread walks down its share of the result's rows. For each, it expands the rows of the input
// that the window has just reached, filters the window, and projects that one row.
#include <cstring>
#include <map>

#include "core/balance.h"
#include "core/paired.h"
#include "mobile_block/block_layers.h"

namespace kp::KP_ISA {
namespace {

// The window slides down a buffer, and is moved back to the start when it reaches the end.
Index kept_rows(const MobileBlock& p) {
  constexpr Index kBufferBytes = 256 << 10;
  const Index fitting = kBufferBytes / (p.w * p.hidden * Index(sizeof(float)));
  return p.expands * std::min(p.h, std::max(fitting, 2 * p.window - 1));
}

// Threads trade stretches of so many rows. Starting one afresh means expanding a whole window.
Index stretch_rows(const MobileBlock& p, Index threads) {
  return std::min(ceil_div(p.n * p.out_h, threads), std::max<Index>(p.expands * 2 * (p.window - p.stride), 1));
}

class Fused final : public Runner {
 public:
  Fused(const BlockKernel& kernel, const MobileBlock& block, const Device& device, const Constants& constants)
      : p(block), threads_(threads_for(p.flops, device.threads)), kept_(kept_rows(p)), row_size_(p.w * p.hidden) {
    Index most = 0;
    const auto plan = [&](Role role, Band band) {
      auto runner = kernel.plan_layer(p, BlockLayer(p, role, band), with_threads(device, 1), constants);
      most = std::max(most, runner->workspace());
      return runner;
    };
    if (p.expands) expand_ = plan(kExpand, {1, 1});
    if (p.projects()) project_ = plan(kProject, {1, 1});
    for (Index row = 0; row < p.out_h; ++row) {
      const auto [above, below] = padding_of(row);
      auto& filter = filters_[{above, below}];
      if (!filter) filter = plan(kDepthwise, {1, p.window - above - below, above, below});
    }
    expanded_ = layout_.add<float>(kept_ * row_size_);
    filtered_ = layout_.add<float>(p.projects() * p.out_w * p.hidden);
    inner_ = layout_.add<std::byte>(most);
  }

  Index workspace() const override { return threads_ * layout_.bytes(); }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte* scratch) const override {
    const Index rows = p.n * p.out_h, stretches = round_up(ceil_div(rows, stretch_rows(p, threads_)), threads_);
    with_tasks(threads_, stretches, [&](int thread, Tasks tasks) {
      Held held{};
      for (Index task; tasks.next(task);) {
        const Range mine = share({0, rows}, stretches, task);
        for (Index row = mine.begin; row < mine.end; ++row) compute_row(row, inputs, outputs[0], held, scratch + thread * layout_.bytes());
      }
    });
  }

 private:
  // The rows of the input, counted over all images, that are in a thread's buffer from its start.
  using Held = Range;

  // The rows of an output row's window that lie above the image, and below it.
  std::pair<Index, Index> padding_of(Index row) const {
    const Index top = row * p.stride - p.pad_before;
    return {std::max<Index>(0, -top), std::max<Index>(0, top + p.window - p.h)};
  }

  void compute_row(Index row, const Tensor* inputs, const Tensor& result, Held& held, std::byte* scratch) const {
    const auto [above, below] = padding_of(row % p.out_h);
    const Index top = row / p.out_h * p.h + row % p.out_h * p.stride - p.pad_before, at = row * p.out_w * p.result_channels();
    const auto* x = static_cast<const float*>(inputs[0].data);
    const float* window = p.expands ? expand(x, {top + above, top + p.window - below}, held, scratch) : x + (top + above) * row_size_;
    const float* residual = inputs[1].data ? static_cast<const float*>(inputs[1].data) + at : nullptr;
    float* y = static_cast<float*>(result.data) + at;
    const Runner& filter = *filters_.at({above, below});
    if (!project_) return run_layer(filter, window, residual, y, inner_.in(scratch));
    run_layer(filter, window, nullptr, filtered_.in(scratch), inner_.in(scratch));
    run_layer(*project_, filtered_.in(scratch), residual, y, inner_.in(scratch));
  }

  // Brings those rows into the buffer, and returns the first.
  const float* expand(const float* x, Range wanted, Held& held, std::byte* scratch) const {
    float* buffer = expanded_.in(scratch);
    if (wanted.begin < held.begin || wanted.begin >= held.end) held = {wanted.begin, wanted.begin};
    if (wanted.end - held.begin > kept_) {
      std::memmove(buffer, buffer + (wanted.begin - held.begin) * row_size_, (held.end - wanted.begin) * row_size_ * sizeof(float));
      held.begin = wanted.begin;
    }
    for (; held.end < wanted.end; ++held.end)
      run_layer(*expand_, x + held.end * p.w * p.c, nullptr, buffer + (held.end - held.begin) * row_size_, inner_.in(scratch));
    return buffer + (wanted.begin - held.begin) * row_size_;
  }

  MobileBlock p;
  int threads_;
  Index kept_, row_size_;
  std::unique_ptr<Runner> expand_, project_;
  std::map<std::pair<Index, Index>, std::unique_ptr<Runner>> filters_;  // By the window's padding.
  Layout layout_;  // Of one thread.
  Slot<float> expanded_, filtered_;
  Slot<std::byte> inner_;
};

class FusedKernel final : public BlockKernel {
 public:
  FusedKernel(const Catalog& catalog, Precision precision) : BlockKernel(catalog, "fused", "b96.pixels", precision) {}

  double workspace(const Problem& problem, const Device& device) const override {
    const MobileBlock& p = own(problem);
    const double rows = (double(kept_rows(p)) * p.w + p.out_w) * p.hidden * sizeof(float) + 3 * kCacheLine;
    const auto inner = [&](const CpuKernel& kernel, const BlockLayer& layer) { return kernel.workspace(layer, with_threads(device, 1)); };
    return device.threads * (rows + sum(p, inner));
  }

  double team_ms(const Problem& problem, const Device& device) const override {
    const MobileBlock& p = own(problem);
    const Machine machine(device, p.dtype);
    const double rows = ceil_div(p.n * p.out_h, machine.threads), expanded = p.expands * (rows * p.stride + p.window - p.stride);
    // A short row fills its register tiles badly, and each row reads all the weights again.
    const auto product = [&](Index pixels, Index columns, Index depth) {
      const double step = precision == Precision::int16 ? pair_step(precision, machine) / 2 + 4.0 / depth + 8.0 / columns : 1;
      return machine.product_cycles(pixels + 2, columns, step * depth + 2) + machine.stream_cycles(4.0 * columns * depth, 0) / 2;
    };
    const double filter = std::max<Index>(p.out_w, 6) * machine.vectors(p.hidden) * (0.6 * p.window * p.window + 2);
    const double cycles = expanded * product(p.w, p.hidden, p.c) + rows * (filter + (p.projects() ? product(p.out_w, p.outputs, p.hidden) : 0));
    const double weights = 4.0 * p.hidden * (p.expands * p.c + p.outputs);
    return machine.to_ms(machine.threads * (cycles + weights / 7) + machine.operand_cycles(p.bytes, p.bytes) / 2);
  }

  std::unique_ptr<Runner> plan_team(const Problem& p, const Device& device, const Constants& constants) const override {
    return std::make_unique<Fused>(*this, own(p), device, constants);
  }
};

}  // namespace

void add_block_fused(Catalog& catalog) {
  for (const Precision precision : {Precision::full, Precision::int16}) catalog.add<FusedKernel>(catalog, precision);
}

}  // namespace kp::KP_ISA
