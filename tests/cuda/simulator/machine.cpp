// Runs a grid on the host, one block at a time and a fiber to a thread, and checks every access.
#include <banks.h>
#include <machine.h>
#include <ucontext.h>
#include <warp.h>

#include <cstdio>
#include <deque>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

namespace machine {

Position position;

namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 64 << 10, kMaxShared = 227 << 10;

using Context = void* [5];

// An asynchronous copy lands at the last moment allowed: when its thread waits for its group.
struct Copy {
  unsigned offset, group;
  char bytes[16];
};

struct Fiber {
  enum State { kReady, kInWarp, kAtBarrier, kDone } state;
  Context start, resume;
  std::deque<Copy> copies;
  unsigned groups, next_lane;
};

struct Warp {
  Lanes lanes;
  Collective kind;
  int arrived;
};

// Who last touched two bytes of shared memory, and between which barriers.
constexpr short kSeveral = -1;
constexpr unsigned kNever = 0, kInFlight = ~0u;
struct Shadow {
  unsigned written, read;
  short writer, reader;
};

Fiber fibers[kMaxThreads];
Warp warps[kMaxThreads / 32];
Context scheduler;
unsigned fibers_made, epoch, shared_bytes;
alignas(16) char shared[kMaxShared];
Shadow shadows[kMaxShared / 2];
std::map<uintptr_t, uintptr_t> allocations;  // From end to start.
std::pair<uintptr_t, uintptr_t> recent[2];
Banks banks;
void (*kernel)(void**);
void** kernel_arguments;
char fault[200];

}  // namespace

extern "C" {
bool counting;
long bank_conflicts, shared_accesses, global_bytes_read;
}

