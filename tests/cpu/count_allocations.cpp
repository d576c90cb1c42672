// Preloaded, it counts the bytes that anything in the process asks glibc for.
#include <atomic>
#include <cstddef>

static std::atomic<std::size_t> total;

extern "C" {
void* __libc_malloc(std::size_t);
void* __libc_calloc(std::size_t, std::size_t);
void* __libc_memalign(std::size_t, std::size_t);

std::size_t allocated_bytes() { return total; }
void* malloc(std::size_t size) { return total += size, __libc_malloc(size); }
void* calloc(std::size_t count, std::size_t size) { return total += count * size, __libc_calloc(count, size); }
int posix_memalign(void** memory, std::size_t alignment, std::size_t size) {
  total += size;
  return !(*memory = __libc_memalign(alignment, size));
}
}
