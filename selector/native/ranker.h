// The part of a model for one operation. model.py describes its fields.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>

#include "selector/native/forest.h"

namespace kp {

// A score is the best time divided by a kernel's own. Of a kernel with this or less, the model
// expects nothing.
constexpr double kLeastScore = 0.01;

// What confidence is a logistic function of: the score, its lead, and the first part of that lead.
// Under a wide error budget scores exceed 1, and the lead is then a share of the score.
inline std::array<double, 3> confidence_terms(double score, double runner_up) {
  const double lead = (score - runner_up) / std::max(score, 1.0);
  return {std::min(score, 1.0), lead, std::min(lead, 0.15)};
}

class Ranker {
 public:
  struct Head {
    std::vector<std::size_t> columns;
    Forest trees;
    double ceiling, power;
    std::optional<Forest> gate;
  };

  Ranker(std::vector<std::string> kernels, std::vector<Head> heads, std::array<double, 3> roofline,
         Forest slowdown, std::array<double, 4> calibration, const std::vector<float>& low,
         const std::vector<float>& high, std::vector<std::optional<double>> workspace,
         std::vector<Index> versions);

  const std::vector<std::string> kernels;
  const std::vector<std::optional<double>> workspace;
  const std::vector<Index> versions;  // Of the kernels, when they were timed.

  // The score of each kernel. One whose column is not `wanted` may be left at zero.
  std::vector<double> scores(const Row&, const std::function<bool(std::size_t)>& wanted = nullptr) const;
  double best_ms(const Row&, double flops, double bytes) const;
  // The chance that a kernel is within 5% of the fastest.
  double confidence(double score, double runner_up) const;
  // Whether the model has experience of such features.
  bool covers(const Row&) const;

 private:
  void check(const Row& row) const { require(row.count >= low_.count, "a row has too few features"); }

  std::vector<Head> heads_;
  std::array<double, 3> roofline_;
  Forest slowdown_;
  std::array<double, 4> calibration_;
  Row low_, high_;
};

}  // namespace kp
