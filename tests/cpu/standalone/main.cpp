// Plans and runs what test_builds.py writes to its input, and writes back each result.
// Every array has a block of exactly its size, so that a sanitizer sees any access beyond it.
#include <iostream>
#include <map>
#include <thread>

#include "kernels/cpu/native/catalog.h"
#include "kernels/cpu/native/threads.h"

using namespace kp;

namespace {

Index number() {
  Index value = 0;
  std::cin.read(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

std::string text() {
  std::string value(number(), 0);
  std::cin.read(value.data(), value.size());
  return value;
}

Buffer<std::byte> exactly(Index size) {
  void* memory;
  if (posix_memalign(&memory, kCacheLine, size)) throw std::bad_alloc();
  return Buffer<std::byte>(static_cast<std::byte*>(memory));
}

struct Array {
  Index size = number();
  Buffer<std::byte> memory = size ? exactly(size) : nullptr;
  Tensor tensor{memory.get()};

  Array() {
    std::cin.read(static_cast<char*>(tensor.data), size);
    for (Index axis = 0, axes = number(); axis < axes; ++axis) tensor.strides[axis] = number();
  }
};

// Each field comes as its bytes: text, integers or a double.
struct SentFields final : Fields {
  std::map<std::string, std::string> bytes;

  SentFields() {
    for (Index count = number(); count; --count) {
      const std::string name = ::text();
      bytes[name] = ::text();
    }
  }
  void read(const char* name, Index* values, int count) const override {
    bytes.at(name).copy(reinterpret_cast<char*>(values), count * sizeof(Index));
  }
  std::string_view text(const char* name) const override { return bytes.at(name); }
  double real(const char* name) const override {
    double value = 0;
    bytes.at(name).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }
};

// A host's own threads. They are fewer than a kernel may ask for, and take their parts backwards.
struct TwoThreads final : ThreadPool {
  void run(int parts, Body body, const void* context) override {
    const auto every_other = [=](int last) {
      for (int part = last; part >= 0; part -= 2) body(context, part);
    };
    std::thread other(every_other, parts - 2);
    every_other(parts - 1);
    other.join();
  }
};

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  TwoThreads pool;
  const UsingPool threads(pool);
  for (std::string kernel; !(kernel = text()).empty();) {
    const SentFields fields;
    const Device device{"standalone", "cpu", catalogs().front().isa, int(number()), number() ? host_capabilities() : 0};
    std::unique_ptr<Runner> runner;
    {
      const Array weight, bias;  // A runner that kept them would read freed memory.
      const Constants constants{weight.tensor, bias.tensor, activation_named(text())};
      runner = plan(kernel, *read_problem(fields.text("op"), fields), device, constants);
    }
    const std::vector<Array> arrays(number());
    std::vector<Tensor> tensors;
    for (const Array& array : arrays) tensors.push_back(array.tensor);
    runner->run(tensors.data(), &tensors.back(), exactly(runner->workspace()).get());
    std::cout.write(static_cast<char*>(tensors.back().data), arrays.back().size).flush();
  }
}
