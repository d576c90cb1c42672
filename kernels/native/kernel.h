// How a kernel describes itself, and the one rule that says whether it may run.
#pragma once

#include <limits>
#include <optional>
#include <string>

#include "kernels/native/problem.h"

namespace kp {

// Instructions that some processors of an instruction set have, and others lack.
enum class Capability { avx_vnni, avx512_vnni, avx512_bf16, amx_bf16 };
inline constexpr const char* kCapabilityNames[] = {"avx_vnni", "avx512_vnni", "avx512_bf16", "amx_bf16"};

// Of a set with a bit for each.
constexpr bool has(unsigned capabilities, Capability capability) { return capabilities >> int(capability) & 1; }

// A description from which kernels decide, without the hardware, what they can run.
struct Device {
  std::string name, backend, isa;
  int threads = 0;
  unsigned capabilities = 0;  // A bit for each Capability.
  void* host = nullptr;       // The host's own object, for the kernels that the host describes.

  // An imported device is known only by its name and its timings.
  bool imported() const { return backend.empty(); }
};

// Why a kernel may not run, or nothing. A select meets many reasons and shows few, so numbers are
// put into words only when the text is read.
class Reason {
 public:
  Reason() = default;
  // The format is printf's, for doubles.
  Reason(const char* format, double first = 0, double second = 0)
      : format_(format), first_(first), second_(second) {}
  Reason(std::string text) : text_(std::move(text)) {}

  explicit operator bool() const { return format_ || !text_.empty(); }
  std::string text() const;

 private:
  const char* format_ = nullptr;
  double first_ = 0, second_ = 0;
  std::string text_;
};

// One algorithm with fixed tuning parameters. All of this works without the hardware, and a
// function is asked only about problems of the kernel's op and dtypes. kernel.py documents each.
class Kernel {
 public:
  std::string name, op, backend, family;
  int version = 1;
  bool exact = true;
  DtypeSet dtypes;
  std::string arithmetic;  // Empty if it is the type in which the problem's dtype is summed.
  std::string counterpart;

  virtual ~Kernel() = default;
  virtual Reason declines(const Problem&, const Device&) const = 0;
  virtual double workspace(const Problem&, const Device&) const = 0;
  virtual double error(const Problem&) const = 0;
  virtual double estimate_ms(const Problem&, const Device&) const = 0;
  virtual double estimate_prepare_ms(const Problem&, const Device&) const = 0;
};

// The caller's limits.
struct Constraints {
  std::optional<double> max_workspace, max_error;
  bool exact = false;

  double error_budget(const Problem& problem) const {
    return max_error.value_or(traits(problem.dtype).default_max_error);
  }

  // Why `kernel` may not run `problem` on `device`.
  Reason exclusion(const Kernel& kernel, const Problem& problem, const Device& device) const;
};

// Under these, a kernel is ruled out only if it cannot run at all.
inline constexpr Constraints kAnyError{std::nullopt, std::numeric_limits<double>::infinity()};

}  // namespace kp
