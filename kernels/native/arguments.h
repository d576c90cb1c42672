// Makes a problem from its constructor's arguments, for a host that holds them as C++ values.
#pragma once

#include <variant>

#include "kernels/native/reader.h"

namespace kp {

// Left out, an integer or a flag, a real number, a word, or a list.
struct Argument {
  using List = std::vector<Argument>;

  std::variant<std::monostate, Index, double, std::string, List> value;

  // A list of so many integers.
  template <class Integer>
  static Argument sizes(const Integer* first, std::size_t count) {
    List list(count);
    for (std::size_t i = 0; i < count; ++i) list[i].value = Index(first[i]);
    return {std::move(list)};
  }
};

struct CheckedProblem {
  CheckedFields fields;
  std::string packed;  // By which a selector finds its pins and measurements.
  std::unique_ptr<Problem> problem;
};

// The arguments are in the order of the constructor in the operation's problem.py. Throws
// std::invalid_argument, in the words of Python's ProblemError, if they break a rule.
CheckedProblem check_problem(std::string_view op, const Argument::List& arguments);

}  // namespace kp
