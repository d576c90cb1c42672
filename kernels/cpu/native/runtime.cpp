#include "runtime.h"

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstdint>
#include <new>
#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace kp {

namespace baseline {
extern const Catalog catalog;
}
namespace avx2 {
extern const Catalog catalog;
}
namespace avx512 {
extern const Catalog catalog;
}

std::vector<const Catalog*> catalogs() {
  std::vector<const Catalog*> found;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    found.push_back(&avx512::catalog);
  if (has_avx2) found.push_back(&avx2::catalog);
#endif
  found.push_back(&baseline::catalog);
  return found;
}

void* allocate_bytes(Index bytes) {
  constexpr Index kHugePage = 2 << 20;
  // From half a page on: small pages fall into L2's sets unevenly, which costs capacity.
  const bool huge = bytes >= kHugePage / 2;
  if (huge) bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
  void* memory;
  if (posix_memalign(&memory, huge ? kHugePage : kCacheLine, bytes ? bytes : 1))
    throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return memory;
}

void Weights::expect_bytes(Index bytes) const {
  if (bytes != bytes_) throw std::invalid_argument("plans that share weights need the same weights");
}

void evict(const void* memory, Index bytes) {
  const char* begin = static_cast<const char*>(memory);
#if defined(__x86_64__)
  static const bool unordered = [] {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_CLFLUSHOPT);
  }();
  for (Index at = 0; at < bytes; at += kCacheLine) {
    if (unordered) asm volatile("clflushopt %0" : : "m"(begin[at]));
    else asm volatile("clflush %0" : : "m"(begin[at]));
  }
  asm volatile("mfence" : : : "memory");
#elif defined(__aarch64__)
  for (Index at = 0; at < bytes; at += kCacheLine) asm volatile("dc civac, %0" : : "r"(begin + at));
  asm volatile("dsb ish" : : : "memory");
#endif
}

Scratch::Scratch(Index bytes) {
  constexpr Index kLargestKept = Index(256) << 20;
  thread_local Buffer<std::byte> kept;
  thread_local Index capacity = 0;
  if (bytes > kLargestKept) {
    owned_ = allocate<std::byte>(bytes);
  } else if (bytes > capacity) {
    kept = allocate<std::byte>(bytes);
    capacity = bytes;
  }
  memory_ = owned_ ? owned_.get() : kept.get();
}

namespace {
bool pool_is_lost = false;  // Set in a forked child whose OpenMP pool names dead threads.
thread_local bool pool_was_stopped = false;
}  // namespace

void run_parts(int parts, void (*body)(const void*, int), const void* context) {
  if (pool_is_lost) {
    for (int part = 0; part < parts; ++part) body(context, part);
    return;
  }
#pragma omp parallel num_threads(parts)
  for (int part = omp_get_thread_num(); part < parts; part += omp_get_num_threads())
    body(context, part);
}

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

}  // namespace kp
