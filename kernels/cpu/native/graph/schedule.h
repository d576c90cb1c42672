// A graph planned for one size: a list of runners, and the place of each of their operands.
#pragma once

#include <functional>

#include "kernels/cpu/native/graph/passes.h"

namespace kp::graph {

// One of a runner's inputs: an operand, as the runner's problem sees it.
struct Argument {
  int operand = -1;  // -1 for an input that is absent.
  Index offset = 0;  // In bytes.
  Shape strides = {};
};

struct Instruction {
  int node;  // The last node whose work it does.
  const char* name;
  std::shared_ptr<const Runner> runner;  // Null for a layer that the host runs itself.
  std::vector<View> operands;
  View result;
  std::vector<Argument> arguments = {};  // If empty, the operands' addresses.
  Shape result_strides = {};             // As the runner's problem sees them.
  bool in_place = false;                 // Whether the result may lie exactly over an operand.
  bool adds = false;                     // Whether the last operand is a residual, for `run_adding`.
};

// It is immutable: any number of threads may run it, each with an arena of its own.
class Schedule {
 public:
  // The memory of one call. Outputs overlap nothing.
  struct Memory {
    std::byte* arena;       // Of `arena_bytes()`, on a cache-line boundary.
    void* const* tensors;   // The inputs, and then the outputs.
  };

  const std::vector<Instruction>& instructions() const { return instructions_; }
  const std::vector<Form>& outputs() const { return outputs_; }
  std::size_t tensors() const { return tensors_; }
  Index arena_bytes() const { return arena_bytes_; }

  // Runs the instructions from `first` up to `end`, which must all have runners. `after_each`
  // is called on any of the threads, and must not throw.
  void run(const Memory&, std::size_t first, std::size_t end, const std::function<void()>& after_each = {}) const;
  float* address(const Memory&, const View&) const;

 private:
  friend class ScheduleBuilder;

  std::vector<Instruction> instructions_;
  std::vector<Form> outputs_;
  std::size_t tensors_ = 0;  // A view of a buffer with this number lies in the arena.
  int threads_ = 1;
  Index arena_bytes_ = 0, scratch_bytes_ = 0;
};

// Collects instructions on buffers that have no place yet, and then lays the buffers out.
class ScheduleBuilder {
 public:
  // The first buffers are the host's: its inputs, and then its outputs.
  explicit ScheduleBuilder(std::size_t tensors) : tensors_(tensors), buffers_(tensors) {}

  View allocate(const Form&);
  void add(Instruction instruction) { instructions_.push_back(std::move(instruction)); }

  // Has the latest instruction add `residual` to its result, if that is `result` and its runner can.
  bool add_to_latest(const View& result, const View& residual);

  // Saves a copy where it can: if `from` is a whole buffer of the arena, laid out as `to` is, it
  // is moved there for all its readers and writers.
  bool relocate(const View& from, const View& to);

  Schedule finish(std::vector<Form> outputs, int threads) &&;

 private:
  struct Buffer {
    Index size = 0;
    int parent = -1;   // The buffer that it has been moved into.
    Index offset = 0;  // In its parent, or else in the arena.
    int first = -1, last = -1;  // The instructions that use it.
  };

  bool in_arena(int buffer) const { return std::size_t(buffer) >= tensors_; }
  int overwritten_by(int instruction) const;
  Index lay_out();

  std::size_t tensors_;
  std::vector<Buffer> buffers_;
  std::vector<Instruction> instructions_;
};

}  // namespace kp::graph
