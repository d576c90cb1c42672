#include "kernels/native/problem.h"

#include <stdexcept>
#include <string>

#include "operation_list.h"

namespace kp {

// The build lists each folder of kernels/operations that has a problem.cpp, which defines read_OP.
#define KP_DECLARE(name) std::unique_ptr<Problem> read_##name(const Fields&);
KP_OPERATIONS(KP_DECLARE)

std::unique_ptr<Problem> read_problem(std::string_view op, const Fields& fields) {
#define KP_TRY(name) \
  if (op == #name) return read_##name(fields);
  KP_OPERATIONS(KP_TRY)
  return nullptr;
}

std::vector<const char*> feature_names(std::string_view op) {
  // Any problem gives the names, so this is the one whose every size is 1.
  struct Ones final : Fields {
    void read(const char*, Index* values, int count) const override { std::fill_n(values, count, 1); }
    std::string_view text(const char*) const override { return kDtypes[0].name; }
    double real(const char*) const override { return 1; }
  };
  Features features;
  if (const auto problem = read_problem(op, Ones())) problem->describe(features, 1);
  return {features.names, features.names + features.count};
}

Dtype dtype_named(std::string_view name) {
  for (const DtypeTraits& each : kDtypes)
    if (name == each.name) return Dtype(&each - kDtypes);
  throw std::invalid_argument("no dtype is named " + std::string(name));
}

}  // namespace kp
