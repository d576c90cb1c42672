// The definition, summed in float64: slow, but exact to the last rounding and without workspace.
#include "conv_transpose2d/reach.h"
#include "conv_transpose2d/transposed_kernel.h"
#include "core/halves.h"
#include "core/long_sum.h"

namespace kp::KP_ISA {
namespace {

template <class Stored>
class DirectTransposed final : public Runner {
  using T = Arithmetic<Stored>;

 public:
  explicit DirectTransposed(const ConvSpec& spec)
      : g(spec),
        down_(TransposedAxis::down(g)),
        across_(TransposedAxis::across(g)),
        filters_(widened<Stored>(g.weight.data, g.c * g.group_k() * g.taps())),
        biases_(widened<Stored>(g.bias.data, g.k)) {}

  Index workspace() const override { return 0; }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte*) const override {
    const auto *x = static_cast<const Stored*>(inputs[0].data), *residual = static_cast<const Stored*>(inputs[1].data);
    const int threads = threads_for(16 * (g.flops + g.bytes), g.threads);
    const Index pixels = g.pixels();
    parallel(threads, [&](int thread) {
      const Range mine = share({0, g.n * g.k * pixels}, threads, thread);
      for (Index at = mine.begin; at < mine.end; ++at) {
        const Index k = (g.channels_last ? at : at / pixels) % g.k, pixel = (g.channels_last ? at / g.k : at) % pixels;
        double value = sum(x + at / (g.k * pixels) * g.input_size(), k, pixel);
        if (biases_) value += biases_[k];
        if (residual) value += T(residual[at]);
        static_cast<Stored*>(outputs[0].data)[at] = Stored(T(activated(g.activation, value)));
      }
    });
  }

 private:
  double sum(const Stored* image, Index k, Index pixel) const {
    const Index pixel_step = g.channels_last ? g.c : 1, channel_step = g.channels_last ? 1 : g.h * g.w;
    const Index channels = g.group_c(), first = k / g.group_k() * channels, pitch = g.group_k() * g.taps();
    const Reach::Terms rows = down_.at(pixel / g.out_w), columns = across_.at(pixel % g.out_w);
    image += first * channel_step;
    const T* filter = filters_.get() + first * pitch + k % g.group_k() * g.taps();
    LongSum total;
    double run = 0;
    Index terms = 0;
    for (Index i = 0; i < rows.count; ++i)
      for (Index j = 0; j < columns.count; ++j) {
        const Stored* values = image + ((rows.input - i * down_.axis.gap) * g.w + columns.input - j * across_.axis.gap) * pixel_step;
        const T* weights = filter + (rows.tap + i * down_.axis.tap_step) * g.s + columns.tap + j * across_.axis.tap_step;
        for (Index c = 0; c < channels; ++c) {
          run += double(weights[c * pitch]) * T(values[c * channel_step]);
          if (++terms % kPlainRun == 0) total.add(std::exchange(run, 0));
        }
      }
    total.add(run);
    return total.value();
  }

  ConvSpec g;
  Reach down_, across_;
  Buffer<T> filters_, biases_;
};

class DirectTransposedKernel final : public TransposedKernel {
 public:
  DirectTransposedKernel() : TransposedKernel("direct", "", kFloatingPoint) { arithmetic = "float64"; }

 private:
  double error_bound(const Conv2d& p) const override { return long_sum_error(p.dtype, transposed_depth(p)); }
  double workspace_bytes(const Conv2d&, const Machine&) const override { return 0; }
  double cycles(const Conv2d& p, const Machine&) const override {
    return p.flops * (2 + 2.0 / p.group_c()) + 120.0 * p.n * p.output_size();
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override { return runner_in_any_type<DirectTransposed>(spec); }
};

}  // namespace

void add_direct_transposed(Catalog& catalog) { catalog.add<DirectTransposedKernel>(); }

}  // namespace kp::KP_ISA
