#include "selector/native/eligibility.h"

#include <fnmatch.h>

#include <algorithm>

namespace kp {
namespace {

std::string denial(const std::string& name, const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns)
    if (pattern_covers(pattern, name)) return "the rule to deny " + pattern + " covers it";
  return {};
}

// An imported kernel passes a constraint only as far as its timings vouch for it.
Reason unvouched(const Candidate& candidate, const Problem& problem, const Constraints& constraints, const Timing* timing) {
  if (constraints.exact) return "its timings do not say whether it is exact";
  const double budget = constraints.error_budget(problem);
  if (timing && timing->error) {
    if (*timing->error > budget) return {"its error of %.1e exceeds max_error=%g", *timing->error, budget};
  } else if (budget < traits(problem.dtype).default_max_error) {
    return {"its timings do not say whether it meets max_error=%g", budget};
  }
  if (!constraints.max_workspace) return {};
  const bool measured = timing && timing->workspace_bytes;
  if (!measured && !candidate.workspace) return "its timings do not give its workspace";
  const double needed = measured ? *timing->workspace_bytes : *candidate.workspace * problem.bytes;
  if (needed <= *constraints.max_workspace) return {};
  return {"its workspace of up to %.0f bytes exceeds max_workspace=%.15g", needed, *constraints.max_workspace};
}

// A GPU library's bound covers the worst algorithm that it may choose. Where it has been measured on
// the problem, the error of the one that it does choose counts instead, with room for other data.
bool is_vouched_for(const Candidate& candidate, double budget, const Timing* timing) {
  const Kernel& kernel = *candidate.kernel;
  if (!timing || !timing->error || kernel.backend == "cpu" || kernel.family != "vendor" || kernel.exact) return false;
  return std::max(2 * *timing->error, candidate.least_error) <= budget;
}

}  // namespace

bool pattern_covers(const std::string& pattern, const std::string& kernel) {
  return pattern == kernel || fnmatch(pattern.c_str(), kernel.c_str(), FNM_NOESCAPE) == 0;
}

const Timing* Facts::timing(const std::string& kernel) const {
  for (const Timing& each : timings)
    if (each.kernel == kernel) return &each;
  return nullptr;
}

Eligibility::Eligibility(Device described, const std::vector<Listed>& kernels, std::vector<std::string> denied,
                         const Ranker* ranker)
    : device(std::move(described)), denied_(std::move(denied)) {
  const auto place_of = [&](const std::string& name) {
    const auto [place, fresh] = places_.emplace(name, candidates_.size());
    if (fresh) candidates_.push_back(named(name));
    return place->second;
  };
  for (const auto& [kernel, missing, least_error] : kernels) {
    Candidate& candidate = candidates_[place_of(kernel->name)];
    candidate.kernel = kernel, candidate.least_error = least_error;
    if (candidate.barred.empty()) candidate.barred = missing;
  }
  for (std::size_t column = 0; ranker && column < ranker->kernels.size(); ++column) {
    Candidate& candidate = candidates_[columns_.emplace_back(place_of(ranker->kernels[column]))];
    candidate.column = column, candidate.workspace = ranker->workspace[column];
    candidate.changed = candidate.kernel && candidate.kernel->version != ranker->versions[column];
  }
  for (Candidate& candidate : candidates_)
    if (candidate.kernel) candidate.counterpart = find(candidate.kernel->counterpart);
}

Candidate Eligibility::named(const std::string& name) const { return {name, nullptr, denial(name, denied_), {}}; }

const Candidate* Eligibility::find(const std::string& name) const {
  const auto place = places_.find(name);
  return place == places_.end() ? nullptr : &candidates_[place->second];
}

Reason Eligibility::exclusion(const std::string& name, const Problem& problem, const Request& request, const Facts& facts) const {
  const Candidate* known = find(name);
  return known ? exclusion(*known, problem, request, facts) : exclusion(named(name), problem, request, facts);
}

Reason Eligibility::exclusion(const Candidate& candidate, const Problem& problem, const Request& request, const Facts& facts) const {
  const Timing* timing = facts.timing(candidate.name);
  if (timing && !timing->failure.empty()) return "it failed here: " + timing->failure;
  if (!facts.denied.empty())
    if (Reason reason = denial(candidate.name, facts.denied)) return reason;
  if (!device.imported()) {
    if (!candidate.kernel) return kUnknownKernel;
    if (!request.vendor && candidate.kernel->family == "vendor") return "it is a vendor library, and none was wanted";
  }
  if (!candidate.barred.empty()) return candidate.barred;
  if (device.imported()) return unvouched(candidate, problem, request.constraints, timing);
  Constraints constraints = request.constraints;
  if (timing && is_vouched_for(candidate, constraints.error_budget(problem), timing)) constraints.max_error = kAnyError.max_error;
  return constraints.exclusion(*candidate.kernel, problem, device);
}

}  // namespace kp
