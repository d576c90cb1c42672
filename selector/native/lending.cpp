#include "selector/native/lending.h"

#include <algorithm>
#include <tuple>

namespace kp {
namespace {

// A name starts with the processor's, whose first word is its maker: amd-epyc-f23m49-avx2-2t.
std::string_view maker(const Device& device) { return std::string_view(device.name).substr(0, device.name.find_first_of("- ")); }
std::string_view processor(const Device& device) { return std::string_view(device.name).substr(0, device.name.rfind('-' + device.isa)); }

// One tune serves a processor at any number of threads, so the processor counts for more than they do.
auto distance(const Device& lender, const Device& device) {
  const auto [fewer, more] = std::pair<int, int>(std::minmax(lender.threads, device.threads));
  return std::tuple(lender.name != device.name, lender.isa != device.isa, processor(lender) != processor(device),
                    double(std::max(more, 1)) / std::max(fewer, 1), maker(lender) != maker(device));
}

}  // namespace

std::vector<std::size_t> lending_order(const Device& device, const std::vector<Device>& lenders) {
  std::vector<std::size_t> order;
  for (std::size_t place = 0; place < lenders.size(); ++place)
    if (!device.imported() && lenders[place].backend == device.backend) order.push_back(place);
  std::stable_sort(order.begin(), order.end(),
                   [&](std::size_t a, std::size_t b) { return distance(lenders[a], device) < distance(lenders[b], device); });
  return order;
}

}  // namespace kp
