// The memory in which a session's nodes keep their inner values. They share it, so it stays in the
// caches, and there is one arena for each call that runs at the same time.
#pragma once

#include "kernels/cpu/native/memory.h"

namespace kp::onnx {

class Arenas {
  struct Arena {
    Buffer<std::byte> memory;
    Index bytes = 0;
    Index most_used = 0;  // Since the last trimming.
  };

 public:
  // An arena for as long as it lives. Throws std::bad_alloc.
  class Lease {
   public:
    Lease(Arenas&, Index bytes);
    ~Lease();
    std::byte* get() const { return arena_.memory.get(); }

   private:
    Arenas& owner_;
    Arena arena_;
  };

  // Each node calls this once.
  void add_node();

 private:
  // Frees each arena of which less than a quarter was used lately, so one large call holds no memory for ever.
  void trim();

  std::mutex lending_;
  std::vector<Arena> idle_;  // The latest used is last.
  std::size_t nodes_ = 0, lent_ = 0, leases_ = 0;
};

}  // namespace kp::onnx
