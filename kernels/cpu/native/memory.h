// Memory, shared by every instruction set.
#pragma once

#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels/native/numbers.h"

namespace kp {

constexpr Index kCacheLine = 64;

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
template <class T>
using Buffer = std::unique_ptr<T[], Free>;

// Uninitialised, on a cache line, and in huge pages if large. Throws std::bad_alloc.
void* allocate_bytes(Index bytes);

template <class T>
Buffer<T> allocate(Index count) {
  return Buffer<T>(static_cast<T*>(allocate_bytes(count * Index(sizeof(T)))));
}

// An algorithm's own form of its weights. Plans for other input sizes may share it, so the form
// must not depend on those sizes, or on the number of threads.
class Weights {
 public:
  // The first caller's fill(T*) writes all `count` elements.
  template <class T, class Fill>
  const T* get(Index count, const Fill& fill) {
    const std::lock_guard<std::mutex> lock(filling_);
    if (!data_) {
      auto fresh = allocate<std::byte>(count * Index(sizeof(T)));
      fill(reinterpret_cast<T*>(fresh.get()));
      data_ = std::move(fresh), bytes_ = count * Index(sizeof(T));
    }
    expect_bytes(count * Index(sizeof(T)));
    return reinterpret_cast<const T*>(data_.get());
  }

  // For an algorithm that plans several others: the Weights of the one with this index.
  std::shared_ptr<Weights> part(Index index);

  // The address and the size of all that has been filled, its parts included.
  std::vector<std::pair<const void*, Index>> spans();

 private:
  void expect_bytes(Index bytes) const;

  std::mutex filling_;
  Buffer<std::byte> data_;
  Index bytes_ = 0;
  std::vector<std::shared_ptr<Weights>> parts_;
};

// Drives memory out of every cache.
void evict(const void* memory, Index bytes);

// The calling thread's scratch, which is kept from call to call unless it is huge for a call
// on so many threads.
class Scratch {
 public:
  explicit Scratch(Index bytes, int threads = 1);
  std::byte* get() const { return memory_; }

 private:
  std::byte* memory_;
  Buffer<std::byte> owned_;
};

}  // namespace kp
