#include "kernels/cpu/native/own_pool.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <thread>

#include "kernels/cpu/native/memory.h"

namespace kp {
namespace {

// Where one thread waits for another. Waking a sleeper takes longer than many a kernel does, so it
// first stays awake for a while, during which it offers its core to any other thread that wants it.
class Bell {
 public:
  template <class Condition>
  void wait_until(const Condition& holds) {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::microseconds kAwake(200);
    for (const auto end = Clock::now() + kAwake; Clock::now() < end; std::this_thread::yield())
      for (int look = 0; look < 1000; ++look)
        if (holds()) return;
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    rung_.wait(lock, holds);
    --sleepers_;
  }

  // After the condition has come to hold. Either the waiter sees that, or this sees the waiter.
  void ring() {
    if (!sleepers_) return;
    mutex_.lock(), mutex_.unlock();
    rung_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable rung_;
};

// One call of the pool. Each thread has a part of its own, and they share those that are left over.
struct Job {
  ThreadPool::Body body;
  const void* context;
  int parts;
  std::atomic<int> next_left_over;

  void work(int own_part) {
    body(context, own_part);
    for (int part; next_left_over < parts && (part = next_left_over++) < parts;) body(context, part);
  }
};

// A thread, which one caller at a time borrows.
class alignas(kCacheLine) Worker {
 public:
  Worker* next = nullptr;  // Among the idle ones, or among one caller's.

  // Null if the system has no thread to give.
  static Worker* start() {
    auto* worker = new (std::nothrow) Worker;
    // It inherits a full mask, so that the program's signals go to the program's threads.
    sigset_t all, before;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const bool started = worker && !pthread_create(&thread, nullptr, [](void* self) -> void* { static_cast<Worker*>(self)->serve(); }, worker);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (started) return pthread_detach(thread), worker;
    delete worker;
    return nullptr;
  }

  void post(Job& job, int part) {
    job_ = &job, part_ = part;
    state_ = kPosted;
    posted_.ring();
  }

  // Does what was posted, unless another thread has begun it. A caller tries this too, so a worker
  // that is asleep or has lost its core holds nobody up.
  void take() {
    State posted = kPosted;
    if (state_ != kPosted || !state_.compare_exchange_strong(posted, kTaken)) return;
    job_->work(part_);
    state_ = kIdle;
    finished_.ring();
  }

  void wait() {
    if (state_ != kIdle) finished_.wait_until([this] { return state_ == kIdle; });
  }

 private:
  enum State { kIdle, kPosted, kTaken };

  [[noreturn]] void serve() {
#ifdef __linux__
    // The caller that started it may be bound to one CPU, so it takes the main thread's as well.
    cpu_set_t own, main;
    if (!sched_getaffinity(0, sizeof own, &own) && !sched_getaffinity(getpid(), sizeof main, &main)) {
      CPU_OR(&own, &own, &main);
      sched_setaffinity(0, sizeof own, &own);
    }
    pthread_setname_np(pthread_self(), "kernelpick");
#endif
    for (;; take()) posted_.wait_until([this] { return state_ == kPosted; });
  }

  std::atomic<State> state_{kIdle};
  Job* job_ = nullptr;
  int part_ = 0;
  Bell posted_, finished_;
};

class OwnPool final : public ThreadPool {
 public:
  // It is never destroyed, because its threads never end.
  static OwnPool& get() {
    static OwnPool& pool = *new OwnPool;
    return pool;
  }

  void allow(int threads) {
    const std::lock_guard<std::mutex> lock(mutex_);
    most_busy_ = std::max(most_busy_, threads);
  }

  void run(int parts, Body body, const void* context) override {
    if (parts < 1) return;
    const Team team = borrow(parts - 1);
    Job job{body, context, parts, team.size + 1};
    int part = 0;
    for (Worker* worker = team.first; worker; worker = worker->next) worker->post(job, ++part);
    job.work(0);
    for (Worker* worker = team.first; worker; worker = worker->next) worker->take();
    for (Worker* worker = team.first; worker; worker = worker->next) worker->wait();
    give_back(team);
  }

 private:
  struct Team {
    Worker *first = nullptr, *last = nullptr;
    int size = 0;
  };

  // A child has none of the workers, and none of the other callers.
  OwnPool() {
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                   [] { get().idle_ = nullptr, get().busy_ = 0, get().mutex_.unlock(); });
  }

  // Workers keep their order, so a lone caller's part finds its data in the same core's cache each time.
  Team borrow(int wanted) {
    const std::lock_guard<std::mutex> lock(mutex_);
    Team team;
    for (++busy_; team.size < wanted && busy_ < most_busy_ && (idle_ || (idle_ = Worker::start())); ++busy_, ++team.size) {
      Worker* const worker = idle_;
      idle_ = worker->next, worker->next = nullptr;
      (team.last ? team.last->next : team.first) = worker;
      team.last = worker;
    }
    return team;
  }

  void give_back(const Team& team) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (team.last) team.last->next = idle_, idle_ = team.first;
    busy_ -= team.size + 1;
  }

  std::mutex mutex_;
  Worker* idle_ = nullptr;
  int busy_ = 0, most_busy_ = 1;
};

}  // namespace

ThreadPool& own_pool(int threads) {
  OwnPool::get().allow(threads);
  return OwnPool::get();
}

}  // namespace kp
