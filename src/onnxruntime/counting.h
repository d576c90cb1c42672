// Finds out how many threads a pool has. ONNX Runtime lends its threads, but does not say their number.
#pragma once

#include <functional>

#include "kernels/cpu/native/threads.h"

namespace kp::onnx {

// Holds each thread that comes until no more do. It takes about 10 ms, and misses those that are busy.
int count_threads(ThreadPool&);

// Passes calls on to a pool, and notices threads that the count missed. A call for all the counted
// threads gets one more part, which is empty: it wakes no thread unless there is another.
class Lookout final : public ThreadPool {
 public:
  Lookout(ThreadPool& pool, int counted) : pool_(pool), counted_(counted), seen_(counted) {}

  // Calls work() on this thread, with the pool lent to it.
  void lend(const std::function<void()>& work);
  // The count, or the most threads that came to one call if they were more.
  int seen() const { return seen_; }

  void run(int parts, Body, const void* context) override;

 private:
  ThreadPool& pool_;
  const int counted_;
  int seen_;
  bool inside_ = false;  // Whether this thread is in a call of the pool, which cannot nest.
};

}  // namespace kp::onnx
