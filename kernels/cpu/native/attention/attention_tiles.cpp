// Attention for many queries. A thread copies a block of K and V, and takes its queries past it a
// strip at a time: scores, softmax and the product with V, all in cache.
//
// The tiled form has an online softmax, which rescales what it has summed when a later block holds a
// larger score. The plain form takes all the keys as one block.
#include "attention/rounding.h"
#include "core/paired.h"

namespace kp::KP_ISA {
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>;

constexpr Index kStrip = 48;  // Whole tiles, and whole vectors.
constexpr Index kLongestSum = 256;
constexpr int kAbreast = kRegisters / 8;  // Rows of a softmax.

// In int16, a score is off by this share of the norms of its query and key, and that is the relative
// error of its weight. So a strip is scored in float32 where the norms multiply to more than the limit.
constexpr double kScoreError = 0.41 / kRowNorm, kLargestRoundedScore = 64;

Index key_block(const Attention& p, bool online) {
  const Index keys = std::max<Index>(1, p.keys);
  return online ? std::min(keys, p.width + p.value_width <= 256 ? kLongestSum : kLongestSum / 2) : keys;
}

// A task copies K and V once for all its rows. More tasks balance better, and fewer copy less.
Index most_rows(const Attention& p) { return kStrip * std::clamp<Index>(2048 / (p.width + p.value_width), 4, 16); }

Index rows_together(const Attention& p, Index threads) {
  const Index rows = std::max<Index>(1, p.group() * p.queries), heads = std::max<Index>(1, p.batch * p.key_heads);
  const Index fewest = ceil_div(rows, most_rows(p));
  const auto cost = [&](Index blocks) {
    constexpr double kCopyInRows = 12;
    const double each = double(rows) / blocks + kCopyInRows;
    // Causal blocks differ in size, so threads finish up to one task apart.
    if (p.causal && blocks > 1) return each * (double(heads * blocks) / threads + 1);
    return each * ceil_div(heads * blocks, threads);
  };
  Index best = fewest;
  for (Index blocks = fewest + 1; blocks <= std::min(fewest + 2 * ceil_div(threads, heads), rows / 8); ++blocks)
    if (cost(blocks) < cost(best)) best = blocks;
  return round_up(ceil_div(rows, best), 2);
}

// Lane i of the result is the largest lane of rows[i]. The rows are overwritten.
template <int Width = L / 2>
KP_INLINE V lane_maxima(V* rows) {
  KP_UNROLL for (int i = 0; i < Width; ++i)
    rows[i] = larger(shuffle<Interleave<L, Width, 0>>(rows[i], rows[i + Width]), shuffle<Interleave<L, Width, 1>>(rows[i], rows[i + Width]));
  if constexpr (Width > 1) return lane_maxima<Width / 2>(rows);
  else return rows[0];
}

// One thread's arrays.
struct Scratch {
  Query* listed;
  Matrix queries, results, keys, values, scores, masks;  // The keys are transposed.
  float *largest, *totals, *room;
  Matrix query_pairs, key_rows, key_pairs, value_pairs;
  float *query_scales, *key_scales, *value_scales;
  Index bytes = 0;

