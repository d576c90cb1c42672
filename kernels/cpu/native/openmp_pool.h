// OpenMP's threads, which a process shares with PyTorch. The core itself does not link OpenMP.
#pragma once

#include "kernels/cpu/native/threads.h"

namespace kp {

class OpenMpPool final : public ThreadPool {
 public:
  // Every region has at least `team` threads, since libgomp ends those that a smaller one leaves
  // idle. Once there has been a pool, a forked child can use one too.
  explicit OpenMpPool(int team);

  void run(int parts, Body body, const void* context) override;

 private:
  int team_;
};

// Whether the user has told OpenMP where its threads must run.
bool openmp_binds_threads();

}  // namespace kp
