// Where the kernels get their threads. The host lends a pool for as long as it calls them.
#pragma once

namespace kp {

class ThreadPool {
 public:
  using Body = void (*)(const void* context, int part);

  // Calls body(context, part) once for each part in [0, parts), and returns when all have.
  // Parts never wait for each other, so any number of threads gives the same result.
  virtual void run(int parts, Body body, const void* context) = 0;

  // How many other parts a part may take tasks from, once its own are done.
  static constexpr int kNeighbours = 7;
  int neighbours = kNeighbours;

 protected:
  ~ThreadPool() = default;
};

// While it lives, all that this thread plans or runs uses `pool`.
class UsingPool {
 public:
  explicit UsingPool(ThreadPool& pool);
  UsingPool(const UsingPool&) = delete;
  ~UsingPool();

 private:
  ThreadPool* outer_;
};

// Throws std::logic_error if the host has lent none.
ThreadPool& current_pool();

// Calls body(part) for each part in [0, parts), side by side. The body must not throw, and must not
// call `parallel` for more than one part.
template <class Body>
void parallel(int parts, const Body& body) {
  if (parts == 1) return body(0);
  current_pool().run(parts, [](const void* f, int part) { (*static_cast<const Body*>(f))(part); }, &body);
}

}  // namespace kp