  // With null memory, it only counts the bytes.
  Scratch(const Attention& p, Index rows, Index block, bool rounds, std::byte* memory) {
    constexpr Index kLine = kCacheLine / sizeof(float);
    const auto array = [&](Index count) {
      const Index offset = std::exchange(bytes, bytes + round_up(count, kLine) * sizeof(float));
      return memory ? reinterpret_cast<float*>(memory + offset) : nullptr;
    };
    const auto matrix = [&](Index count, Index pitch) { return Matrix{array(count * pitch), pitch}; };
    // A panel of a wider matrix would fall into a few of the cache's sets.
    const auto pitch = [](Index width) { return width <= 4 * kLine ? round_up(width, kLine) : odd_pitch<float>(width); };
    const bool widens = p.dtype != Dtype::float32;
    rows = round_up(rows, kLine);
    listed = reinterpret_cast<Query*>(array(rows * sizeof(Query) / sizeof(float)));
    queries = matrix(rows, pitch(p.width)), results = matrix(rows, pitch(p.value_width));
    keys = matrix(p.width, pitch(block)), values = matrix(block, pitch(p.value_width));
    scores = matrix(kStrip, pitch(block)), masks = matrix(widens * kStrip, pitch(block));
    largest = array(rows), totals = array(rows), room = array(widens * block * std::max(p.width, p.value_width));
    if (!rounds) return;
    const Index pairs = p.width / 2 + kLine;
    query_pairs = matrix(rows, pitch(pairs)), key_rows = matrix(block, pitch(pairs));
    key_pairs = matrix(pairs, pitch(block)), value_pairs = matrix(block / 2 + kLine, pitch(p.value_width));
    query_scales = array(rows), key_scales = array(block), value_scales = array(p.value_width);
  }
};

using Multiply = void (*)(const Product&, Prefetcher&);

// One task, in progress. The forms of a block's K and V are made when a strip first needs them.
class Pass {
 public:
  Pass(const AttentionSpec& spec, const Task& task, const Scratch& scratch, Multiply multiply_pairs)
      : g(spec), task_(task), s(scratch), multiply_pairs_(multiply_pairs) {
    task.list_queries(s.listed);
  }

  void add_block(Range keys, Prefetcher& prefetch) {
    block_ = {keys};
    for (Index first = 0; first < task_.rows.size(); first += kStrip) {
      const Range strip{first, std::min(task_.rows.size(), first + kStrip)};
      if (!keys.begin) start(strip);
      if (const Index seen = keys_seen(strip)) add_keys(strip, seen, prefetch);
      else if (!keys.begin) zero(s.results.row(first), round_up(strip.size(), 4) * s.results.pitch);
      if (keys.end == task_.keys_seen()) finish(strip);
    }
  }

 private:
  void start(Range strip) {
    const Index width = g.width;
    const float scale = float(g.scale);
    for (Index row = strip.begin; row < strip.end; ++row) {
      float* to = s.queries.row(row);
      const float* query = s.listed[row].q.read(width, to);
      each_vector<float>(width, [&](Index e, auto part) KP_LAMBDA { store(to + e, scale * part.load(query + e)); });
    }
    for (Index row = strip.begin; row < strip.end; row += L) store(s.largest + row, splat(kMinusInfinity)), store(s.totals + row, V{});
    if (multiply_pairs_)
      query_norms_[strip.begin / kStrip] = round_tokens(s.query_pairs.from(strip.begin), s.query_scales + strip.begin,
                                                        {s.queries.row(strip.begin), s.queries.pitch}, strip.size(), g.width);
  }

  // How many of the block's keys it takes to reach the last that the strip sees. Reads its masks.
  Index keys_seen(Range strip) {
    const Query* queries = s.listed + strip.begin;
    Index seen = std::min(block_.keys.end, queries[strip.size() - 1].keys) - block_.keys.begin;
    if (seen <= 0 || !queries->mask.data) return std::max<Index>(seen, 0);
    for (Index i = 0; i < strip.size(); ++i) {
      const bool repeats = i && queries[i].mask.data == queries[i - 1].mask.data;
      masks_[i] = repeats ? masks_[i - 1] : queries[i].mask.from(block_.keys.begin).read(seen, s.masks.row(i));
    }
    while (seen && masks_[strip.size() - 1][seen - 1] == kMinusInfinity) {
      const Index first = (seen - 1) / L * L;
      Pairs shown = {};
      for (Index i = 0; i < strip.size(); ++i) shown |= Part<float>(seen - first).load(masks_[i] + first) != kMinusInfinity;
      for (; seen > first; --seen)
        if (shown[seen - 1 - first]) return seen;
    }
    return seen;
  }

