#include "kernels/cpu/native/cpu_kernel.h"

#include <charconv>

namespace kp {

Activation activation_named(std::string_view name) {
  const std::size_t space = name.find(' ');
  float slope = 0;
  if (space != name.npos) std::from_chars(name.data() + space + 1, name.data() + name.size(), slope);
  for (const char* const& each : kActivationNames)
    if (name.substr(0, space) == each) return {Activation::Kind(&each - kActivationNames), slope};
  throw std::invalid_argument("no activation is named " + std::string(name));
}

CpuKernel::CpuKernel(const char* op, const char* family, const std::string& variant, DtypeSet dtypes) {
  this->op = op, this->family = family, this->dtypes = dtypes;
  backend = "cpu";
  packing = name = backend + "." + family + (variant.empty() ? "" : "." + variant);
}

// Halves the team for as long as that costs nothing. Between one thread and two, `threads_for` decides.
CpuKernel::TeamSize CpuKernel::best_team(const Problem& problem, const Device& device) const {
  TeamSize best{device.threads, team_ms(problem, device)};
  const auto with = [&](int threads) { return TeamSize{threads, team_ms(problem, with_threads(device, threads))}; };
  while (best.threads > 2) {
    const TeamSize half = with((best.threads + 1) / 2);
    if (half.ms > best.ms) break;
    best = half;
  }
  if (best.threads == device.threads) return best;
  // OpenMP wakes all its threads for a team of any size, so a small one must be worth that.
  const TeamSize alone = with(1);
  return alone.ms <= best.ms - meeting_ms(best.threads) + meeting_ms(device.threads) ? alone : best;
}

std::unique_ptr<Runner> CpuKernel::plan(const Problem& problem, const Device& device, const Constants& constants) const {
  return plan_team(problem, with_threads(device, threads(problem, device)), constants);
}

void CpuKernel::set_precision(Precision wanted) {
  if ((precision = wanted) == Precision::full) return;
  // A pair holds bfloat16 operands unchanged. Rounding to int16 takes scales that outputs share.
  const bool rounds = precision == Precision::int16;
  arithmetic = rounds ? "int16" : "bfloat16";
  dtypes = rounds ? kSummedInFloat32 : DtypeSet{Dtype::bfloat16};
  exact = exact && !rounds;
  counterpart = name;
  name += "." + arithmetic, packing += "." + arithmetic;
}

}  // namespace kp
