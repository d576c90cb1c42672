// Scaled dot-product attention, as problem.py defines it.
#pragma once

#include "kernels/native/problem.h"

namespace kp {

struct Attention : Problem {
  Index batch, heads, queries, width, key_heads, keys, value_width;
  bool masked, causal, heads_last;
  double scale;

  explicit Attention(const Fields& fields);
  void describe(Features& features, Index units) const override;

  // The heads of queries that share a head of keys.
  Index group() const { return heads / key_heads; }

  // By the average query.
  double keys_seen() const {
    if (!causal || !queries) return keys;
    const double rising = std::min(queries, keys);
    return (rising * (rising + 1) / 2 + (queries - rising) * keys) / queries;
  }

  // A score's absolute error is the relative error of its weight. This holds for scores that are
  // summed in `type`, and are up to about ten in size.
  double score_error(Dtype type) const { return 8 * varied_sum_error(type, width); }

  // Of a kernel whose longest runs of additions over the keys have so many terms together.
  double error(double terms) const { return score_error(traits(dtype).accumulator) + sum_error(dtype, terms); }
};

}  // namespace kp
