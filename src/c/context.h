// The contexts of the C interface, and the choices that they make.
#pragma once

#include "kernels/cpu/native/threads.h"
#include "problems.h"
#include "selector/native/selector.h"

struct kp_context {
  std::shared_ptr<const kp::Selector> selector;
  std::shared_ptr<kp::ThreadPool> pool;  // Its plans keep this.
  std::map<std::string, std::string, std::less<>> borrowed_from;  // By operation, where another device's model answers.
};

namespace kp::c {

// `limits` may be null.
Constraints constraints_of(const kp_limits* limits);

// Throws KP_NO_KERNEL if there is none of that name.
const CpuKernel& kernel_named(std::string_view name);

// Throws KP_NO_KERNEL if every kernel is ruled out.
const CpuKernel& best_kernel(const kp_context&, const kp_problem&, const Constraints&);

}  // namespace kp::c
