#include "kernels/cpu/native/graph/passes.h"

#include <stdexcept>

#include "instruction_set_list.h"
#include "kernels/cpu/native/catalog.h"

namespace kp {

// passes/table.cpp defines one of these in the namespace of each instruction set that is built.
#define KP_DECLARE(isa)                  \
  namespace isa {                        \
  extern const graph::Passes kPasses;    \
  extern const char* const kPassesIsa;   \
  }
KP_INSTRUCTION_SETS(KP_DECLARE)

const graph::Passes& graph::passes_of(std::string_view wanted) {
  for (const Catalog& catalog : catalogs()) {
#define KP_TRY(isa) \
  if (wanted == isa::kPassesIsa) return isa::kPasses;
    if (wanted != catalog.isa) continue;
    KP_INSTRUCTION_SETS(KP_TRY)
  }
  throw std::invalid_argument("this processor lacks the instruction set " + std::string(wanted));
}

}  // namespace kp
