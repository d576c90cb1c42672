#include "src/onnxruntime/arenas.h"

#include <utility>

namespace kp::onnx {
namespace {
constexpr std::size_t kRunsBetweenTrims = 64;
}

Arenas::Lease::Lease(Arenas& owner, Index bytes) : owner_(owner) {
  const std::lock_guard<std::mutex> lock(owner.lending_);
  if (!owner.idle_.empty()) arena_ = std::move(owner.idle_.back()), owner.idle_.pop_back();
  if (bytes > arena_.bytes) {
    // With room to spare once it grows, since sizes that vary tend to set new records.
    const Index room = arena_.bytes ? bytes + bytes / 4 : bytes;
    arena_ = {};
    arena_ = {allocate<std::byte>(room), room};
  }
  arena_.most_used = std::max(arena_.most_used, bytes);
  owner.idle_.reserve(owner.idle_.size() + owner.lent_ + 1);  // So that giving it back cannot fail.
  ++owner.lent_;
}

Arenas::Lease::~Lease() {
  const std::lock_guard<std::mutex> lock(owner_.lending_);
  --owner_.lent_;
  owner_.idle_.push_back(std::move(arena_));
  if (++owner_.leases_ >= kRunsBetweenTrims * owner_.nodes_) owner_.trim();
}

void Arenas::add_node() {
  const std::lock_guard<std::mutex> lock(lending_);
  ++nodes_;
}

void Arenas::trim() {
  idle_.erase(std::remove_if(idle_.begin(), idle_.end(), [](const Arena& each) { return each.most_used < each.bytes / 4; }), idle_.end());
  for (Arena& each : idle_) each.most_used = 0;
  leases_ = 0;
}

}  // namespace kp::onnx
