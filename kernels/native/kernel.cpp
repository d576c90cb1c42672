#include "kernels/native/kernel.h"

#include <cstdio>

namespace kp {

std::string Reason::text() const {
  if (!format_) return text_;
  char text[256];
  std::snprintf(text, sizeof text, format_, first_, second_);
  return text;
}

Reason Constraints::exclusion(const Kernel& kernel, const Problem& problem, const Device& device) const {
  if (kernel.op != problem.op) return "it computes " + kernel.op + ", not " + std::string(problem.op);
  if (kernel.backend != device.backend) return "it runs on " + kernel.backend + ", not on " + device.name;
  if (!kernel.dtypes.has(problem.dtype)) return std::string("it does not take ") + traits(problem.dtype).name;
  if (Reason reason = kernel.declines(problem, device)) return reason;
  if (exact && !kernel.exact) return "it mixes the inputs of different outputs or turns an infinity into NaN, which exact=True forbids";
  if (const double error = kernel.error(problem), budget = error_budget(problem); error > budget)
    return {"its error of up to %.1e exceeds max_error=%g", error, budget};
  if (max_workspace)
    if (const double needed = kernel.workspace(problem, device); needed > *max_workspace)
      return {"its workspace of %.0f bytes exceeds max_workspace=%.15g", needed, *max_workspace};
  return {};
}

}  // namespace kp
