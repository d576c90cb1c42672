#include "kernels/cpu/native/graph/schedule.h"

#include <map>

#include "kernels/cpu/native/crew.h"

namespace kp::graph {
namespace {

template <class Body>
void each_view(Instruction& instruction, const Body& body) {
  for (View& operand : instruction.operands) body(operand);
  body(instruction.result);
}

Tensor tensor_at(void* data, const Shape& strides) {
  Tensor tensor{data};
  std::copy(strides.begin(), strides.end(), tensor.strides);
  return tensor;
}

// The elements that a buffer takes. Buffers that start at one offset in a page would fall into the
// same sets of a cache, so each takes an odd number of lines more than a whole number of pages.
Index room_for(Index size) {
  constexpr Index kLine = kCacheLine / sizeof(float), kPage = 4096 / sizeof(float);
  return size < kPage ? round_up(size, kLine) : round_up(size, kPage) + 17 * kLine;
}

}  // namespace

float* Schedule::address(const Memory& memory, const View& view) const {
  return static_cast<float*>(std::size_t(view.buffer) < tensors_ ? memory.tensors[view.buffer] : memory.arena) + view.offset;
}

void Schedule::run(const Memory& memory, std::size_t first, std::size_t end, const std::function<void()>& after_each) const {
  const Scratch scratch(scratch_bytes_, threads_);
  for (std::size_t index = first; index < end; ++index)
    require(bool(instructions_.at(index).runner), "the host must run a layer that has no runner");
  Tensor inputs[Chain::kMostTerms];
  in_one_region(threads_, first, std::max(first, end), [&](std::size_t index) {
    const Instruction& step = instructions_[index];
    for (std::size_t i = 0; i < step.operands.size(); ++i) inputs[i].data = address(memory, step.operands[i]);
    for (std::size_t i = 0; i < step.arguments.size(); ++i) {
      const auto& [operand, offset, strides] = step.arguments[i];
      inputs[i] = operand < 0 ? Tensor{} : tensor_at(reinterpret_cast<std::byte*>(address(memory, step.operands[operand])) + offset, strides);
    }
    const Tensor result = tensor_at(address(memory, step.result), step.result_strides);
    if (step.adds) step.runner->run_adding(inputs, address(memory, step.operands.back()), &result, scratch.get());
    else step.runner->run(inputs, &result, scratch.get());
    if (after_each) after_each();
  });
}

View ScheduleBuilder::allocate(const Form& form) {
  buffers_.push_back({elements(form.shape)});
  return {form, int(buffers_.size()) - 1};
}

bool ScheduleBuilder::add_to_latest(const View& result, const View& residual) {
  Instruction& latest = instructions_.back();
  if (latest.result.buffer != result.buffer || latest.adds || !latest.runner || !latest.runner->adds()) return false;
  if (residual.buffer == result.buffer || residual.shape != result.shape || !same_strides(residual, result)) return false;
  latest.operands.push_back(residual);
  return latest.adds = true;
}

bool ScheduleBuilder::relocate(const View& from, const View& to) {
  Buffer& buffer = buffers_[from.buffer];
  const bool whole = buffer.size == elements(from.shape) && is_dense(from, order_of(from));
  if (!in_arena(from.buffer) || buffer.parent >= 0 || !whole || !same_strides(from, to)) return false;
  buffer.parent = to.buffer, buffer.offset = to.offset;
  return true;
}

// The buffer of an operand that the instruction may overwrite with its result, or -1.
int ScheduleBuilder::overwritten_by(int index) const {
  const Instruction& instruction = instructions_[index];
  const View& result = instruction.result;
  const Index size = buffers_[result.buffer].size;
  if (!instruction.in_place || size != elements(result.shape)) return -1;
  for (const View& operand : instruction.operands) {
    const auto agrees = [&](const View& other) {
      return other.buffer != operand.buffer || (other.shape == result.shape && same_strides(other, result));
    };
    const Buffer& buffer = buffers_[operand.buffer];
    if (in_arena(operand.buffer) && buffer.last == index && buffer.size == size &&
        std::all_of(instruction.operands.begin(), instruction.operands.end(), agrees))
      return operand.buffer;
  }
  return -1;
}

// Each buffer takes the lowest gap that it fits, which keeps the memory in use small enough to stay
// in a cache. Returns the arena's elements.
Index ScheduleBuilder::lay_out() {
  std::map<Index, int> live;  // By offset.
  Index extent = 0;
  for (int index = 0; index < int(instructions_.size()); ++index) {
    const int written = instructions_[index].result.buffer;
    Buffer& buffer = buffers_[written];
    if (!in_arena(written) || buffer.first != index) continue;
    for (auto each = live.begin(); each != live.end();) each = buffers_[each->second].last < index ? live.erase(each) : std::next(each);
    if (const int operand = overwritten_by(index); operand >= 0) {
      buffer.offset = buffers_[operand].offset;
    } else {
      for (const auto& [offset, other] : live) {
        if (buffer.offset + room_for(buffer.size) <= offset) break;
        buffer.offset = offset + room_for(buffers_[other].size);
      }
    }
    live[buffer.offset] = written;
    extent = std::max(extent, buffer.offset + buffer.size);
  }
  return extent;
}

Schedule ScheduleBuilder::finish(std::vector<Form> outputs, int threads) && {
  for (int index = 0; index < int(instructions_.size()); ++index) {
    each_view(instructions_[index], [&](View& view) {
      for (; buffers_[view.buffer].parent >= 0; view.buffer = buffers_[view.buffer].parent) view.offset += buffers_[view.buffer].offset;
      Buffer& buffer = buffers_[view.buffer];
      if (buffer.first < 0) buffer.first = index;
      buffer.last = index;
    });
  }
  Schedule schedule;
  schedule.threads_ = threads;
  schedule.arena_bytes_ = lay_out() * Index(sizeof(float));
  for (Instruction& instruction : instructions_) {
    each_view(instruction, [&](View& view) {
      if (in_arena(view.buffer)) view.offset += buffers_[view.buffer].offset, view.buffer = int(tensors_);
    });
    if (instruction.runner) schedule.scratch_bytes_ = std::max(schedule.scratch_bytes_, instruction.runner->workspace());
  }
  schedule.instructions_ = std::move(instructions_), schedule.outputs_ = std::move(outputs), schedule.tensors_ = tensors_;
  return schedule;
}

}  // namespace kp::graph
