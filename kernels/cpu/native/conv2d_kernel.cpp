#include "kernels/cpu/native/conv2d_kernel.h"

namespace kp {

double ConvKernel::workspace_bytes(const Conv2d& p, const Machine& machine) const {
  double image = converts(p) ? p.input_size() + 2 * p.output_size() : 0;
  if (p.max_pool) image += p.k * p.pixels();
  const double staged = std::max(image, std::min<double>(p.n * image, kStagedImageBytes / machine.itemsize));
  const double padding = image ? 4 * machine.block_bytes(0) : 0;
  return staged * machine.itemsize + padding + machine.threads * scratch(p, machine);
}

double ConvKernel::call_ms(const Conv2d& p, const Machine& machine) const {
  double moved = converts(p) ? p.n * (p.input_size() + p.output_size()) : 0;
  if (p.max_pool && !pools(p)) moved += p.n * p.k * p.pixels();
  const double memory = machine.operand_cycles(p.bytes, p.bytes);
  return machine.to_ms(overlapped(cycles(p, machine), memory) + 0.6 * moved, tasks(p, machine));
}

double ConvKernel::prepare_ms(const Conv2d& p, const Machine& machine) const {
  return machine.to_ms((precision == Precision::full ? 1.5 : 3) * packed_weights(p, machine));
}

}  // namespace kp
