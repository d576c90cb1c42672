#include "selector/native/ranker.h"

namespace kp {

Ranker::Ranker(std::vector<std::string> names, std::vector<Head> heads, std::array<double, 3> roofline,
               Forest slowdown, std::array<double, 4> calibration, const std::vector<float>& low,
               const std::vector<float>& high, std::vector<std::optional<double>> ratios,
               std::vector<Index> timed_versions)
    : kernels(std::move(names)),
      workspace(std::move(ratios)),
      versions(std::move(timed_versions)),
      heads_(std::move(heads)),
      roofline_(roofline),
      slowdown_(std::move(slowdown)),
      calibration_(calibration),
      low_(low.data(), low.size()),
      high_(high.data(), high.size()) {
  require(!kernels.empty() && kernels.size() <= kMaxOutputs, "a model ranks 1 to 256 kernels for an op");
  require(workspace.size() == kernels.size(), "workspace must have an entry for each kernel");
  require(versions.size() == kernels.size(), "each kernel must have a version");
  require(roofline[0] > 0, "its roofline gives a call no time");
  require(heads_.size() <= kernels.size(), "a head has no kernels");
  const auto fits = [&](const Forest& forest, std::size_t outputs) {
    require(forest.inputs() == low.size() && low.size() == high.size(), "low and high must have a number for each feature");
    require(forest.outputs() == outputs, "a forest has the wrong number of outputs");
  };
  fits(slowdown_, 1);
  for (const Head& head : heads_) {
    fits(head.trees, head.columns.size());
    if (head.gate) fits(*head.gate, 1);
    for (const std::size_t column : head.columns) require(column < kernels.size(), "a head's kernel is unknown");
  }
}

std::vector<double> Ranker::scores(const Row& row, const std::function<bool(std::size_t)>& wanted) const {
  check(row);
  std::vector<double> scores(kernels.size());
  double sums[kMaxOutputs];
  // The gates go first, with no branch on their answers between them, so that their walks overlap.
  const Head* open[kMaxOutputs];
  std::size_t count = 0;
  for (const Head& head : heads_) open[count] = &head, count += !head.gate || head.gate->predict(row) >= 0;
  for (std::size_t next = 0; next < count; ++next) {
    const Head& head = *open[next];
    if (wanted && std::none_of(head.columns.begin(), head.columns.end(), std::cref(wanted))) continue;
    head.trees.predict(row, sums);
    for (std::size_t i = 0; i < head.columns.size(); ++i) {
      const double odds = 1 + std::exp(-sums[i]);
      scores[head.columns[i]] = head.ceiling / (head.power == 1 ? odds : std::pow(odds, 1 / head.power));
    }
  }
  return scores;
}

double Ranker::best_ms(const Row& row, double flops, double bytes) const {
  constexpr double kMaxLog = 30;
  check(row);
  const double log = slowdown_.predict(row);
  return (roofline_[0] + roofline_[1] * flops + roofline_[2] * bytes) * std::exp(std::abs(log) < kMaxLog ? log : 0);
}

double Ranker::confidence(double score, double runner_up) const {
  const auto terms = confidence_terms(score, runner_up);
  double odds = calibration_[0];
  for (std::size_t i = 0; i < terms.size(); ++i) odds += calibration_[i + 1] * terms[i];
  return 0.5 + 0.5 * std::tanh(0.5 * odds);
}

bool Ranker::covers(const Row& row) const {
  check(row);
  int outside = 0;
  for (std::size_t i = 0; i < low_.count; ++i) outside |= (row.keys[i] < low_.keys[i]) | (row.keys[i] > high_.keys[i]);
  return !outside;
}

}  // namespace kp
