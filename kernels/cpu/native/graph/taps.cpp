#include "kernels/cpu/native/graph/taps.h"

namespace kp::graph {
namespace {

// Calls taps(output, add) for each output, which calls add(position, weight) for each of its taps.
template <class Each>
Taps table(Index outputs, const Each& taps) {
  require(outputs > 0, "a tensor is empty");
  Taps made;
  for (Index output = 0; output < outputs; ++output) {
    taps(output, [&](Index position, float weight) { made.taps.push_back({position, weight}); });
    made.starts.push_back(Index(made.taps.size()));
  }
  return made;
}

Taps windows(Index size, Index window, Index stride, Index padding, bool round_up, bool padding_counts) {
  require(window > 0 && stride > 0 && 2 * padding <= window, "a pooling's window, stride or padding is out of range");
  const Index room = size + 2 * padding - window + round_up * (stride - 1);
  Index outputs = room < 0 ? 0 : room / stride + 1;
  if ((outputs - 1) * stride >= size + padding) --outputs;  // It would start in the padding.
  return table(outputs, [&](Index output, const auto& add) {
    const Index start = output * stride - padding, stop = std::min(start + window, size + padding);
    const Index first = std::max<Index>(start, 0), end = std::min(stop, size);
    for (Index at = first; at < end; ++at) add(at, 1.f / (padding_counts ? stop - start : end - first));
  });
}

// Positions are found in float32, as PyTorch finds them.
Taps linear(Index size, Index outputs, bool corners) {
  const float scale = corners ? (outputs > 1 ? float(size - 1) / (outputs - 1) : 0) : float(size) / outputs;
  return table(outputs, [&](Index output, const auto& add) {
    if (size == outputs) return add(output, 1);
    const float at = corners ? scale * output : std::max(scale * (output + 0.5f) - 0.5f, 0.f);
    const Index first = std::min(Index(at), size - 1);
    const float second = std::clamp(at - first, 0.f, 1.f);
    add(first, 1 - second), add(std::min(first + 1, size - 1), second);
  });
}

Taps edges(Index size, Index before, Index after, bool reflect) {
  require(!reflect || std::max(before, after) < size, "a reflection is wider than the image");
  return table(before + size + after, [&](Index output, const auto& add) {
    const Index at = output - before, nearest = std::clamp<Index>(at, 0, size - 1);
    add(reflect ? 2 * nearest - at : nearest, 1);
  });
}

Taps fitted(const std::vector<Taps>& given, std::size_t axis, Index size) {
  require(axis < given.size(), "a resampling needs taps for each axis");
  for (const Taps::Tap& tap : given[axis].taps) require(0 <= tap.position && tap.position < size, "a tap lies outside the image");
  return given[axis];
}

}  // namespace

Taps taps_of(const Node& node, const Shape& sizes, int axis, Index size) {
  const auto integer = [&](int index) { return node.integers[resampled_axes(node) * index + axis]; };
  switch (node.op) {
    case Op::resample: return fitted(node.taps, axis, size);
    case Op::max_pool:
    case Op::average_pool:
      return windows(size, integer(0), integer(1), integer(2), integer(3), node.op == Op::average_pool && integer(4));
    case Op::adaptive_pool:
      return table(sizes[axis], [&](Index output, const auto& add) {
        const Index first = output * size / sizes[axis], end = ceil_div((output + 1) * size, sizes[axis]);
        for (Index at = first; at < end; ++at) add(at, 1.f / (end - first));
      });
    case Op::resize_nearest:
      return table(sizes[axis], [&](Index output, const auto& add) {
        add(std::min(Index(output * (float(size) / sizes[axis])), size - 1), 1);
      });
    case Op::resize_linear: return linear(size, sizes[axis], integer(0));
    default: return edges(size, integer(0), integer(1), node.op == Op::pad_reflect);
  }
}

Taps unchanged(Index size) {
  Taps made;
  for (Index position = 0; position < size; ++position) made.taps.push_back({position, 1}), made.starts.push_back(position + 1);
  return made;
}

bool is_quicker_in_two_passes(const std::vector<Taps>& axes) {
  constexpr double kTapsWorthAPass = 6;
  const auto window = [](const Taps& axis) { return double(axis.taps.size()) / axis.outputs(); };
  double others = 1;
  for (std::size_t axis = 0; axis + 1 < axes.size(); ++axis) others *= window(axes[axis]);
  // The first pass works on every column of the input, of which each output has this many.
  const Taps& last = axes.back();
  const double columns = last.taps.empty() ? 1 : (last.taps.back().position + 1.0) / last.outputs();
  return (others + kTapsWorthAPass) * std::max(columns, 1.0) + window(last) < others * window(last);
}

}  // namespace kp::graph
