// The program in one of our ONNX nodes, read and checked. docs/onnx-operator.md defines it.
#pragma once

#include <string>

#include "kernels/cpu/native/graph/graph.h"

namespace kp::onnx {

// The newest version of the node's format.
constexpr int kFormatVersion = 1;

// An integer as it was written, or the value of an earlier line.
struct Operand {
  Index number;
  bool is_line;
};

// One of its three values is set, as its name decides.
struct Option {
  std::string_view name;
  std::vector<Operand> integers = {};  // A residual is here too.
  std::vector<float> reals = {};
  std::string_view word = {};
};

// Names and words are views of static text.
struct Line {
  std::string_view name;
  std::vector<Operand> operands = {};
  std::vector<Option> options = {};
  enum Gives { tensor, size, nothing } gives = tensor;
  int input = -1;   // Which of the node's inputs it is, if any.
  int readers = 0;  // Of its elements: `dim` does not count.

  // Null if it was left out.
  const Option* option(std::string_view name) const;
};

// Every line has the operands and options that its operation takes, and of the right kinds. What
// depends on sizes is checked by `lower` (lowering.h).
class Program {
 public:
  static constexpr std::size_t kMostBytes = 16 << 20;

  // Throws std::invalid_argument, with the line and the cause.
  explicit Program(std::string_view text);

  const std::vector<Line>& lines() const { return lines_; }
  int inputs() const { return int(holds_sizes_.size()); }
  int outputs() const { return outputs_; }
  // Whether an `element` line reads that input, whose values then decide sizes.
  bool holds_sizes(int input) const { return holds_sizes_[input]; }

 private:
  void add(std::string_view text);

  std::vector<Line> lines_;
  std::vector<bool> holds_sizes_;
  int outputs_ = 0;
};

// Throws std::invalid_argument.
[[noreturn]] void refuse(const std::string& rule);

}  // namespace kp::onnx
