#include "src/onnxruntime/counting.h"

#include <atomic>
#include <condition_variable>
#include <set>
#include <thread>
#include <utility>

#include "kernels/cpu/native/host.h"

namespace kp::onnx {

int count_threads(ThreadPool& pool) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kQuiet = std::chrono::milliseconds(10);
  std::mutex counting;
  int count = 0;
  Clock::time_point deadline = Clock::time_point::max();
  const UsingPool lent(pool);
  parallel(kMostThreads, [&](int) {
    std::unique_lock<std::mutex> lock(counting);
    if (Clock::now() >= deadline) return;
    ++count, deadline = Clock::now() + kQuiet;
    // No thread leaves before the last deadline, so none is counted twice.
    for (Clock::time_point until; (until = deadline) > Clock::now(); lock.lock()) lock.unlock(), std::this_thread::sleep_until(until);
  });
  return count;
}

void Lookout::lend(const std::function<void()>& work) {
  const UsingPool lent(*this);
  if (counted_ > 1) return work();
  // Work for one thread never calls the pool. So it goes inside a call, to which a second may come.
  std::exception_ptr failure;
  bool done = false;
  const auto body = [&, caller = std::this_thread::get_id()] {
    if (std::this_thread::get_id() != caller || std::exchange(done, true)) return;
    inside_ = true;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    inside_ = false;
  };
  run(1, [](const void* f, int) { (*static_cast<decltype(body)*>(f))(); }, &body);
  if (!done) seen_ = 2, body();
  if (failure) std::rethrow_exception(failure);
}

void Lookout::run(int parts, Body body, const void* context) {
  if (inside_) {
    for (int part = 0; part < parts; ++part) body(context, part);
    return;
  }
  if (parts < counted_) return pool_.run(parts, body, context);
  static std::atomic<std::size_t> calls{0};
  std::atomic<int> threads{0};
  const auto watched = [&, call = ++calls](int part) {
    thread_local std::size_t latest = 0;
    if (std::exchange(latest, call) != call) ++threads;
    if (part < parts) body(context, part);
  };
  const UsingPool lent(pool_);
  parallel(parts + 1, watched);
  seen_ = std::max<int>(seen_, threads);
}

}  // namespace kp::onnx
