#include "kernels/cpu/native/catalog.h"

#include "instruction_set_list.h"

namespace kp {

// core/contents.cpp defines one of these in the namespace of each instruction set that is built.
#define KP_DECLARE(isa) \
  namespace isa {       \
  Catalog contents();   \
  }
KP_INSTRUCTION_SETS(KP_DECLARE)

namespace {

#ifdef __x86_64__
#define KP_HAS(feature) (__builtin_cpu_supports(feature) != 0)
#else
#define KP_HAS(feature) false
#endif

bool runs(std::string_view isa) {
  const bool avx2 = KP_HAS("avx2") && KP_HAS("fma") && KP_HAS("f16c");
  if (isa == "avx512") return avx2 && KP_HAS("avx512f") && KP_HAS("avx512dq") && KP_HAS("avx512bw") && KP_HAS("avx512vl");
  return isa == "avx2" ? avx2 : true;
}

}  // namespace

// No code of an instruction set may run before the processor is known to have it.
const std::vector<Catalog>& catalogs() {
  static const std::vector<Catalog> found = [] {
    std::vector<Catalog> all;
#define KP_TRY(isa) \
  if (runs(#isa)) all.insert(all.begin(), isa::contents());
    KP_INSTRUCTION_SETS(KP_TRY)
    return all;
  }();
  return found;
}

unsigned host_capabilities() {
#ifdef KP_EMULATE
  return ~0u;
#endif
  const auto bit = [](Capability capability, bool present) { return unsigned(present) << int(capability); };
  return bit(Capability::avx_vnni, KP_HAS("avxvnni")) | bit(Capability::avx512_vnni, KP_HAS("avx512vnni")) |
         bit(Capability::avx512_bf16, KP_HAS("avx512bf16")) | bit(Capability::amx_bf16, KP_HAS("amx-bf16"));
}

void Catalog::adopt(CpuKernel* kernel) { kernels.emplace_back(kernel); }

const CpuKernel& Catalog::kernel(std::string_view name) const {
  for (const auto& each : kernels)
    if (each->name == name) return *each;
  throw std::invalid_argument("no CPU kernel is named " + std::string(name));
}

std::unique_ptr<Runner> plan(std::string_view name, const Problem& problem, const Device& device,
                             const Constants& constants) {
  for (const Catalog& catalog : catalogs()) {
    if (device.isa != catalog.isa || device.capabilities & ~host_capabilities()) continue;
    const CpuKernel& kernel = catalog.kernel(name);
    if (const Reason reason = kAnyError.exclusion(kernel, problem, device))
      throw std::invalid_argument("cannot plan " + kernel.name + ": " + reason.text());
    return kernel.plan(problem, device, constants);
  }
  throw std::invalid_argument("this processor lacks the instructions of " + device.name);
}

}  // namespace kp
