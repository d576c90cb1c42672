// The definition, in float64: slow, but exact to the last rounding and without workspace.
#include "attention/frame.h"
#include "core/long_sum.h"

namespace kp::KP_ISA {
namespace {

constexpr Index kColumns = 256;  // Of the result, summed together on the stack.

template <class Stored>
class Direct final : public Runner {
  using T = Arithmetic<Stored>;

 public:
  explicit Direct(const AttentionSpec& spec) : g(spec) {}

  Index workspace() const override { return 0; }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte*) const override {
    balanced(threads_for(32 * g.flops, g.threads), g.batch * g.heads * g.queries, 1, [&](int, Range tasks) {
      for (Index task = tasks.begin; task < tasks.end; ++task)
        attend(inputs, outputs[0], task / g.queries / g.heads, task / g.queries % g.heads, task % g.queries);
    });
  }

 private:
  void attend(const Tensor* inputs, const Tensor& out, Index batch, Index head, Index query) const {
    const auto row = [&](const Tensor& from, Index of_head, Index token) {
      return static_cast<Stored*>(from.data) + batch * from.strides[0] + of_head * from.strides[1] + token * from.strides[2];
    };
    const Stored *q = row(inputs[0], head, query), *mask = inputs[3].data ? row(inputs[3], head, query) : nullptr;
    const auto score = [&](Index key) {
      const Stored* k = row(inputs[1], head / g.group(), key);
      double sum = 0;
      for (Index e = 0; e < g.width; ++e) sum += double(T(q[e])) * T(k[e]);
      return sum * g.scale + (mask ? T(mask[key]) : 0);
    };
    const Index keys = g.causal ? std::min(g.keys, query + 1) : g.keys;
    double largest = kMinusInfinity;
    for (Index key = 0; key < keys; ++key) largest = std::max(largest, score(key));
    for (const Range columns : Blocks({0, g.value_width}, kColumns)) {
      LongSum total, sums[kColumns];
      for (Index key = 0; key < keys; ++key) {
        const double weight = std::exp(score(key) - (largest == kMinusInfinity ? 0 : largest));
        const Stored* v = row(inputs[2], head / g.group(), key) + columns.begin;
        total.add(weight);
        for (Index e = 0; e < columns.size(); ++e) sums[e].add(weight * T(v[e]));
      }
      const double inverse = total.value() == 0 ? 0 : 1 / total.value();
      for (Index e = 0; e < columns.size(); ++e) row(out, head, query)[columns.begin + e] = Stored(T(inverse * sums[e].value()));
    }
  }

  AttentionSpec g;
};

class DirectKernel final : public AttentionKernel {
 public:
  DirectKernel() : AttentionKernel("direct", kFloatingPoint) { arithmetic = "float64"; }

 private:
  double error_bound(const Attention& p) const override { return p.score_error(Dtype::float64) + traits(p.dtype).unit_roundoff; }
  double workspace_bytes(const Attention&, const Machine&) const override { return 0; }
  double call_ms(const Attention& p, const Machine& machine) const override {
    const Index rows = p.batch * p.heads * p.queries;
    return to_ms(p, machine, rows * p.keys_seen() * (4.0 * p.width + 3.0 * p.value_width + 40), rows);
  }
  std::unique_ptr<Runner> make(const AttentionSpec& spec) const override { return runner_in_any_type<Direct>(spec); }
};

}  // namespace

void add_attention_direct(Catalog& catalog) { catalog.add<DirectKernel>(); }

}  // namespace kp::KP_ISA
