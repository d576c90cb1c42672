// Counts shared memory's bank conflicts: the passes that accesses take beyond the least possible.
#pragma once
#include <algorithm>
#include <map>
#include <set>
#include <tuple>

namespace machine {

class Banks {
  // The nth time that lanes of a warp pass one place in the code is one instruction. It is served
  // in phases of 128 bytes: all 32 lanes for words, 16 for pairs of words, and 8 for chunks.
  using Phase = std::tuple<const void*, unsigned, unsigned>;
  std::map<std::pair<const void*, unsigned>, unsigned> visits;
  std::map<Phase, std::set<unsigned>> words;

 public:
  void record(const void* place, unsigned thread, unsigned offset, unsigned size) {
    const unsigned lanes = 128 / std::max(size, 4u);
    auto& touched = words[{place, visits[{place, thread}]++, thread / lanes}];
    for (unsigned word = offset / 4; word * 4 < offset + size; ++word) touched.insert(word);
  }

  // The conflicts among the accesses since the last call. Lanes that want one word share it.
  long settle() {
    long conflicts = 0;
    for (const auto& [phase, touched] : words) {
      int passes[32] = {};
      for (unsigned word : touched) ++passes[word % 32];
      conflicts += *std::max_element(passes, passes + 32) - 1;
    }
    visits.clear();
    words.clear();
    return conflicts;
  }
};

}  // namespace machine