  void add_keys(Range strip, Index seen, Prefetcher& prefetch) {
    const Index rows = strip.size();
    if (multiply_pairs_ && query_norms_[strip.begin / kStrip] * rounded_keys() <= kLargestRoundedScore)
      multiply_pairs_({rows, pairs_in(g.width), seen, s.query_pairs.from(strip.begin), s.key_pairs, s.scores, nullptr,
                       s.query_scales + strip.begin, s.key_scales}, prefetch);
    else multiply_in_scratch<MultiplyAdd>({rows, g.width, seen, s.queries.from(strip.begin), keys(), s.scores}, prefetch);

    const bool rounds = multiply_pairs_ && rounded_values();
    for (Index first = 0; first < rows; first += L) {
      const Range some{first, std::min(rows, first + L)};
      rounds ? weigh<true>(strip.begin, some, seen) : weigh<false>(strip.begin, some, seen);
    }

    const Matrix results = s.results.from(strip.begin);
    const float* decays = block_.keys.begin ? decays_ : nullptr;
    if (rounds)
      return multiply_pairs_({rows, pairs_in(seen), g.value_width, s.scores, s.value_pairs, results, decays, weight_scales_, s.value_scales}, prefetch);
    for (Index first = 0; first < seen; first += kLongestSum) {
      if (first) decays = decays_, std::fill_n(decays_, kStrip, 1.f);
      multiply_in_scratch<MultiplyAdd>({rows, std::min(kLongestSum, seen - first), g.value_width, {s.scores.data + first, s.scores.pitch},
                                        values().from(first), results, decays}, prefetch);
    }
  }

  // Turns at most a vector's worth of rows of scores into weights.
  template <bool Rounds>
  void weigh(Index strip, Range rows, Index seen) {
    const Matrix scores = s.scores.from(rows.begin);
    const Query* queries = s.listed + strip + rows.begin;
    float *const largest = s.largest + strip + rows.begin, *const totals = s.totals + strip + rows.begin;
    const Index abreast = round_up(rows.size(), kAbreast), first_key = block_.keys.begin;
    V sums[L], squares[L];
    for (Index i = rows.size(); i < L; ++i) sums[i] = squares[i] = V{};
    for (Index i = rows.size(); i < abreast; ++i) zero(scores.row(i), round_up(seen, L));
    const float* const* masks = queries->mask.data ? masks_ + rows.begin : nullptr;
    for (Index i = 0; i < rows.size(); ++i)
      sums[i] = apply_mask(scores.row(i), seen, masks ? masks[i] : nullptr, std::min(seen, queries[i].keys - first_key));
    const V before = load(largest), most = larger(before, lane_maxima(sums)), shifts = shift_for(most);
    V decays[] = {before - shifts};
    exponentiate(decays);
    for (Index row = 0; row < abreast; row += kAbreast) {
      V shift[kAbreast], square[kAbreast] = {};
      KP_UNROLL for (int i = 0; i < kAbreast; ++i) shift[i] = splat(shifts[row + i]);
      for (Index first = 0; first < seen; first += kLongestSum) {
        V sum[kAbreast] = {};
        weigh_rows(scores.row(row), scores.pitch, {first, std::min(seen, first + kLongestSum)}, shift, [&](int i, V weights) KP_LAMBDA {
          sum[i] += weights;
          if constexpr (Rounds) square[i] += (weights + 1e-18f) * (weights + 1e-18f);  // Never subnormal, which is slow.
        });
        KP_UNROLL for (int i = 0; i < kAbreast; ++i) sums[row + i] = first ? sums[row + i] + sum[i] : sum[i];
      }
      if constexpr (Rounds) std::copy_n(square, kAbreast, squares + row);
    }
    store(largest, most), store(totals, *decays * load(totals) + lane_sums<float>(sums));
    store(decays_ + rows.begin, *decays);
    if constexpr (Rounds) {
      const V factors = row_factors(lane_sums<float>(squares), weight_scales_ + rows.begin);
      for (Index i = 0; i < rows.size(); ++i) round_weights(scores.row(i), seen, splat(factors[i]));
    }
  }

