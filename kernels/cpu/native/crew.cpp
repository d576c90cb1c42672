#include "kernels/cpu/native/crew.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "kernels/cpu/native/memory.h"
#include "kernels/cpu/native/threads.h"

namespace kp {
namespace {

// Spins for some microseconds, and from then on offers the core to other threads.
template <class Condition>
void wait_until(const Condition& holds) {
  constexpr int kSpins = 256;
  for (int turn = 0; !holds();) {
    if (turn == kSpins) {
      std::this_thread::yield();
      continue;
    }
    ++turn;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

class Crew final : public ThreadPool {
 public:
  explicit Crew(int size) : posts_(size) {}

  // Each of the host's threads calls this. The first leads, so it works in whatever order they come.
  void join(int place, const std::function<void()>& work) {
    if (led_.exchange(true)) return serve(place);
    const UsingPool own(*this);
    leader_ = place;
    work();
    for (Post& post : posts_) post.state.store(kDismissed, std::memory_order_release);
  }

  void run(int parts, Body body, const void* context) override {
    const int posted = std::min<int>(parts, posts_.size());
    body_ = body, context_ = context;
    unfinished_.store(posted, std::memory_order_relaxed);
    for (int part = 0; part < posted; ++part) posts_[part].state.store(kPosted, std::memory_order_release);
    for (int part = posted; part < parts; ++part) body(context, part);
    for (int turn = 0; turn < posted; ++turn) take((leader_ + turn) % posted);
    wait_until([&] { return !unfinished_.load(std::memory_order_acquire); });
  }

 private:
  enum State { kIdle, kPosted, kDismissed };
  struct alignas(kCacheLine) Post {
    std::atomic<State> state{kIdle};
  };

  void serve(int place) {
    for (State state;; take(place)) {
      wait_until([&] { return (state = posts_[place].state.load(std::memory_order_relaxed)) != kIdle; });
      if (state == kDismissed) return;
    }
  }

  // Runs that part, unless another thread has begun it.
  void take(int part) {
    State posted = kPosted;
    std::atomic<State>& state = posts_[part].state;
    if (state.load(std::memory_order_relaxed) != kPosted || !state.compare_exchange_strong(posted, kIdle, std::memory_order_acquire)) return;
    body_(context_, part);
    unfinished_.fetch_sub(1, std::memory_order_release);
  }

  std::vector<Post> posts_;
  std::atomic<bool> led_{false};
  int leader_ = 0;
  Body body_ = nullptr;
  const void* context_ = nullptr;
  alignas(kCacheLine) std::atomic<int> unfinished_{0};
};

// Passes calls on to the host's pool, and notes that there was one.
struct Watched final : ThreadPool {
  ThreadPool& host = current_pool();
  bool used = false;

  void run(int parts, Body body, const void* context) override { used = true, host.run(parts, body, context); }
};

}  // namespace

void in_one_region(int threads, std::size_t first, std::size_t end, const std::function<void(std::size_t)>& step) {
  Watched watched;
  for (const UsingPool watching(watched); first < end && !watched.used;) step(first++);
  if (first == end) return;
  Crew crew(threads);
  const std::function<void()> rest = [&] {
    while (first < end) step(first++);
  };
  parallel(threads, [&](int place) { crew.join(place, rest); });
}

}  // namespace kp
