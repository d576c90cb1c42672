#include "kernels/cpu/native/openmp_pool.h"

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>

#include <algorithm>

namespace kp {
namespace {

bool pool_is_lost = false;  // Set in a forked child whose OpenMP pool names dead threads.
thread_local bool pool_was_stopped = false;

// libgomp's pool does not survive a fork, and a child that uses it hangs. Stopping the pool first
// lets both sides start a new one. The process may have loaded a libgomp too old for that (torch
// brings its own), so the function is looked up; without it the child runs on one thread.
void prepare_for_fork() {
  Dl_info library;
  dladdr(reinterpret_cast<void*>(&omp_get_thread_num), &library);
  static const auto pause = reinterpret_cast<int (*)(int)>(
      dlsym(dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD), "omp_pause_resource_all"));
  constexpr int kSoftPause = 1;
  pthread_atfork([] { pool_was_stopped = pause && pause(kSoftPause) == 0; }, nullptr,
                 [] { pool_is_lost |= !pool_was_stopped; });
}

}  // namespace

OpenMpPool::OpenMpPool(int team) : team_(team) { [[maybe_unused]] static const bool prepared = (prepare_for_fork(), true); }

void OpenMpPool::run(int parts, Body body, const void* context) {
  if (pool_is_lost) {
    for (int part = 0; part < parts; ++part) body(context, part);
    return;
  }
#pragma omp parallel num_threads(std::max(parts, team_))
  for (int part = omp_get_thread_num(); part < parts; part += omp_get_num_threads()) body(context, part);
}

bool openmp_binds_threads() { return omp_get_proc_bind() != omp_proc_bind_false; }

}  // namespace kp
