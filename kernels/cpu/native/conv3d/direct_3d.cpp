// The definition, summed in float64: slow, but exact to the last rounding and without workspace.
#include "core/conv.h"
#include "core/halves.h"
#include "core/long_sum.h"
#include "kernels/operations/conv3d/problem.h"

namespace kp::KP_ISA {
namespace {

template <class Stored>
class Direct3d final : public Runner {
  using T = Arithmetic<Stored>;

 public:
  explicit Direct3d(const Spec<Conv3d>& spec)
      : g(spec), filters_(widened<Stored>(g.weight.data, g.k * g.depth())), biases_(widened<Stored>(g.bias.data, g.k)) {}

  Index workspace() const override { return 0; }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte*) const override {
    const auto *x = static_cast<const Stored*>(inputs[0].data), *residual = static_cast<const Stored*>(inputs[1].data);
    const int threads = threads_for(16 * g.flops, g.threads);
    const Index voxels = g.voxels();
    parallel(threads, [&](int thread) {
      const Range mine = share({0, g.n * g.k * voxels}, threads, thread);
      for (Index at = mine.begin; at < mine.end; ++at) {
        const Index k = (g.channels_last ? at : at / voxels) % g.k, voxel = (g.channels_last ? at / g.k : at) % voxels;
        double value = sum(x + at / (g.k * voxels) * g.c * g.input_voxels(), k, voxel);
        if (biases_) value += biases_[k];
        if (residual) value += T(residual[at]);
        static_cast<Stored*>(outputs[0].data)[at] = Stored(T(activated(g.activation, value)));
      }
    });
  }

 private:
  double sum(const Stored* volume, Index k, Index voxel) const {
    const Index voxel_step = g.channels_last ? g.c : 1, channel_step = g.channels_last ? 1 : g.input_voxels();
    const Index channels = g.group_c(), taps = g.taps(), line = voxel / g.w.outputs;
    const Index plane = line / g.h.outputs, row = line % g.h.outputs, column = voxel % g.w.outputs;
    volume += k / g.group_k() * channels * channel_step;
    const T* filter = filters_.get() + k * g.depth();
    LongSum total;
    double run = 0;
    Index terms = 0;
    for (Index t = 0; t < g.d.taps; ++t)
      for (Index r = 0; r < g.h.taps; ++r)
        for (Index s = 0; s < g.w.taps; ++s, ++filter) {
          const Index d = g.d.source(plane, t), h = g.h.source(row, r), w = g.w.source(column, s);
          const bool present = inside(d, g.d.size) && inside(h, g.h.size) && inside(w, g.w.size);
          const Stored* values = present ? volume + ((d * g.h.size + h) * g.w.size + w) * voxel_step : nullptr;
          for (Index c = 0; c < channels; ++c) {
            run += double(filter[c * taps]) * (values ? T(values[c * channel_step]) : 0);
            if (++terms % kPlainRun == 0) total.add(std::exchange(run, 0));
          }
        }
    total.add(run);
    return total.value();
  }

  Spec<Conv3d> g;
  Buffer<T> filters_, biases_;
};

class Direct3dKernel final : public KernelOf<Conv3d> {
 public:
  Direct3dKernel() : KernelOf("conv3d", "direct", "3d", kFloatingPoint) { arithmetic = "float64"; }

 private:
  double error_bound(const Conv3d& p) const override { return long_sum_error(p.dtype, p.depth()); }
  double workspace_bytes(const Conv3d&, const Machine&) const override { return 0; }
  double call_ms(const Conv3d& p, const Machine& machine) const override {
    return machine.to_ms(p.flops * (1.5 + 3.0 / p.group_c() + 40.0 / p.depth()));
  }
  std::unique_ptr<Runner> make(const Spec<Conv3d>& spec) const override { return runner_in_any_type<Direct3d>(spec); }
};

}  // namespace

void add_direct_3d(Catalog& catalog) { catalog.add<Direct3dKernel>(); }

}  // namespace kp::KP_ISA
