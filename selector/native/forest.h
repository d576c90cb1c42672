// A sum of regression trees whose leaves hold one value for each output.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <vector>

namespace kernelpick {

// Trees follow one another, each in breadth-first order, with a feature of -1 marking a leaf. That
// fixes every node's children, so no file can describe a cycle or point outside the arrays.
class Forest {
 public:
  static constexpr int kMaxDepth = 16;

  Forest(const std::vector<std::int16_t>& splits, const std::vector<float>& thresholds,
         std::vector<std::int16_t> leaves, std::size_t inputs, std::size_t outputs)
      : leaves_(std::move(leaves)), inputs_(inputs), outputs_(outputs) {
    std::size_t next_threshold = 0, next_leaf = 0;
    while (nodes_.size() < splits.size()) {
      roots_.push_back(nodes_.size());
      std::size_t end = nodes_.size() + 1;  // One past the last node that has a parent.
      for (int level = 0; nodes_.size() < end; ++level) {
        require(level <= kMaxDepth && end <= splits.size(), "a tree is too deep, or cut short");
        depth_ = std::max(depth_, level);
        for (const std::size_t level_end = end; nodes_.size() < level_end;) {
          const std::uint32_t self = nodes_.size();
          if (splits[self] < 0) {
            nodes_.push_back({kNever, 0, self, std::uint32_t(next_leaf++)});
            continue;
          }
          require(std::size_t(splits[self]) < inputs, "a tree reads an unknown feature");
          require(next_threshold < thresholds.size(), "a split has no threshold");
          nodes_.push_back({thresholds[next_threshold++], std::uint32_t(splits[self]),
                            std::uint32_t(end), 0});
          end += 2;
        }
      }
    }
    require(next_threshold == thresholds.size(), "a threshold has no split");
    require(next_leaf * outputs == leaves_.size(), "the leaves do not match the trees");
    require(inputs > 0 && outputs > 0 && roots_.size() < 65536, "the forest has no valid size");
  }

  std::size_t inputs() const { return inputs_; }
  std::size_t outputs() const { return outputs_; }

  // Adds each output's leaves to `sums`. Fewer than 2^16 trees cannot overflow them.
  void add(const float* features, std::int32_t* __restrict sums) const {
    // One walk is a chain of dependent loads. Several in step hide one another's latency.
    constexpr std::size_t kAbreast = 16;
    for (std::size_t first = 0; first < roots_.size(); first += kAbreast) {
      const std::size_t count = std::min(kAbreast, roots_.size() - first);
      std::uint32_t at[kAbreast];
      std::copy_n(&roots_[first], count, at);
      for (int level = 0; level < depth_; ++level) {
        for (std::size_t tree = 0; tree < count; ++tree) {
          const Node& node = nodes_[at[tree]];
          at[tree] = node.left + (features[node.feature] >= node.threshold);
        }
      }
      for (std::size_t tree = 0; tree < count; ++tree) {
        const std::int16_t* leaf = &leaves_[nodes_[at[tree]].leaf * outputs_];
        for (std::size_t output = 0; output < outputs_; ++output) sums[output] += leaf[output];
      }
    }
  }

 private:
  // A leaf is its own left child, and no feature reaches its threshold.
  static constexpr float kNever = std::numeric_limits<float>::quiet_NaN();

  struct Node {
    float threshold;
    std::uint32_t feature, left, leaf;
  };

  static void require(bool holds, const char* otherwise) {
    if (!holds) throw std::invalid_argument(otherwise);
  }

  std::vector<Node> nodes_;
  std::vector<std::uint32_t> roots_;
  std::vector<std::int16_t> leaves_;
  std::size_t inputs_, outputs_;
  int depth_ = 0;
};

}  // namespace kernelpick
