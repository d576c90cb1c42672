#include "kernels/cpu/native/graph/graph.h"

#include <stdexcept>
#include <string>

namespace kp::graph {
namespace {

struct Signature {
  const char* name;
  int least_inputs, most_inputs, integers, sizes;
};

#define KP_SIGNATURE(name, ...) {#name, __VA_ARGS__},
constexpr Signature kSignatures[] = {KP_GRAPH_OPS(KP_SIGNATURE)};

}  // namespace

Op op_named(std::string_view name) {
  for (const Signature& each : kSignatures)
    if (name == each.name) return Op(&each - kSignatures);
  throw std::invalid_argument("a graph has no kind of node named " + std::string(name));
}

const char* name_of(Op op) { return kSignatures[int(op)].name; }

int resampled_axes(const Node& node) {
  if (node.op == Op::resample) return node.taps.size() == 3 ? 3 : 2;
  const Signature& each_axis = kSignatures[int(node.op)];
  return int(node.integers.size() + node.sizes.size()) > 2 * (each_axis.integers + each_axis.sizes) ? 3 : 2;
}

int Graph::add(Node node) {
  const Signature& wanted = kSignatures[int(node.op)];
  const auto check = [&](const std::vector<int>& given, int least, int most, const char* what) {
    if (int(given.size()) < least || (most >= 0 && int(given.size()) > most))
      throw std::invalid_argument(std::string(wanted.name) + " cannot have " + std::to_string(given.size()) + what);
  };
  check(node.inputs, wanted.least_inputs, wanted.most_inputs, " inputs");
  const int times = node.op >= Op::max_pool ? resampled_axes(node) : 1;
  check(node.integers, times * wanted.integers, times * wanted.integers, " integers");
  check(node.sizes, times * wanted.sizes, times * wanted.sizes, " sizes");
  for (const int input : node.inputs) require(has(input), "a node's inputs must be earlier nodes");
  for (const int integer : node.integers) require(integer >= 0, "a node's integers cannot be negative");
  nodes_.push_back(std::move(node));
  return int(nodes_.size()) - 1;
}

void Graph::add_output(Output output) {
  require(has(output.node), "an output must be a node");
  outputs_.push_back(std::move(output));
}

}  // namespace kp::graph
