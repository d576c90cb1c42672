#include "selector/native/forest.h"

#include <cstring>

namespace kp {
namespace {

constexpr int kMaxDepth = 16;
constexpr std::uint32_t kAlwaysLeft = 0xffffffff;

// One walk is a chain of dependent loads. This many in step hide one another's latency,
// and still fit in x86's registers.
constexpr int kAbreast = 10;

// Filling trees out may multiply their nodes by this, which any of depth 8 or less stay within.
// Without a limit, a small file of deep, thin trees could take all the memory.
constexpr std::size_t kMaxGrowth = 16;

// Leaves are added this many values at a time, and past their end.
constexpr std::size_t kChunk = 8;
typedef std::int32_t Sums __attribute__((vector_size(2 * kChunk)));
typedef std::uint32_t Bits __attribute__((vector_size(2 * kChunk)));

std::uint32_t key_of(float value) {
  value += 0.f;  // Minus zero becomes zero.
  std::uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits ^ (std::uint32_t(std::int32_t(bits) >> 31) | 0x80000000);
}

// Walks are nearly all of a prediction, and compilers spend four instructions on this step.
std::size_t child(std::size_t node, const std::uint32_t& last_left, std::uint32_t key) {
#ifdef __x86_64__
  asm("cmp %2, %1\n\tadc %0, %0" : "+r"(node) : "m"(last_left), "r"(key) : "cc");
  return node;
#else
  return 2 * node + (last_left < key);
#endif
}

}  // namespace

// A NaN goes left at every split.
Row::Row(const float* values, std::size_t count) : count(count) {
  require(count <= Features::kMost, "a row has too many features");
  for (std::size_t i = 0; i < count; ++i) keys[i] = key_of(values[i]) & -std::uint32_t(values[i] == values[i]);
}

struct Forest::Tree {
  std::size_t root, first_leaf;
  int depth;
};

Forest::Forest(const std::vector<std::int16_t>& splits, const std::vector<float>& thresholds,
               std::vector<std::int16_t> leaves, double unit, std::size_t inputs, std::size_t outputs)
    : leaves_(std::move(leaves)), unit_(unit), inputs_(inputs), outputs_(outputs) {
  require(inputs > 0 && inputs <= Features::kMost && outputs > 0 && outputs <= kMaxOutputs, "a forest has no valid size");
  std::vector<Tree> trees;
  std::vector<std::uint32_t> payloads;  // For each node, its entry of last_left_ or of ends_.
  std::size_t next_threshold = 0, next_leaf = 0, filled_out = 0;
  while (payloads.size() < splits.size()) {
    Tree tree{payloads.size(), next_leaf, -1};
    for (std::size_t end = tree.root + 1; payloads.size() < end;) {  // `end` nodes have a parent.
      require(++tree.depth <= kMaxDepth && end <= splits.size(), "a tree is too deep, or cut");
      for (const std::size_t level_end = end; payloads.size() < level_end;) {
        const std::int16_t feature = splits[payloads.size()];
        if (feature < 0) {
          require(next_leaf < leaves_.size(), "the leaves do not match the trees");
          payloads.push_back(std::uint16_t(outputs == 1 ? leaves_[next_leaf] : next_leaf - tree.first_leaf)), ++next_leaf;
          continue;
        }
        require(std::size_t(feature) < inputs, "a tree reads an unknown feature");
        require(next_threshold < thresholds.size(), "a split has no threshold");
        const float threshold = thresholds[next_threshold++];
        payloads.push_back(std::isnan(threshold) ? kAlwaysLeft : key_of(threshold) - 1);
        end += 2;
      }
    }
    trees.push_back(tree), filled_out += std::size_t(1) << tree.depth;
  }
  require(next_threshold == thresholds.size(), "a threshold has no split");
  require(next_leaf * outputs == leaves_.size(), "the leaves do not match the trees");
  require(trees.size() < 65536, "a forest has too many trees");  // Or sums could overflow.
  require(filled_out <= kMaxGrowth * splits.size() + (1 << kMaxDepth), "a forest's trees are too deep for their size");
  leaves_.resize(outputs == 1 ? 0 : leaves_.size() + kChunk);

  std::stable_sort(trees.begin(), trees.end(), [](Tree a, Tree b) { return a.depth > b.depth; });
  for (std::size_t next = 0; next < trees.size(); next += groups_.back().trees) {
    const bool abreast = next + kAbreast <= trees.size() && trees[next + kAbreast - 1].depth == trees[next].depth;
    add_group(&trees[next], abreast ? kAbreast : 1, splits, payloads);
  }
}

void Forest::add_group(const Tree* trees, int count, const std::vector<std::int16_t>& splits, const std::vector<std::uint32_t>& payloads) {
  const Group& group = groups_.emplace_back(Group{count, trees->depth, first_leaves_.size(), features_.size(), ends_.size()});
  const std::size_t bottom = std::size_t(count) << group.depth;
  features_.resize(features_.size() + bottom), last_left_.resize(features_.size(), kAlwaysLeft);
  ends_.resize(ends_.size() + bottom);
  std::vector<std::size_t> places;  // In the heap, of the tree's nodes in the file's order.
  for (int i = 0; i < count; ++i) {
    first_leaves_.push_back(trees[i].first_leaf * outputs_);
    places.assign(1, count + i);
    for (std::size_t next = 0; next < places.size(); ++next) {
      std::size_t place = places[next];
      const std::size_t node = trees[i].root + next;
      if (splits[node] >= 0) {
        features_[group.first_split + place] = splits[node], last_left_[group.first_split + place] = payloads[node];
        places.insert(places.end(), {2 * place, 2 * place + 1});
        continue;
      }
      while (place < bottom) place *= 2;  // The filling below a leaf always goes left.
      ends_[group.first_end + place - bottom] = payloads[node];
    }
  }
}

template <class Reach>
void Forest::walk(const Group& group, const Row& row, const Reach& reach) const {
  const std::uint8_t* features = &features_[group.first_split];
  const std::uint32_t* last_left = &last_left_[group.first_split];
  const auto in_step = [&](auto constant) {
    constexpr std::size_t kCount = decltype(constant)::value;
    std::size_t at[kCount];
#pragma GCC unroll 16
    for (std::size_t i = 0; i < kCount; ++i) at[i] = kCount + i;
    for (int level = group.depth; level > 0; --level)
#pragma GCC unroll 16
      for (std::size_t i = 0; i < kCount; ++i) at[i] = child(at[i], last_left[at[i]], row.keys[features[at[i]]]);
    const std::size_t to_end = group.first_end - (kCount << group.depth);
#pragma GCC unroll 16
    for (std::size_t i = 0; i < kCount; ++i) reach(i, ends_[to_end + at[i]]);
  };
  if (group.trees == kAbreast) in_step(std::integral_constant<std::size_t, kAbreast>{});
  else in_step(std::integral_constant<std::size_t, 1>{});
}

double Forest::predict(const Row& row) const {
  std::int32_t sum = 0;
  for (const Group& group : groups_) walk(group, row, [&](std::size_t, std::uint16_t value) { sum += std::int16_t(value); });
  return unit_ * sum;
}

void Forest::predict(const Row& row, double* outputs) const {
  if (outputs_ == 1) return void(*outputs = predict(row));
  // A chunk's sums stay in registers for a batch of trees, whose leaves are all fetched at once.
  constexpr std::size_t kBatch = 128;
  const std::int16_t* reached[kBatch];
  std::size_t count = 0;
  std::fill_n(outputs, outputs_, 0.0);
  const auto add_batch = [&] {
    for (std::size_t first = 0; first < outputs_; first += kChunk) {
      Sums even = {}, odd = {};
      for (std::size_t i = 0; i < count; ++i) {
        Sums pairs;  // Each holds two values, which shifts take apart.
        std::memcpy(&pairs, reached[i] + first, sizeof pairs);
        even += Sums(Bits(pairs) << 16) >> 16, odd += pairs >> 16;
      }
      for (std::size_t i = 0; i < kChunk && first + i < outputs_; ++i) outputs[first + i] += (i % 2 ? odd : even)[i / 2];
    }
    count = 0;
  };
  for (const Group& group : groups_) {
    if (count + group.trees > kBatch) add_batch();
    walk(group, row, [&](std::size_t tree, std::uint16_t leaf) {
      reached[count + tree] = &leaves_[first_leaves_[group.first_tree + tree] + leaf * outputs_];
    });
    count += group.trees;
  }
  add_batch();
  for (std::size_t i = 0; i < outputs_; ++i) outputs[i] *= unit_;
}

}  // namespace kp
