// Counts a pool's threads while some are busy, and prints the count and what a lookout sees later.
#include "src/onnxruntime/counting.cpp"

#include <cstdio>
#include <vector>

#include "kernels/cpu/native/threads.cpp"

// As in ONNX Runtime's, the caller works too, and each thread takes parts until none is left.
struct Pool final : kp::ThreadPool {
  int free_threads;

  void run(int parts, Body body, const void* context) override {
    std::atomic<int> next{0};
    const auto work = [&] {
      for (int part; (part = next++) < parts;) body(context, part);
    };
    std::vector<std::thread> others;
    while (int(others.size()) + 1 < std::min(parts, free_threads)) others.emplace_back(work);
    work();
    for (std::thread& other : others) other.join();
  }
};

int main(int, char** arguments) {
  Pool pool;
  pool.free_threads = std::atoi(arguments[1]);
  int counted = 0;
  for (int tries = 0; counted < pool.free_threads && tries < 100; ++tries) counted = kp::onnx::count_threads(pool);

  pool.free_threads = std::atoi(arguments[2]);
  kp::onnx::Lookout lookout(pool, counted);
  std::atomic<int> done{0};
  int calls = 0;
  for (; calls < 3 || (lookout.seen() == counted && counted < pool.free_threads && calls < 1000); ++calls)
    lookout.lend([&] { kp::parallel(counted, [&](int) { ++done, std::this_thread::sleep_for(std::chrono::milliseconds(5)); }); });
  std::printf("%d %d\n", counted, lookout.seen());
  return done != calls * counted;
}
