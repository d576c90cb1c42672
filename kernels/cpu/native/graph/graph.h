// A stretch of a model in float32, for inputs of any size. It belongs to no framework: a host adds
// its nodes once, and `plan` (planner.h) makes a schedule of it for each size.
#pragma once

#include <string_view>

#include "kernels/cpu/native/graph/view.h"

namespace kp::graph {

// X(name, least inputs, most inputs, integers, sizes), where -1 is any number. Meanings follow
// PyTorch's functions, and axes count from 0.
//
// Functions of each element. Their operands broadcast, and each passes on a NaN that it does not drop.
#define KP_GRAPH_FUNCTIONS(X)                               \
  X(add, 2, 2, 0, 0)                                        \
  X(subtract, 2, 2, 0, 0)                                   \
  X(multiply, 2, 2, 0, 0)                                   \
  X(divide, 2, 2, 0, 0)                                     \
  X(maximum, 2, 2, 0, 0)                                    \
  X(minimum, 2, 2, 0, 0)                                    \
  X(leaky_relu, 2, 2, 0, 0) /* The second is the slope. */  \
  X(keep_if, 2, 2, 0, 0)     /* -0 if the second is 0. */   \
  X(keep_unless, 2, 2, 0, 0) /* -0 unless it is. */         \
  X(nan_to_zero, 1, 1, 0, 0)                                \
  X(abs, 1, 1, 0, 0)                                        \
  X(sqrt, 1, 1, 0, 0)                                       \
  X(log, 1, 1, 0, 0)                                        \
  X(sin, 1, 1, 0, 0)                                        \
  X(cos, 1, 1, 0, 0)                                        \
  X(exp, 1, 1, 0, 0)                                        \
  X(erf, 1, 1, 0, 0)                                        \
  X(tanh, 1, 1, 0, 0)                                       \
  X(sigmoid, 1, 1, 0, 0)                                    \
  X(silu, 1, 1, 0, 0)                                       \
  X(gelu, 1, 1, 0, 0)                                       \
  X(gelu_tanh, 1, 1, 0, 0)                                  \
  X(hardswish, 1, 1, 0, 0)

#define KP_GRAPH_OPS(X)                                                                                      \
  KP_GRAPH_FUNCTIONS(X)                                                                                      \
  X(input, 0, 0, 0, 0)             /* The next of a call's inputs. */                                        \
  X(constant, 0, 0, 0, 0)          /* The number, with no axes. */                                           \
  X(layer, 1, 8, 0, 0)             /* An operation for which the host plans a kernel. */                     \
  X(reshape, 1, 1, 0, -1)          /* Sizes: the new shape. */                                               \
  X(expand, 1, 1, 0, -1)           /* Sizes: the new shape. */                                               \
  X(permute, 1, 1, -1, 0)          /* Integers: the axes. */                                                 \
  X(slice, 1, 1, 2, 2)             /* Integers: axis, step. Sizes: start as in Python, and count. */         \
  X(flip, 1, 1, 1, 0)              /* Integers: axis. */                                                     \
  X(concat, 1, -1, 1, 0)           /* Integers: axis. */                                                     \
  X(pad, 1, 1, 0, -1)              /* With the number. Sizes: before and after, for each axis. */            \
  X(sum, 1, 1, -1, 0)              /* Integers: the axes, which stay with size 1. */                         \
  X(mean, 1, 1, -1, 0)             /* The same. */                                                           \
  X(softmax, 1, 1, 1, 0)           /* Integers: axis. */                                                     \
  X(log_softmax, 1, 1, 1, 0)       /* The same. */                                                           \
  X(layer_norm, 1, 3, 1, 0)        /* x, scale, shift. Integers: how many last axes. The number is eps. */   \
  X(rms_norm, 1, 3, 1, 0)          /* The same. */                                                           \
  X(group_norm, 1, 3, 1, 0)        /* x, scale, shift. Integers: groups. The number is eps. */               \
  X(resample, 1, 1, 1, 0)          /* By its taps. Integers: whether it takes maxima, and not sums. */       \
  /* The rest take (N, C, H, W) or (N, C, D, H, W). Their counts are for one of the last axes: */            \
  /* a node has each attribute for all of those in turn. */                                                  \
  X(max_pool, 1, 1, 4, 0)          /* Integers: window, stride, padding, whether to round up. */             \
  X(average_pool, 1, 1, 5, 0)      /* The same, and whether the padding counts. */                           \
  X(adaptive_pool, 1, 1, 0, 1)     /* Averages. Sizes: the result's. */                                      \
  X(resize_nearest, 1, 1, 0, 1)    /* Sizes: the result's. */                                                \
  X(resize_linear, 1, 1, 1, 1)     /* Integers: whether corners align. Sizes: the result's. */               \
  X(pad_reflect, 1, 1, 2, 0)       /* Integers: before, after. */                                            \
  X(pad_replicate, 1, 1, 2, 0)     /* The same. */

#define KP_NAME(name, ...) name,
enum class Op { KP_GRAPH_OPS(KP_NAME) };
#undef KP_NAME

constexpr bool is_function(Op op) { return op < Op::input; }

// Throws std::invalid_argument if none has that name.
Op op_named(std::string_view name);
const char* name_of(Op);

// Along one axis, the input positions that each output position reads.
struct Taps {
  struct Tap {
    Index position;
    float weight;
  };

  std::vector<Tap> taps;
  std::vector<Index> starts = {0};  // Where each output's taps start, and where the last one's end.

  Index outputs() const { return Index(starts.size()) - 1; }
};

struct Node {
  Op op;
  std::vector<int> inputs;  // Earlier nodes.
  std::vector<int> integers;
  std::vector<int> sizes;  // Places in the table of sizes that comes with each plan.
  double number = 0;
  std::vector<Taps> taps = {};  // For each axis after the channels, of an image or a volume of one size.
};

// The axes along which a pooling, a resizing or an edge padding works: 2 or 3.
int resampled_axes(const Node&);

struct Output {
  int node;
  std::optional<Order> order;  // If absent, the planner chooses. An output is always dense.
};

class Graph {
 public:
  // Returns its number. These throw std::invalid_argument if the graph would be malformed.
  int add(Node);
  void add_output(Output);

  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Output>& outputs() const { return outputs_; }

 private:
  bool has(int node) const { return node >= 0 && std::size_t(node) < nodes_.size(); }

  std::vector<Node> nodes_;
  std::vector<Output> outputs_;
};

}  // namespace kp::graph
