// Keeps a host's threads in one parallel region through many calls of `parallel`.
//
// Handing a part to a thread that stands by is quicker than opening a region. And a part that its
// thread has not started is taken back, so a thread that has lost its core holds nobody up.
#pragma once

#include <functional>

namespace kp {

// Calls step(index) for each index from `first` up to `end`, in order. The steps must not throw.
// The region opens after the first step that asks for threads, so steps that need none wake none.
void in_one_region(int threads, std::size_t first, std::size_t end, const std::function<void(std::size_t)>& step);

}  // namespace kp
