// Which kernels may answer a request on one device, and why the others may not.
#pragma once

#include <map>

#include "kernels/native/kernel.h"
#include "selector/native/ranker.h"

namespace kp {

struct Request {
  Constraints constraints;
  bool one_shot = false;  // Whether preparing the weights counts as well.
  bool vendor = true;     // Whether vendor libraries may answer.
};

struct Timing {
  std::string kernel;
  std::optional<double> time_ms, workspace_bytes, error, prepare_ms;
  std::string failure;
};

// What is stored about one problem.
struct Facts {
  std::vector<std::string> pins;  // Most binding first.
  std::vector<std::string> denied;
  std::vector<Timing> timings;

  const Timing* timing(const std::string& kernel) const;
};

// Whether a name, or a shell-style pattern, covers a kernel.
bool pattern_covers(const std::string& pattern, const std::string& kernel);

inline constexpr char kUnknownKernel[] = "no kernel of that name is registered";

// A kernel by name. Stored state may name kernels that nothing here describes.
struct Candidate {
  std::string name;
  const Kernel* kernel = nullptr;
  std::string barred;               // Why it may run no problem on this device.
  std::optional<double> workspace;  // The most that it was seen to need, for a byte of the operands.
  const Candidate* counterpart = nullptr;
  int column = -1;         // In the model's scores, if the model knows it.
  bool changed = false;    // Whether the model knows another version of it.
  double least_error = 0;  // Its error bound is at least this on any problem that is not empty.

  bool is_known() const { return column >= 0 && !changed; }
};

// The candidates of one operation on one device. The kernels and the ranker must outlive it.
class Eligibility {
 public:
  struct Listed {
    const Kernel* kernel;
    std::string missing;  // What this installation lacks to run it.
    double least_error = 0;
  };

  // `denied` holds the patterns that are denied for every problem. An imported device has no kernels.
  Eligibility(Device device, const std::vector<Listed>& kernels, std::vector<std::string> denied, const Ranker* ranker);

  Eligibility(const Eligibility&) = delete;  // Its candidates point at each other.

  const Device device;

  // The registered kernels, and then those that only the model knows.
  const std::vector<Candidate>& candidates() const { return candidates_; }
  // Null if there is none of that name.
  const Candidate* find(const std::string& name) const;
  const Candidate& in_column(std::size_t column) const { return candidates_[columns_[column]]; }

  // Whether there is no exclusion. It spares the kernel the question where a glance gives the answer.
  bool allows(const Candidate& candidate, const Problem& problem, const Request& request, const Facts& facts) const {
    if (candidate.kernel && !candidate.kernel->dtypes.has(problem.dtype)) return false;
    if (candidate.least_error > request.constraints.error_budget(problem) && problem.flops) return false;
    return !exclusion(candidate, problem, request, facts);
  }

  Reason exclusion(const Candidate&, const Problem&, const Request&, const Facts&) const;
  Reason exclusion(const std::string& name, const Problem&, const Request&, const Facts&) const;

 private:
  Candidate named(const std::string& name) const;

  std::vector<std::string> denied_;
  std::vector<Candidate> candidates_;
  std::map<std::string, std::size_t> places_;
  std::vector<std::size_t> columns_;  // The place of each of the model's kernels.
};

}  // namespace kp
