#include "graph/passes/table.h"

namespace kp::KP_ISA {

extern const graph::Passes kPasses = {plan_chain, plan_reduction, plan_rows, plan_resampling};
extern const char* const kPassesIsa = kIsa.name;

}  // namespace kp::KP_ISA
