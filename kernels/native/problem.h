// A problem of any operation. Each folder of kernels/operations derives its own.
#pragma once

#include <memory>
#include <vector>

#include "kernels/native/numbers.h"

namespace kp {

// The fields of a problem as the host holds them: checked, and in their canonical form.
class Fields {
 public:
  // The `count` integers of a field, however they are nested. A flag is 0 or 1.
  virtual void read(const char* name, Index* values, int count) const = 0;
  virtual std::string_view text(const char* name) const = 0;
  virtual double real(const char* name) const = 0;

  Index size(const char* name) const {
    Index value;
    read(name, &value, 1);
    return value;
  }

  template <class... Sizes>
  void sizes(const char* name, Sizes&... sizes) const {
    Index values[sizeof...(sizes)], *next = values;
    read(name, values, sizeof...(sizes));
    ((sizes = *next++), ...);
  }

 protected:
  ~Fields() = default;
};

// What a model sees of a problem. Trees do not care about scale, so nothing is normalised.
// A stored model lists the names that it was trained on: features may be appended, but never
// changed, reordered or removed.
struct Features {
  static constexpr int kMost = 256;

  float values[kMost];
  const char* names[kMost];
  int count = 0;

  void add(const char* name, double value) { names[count] = name, values[count++] = float(value); }
};

// Sizes are at most 2^31 and tensors at most 2^48 elements, so whole numbers fit in an Index.
// Quantities that may not, such as FLOPs, are doubles.
struct Problem {
  std::string_view op;
  Dtype dtype;
  double flops, bytes;
  void* host = nullptr;  // The host's own object, for the kernels that the host describes.

  virtual ~Problem() = default;
  // `units` is the device's threads or multiprocessors, at least 1.
  virtual void describe(Features& features, Index units) const = 0;
};

// Null if the operation has no native half.
std::unique_ptr<Problem> read_problem(std::string_view op, const Fields& fields);

// The names of its features, or none if the operation has no native half.
std::vector<const char*> feature_names(std::string_view op);

}  // namespace kp
