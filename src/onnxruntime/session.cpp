#include "src/onnxruntime/session.h"

#include <system_error>

#include "kernels/cpu/native/host.h"

namespace kp::onnx {

Session::Session(const Settings& settings, Log log) : log(log), settings_(settings) {
  if (settings.trace.empty()) return;
  trace_.reset(std::fopen(settings.trace.c_str(), "ae"));
  if (!trace_) throw std::system_error(errno, std::generic_category(), "cannot open the trace " + settings.trace);
}

std::shared_ptr<const Selector> Session::selector_for(ThreadPool& pool) {
  const std::lock_guard<std::mutex> lock(opening_);
  if (selector_ && selector_->device().threads >= threads_seen_) return selector_;
  const int threads = settings_.threads ? settings_.threads : std::max(count_threads(pool), threads_seen_);
  selector_ = Selector::open_bytes(host_device(threads), settings_.bundle);
  log.write(abi::Level::info, "selects for the device " + selector_->device().name);
  for (const std::string& warning : selector_->warnings()) log.write(abi::Level::warning, "warns: " + warning);
  return selector_;
}

void Session::compute(ThreadPool& pool, const std::function<void(const Selector&)>& work) {
  const std::shared_ptr<const Selector> selector = selector_for(pool);
  if (settings_.threads) {
    const UsingPool lent(pool);
    return work(*selector);
  }
  Lookout lookout(pool, selector->device().threads);
  lookout.lend([&] { work(*selector); });
  const std::lock_guard<std::mutex> lock(opening_);
  threads_seen_ = std::max(threads_seen_, std::min(lookout.seen(), kMostThreads));
}

void Session::trace(const std::string& lines) {
  if (std::fwrite(lines.data(), 1, lines.size(), trace_.get()) < lines.size() || std::fflush(trace_.get()))
    throw std::system_error(errno, std::generic_category(), "cannot write the trace " + settings_.trace);
}

}  // namespace kp::onnx
