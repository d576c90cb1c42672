// OpenMP's threads, which a process shares with PyTorch. The core itself does not link OpenMP.
#pragma once

#include "kernels/cpu/native/threads.h"

namespace kp {

// From its first call on, a forked child can use the pool too.
ThreadPool& openmp_pool();

}  // namespace kp
