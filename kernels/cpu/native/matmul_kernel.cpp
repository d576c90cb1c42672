#include "kernels/cpu/native/matmul_kernel.h"

namespace kp {

static bool widens(const Matmul& p) { return p.dtype != traits(p.dtype).accumulator; }

double MatmulKernel::workspace_bytes(const Matmul& p, const Machine& machine) const {
  if (!widens(p)) return scratch(p, machine);
  const double whole = 2 * p.bytes, one = whole / std::max<Index>(p.batch, 1);
  const double staged = p.constant_b ? whole : std::max(one, std::min<double>(whole, kStagedProductBytes));
  return scratch(p, machine) + staged + 3 * machine.block_bytes(0);
}

double MatmulKernel::call_ms(const Matmul& p, const Machine& machine) const {
  const double memory = machine.operand_cycles(bytes_read(p), p.bytes);
  // A constant b is widened once, when it is prepared.
  const double widening = widens(p) ? 0.3 * (p.bytes - p.constant_b * 2.0 * p.batch * p.k * p.n) : 0;
  return machine.to_ms(overlapped(cycles(p, machine), memory) + widening, tasks(p, machine));
}

// A plan packs a constant b, or keeps a copy of it.
double MatmulKernel::prepare_ms(const Matmul& p, const Machine& machine) const {
  return p.constant_b ? machine.to_ms(1.5 * p.k * p.n) : 0;
}

}  // namespace kp
