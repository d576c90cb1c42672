// What reading stored state takes, whether Python or a bundle hands it over.
#pragma once

#include <cstring>

#include "kernels/native/kernel.h"
#include "selector/native/forest.h"

namespace kp {

// An array of a model's trees.
template <class T>
std::vector<T> values_of(std::string_view bytes) {
  require(bytes.size() % sizeof(T) == 0, "an array ends inside a value");
  std::vector<T> values(bytes.size() / sizeof(T));
  if (!values.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

// Zero for a capability that a later version recorded, which is of no use to these kernels.
inline unsigned capability_bit(std::string_view name) {
  for (std::size_t bit = 0; bit < std::size(kCapabilityNames); ++bit)
    if (name == kCapabilityNames[bit]) return 1u << bit;
  return 0;
}

}  // namespace kp
