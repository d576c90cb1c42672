// A sum of regression trees.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "kernels/native/problem.h"

namespace kp {

constexpr std::size_t kMaxOutputs = 256;

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// A problem's features as integers that compare as the values do, which is quicker.
struct Row {
  std::uint32_t keys[Features::kMost];
  std::size_t count;

  Row(const float* values, std::size_t count);
};

// Trees follow one another, each in breadth-first order, with a feature of -1 marking a leaf. That
// fixes every node's children, so no file can describe a cycle or point outside the arrays.
// A leaf holds a whole multiple of `unit` for each output.
class Forest {
 public:
  Forest(const std::vector<std::int16_t>& splits, const std::vector<float>& thresholds,
         std::vector<std::int16_t> leaves, double unit, std::size_t inputs, std::size_t outputs);

  std::size_t inputs() const { return inputs_; }
  std::size_t outputs() const { return outputs_; }

  void predict(const Row& row, double* outputs) const;
  // Of a forest with one output.
  double predict(const Row& row) const;

 private:
  // A leaf is its own left child, and no feature reaches its threshold, which has the top 16 bits
  // set. The others hold its value or, if there are several, its number within the tree.
  struct Node {
    std::uint32_t threshold;
    std::uint16_t feature, to_left;  // The right child follows the left.
  };
  struct Tree {
    std::uint32_t root, first_leaf;
    int depth;
  };

  // Calls reach(tree, the low bits of its leaf) for each tree.
  template <class Reach>
  void walk(const Row& row, const Reach& reach) const;

  std::vector<Node> nodes_;
  std::vector<Tree> trees_;  // Deepest first.
  std::vector<std::int16_t> leaves_;
  double unit_;
  std::size_t inputs_, outputs_;
};

}  // namespace kp