  // A query from which every key is hidden gives zeros.
  void finish(Range strip) const {
    for (Index first = strip.begin; first < strip.end; first += L) {
      const V totals = load(s.totals + first), inverses = totals == 0.f ? V{} : 1.f / totals;
      for (Index row = first; row < std::min(strip.end, first + L); ++row)
        s.listed[row].out.write_scaled(s.results.row(row), inverses[row - first], g.value_width);
    }
  }

  Matrix keys() {
    if (!std::exchange(block_.has_keys, true)) transpose_keys(s.keys, task_.keys().read(block_.keys, s.room), g.width);
    return s.keys;
  }

  Matrix values() {
    if (!std::exchange(block_.has_values, true))
      pack(s.values.data, s.values.pitch, task_.values().read(block_.keys, s.room), block_.keys.size(), g.value_width, true);
    return s.values;
  }

  // Returns their largest norm.
  float rounded_keys() {
    if (!block_.key_norm) {
      block_.key_norm = round_tokens(s.key_rows, s.key_scales, task_.keys().read(block_.keys, s.room), block_.keys.size(), g.width);
      transpose_keys(s.key_pairs, {s.key_rows.data, s.key_rows.pitch}, pairs_in(g.width));
    }
    return *block_.key_norm;
  }

  bool rounded_values() {
    if (!block_.values_round)
      block_.values_round = round_values(s.value_pairs, s.value_scales, task_.values().read(block_.keys, s.room), block_.keys.size(), g.value_width);
    return *block_.values_round;
  }

  void transpose_keys(Matrix to, Operand<float> rows, Index width) const {
    pack(to.data, to.pitch, {rows.data, rows.step, true}, width, block_.keys.size(), true);
  }

  const AttentionSpec& g;
  const Task& task_;
  const Scratch& s;
  Multiply multiply_pairs_;  // Null at full precision.
  struct {
    Range keys;
    bool has_keys = false, has_values = false;
    std::optional<float> key_norm = {};
    std::optional<bool> values_round = {};
  } block_;
  float query_norms_[16];  // The largest of each strip.
  const float* masks_[kStrip];
  float decays_[kStrip], weight_scales_[kStrip];
};

Multiply pair_multiplier(unsigned capabilities) {
  using Best = std::conditional_t<std::is_void_v<VnniDot>, Int16Dot, VnniDot>;
  return has_vnni(kVectorBytes, capabilities) ? multiply_in_scratch<Best> : multiply_in_scratch<Int16Dot>;
}

class Tiles final : public Runner {
 public:
  Tiles(const AttentionSpec& spec, bool online)
      : g(spec),
        threads_(threads_for(g.flops, g.threads)),
        keys_(key_block(g, online)),
        rows_(rows_together(g, threads_)),
        row_blocks_({0, g.group() * g.queries}, rows_, 2),
        multiply_pairs_(g.precision == Precision::int16 ? pair_multiplier(g.capabilities) : nullptr),
        bytes_(arrays(nullptr).bytes) {}

  Index workspace() const override { return threads_ * bytes_; }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte* scratch) const override {
    const Index count = g.batch * g.key_heads * row_blocks_.count();
    const auto task = [&](Index index) { return Task(g, inputs, outputs[0], row_blocks_, index); };
    balanced(threads_, count, 1, [&](int thread, Range tasks) {
      const Scratch own = arrays(scratch + thread * bytes_);
      for (Index index = tasks.begin; index < tasks.end; ++index) attend(task(index), task(std::min(index + 1, count - 1)), own);
    });
  }

 private:
  Scratch arrays(std::byte* memory) const { return {g, rows_, keys_, multiply_pairs_ != nullptr, memory}; }
  Blocks key_blocks(const Task& task) const { return {{0, task.keys_seen()}, round_up(keys_, 2 * L), 2 * L}; }

