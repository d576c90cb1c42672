// The CPU kernels, compiled once for each instruction set.
#pragma once

#include "kernels/cpu/native/cpu_kernel.h"

namespace kp {

struct PoolSpec {
  Index n, c, h, w, out_h, out_w, r, s, stride_h, stride_w, pad_top, pad_left;
  int threads;
};

// Every catalog has the same kernels, which describe themselves alike, and differ only in the code
// that they plan.
struct Catalog {
  const char* isa;
  std::vector<std::unique_ptr<CpuKernel>> kernels;
  // For the results of other libraries: in place, on dense float32 or float64.
  void (*activate)(Activation, Dtype, void* values, Index count);
  // For the layers between convolutions: dense and channels-last.
  void (*max_pool)(const PoolSpec&, const float* x, float* y);

  template <class K, class... Arguments>
  void add(Arguments&&... arguments) {
    adopt(new K(std::forward<Arguments>(arguments)...));
  }
  // Throws std::invalid_argument if there is none of that name.
  const CpuKernel& kernel(std::string_view name) const;

 private:
  void adopt(CpuKernel* kernel);
};

// Those that this processor runs, best first.
const std::vector<Catalog>& catalogs();

// A bit for each Capability that this processor has.
unsigned host_capabilities();

// Plans the named kernel in the device's instruction set. Throws std::invalid_argument, with the
// reason, if it cannot run the problem, or if this processor lacks what the device has.
std::unique_ptr<Runner> plan(std::string_view kernel, const Problem&, const Device&, const Constants&);

}  // namespace kp
