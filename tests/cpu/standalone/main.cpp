// Plans and runs what test_builds.py writes to its input, and writes back each result.
// Every array has a block of exactly its size, so that a sanitizer sees any access beyond it.
#include <iostream>

#include "runtime.h"

namespace kp::KP_ISA {
extern const Catalog catalog;
}

using namespace kp;

namespace {

Index number() {
  Index value = 0;
  std::cin.read(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

struct Bytes {
  Index size = number();
  Buffer<char> memory = size ? exactly<char>(size) : nullptr;

  Bytes() { std::cin.read(memory.get(), size); }

  template <class T>
  static Buffer<T> exactly(Index size) {
    void* memory;
    if (posix_memalign(&memory, kCacheLine, size)) throw std::bad_alloc();
    return Buffer<T>(static_cast<T*>(memory));
  }
};

struct Stacked {
  Bytes bytes;
  Stack stack{bytes.memory.get(), number(), number()};
};

void reply(const Bytes& result) { std::cout.write(result.memory.get(), result.size).flush(); }

void convolve(const std::string& algorithm, const Spec& common) {
  const Bytes weight;
  const ConvSpec spec{common,   number(), number(), number(),      number(),      number(), number(),
                      number(), number(), number(), number(),      number(),      number(), number(),
                      number(), number(), number(), number() != 0, number() != 0, weight.memory.get()};
  const auto op = KP_ISA::catalog.conv(algorithm, spec);
  const Bytes x, residual, y;
  op->run(x.memory.get(), residual.memory.get(), y.memory.get(), Bytes::exactly<std::byte>(op->workspace()).get());
  reply(y);
}

void multiply(const std::string& algorithm, const Spec& common) {
  const Stacked weight;
  const MatmulSpec spec{common, number(), number(), number(), number(), number() != 0, number() != 0, weight.stack};
  const auto op = KP_ISA::catalog.matmul(algorithm, spec);
  const Stacked a, b;
  const Bytes c;
  op->run(a.stack, b.stack, c.memory.get(), Bytes::exactly<std::byte>(op->workspace()).get());
  reply(c);
}

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  while (const Index op = number()) {
    const Bytes name, bias;
    Spec common{Dtype(number()), Activation(number()), int(number()), std::vector<int>(number()),
                bias.memory.get(), std::make_shared<Weights>()};
    for (int& value : common.tuning) value = int(number());
    (op == 1 ? convolve : multiply)(std::string(name.memory.get(), name.size), common);
  }
}
