// What a kernel compiled for the host calls in place of a GPU's instructions.
#pragma once

namespace machine {

// No device address is a host address, so code that dereferences one directly crashes.
constexpr unsigned long kGlobalBit = 1ul << 62, kSharedBase = 1ul << 61;

struct Position {
  unsigned thread, block, blocks;
};
extern Position position;

enum Collective {
  kShuffle, kLdmatrix, kLdmatrixTrans, kMmaTuring, kMmaHalf, kMmaBFloat16, kMmaTf32
};

// One lane's operands of an instruction that a whole warp makes together.
struct Registers {
  unsigned a[4], b[2];
  float sums[4];
};

// The host address of `size` bytes of device memory, once the access has passed every check.
void* access(const void* address, unsigned size, bool write);
void barrier();
void collective(Collective, Registers&);
void cp_async(void* to, const void* from, bool read);
void cp_async_commit();
void cp_async_wait(unsigned pending);
long long tick();

}  // namespace machine
