// Attention for a few queries against a long cache, with a head's width across the vectors. K and V
// are read in place, once for all the queries of the heads that share them. The running sums are
// float64, so the error does not grow with the cache.
#include "attention/softmax.h"

namespace kp::KP_ISA {
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>;
constexpr Index kKeyBlock = 64, kMostRows = 8;
constexpr int kAbreast = 4;  // Keys, after each set of which some of the next block is fetched.

// The rows of a task: queries of the heads that share one head of keys.
Index rows_together(const Attention& p, Index threads) {
  const Index tasks = ceil_div(threads, std::max<Index>(1, p.batch * p.key_heads));
  return std::clamp<Index>(ceil_div(p.group() * p.queries, tasks), 1, kMostRows);
}

// Writes whole vectors. Past `count`, the last key stands in.
void score(float* to, const float* query, Operand<float> keys, Index count, Index width, Prefetcher& prefetch) {
  for (Index first = 0; first < count; first += L) {
    V sum[L] = {};
    KP_UNROLL for (int j = 0; j < L; j += kAbreast) {
      prefetch();
      const float* key[kAbreast];
      KP_UNROLL for (int i = 0; i < kAbreast; ++i) key[i] = keys.data + std::min(first + j + i, count - 1) * keys.step;
      each_vector<float>(width, [&](Index e, auto part) KP_LAMBDA {
        const V held = part.load(query + e);
        KP_UNROLL for (int i = 0; i < kAbreast; ++i) sum[j + i] += held * part.load(key[i] + e);
      });
    }
    store(to + first, lane_sums<float>(sum));
  }
}

// result = decay * result + weights times values
void mix(double* result, double decay, const float* weights, Operand<float> values, Index count, Index width,
         Prefetcher& prefetch) {
  constexpr int kMostVectors = 8;
  for (const Range columns : Blocks({0, width}, kMostVectors * L, L)) {
    float sums[kMostVectors * L];
    with_constant<kMostVectors>(ceil_div(columns.size(), L), [&](auto nv) KP_LAMBDA {
      constexpr int NV = decltype(nv)::value;
      const Part<float> last(columns.size() - (NV - 1) * L);
      V sum[NV] = {};
      const float* row = values.data + columns.begin;
      for (Index j = 0; j < count; ++j, row += values.step) {
        if (j % kAbreast == 0) prefetch();
        KP_UNROLL for (int v = 0; v < NV; ++v) sum[v] += weights[j] * (v + 1 < NV ? load(row + v * L) : last.load(row + v * L));
      }
      KP_UNROLL for (int v = 0; v < NV; ++v) store(sums + v * L, sum[v]);
    });
    for (Index e = columns.begin; e < columns.end; ++e) result[e] = decay * result[e] + sums[e - columns.begin];
  }
}

class Rows final : public Runner {
 public:
  explicit Rows(const AttentionSpec& spec)
      : g(spec),
        threads_(threads_for(4 * g.flops, g.threads)),
        row_blocks_({0, g.group() * g.queries}, rows_together(g, threads_)),
        queries_(layout_.add<float>(kMostRows * g.width)),
        results_(layout_.add<double>(kMostRows * g.value_width)),
        keys_(layout_.add<float>(kKeyBlock * g.width)),
        values_(layout_.add<float>(kKeyBlock * g.value_width)) {}

  Index workspace() const override { return threads_ * layout_.bytes(); }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte* scratch) const override {
    const Index count = g.batch * g.key_heads * row_blocks_.count();
    const auto task = [&](Index index) { return Task(g, inputs, outputs[0], row_blocks_, index); };
    balanced(threads_, count, 1, [&](int thread, Range tasks) {
      for (Index index = tasks.begin; index < tasks.end; ++index)
        attend(task(index), task(std::min(index + 1, count - 1)), scratch + thread * layout_.bytes());
    });
  }

 private:
  // One query's softmax so far.
  struct Softmax {
    float largest = kMinusInfinity;
    double total = 0;

