// The definition, summed in float64: slow, but exact to the last rounding and without workspace.
#include "core/conv.h"
#include "core/halves.h"
#include "core/long_sum.h"

namespace kp::KP_ISA {
namespace {

template <class Stored>
class Direct final : public Runner {
  using T = Arithmetic<Stored>;

 public:
  explicit Direct(const ConvSpec& spec)
      : g(spec),
        channels_(g.c / g.groups),
        filters_(widened<Stored>(g.weight.data, g.k * channels_ * g.r * g.s)),
        biases_(widened<Stored>(g.bias.data, g.k)) {}

  Index workspace() const override { return 0; }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte*) const override {
    const void *x = inputs[0].data, *residual = inputs[1].data;
    const Index window = g.max_pool ? 2 : 1, height = g.out_h / window, width = g.out_w / window;
    const Index count = g.n * g.k * height * width;
    const int threads = threads_for(32.0 * count * channels_ * g.r * g.s, g.threads);
    parallel(threads, [&](int thread) {
      const Range mine = share({0, count}, threads, thread);
      for (Index at = mine.begin; at < mine.end; ++at) {
        const Index plane = height * width, image = at / (g.k * plane);
        const Index k = g.channels_last ? at % g.k : at / plane % g.k;
        const Index pixel = g.channels_last ? at / g.k % plane : at % plane;
        const double added = (biases_ ? double(biases_[k]) : 0) +
                             (residual ? double(T(static_cast<const Stored*>(residual)[at])) : 0);
        double largest = -std::numeric_limits<double>::infinity();
        for (Index i = 0; i < window * window; ++i) {
          const double value = sum(static_cast<const Stored*>(x) + image * g.c * g.h * g.w, k,
                                   pixel / width * window + i / 2, pixel % width * window + i % 2);
          largest = pool_max(largest, activated(g.activation, value + added));
        }
        static_cast<Stored*>(outputs[0].data)[at] = Stored(T(largest));
      }
    });
  }

 private:
  double sum(const Stored* image, Index k, Index row, Index column) const {
    const Index pixel_step = g.channels_last ? g.c : 1;
    const Index channel_step = g.channels_last ? 1 : g.h * g.w, taps = g.r * g.s;
    image += k / (g.k / g.groups) * channels_ * channel_step;
    const T* filter = filters_.get() + k * channels_ * taps;
    LongSum total;
    double run = 0;
    Index left = kPlainRun;
    for (Index r = 0; r < g.r; ++r)
      for (Index s = 0; s < g.s; ++s, ++filter) {
        const Index h = row * g.stride_h - g.pad_top + r * g.dilation_h;
        const Index w = column * g.stride_w - g.pad_left + s * g.dilation_w;
        const bool padding = !inside(h, g.h) || !inside(w, g.w);
        for (Index c = 0; c < channels_; ++c) {
          run += double(filter[c * taps]) *
                 (padding ? 0 : T(image[(h * g.w + w) * pixel_step + c * channel_step]));
          if (!--left) total.add(std::exchange(run, 0)), left = kPlainRun;
        }
      }
    total.add(run);
    return total.value();
  }

  ConvSpec g;
  Index channels_;
  Buffer<T> filters_, biases_;
};

class DirectKernel final : public ConvKernel {
 public:
  DirectKernel() : ConvKernel("direct", "", kFloatingPoint) { arithmetic = "float64"; }

 private:
  double error_bound(const Conv2d& p) const override { return long_sum_error(p.dtype, p.depth()); }
  double workspace_bytes(const Conv2d&, const Machine&) const override { return 0; }
  double cycles(const Conv2d& p, const Machine&) const override {
    return p.flops * (1.5 + 2.0 / p.group_c() + 20.0 / p.depth());
  }
  std::unique_ptr<Runner> make(const ConvSpec& spec) const override { return runner_in_any_type<Direct>(spec); }
};

}  // namespace

void add_direct(Catalog& catalog) { catalog.add<DirectKernel>(); }

}  // namespace kp::KP_ISA