  // `next` is the task that this thread is likely to take after it.
  void attend(const Task& task, const Task& next, const Scratch& scratch) const {
    Pass pass(g, task, scratch, multiply_pairs_);
    const Blocks blocks = key_blocks(task);
    for (Index block = 0; block < blocks.count(); ++block) {
      const bool last = block + 1 == blocks.count();
      const Range keys = blocks[block], coming = last ? key_blocks(next)[0] : blocks[block + 1];
      Prefetcher prefetch;
      if (last) prefetch.add(task.results(), task.query_tokens()), prefetch.add(next.queries(), next.query_tokens());
      prefetch.add((last ? next : task).keys(), coming), prefetch.add((last ? next : task).values(), coming);
      const Index panels = ceil_div(keys.size(), kNR<float>) + ceil_div(g.value_width, kNR<float>);
      prefetch.spread_over(ceil_div(task.rows.size(), kMR) * panels / (g.causal && last ? 2 : 1));
      pass.add_block(keys, prefetch);
    }
  }

  AttentionSpec g;
  int threads_;
  Index keys_, rows_;
  Blocks row_blocks_;
  Multiply multiply_pairs_;
  Index bytes_;
};

class TilesKernel final : public AttentionKernel {
 public:
  TilesKernel(bool online, Precision wanted) : AttentionKernel(online ? "tiled" : "plain", kSummedInFloat32), online_(online) {
    set_precision(wanted);
  }

 private:
  bool rounds() const { return precision == Precision::int16; }

  Reason refuses(const Attention& p, const Machine&) const override {
    if (rounds() && p.width > kLongestRounded) return {"it takes heads up to %.0f wide", kLongestRounded};
    return {};
  }
  double error_bound(const Attention& p) const override {
    // The weighted values are summed in blocks, and the weights also across lanes.
    const double full = p.error(1.25 * sliced_terms(p.keys, key_block(p, true)) + 16);
    return full + rounds() * std::hypot(kScoreError * kLargestRoundedScore, equal_int16_error(key_block(p, true)));
  }
  double workspace_bytes(const Attention& p, const Machine& machine) const override {
    const Index rows = std::min(most_rows(p), p.group() * p.queries + 1);
    return double(machine.threads) * Scratch(p, rows, key_block(p, online_), rounds(), nullptr).bytes;
  }
  double call_ms(const Attention& p, const Machine& machine) const override {
    const Index rows = p.group() * p.queries, blocks = std::max<Index>(1, ceil_div(rows, rows_together(p, machine.threads)));
    const double computed = round_up(std::max<Index>(rows, 4), 2), steps = std::ceil(p.keys_seen() / key_block(p, online_));
    const Index keys = std::min<double>(p.keys, p.keys_seen() + p.causal * kStrip / 2.0 / p.group());
    const double step = rounds() ? pair_step(precision, machine) / 2 : 1;
    const double products = machine.product_cycles(computed, keys, step * p.width, 0.5) +
                            machine.product_cycles(computed, p.value_width, step * keys, 0.5 * steps);
    const double softmax = rows * (machine.vectors(keys) * (6 + p.masked + 3 * rounds()) + steps * (30 + 10 * rounds()));
    const Index copied = p.causal ? std::min(p.keys, p.queries) : p.keys, vectors = machine.vectors(p.width) + machine.vectors(p.value_width);
    const double copies = blocks * (machine.transpose_cycles(copied, p.width) + (2 + 2 * rounds()) * copied * vectors) +
                          rows * (20 + (2 + rounds()) * vectors);
    // Each strip reads the block again. The plain form's may have left the cache.
    const double block = 4.0 * key_block(p, online_) * (p.width + p.value_width + kStrip);
    const double head = products * (block > 1 << 20 ? 1.3 : block > 400 << 10 ? 1.05 : 1) + softmax + copies + 500 * blocks;
    return to_ms(p, machine, p.batch * p.key_heads * head * (online_ ? 1 : 1.01), p.batch * p.key_heads * blocks);
  }
  std::unique_ptr<Runner> make(const AttentionSpec& spec) const override { return std::make_unique<Tiles>(spec, online_); }

  bool online_;
};

}  // namespace

void add_attention_tiles(Catalog& catalog) {
  catalog.add<TilesKernel>(true, Precision::full), catalog.add<TilesKernel>(false, Precision::full);
  catalog.add<TilesKernel>(true, Precision::int16);
}

}  // namespace kp::KP_ISA
