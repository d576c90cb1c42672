// Memory and threads, shared by every instruction set.
#pragma once

#include <cstdlib>
#include <mutex>

#include "api.h"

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

  const void* data() const { return data_.get(); }
  Index bytes() const { return bytes_; }

 private:
  void expect_bytes(Index bytes) const;

  std::mutex filling_;
  Buffer<std::byte> data_;
  Index bytes_ = 0;
};

// Drives memory out of every cache.
void evict(const void* memory, Index bytes);

// Runs with the calling thread's scratch, which is kept from call to call unless it is huge.
class Scratch {
 public:
  explicit Scratch(Index bytes);
  std::byte* get() const { return memory_; }

 private:
  std::byte* memory_;
  Buffer<std::byte> owned_;
};

void run_parts(int parts, void (*body)(const void* context, int part), const void* context);

// Calls body(part) for each part in [0, parts), on as many threads. Parts never wait for each
// other, so fewer threads give the same result. The body must not throw.
template <class Body>
void parallel(int parts, const Body& body) {
  if (parts == 1) return body(0);
  run_parts(parts, [](const void* f, int part) { (*static_cast<const Body*>(f))(part); }, &body);
}

// Makes fork() safe for a process that has used OpenMP. Call once.
void prepare_for_fork();

}  // namespace kp
