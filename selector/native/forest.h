// Sums of regression trees, and the kernels' scores that they give.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <stdexcept>
#include <vector>

namespace kernelpick {

constexpr std::size_t kMaxOutputs = 256;

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// Trees follow one another, each in breadth-first order, with a feature of -1 marking a leaf. That
// fixes every node's children, so no file can describe a cycle or point outside the arrays.
// A leaf holds a whole multiple of `unit` for each output.
class Forest {
 public:
  Forest(const std::vector<std::int16_t>& splits, const std::vector<float>& thresholds,
         std::vector<std::int16_t> leaves, double unit, std::size_t inputs, std::size_t outputs)
      : leaves_(std::move(leaves)), unit_(unit), inputs_(inputs), outputs_(outputs) {
    std::size_t next_threshold = 0, next_leaf = 0;
    while (nodes_.size() < splits.size()) {
      Tree tree{std::uint32_t(nodes_.size()), -1};
      for (std::size_t end = tree.root + 1; nodes_.size() < end;) {  // `end` nodes have a parent.
        require(++tree.depth <= kMaxDepth && end <= splits.size(), "a tree is too deep, or cut");
        for (const std::size_t level_end = end; nodes_.size() < level_end;) {
          const std::uint32_t self = nodes_.size();
          if (splits[self] < 0) {
            nodes_.push_back({kNever, 0, self, std::uint32_t(next_leaf++)});
            continue;
          }
          require(std::size_t(splits[self]) < inputs, "a tree reads an unknown feature");
          require(next_threshold < thresholds.size(), "a split has no threshold");
          nodes_.push_back(
              {thresholds[next_threshold++], std::uint32_t(splits[self]), std::uint32_t(end), 0});
          end += 2;
        }
      }
      trees_.push_back(tree);
    }
    require(next_threshold == thresholds.size(), "a threshold has no split");
    require(inputs > 0 && outputs > 0 && outputs <= kMaxOutputs, "a forest has no valid size");
    require(next_leaf * outputs == leaves_.size(), "the leaves do not match the trees");
    require(trees_.size() < 65536, "a forest has too many trees");  // Or sums could overflow.
    std::sort(trees_.begin(), trees_.end(), [](Tree a, Tree b) { return a.depth > b.depth; });
  }

  std::size_t inputs() const { return inputs_; }
  std::size_t outputs() const { return outputs_; }

  void predict(const float* features, double* outputs) const {
    std::int32_t sums[kMaxOutputs];
    std::fill_n(sums, outputs_, 0);
    // One walk is a chain of dependent loads. Several in step hide one another's latency.
    constexpr std::size_t kAbreast = 32;
    for (std::size_t first = 0; first < trees_.size(); first += kAbreast) {
      const std::size_t count = std::min(kAbreast, trees_.size() - first);
      std::uint32_t at[kAbreast];
      for (std::size_t tree = 0; tree < count; ++tree) at[tree] = trees_[first + tree].root;
      for (int level = trees_[first].depth; level > 0; --level) {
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
    for (std::size_t output = 0; output < outputs_; ++output) outputs[output] = unit_ * sums[output];
  }

 private:
  static constexpr int kMaxDepth = 16;
  // A leaf is its own left child, and no feature reaches its threshold.
  static constexpr float kNever = std::numeric_limits<float>::quiet_NaN();

  struct Node {
    float threshold;
    std::uint32_t feature, left, leaf;
  };
  struct Tree {
    std::uint32_t root;
    int depth;
  };

  std::vector<Node> nodes_;
  std::vector<Tree> trees_;
  std::vector<std::int16_t> leaves_;
  double unit_;
  std::size_t inputs_, outputs_;
};

// The heads of a ranker, which model.py describes.
class Scorer {
 public:
  explicit Scorer(std::size_t kernels) : kernels_(kernels) {
    require(kernels > 0 && kernels <= kMaxOutputs, "a model ranks 1 to 256 kernels for an op");
  }

  std::size_t inputs() const { return inputs_; }

  void add(std::vector<std::size_t> columns, Forest trees, double ceiling, double power,
           std::optional<Forest> gate) {
    require(columns.size() == trees.outputs() && heads_.size() < kernels_, "a head has no kernels");
    for (const std::size_t column : columns) require(column < kernels_, "a head's kernel is unknown");
    require(!gate || gate->outputs() == 1, "a gate has several outputs");
    inputs_ = std::max({inputs_, trees.inputs(), gate ? gate->inputs() : 0});
    heads_.push_back({std::move(columns), std::move(trees), ceiling, power, std::move(gate)});
  }

  std::vector<double> predict(const float* features) const {
    std::vector<double> scores(kernels_);
    double sums[kMaxOutputs];
    for (const Head& head : heads_) {
      if (head.gate) {
        head.gate->predict(features, sums);
        if (sums[0] < 0) continue;
      }
      head.trees.predict(features, sums);
      for (std::size_t i = 0; i < head.columns.size(); ++i) {
        const double odds = 1 + std::exp(-sums[i]);
        const double root = head.power == 1 ? odds : std::pow(odds, 1 / head.power);
        scores[head.columns[i]] = head.ceiling / root;
      }
    }
    return scores;
  }

 private:
  struct Head {
    std::vector<std::size_t> columns;
    Forest trees;
    double ceiling, power;
    std::optional<Forest> gate;
  };

  std::vector<Head> heads_;
  std::size_t kernels_, inputs_ = 0;
};

}  // namespace kernelpick
