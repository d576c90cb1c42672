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
  // Trees of one depth that are walked in step. Each is filled out to a complete tree, and together
  // they are numbered as in a heap: the roots of n trees are n to 2n - 1, and the children of node i
  // are 2i and 2i + 1. So no node holds a link, and the upper levels share a few cache lines.
  struct Group {
    int trees, depth;
    std::size_t first_tree, first_split, first_end;  // Where it starts in the arrays below.
  };
  struct Tree;

  void add_group(const Tree* trees, int count, const std::vector<std::int16_t>& splits, const std::vector<std::uint32_t>& payloads);

  // Calls reach(the tree's place in the group, its entry of ends_) for each tree.
  template <class Reach>
  void walk(const Group& group, const Row& row, const Reach& reach) const;

  std::vector<Group> groups_;
  std::vector<std::uint8_t> features_;
  std::vector<std::uint32_t> last_left_;  // The highest key that goes left.
  // The bottom level. It holds a leaf's value or, if there are several, its number within its tree.
  std::vector<std::uint16_t> ends_;
  std::vector<std::size_t> first_leaves_;  // Where each tree's values start in leaves_.
  std::vector<std::int16_t> leaves_;
  double unit_;
  std::size_t inputs_, outputs_;
};

}  // namespace kp
