#include "selector/native/forest.h"

#include <cstring>

namespace kp {
namespace {

constexpr int kMaxDepth = 16;
constexpr std::uint32_t kLeaf = 0xffff0000;  // Above the key of infinity.

// Leaves are added this many values at a time, and past their end.
constexpr std::size_t kChunk = 8;
typedef std::int16_t Values __attribute__((vector_size(2 * kChunk)));
typedef std::int32_t Sums __attribute__((vector_size(4 * kChunk)));

std::uint32_t key_of(float value) {
  value += 0.f;  // Minus zero becomes zero.
  std::uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits ^ (std::uint32_t(std::int32_t(bits) >> 31) | 0x80000000);
}

}  // namespace

// A NaN goes left at every split.
Row::Row(const float* values, std::size_t count) : count(count) {
  require(count <= Features::kMost, "a row has too many features");
  for (std::size_t i = 0; i < count; ++i) keys[i] = values[i] == values[i] ? key_of(values[i]) : 0;
}

Forest::Forest(const std::vector<std::int16_t>& splits, const std::vector<float>& thresholds,
               std::vector<std::int16_t> leaves, double unit, std::size_t inputs, std::size_t outputs)
    : leaves_(std::move(leaves)), unit_(unit), inputs_(inputs), outputs_(outputs) {
  require(inputs > 0 && outputs > 0 && outputs <= kMaxOutputs, "a forest has no valid size");
  std::size_t next_threshold = 0;
  std::uint32_t next_leaf = 0;
  while (nodes_.size() < splits.size()) {
    Tree tree{std::uint32_t(nodes_.size()), next_leaf, -1};
    for (std::size_t end = tree.root + 1; nodes_.size() < end;) {  // `end` nodes have a parent.
      require(++tree.depth <= kMaxDepth && end <= splits.size(), "a tree is too deep, or cut");
      for (const std::size_t level_end = end; nodes_.size() < level_end;) {
        const std::size_t self = nodes_.size();
        if (splits[self] < 0) {
          require(next_leaf < leaves_.size(), "the leaves do not match the trees");
          const std::uint16_t held = outputs == 1 ? leaves_[next_leaf] : next_leaf - tree.first_leaf;
          nodes_.push_back({kLeaf | held, 0, 0}), ++next_leaf;
          continue;
        }
        require(std::size_t(splits[self]) < inputs, "a tree reads an unknown feature");
        require(next_threshold < thresholds.size(), "a split has no threshold");
        const float threshold = thresholds[next_threshold++];
        nodes_.push_back({std::isnan(threshold) ? kLeaf : key_of(threshold), std::uint16_t(splits[self]),
                          std::uint16_t(end - self)});
        end += 2;
      }
      require(end - tree.root <= 0xffff, "a tree has too many nodes");
    }
    trees_.push_back(tree);
  }
  require(next_threshold == thresholds.size(), "a threshold has no split");
  require(next_leaf * outputs == leaves_.size(), "the leaves do not match the trees");
  require(trees_.size() < 65536, "a forest has too many trees");  // Or sums could overflow.
  leaves_.resize(outputs == 1 ? 0 : leaves_.size() + kChunk);
  std::stable_sort(trees_.begin(), trees_.end(), [](Tree a, Tree b) { return a.depth > b.depth; });
}

// One walk is a chain of dependent loads. Several in step hide one another's latency.
template <class Reach>
void Forest::walk(const Row& row, const Reach& reach) const {
  const Tree *next = trees_.data(), *const end = next + trees_.size();
  const auto abreast = [&](auto constant) {
    constexpr int kCount = decltype(constant)::value;
    for (; end - next >= kCount; next += kCount) {
      const Node* at[kCount];
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) at[i] = nodes_.data() + next[i].root;
      for (int level = next->depth; level > 0; --level)
#pragma GCC unroll 16
        for (int i = 0; i < kCount; ++i) at[i] += at[i]->to_left + std::size_t(row.keys[at[i]->feature] >= at[i]->threshold);
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) reach(next[i], std::uint16_t(at[i]->threshold));
    }
  };
  abreast(std::integral_constant<int, 10>{});
  abreast(std::integral_constant<int, 2>{});
  abreast(std::integral_constant<int, 1>{});
}

double Forest::predict(const Row& row) const {
  std::int32_t sum = 0;
  walk(row, [&](const Tree&, std::uint16_t value) { sum += std::int16_t(value); });
  return unit_ * sum;
}

void Forest::predict(const Row& row, double* outputs) const {
  if (outputs_ == 1) return void(*outputs = predict(row));
  const std::size_t chunks = ceil_div(outputs_, kChunk);
  Sums sums[kMaxOutputs / kChunk];
  std::memset(sums, 0, chunks * sizeof(Sums));
  walk(row, [&](const Tree& tree, std::uint16_t leaf) {
    const std::int16_t* next = &leaves_[(tree.first_leaf + leaf) * outputs_];
    for (std::size_t i = 0; i < chunks; ++i, next += kChunk) {
      Values values;
      std::memcpy(&values, next, sizeof values);
      sums[i] += __builtin_convertvector(values, Sums);
    }
  });
  for (std::size_t i = 0; i < outputs_; ++i) outputs[i] = unit_ * sums[i / kChunk][i % kChunk];
}

}  // namespace kp
