// What all our nodes in one of ONNX Runtime's sessions share.
#pragma once

#include <cstdio>

#include "selector/native/selector.h"
#include "src/onnxruntime/arenas.h"
#include "src/onnxruntime/counting.h"
#include "src/onnxruntime/runtime.h"

namespace kp::onnx {

// From the session's configuration entries.
struct Settings {
  std::string bundle;  // Its bytes, or none.
  std::string trace;   // The path of a file that gets a line for each layer that runs, or none.
  int threads = 0;     // 0 if they are to be counted.

  bool operator==(const Settings& other) const { return bundle == other.bundle && trace == other.trace && threads == other.threads; }
};

class Session {
 public:
  // The settings must outlive it.
  Session(const Settings&, Log);

  // Calls work(selector) with the pool lent to it. The selector's device has the pool's threads.
  void compute(ThreadPool&, const std::function<void(const Selector&)>& work);

  bool traces() const { return bool(trace_); }
  void trace(const std::string& lines);

  const Log log;
  Arenas arenas;

 private:
  std::shared_ptr<const Selector> selector_for(ThreadPool&);

  const Settings& settings_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> trace_{nullptr, std::fclose};
  std::mutex opening_;
  std::shared_ptr<const Selector> selector_;
  int threads_seen_ = 0;
};

}  // namespace kp::onnx
