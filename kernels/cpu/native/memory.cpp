#include "kernels/cpu/native/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace kp {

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

std::shared_ptr<Weights> Weights::part(Index index) {
  const std::lock_guard<std::mutex> lock(filling_);
  while (Index(parts_.size()) <= index) parts_.push_back(std::make_shared<Weights>());
  return parts_[index];
}

std::vector<std::pair<const void*, Index>> Weights::spans() {
  const std::lock_guard<std::mutex> lock(filling_);
  std::vector<std::pair<const void*, Index>> all;
  if (data_) all.emplace_back(data_.get(), bytes_);
  for (const auto& part : parts_)
    for (const auto& span : part->spans()) all.push_back(span);
  return all;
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

Scratch::Scratch(Index bytes, int threads) {
  const Index largest_kept = Index(std::max(256, 16 * threads)) << 20;
  thread_local Buffer<std::byte> kept;
  thread_local Index capacity = 0;
  if (bytes > largest_kept) {
    owned_ = allocate<std::byte>(bytes);
  } else if (bytes > capacity) {
    kept = allocate<std::byte>(bytes);
    capacity = bytes;
  }
  memory_ = owned_ ? owned_.get() : kept.get();
}

}  // namespace kp