namespace {

// The compiler's own setjmp saves no signal mask, so a switch makes no system call.
[[gnu::noipa, noreturn]] void jump(Context to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void transfer(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

[[gnu::noipa]] void fiber_main() {
  if (!__builtin_setjmp(fibers[fibers_made].start)) jump(scheduler);
  kernel(kernel_arguments);
  fibers[position.thread].state = Fiber::kDone;
  jump(scheduler);
}

[[gnu::noipa]] void make_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {new char[kStackBytes + fibers_made * 64], 0, kStackBytes + fibers_made * 64};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void describe(const char* what, long where) {
  snprintf(fault, sizeof fault, "%s (block %u, thread %u, at %ld)", what, position.block,
           position.thread, where);
}

[[noreturn]] void fail(const char* what, long where) {
  describe(what, where);
  jump(scheduler);
}

// A warp's lanes hand over to each other while they can, which keeps their stacks in the cache.
void block_on(Fiber::State state) {
  Fiber &fiber = fibers[position.thread], &next = fibers[fiber.next_lane];
  fiber.state = state;
  if (next.state != Fiber::kReady) return transfer(fiber.resume, scheduler);
  position.thread = fiber.next_lane;
  transfer(fiber.resume, next.resume);
}

bool is_allocated(uintptr_t at, uintptr_t size) {
  for (const auto& [end, start] : recent) {
    if (start <= at && at + size <= end) return true;
  }
  const auto found = allocations.upper_bound(at);
  if (found == allocations.end() || at < found->second || at + size > found->first) return false;
  recent[1] = recent[0];
  recent[0] = *found;
  return true;
}

void* global_access(uintptr_t at, unsigned size, bool write) {
  if (!is_allocated(at, size)) fail("global access out of bounds", at & ~kGlobalBit);
  if (at & (size - 1)) fail("misaligned global access", at & ~kGlobalBit);
  if (!write) global_bytes_read += size;
  return reinterpret_cast<void*>(at ^ kGlobalBit);
}

// Two threads race if both touch the same bytes between the same barriers, and either writes.
void* shared_access(uintptr_t offset, unsigned size, bool write, const void* place) {
  if (offset >= shared_bytes || offset + size > shared_bytes) {
    fail("shared access out of bounds", offset);
  }
  if (offset & (size - 1)) fail("misaligned shared access", offset);
  const short me = position.thread;
  for (Shadow *s = shadows + offset / 2, *end = s + size / 2; s < end; ++s) {
    if (s->written == kInFlight) fail("race with an asynchronous copy", offset);
    if (s->written == epoch && s->writer != me) fail("race with a write", offset);
    if (write) {
      if (s->read == epoch && s->reader != me) fail("race with a read", offset);
      s->written = epoch;
      s->writer = me;
    } else {
      if (s->written == kNever) fail("read of shared memory that was never written", offset);
      s->reader = s->read == epoch && s->reader != me ? kSeveral : me;
      s->read = epoch;
    }
  }
  if (counting) {
    banks.record(place, me, offset, size);
    ++shared_accesses;
  }
  return shared + offset;
}

void mark_written(unsigned offset, unsigned when) {
  for (int i = 0; i < 8; ++i) shadows[offset / 2 + i].written = when;
}

// Gives every thread a turn until all are at one barrier. Returns whether there is more to run.
bool run_to_barrier(const std::vector<unsigned>& order) {
  for (bool progress = true; progress;) {
    progress = false;
    for (unsigned thread : order) {
      if (fibers[thread].state != Fiber::kReady) continue;
      position.thread = thread;
      transfer(scheduler, fibers[thread].resume);
      if (*fault) return false;
      progress = true;
    }
  }
  bank_conflicts += banks.settle();
  for (unsigned thread : order) {
    position.thread = thread;
    const Fiber::State state = fibers[thread].state;
    if (state == Fiber::kInWarp) describe("part of a warp skips a collective", 0);
    else if (state != fibers[0].state) describe("part of a block skips a barrier", 0);
  }
  return !*fault && fibers[0].state == Fiber::kAtBarrier;
}

void run_block(const std::vector<unsigned>& order) {
  memset(shared, 0xff, shared_bytes);  // NaN in every type.
  memset(shadows, 0, shared_bytes / 2 * sizeof(Shadow));
  for (unsigned thread : order) {
    memcpy(fibers[thread].resume, fibers[thread].start, sizeof(Context));
    fibers[thread].copies.clear();
    fibers[thread].groups = warps[thread / 32].arrived = 0;
  }
  unsigned latest[kMaxThreads / 32];  // Of each warp. Its lanes form a ring, in the given order.
  for (unsigned thread : order) latest[thread / 32] = thread;
  for (unsigned thread : order) fibers[std::exchange(latest[thread / 32], thread)].next_lane = thread;
  epoch = kNever;
  do {
    ++epoch;
    for (unsigned thread : order) fibers[thread].state = Fiber::kReady;
  } while (run_to_barrier(order));
}

}  // namespace

void* access(const void* address, unsigned size, bool write) {
  const uintptr_t at = reinterpret_cast<uintptr_t>(address);
  if (at >> 61 >= 2) return global_access(at, size, write);
  return shared_access(at - kSharedBase, size, write, __builtin_return_address(0));
}

void barrier() { block_on(Fiber::kAtBarrier); }

void collective(Collective kind, Registers& registers) {
  Warp& warp = warps[position.thread / 32];
  if (warp.arrived && warp.kind != kind) fail("a warp's lanes make different collectives", kind);
  warp.kind = kind;
  warp.lanes[position.thread % 32] = &registers;
  if (++warp.arrived < 32) return block_on(Fiber::kInWarp);
  perform(kind, warp.lanes);
  warp.arrived = 0;
  Fiber* const lanes = fibers + position.thread / 32 * 32;
  for (int lane = 0; lane < 32; ++lane) lanes[lane].state = Fiber::kReady;
}

void cp_async(void* to, const void* from, bool read) {
  Fiber& fiber = fibers[position.thread];
  const uintptr_t offset = reinterpret_cast<uintptr_t>(to) - kSharedBase;
  const uintptr_t source = reinterpret_cast<uintptr_t>(from);
  shared_access(offset, 16, true, __builtin_return_address(0));
  mark_written(offset, kInFlight);
  Copy copy = {unsigned(offset), fiber.groups, {}};
  if (read) memcpy(copy.bytes, global_access(source, 16, false), 16);
  else if (source % 16) fail("misaligned global access", source & ~kGlobalBit);
  fiber.copies.push_back(copy);
}

void cp_async_commit() { ++fibers[position.thread].groups; }

void cp_async_wait(unsigned pending) {
  Fiber& fiber = fibers[position.thread];
  for (auto& copies = fiber.copies; !copies.empty(); copies.pop_front()) {
    if (copies.front().group + pending >= fiber.groups) break;
    memcpy(shared + copies.front().offset, copies.front().bytes, 16);
    mark_written(copies.front().offset, epoch);
  }
}

// Only so that a wait ends. It has nothing to do with time.
long long tick() {
  static long long ticks;
  return ticks += 1 << 20;
}

extern "C" {

void add_allocation(uintptr_t start, uintptr_t size) { allocations[start + size] = start; }

void remove_allocation(uintptr_t start, uintptr_t size) {
  allocations.erase(start + size);
  recent[0] = recent[1] = {};
}

bool holds(uintptr_t start, uintptr_t size) { return is_allocated(start, size); }

// Returns the first fault, or an empty string. Blocks take turns to run their threads forwards,
// backwards and shuffled, and every other launch runs its blocks backwards.
const char* launch(void (*body)(void**), void** arguments, unsigned blocks, unsigned threads,
                   unsigned dynamic_shared_bytes, unsigned seed) {
  for (; fibers_made < threads; ++fibers_made) make_fiber();
  kernel = body;
  kernel_arguments = arguments;
  shared_bytes = dynamic_shared_bytes;
  *fault = 0;
  std::minstd_rand random(seed + 1);
  std::vector<unsigned> order(threads);
  for (unsigned i = 0; i < blocks && !*fault; ++i) {
    std::iota(order.begin(), order.end(), 0);
    if ((seed + i) % 3 == 1) std::reverse(order.begin(), order.end());
    if ((seed + i) % 3 == 2) std::shuffle(order.begin(), order.end(), random);
    position = {0, seed % 2 ? blocks - 1 - i : i, blocks};
    run_block(order);
  }
  banks.settle();
  return fault;
}

}  // extern "C"

}  // namespace machine
