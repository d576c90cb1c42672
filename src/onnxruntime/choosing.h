// Selects each layer's kernel, and keeps a layer's prepared weights from size to size.
#pragma once

#include "kernels/cpu/native/catalog.h"
#include "kernels/native/arguments.h"
#include "selector/native/selector.h"

namespace kp::onnx {

// The forms of one layer's weights. Each lives as long as a runner uses it.
class WeightForms {
 public:
  static constexpr std::size_t kMost = 4;

  std::size_t count();
  bool has(const std::string& form) const { return forms_.count(form); }
  std::shared_ptr<Weights> get(const std::string& form);

  // What calls have lost by making do with these forms, since the last was added.
  double lost_ms = 0;

 private:
  std::map<std::string, std::weak_ptr<Weights>> forms_;
};

struct Answer {
  const CpuKernel* kernel;
  Source source;
  double ms;
};

struct Selection {
  int line;
  CheckedProblem checked;
  const CpuKernel* kernel;
  Source source;
  double ms;  // As the source gives it.
  // Whether a faster kernel was passed over, because it needs another form of the weights.
  bool provisional = false;

  const Problem& problem() const { return *checked.problem; }
  double estimate_ms(const Device& device) const { return kernel->estimate_ms(problem(), device); }
};

// It serves one size of one node.
struct Choosing {
  const Selector& selector;
  Constraints constraints;
  bool settles;  // Whether this size has come so often that it is worth any preparation.
  // The selector's answers by packed problem and `one_shot`, since a network repeats its layers.
  mutable std::map<std::pair<std::string, bool>, std::optional<Answer>> answers = {};

  // `forms` is null for a layer that keeps none. `one_shot` is for weights that are prepared in
  // every call. Throws std::invalid_argument if no kernel may run the problem.
  Selection select(int line, CheckedProblem, WeightForms* forms = nullptr, bool one_shot = false) const;
  // The same, but absent in that case.
  std::optional<Selection> try_select(int line, CheckedProblem&, WeightForms* forms = nullptr, bool one_shot = false) const;

  std::shared_ptr<const Runner> plan(const Selection&, Constants, WeightForms* forms) const;
};

// One line of JSON, with the layer's problem and its kernel.
std::string describe(const std::string& node, const Selection&);

}  // namespace kp::onnx