    // Turns scores into weights. Returns the factor by which the earlier ones have shrunk.
    double weigh(float* scores, Index count, const float* mask) {
      const V most = apply_mask(scores, count, mask, count);
      const float before = largest;
      for (int lane = 0; lane < L; ++lane) largest = std::max(largest, most[lane]);
      const V shift = shift_for(splat(largest));
      V sum = {};
      exponentiate(scores, count, shift, [&](V weights) KP_LAMBDA { sum += weights; });
      const double decay = before == largest ? 1 : std::exp(double(before) - largest);
      float added = 0;
      for (int lane = 0; lane < L; ++lane) added += sum[lane];
      total = decay * total + added;
      return decay;
    }
  };

  // `next` is the task that this thread is likely to take after it.
  void attend(const Task& task, const Task& next, std::byte* scratch) const {
    const Index count = task.rows.size(), end = task.keys_seen();
    float* const queries = queries_.in(scratch);
    double* const results = results_.in(scratch);
    Query listed[kMostRows];
    Softmax softmax[kMostRows];
    task.list_queries(listed);
    for (Index i = 0; i < count; ++i) listed[i].q.copy_to(queries + i * g.width, g.width);
    for (Index e = 0; e < count * g.width; ++e) queries[e] *= float(g.scale);
    std::fill_n(results, count * g.value_width, 0.0);
    for (Index first = 0; first < end; first += kKeyBlock) {
      const Range block{first, std::min(end, first + kKeyBlock)};
      Prefetcher prefetch = fetch_block(block.end < end ? task : next, block.end < end ? block.end : 0);
      prefetch.spread_over(2 * count * ceil_div(block.size(), kAbreast));
      const Operand<float> keys = task.keys().read(block, keys_.in(scratch)), values = task.values().read(block, values_.in(scratch));
      for (Index i = 0; i < count; ++i) {
        const Index seen = std::min(block.end, listed[i].keys) - first;
        if (seen <= 0) continue;
        float scores[kKeyBlock], room[kKeyBlock];
        score(scores, queries + i * g.width, keys, seen, g.width, prefetch);
        const double decay = softmax[i].weigh(scores, seen, listed[i].mask.from(first).read(seen, room));
        mix(results + i * g.value_width, decay, scores, values, seen, g.value_width, prefetch);
      }
    }
    for (Index i = 0; i < count; ++i) {
      const double inverse = softmax[i].total == 0 ? 0 : 1 / softmax[i].total;
      float* row = values_.in(scratch);
      for (Index e = 0; e < g.value_width; ++e) row[e] = float(inverse * results[i * g.value_width + e]);
      listed[i].out.write_scaled(row, 1, g.value_width);
    }
  }

  static Prefetcher fetch_block(const Task& task, Index first) {
    const Range block{first, std::min(task.keys_seen(), first + kKeyBlock)};
    Prefetcher prefetch;
    prefetch.add(task.keys(), block), prefetch.add(task.values(), block);
    return prefetch;
  }

  AttentionSpec g;
  int threads_;
  Blocks row_blocks_;
  Layout layout_;
  Slot<float> queries_;
  Slot<double> results_;
  Slot<float> keys_, values_;
};

class RowsKernel final : public AttentionKernel {
 public:
  RowsKernel() : AttentionKernel("rows", kSummedInFloat32) {}

 private:
  double error_bound(const Attention& p) const override { return p.error(2 * std::min(p.keys, kKeyBlock)); }
  double workspace_bytes(const Attention& p, const Machine& machine) const override {
    const double elements = double(kMostRows + kKeyBlock) * (p.width + p.value_width) + kMostRows * p.value_width;
    return machine.threads * (machine.block_bytes(elements) + machine.block_bytes(0));
  }
  double call_ms(const Attention& p, const Machine& machine) const override {
    const double each_key = 0.8 * (machine.vectors(p.width) + machine.vectors(p.value_width)) + 4;
    const double row = p.keys_seen() * each_key + std::ceil(p.keys_seen() / kKeyBlock) * (p.value_width + 100) + 200;
    const Index tasks = p.batch * p.key_heads * ceil_div(p.group() * p.queries, rows_together(p, machine.threads));
    return to_ms(p, machine, row * p.batch * p.heads * p.queries, tasks);
  }
  std::unique_ptr<Runner> make(const AttentionSpec& spec) const override { return std::make_unique<Rows>(spec); }
};

}  // namespace

void add_attention_rows(Catalog& catalog) { catalog.add<RowsKernel>(); }

}  // namespace kp::KP_ISA
