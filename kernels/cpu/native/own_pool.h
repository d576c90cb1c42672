// The threads of a program that lends none.
#pragma once

#include "kernels/cpu/native/threads.h"

namespace kp {

// The one pool of this process, which from now on keeps up to so many threads busy, its callers
// included. Any number of threads may call it at once, and a forked child may go on using it.
ThreadPool& own_pool(int threads);

}  // namespace kp
