// Attention for a few queries against a long cache, with a head's width across the vectors. K and V
// are read in place, once for all the queries of the heads that share them. The running sums are
// float64, so the error does not grow with the cache.
#include "attention/softmax.h"
#include "core/microkernel.h"

namespace kp::KP_ISA {
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>;
constexpr Index kKeyBlock = 64, kMostRows = 8;
constexpr int kSet = 4;      // Queries that share the loads of a key or a value.
constexpr int kAbreast = 4;  // Keys, after each set of which some of the next block is fetched.

// The rows of a task: queries of the heads that share one head of keys.
Index rows_together(const Attention& p, Index threads) {
  const Index tasks = ceil_div(threads, std::max<Index>(1, p.batch * p.key_heads));
  return std::clamp<Index>(ceil_div(p.group() * p.queries, tasks), 1, kMostRows);
}

template <int Width = L / 2, class Combine>
KP_INLINE float across_lanes(V values, const Combine& combine) {
  values = combine(values, shuffle<Interleave<L, Width, 1>>(values, values));
  if constexpr (Width > 1) return across_lanes<Width / 2>(values, combine);
  else return values[0];
}

// The scores of R queries, in rows of kKeyBlock. Writes whole vectors, for which the last key stands in.
template <int R>
void score(float* to, const float* queries, Operand<float> keys, Index count, Index width, Prefetcher& prefetch) {
  constexpr int kKeys = R * kAbreast > kRegisters / 2 ? kAbreast / 2 : kAbreast;
  for (Index first = 0; first < count; first += L) {
    V sums[R][L];
    for (int j = 0; j < L; j += kKeys) {
      if (j % kAbreast == 0) prefetch();
      const float* key[kKeys];
      KP_UNROLL for (int i = 0; i < kKeys; ++i) key[i] = keys.data + std::min(first + j + i, count - 1) * keys.step;
      V sum[R][kKeys] = {};
      each_vector<float>(width, [&](Index e, auto part) KP_LAMBDA {
        V held[kKeys];
        KP_UNROLL for (int i = 0; i < kKeys; ++i) held[i] = in_register(part.load(key[i] + e));
        KP_UNROLL for (int r = 0; r < R; ++r) {
          const V query = in_register(part.load(queries + r * width + e));
          KP_UNROLL for (int i = 0; i < kKeys; ++i) sum[r][i] += query * held[i];
        }
      });
      KP_UNROLL for (int r = 0; r < R; ++r) {
        KP_UNROLL for (int i = 0; i < kKeys; ++i) sums[r][j + i] = sum[r][i];
      }
    }
    for (int r = 0; r < R; ++r) store(to + r * kKeyBlock + first, lane_sums<float>(sums[r]));
  }
}

// For each of R queries, result = decay * result + weights times values.
template <int R>
void mix(double* results, const double* decays, const float* weights, Operand<float> values, Index count, Index width,
         Prefetcher& prefetch) {
  constexpr int kMostVectors = R == 1 ? 8 : kRegisters / 8;
  for (const Range columns : Blocks({0, width}, kMostVectors * L, L)) {
    float sums[R][kMostVectors * L];
    with_constant<kMostVectors>(ceil_div(columns.size(), L), [&](auto nv) KP_LAMBDA {
      constexpr int NV = decltype(nv)::value;
      const Part<float> last(columns.size() - (NV - 1) * L);
      Tile<float, R, NV> tile;
      for (Index j = 0; j < count; ++j) {
        if (j % kAbreast == 0 && !columns.begin) prefetch();
        const float* value = values.data + j * values.step + columns.begin;
        KP_UNROLL for (int v = 0; v < NV; ++v) {
          const V held = in_register(v + 1 < NV ? load(value + v * L) : last.load(value + v * L));
          KP_UNROLL for (int r = 0; r < R; ++r) tile.sum[r][v] += weights[r * kKeyBlock + j] * held;
        }
      }
      tile.each([&](int r, int v, V sum) KP_LAMBDA { store(sums[r] + v * L, sum); });
    });
    for (int r = 0; r < R; ++r) {
      double *result = results + r * width + columns.begin, decay = decays[r];
      for (Index e = 0; e < columns.size(); ++e) result[e] = decay * result[e] + sums[r][e];
    }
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
    double weigh(float* scores, Index count, const float* mask, Index visible) {
      const V most = apply_mask(scores, count, mask, visible);
      const float before = largest;
      largest = std::max(largest, across_lanes(most, [](V a, V b) KP_LAMBDA { return larger(a, b); }));
      V sum = {};
      weigh_rows(scores, 0, {0, count}, {shift_for(splat(largest))}, [&](int, V weights) KP_LAMBDA { sum += weights; });
      const double decay = before == largest ? 1 : std::exp(double(before) - largest);
      total = decay * total + across_lanes(sum, [](V a, V b) KP_LAMBDA { return a + b; });
      return decay;
    }
  };

  // `next` is the task that this thread is likely to take after it.
  void attend(const Task& task, const Task& next, std::byte* scratch) const {
    const Index count = task.rows.size(), end = task.keys_seen();
    float* const queries = queries_.in(scratch);
    double* const results = results_.in(scratch);
    const Blocks sets({0, count}, kSet);
    Query listed[kMostRows];
    Softmax softmax[kMostRows];
    task.list_queries(listed);
    for (Index i = 0; i < count; ++i) listed[i].q.copy_to(queries + i * g.width, g.width);
    for (Index e = 0; e < count * g.width; ++e) queries[e] *= float(g.scale);
    std::fill_n(results, count * g.value_width, 0.0);
    for (Index first = 0; first < end; first += kKeyBlock) {
      const Range block{first, std::min(end, first + kKeyBlock)};
      Prefetcher prefetch = fetch_block(block.end < end ? task : next, block.end < end ? block.end : 0);
      prefetch.spread_over(2 * sets.count() * ceil_div(block.size(), kAbreast));
      const Operand<float> keys = task.keys().read(block, keys_.in(scratch)), values = task.values().read(block, values_.in(scratch));
      for (const Range set : sets) {
        const auto seen_by = [&](Index row) { return std::clamp<Index>(listed[row].keys - first, 0, block.size()); };
        const Index seen = seen_by(set.end - 1);
        if (!seen) continue;
        alignas(kCacheLine) float scores[kSet * kKeyBlock], room[kKeyBlock];
        double decays[kSet];
        with_constant<kSet>(set.size(), [&](auto r) { score<r()>(scores, queries + set.begin * g.width, keys, seen, g.width, prefetch); });
        for (Index i = 0, row = set.begin; row < set.end; ++i, ++row)
          decays[i] = softmax[row].weigh(scores + i * kKeyBlock, seen, listed[row].mask.from(first).read(seen, room), seen_by(row));
        with_constant<kSet>(set.size(), [&](auto r) {
          mix<r()>(results + set.begin * g.value_width, decays, scores, values, seen, g.value_width, prefetch);
        });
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
