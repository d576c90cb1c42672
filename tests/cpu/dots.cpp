// Compares each 16-bit instruction that this processor has with its emulation, and names it.
#include <cstdio>
#include <random>

#include "core/dots.h"

using namespace kp::KP_ISA;

namespace {

std::mt19937 random_bits;

// The extremes are frequent, since their sums wrap.
std::uint32_t any_int16() {
  constexpr std::uint32_t kEdges[] = {0, 0x7fff, 0x8000, 0xffff};
  return random_bits() % 2 ? random_bits() & 0xffff : kEdges[random_bits() % 4];
}

// From 1/2 to 2 in size, so that no sum is rounded, whatever a processor's order of adding.
std::uint32_t modest_bfloat16() { return (random_bits() & 0x80ff) | 0x3f00; }

template <class Dot, class Emulation>
bool agree(const char* name, std::uint32_t (*half)(), std::uint32_t sum_mask) {
  if constexpr (!std::is_void_v<Dot>) {
    for (int trial = 0; trial < 20000; ++trial) {
      Pairs operands[3];
      for (Pairs& operand : operands)
        for (int lane = 0; lane < kLanes<Pair>; ++lane) operand[lane] = Pair(half() << 16 | half());
      const Pairs sum = operands[0] & Pair(sum_mask);
      const Pairs real = Dot::add(sum, operands[1], operands[2]), emulated = Emulation::add(sum, operands[1], operands[2]);
      if (std::memcmp(&real, &emulated, sizeof real)) return false;
    }
    std::puts(name);
  }
  return true;
}

}  // namespace

int main() {
  if (!agree<Int16Dot, EmulatedInt16Dot>("pmaddwd", any_int16, ~0u)) return 1;
  const bool vnni = kVectorBytes == 64 ? __builtin_cpu_supports("avx512vnni") : __builtin_cpu_supports("avxvnni");
  if (vnni && !agree<VnniDot, EmulatedInt16Dot>("vpdpwssd", any_int16, ~0u)) return 2;
  const bool bfloat16 = __builtin_cpu_supports("avx512bf16");
  if (bfloat16 && !agree<Bfloat16Dot, EmulatedBfloat16Dot>("vdpbf16ps", modest_bfloat16, 0xffff0000)) return 3;
}
