#include "kernels/cpu/native/threads.h"

#include <stdexcept>
#include <utility>

namespace kp {
namespace {
thread_local ThreadPool* lent = nullptr;
}

UsingPool::UsingPool(ThreadPool& pool) : outer_(std::exchange(lent, &pool)) {}
UsingPool::~UsingPool() { lent = outer_; }

ThreadPool& current_pool() {
  if (!lent) throw std::logic_error("the kernels were called without a thread pool");
  return *lent;
}

}  // namespace kp
