// Pooling and resizing, as tables of taps by ONNX's rules.
#include "src/onnxruntime/lowering_context.h"

namespace kp::onnx {
namespace {

using graph::Taps;

void limit_taps(double count) { require(count <= 0x1p27, "it would read more than 2**27 positions along one axis"); }

// A line of samples goes through as an image of one row.
Value resample(Context& c, const Value& x, const Shape& shape, std::vector<Taps> taps, bool maximum) {
  if (x.rank() > 3) return c.add({Op::resample, {x.node}, {maximum}, {}, 0, std::move(taps)}, shape);
  const auto as_image = [](const Shape& line) { return Shape{line[0], line[1], 1, line[2]}; };
  taps.insert(taps.begin(), {{{0, 1}}, {0, 1}});
  return c.reshape(resample(c, c.reshape(x, as_image(x.shape)), as_image(shape), std::move(taps), maximum), shape);
}

Index pooled_size(Index size, const Window& w, bool round_up) {
  const Index room = size + w.before + w.after - w.span() + round_up * (w.stride - 1), outputs = (room + w.stride) / w.stride;
  // A window that was gained by rounding must not start in the padding.
  return outputs - (round_up && outputs > 0 && (outputs - 1) * w.stride >= size + w.before);
}

Taps pooling_taps(Index size, Index outputs, const Window& w, bool padding_counts) {
  limit_taps(double(outputs) * w.taps);
  Taps made;
  for (Index output = 0; output < outputs; ++output) {
    const Index start = output * w.stride - w.before;
    const auto taps_before = [&](Index end) { return std::min(w.taps, ceil_div(std::max<Index>(end - start, 0), w.dilation)); };
    const Index first = taps_before(0), end = taps_before(size), counted = padding_counts ? taps_before(size + w.after) : end - first;
    for (Index tap = first; tap < end; ++tap) made.taps.push_back({start + tap * w.dilation, 1.f / counted});
    made.starts.push_back(Index(made.taps.size()));
  }
  return made;
}

// Has the convolution before it pool its own result, if that has no other reader.
bool joins_convolution(Context& c, const Value& x, const std::vector<Window>& windows, const Shape& shape) {
  const auto found = c.lowered.layers.find(x.node);
  if (c.source(0).name != "conv" || c.source(0).readers != 1 || c.source(0).option("residual")) return false;
  if (found == c.lowered.layers.end() || x.rank() != 4) return false;
  for (const int axis : {0, 1}) {
    const Window& w = windows[axis];
    if (w.taps != 2 || w.stride != 2 || w.dilation != 1 || w.before || shape[2 + axis] != x.shape[2 + axis] / 2) return false;
  }
  found->second.result = shape;
  return found->second.max_pool = true;
}

Value pool(Context& c, const Value& x, bool maximum) {
  const std::vector<Window> windows = read_windows(c, x.shape, c.integers("kernel_shape"));
  Shape shape = x.shape;
  bool is_global = true;
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Window& w = windows[axis - 2];
    shape[axis] = pooled_size(x.shape[axis], w, c.integer("ceil_mode"));
    is_global &= w.taps == x.shape[axis] && w.dilation == 1 && !w.before && !w.after;
  }
  if (!count_elements(shape)) return {shape};
  require(!x.empty(), "an empty image cannot be pooled");
  if (maximum && joins_convolution(c, x, windows, shape)) return {shape, x.node};
  if (!maximum && is_global) {
    const Order all = graph::row_major(x.rank());
    return c.add({Op::mean, {x.node}, {all.begin() + 2, all.end()}, {}}, shape);
  }
  std::vector<Taps> taps;
  for (int axis = 2; axis < x.rank(); ++axis)
    taps.push_back(pooling_taps(x.shape[axis], shape[axis], windows[axis - 2], c.integer("count_include_pad")));
  return resample(c, x, shape, std::move(taps), maximum);
}

// Positions are found in float32, as ONNX Runtime finds them.
float source_of(std::string_view transformation, float output, float scale, float outputs, float size) {
  if (scale == 1) return output;
  if (transformation == "asymmetric") return output / scale;
  if (transformation == "align_corners") return outputs == 1 ? 0 : output * (size - 1) / (outputs - 1);
  return transformation == "pytorch_half_pixel" && outputs == 1 ? 0 : (output + 0.5f) / scale - 0.5f;
}

float rounded(std::string_view rule, float position) {
  if (rule == "floor") return std::floor(position);
  if (rule == "ceil") return std::ceil(position);
  // ONNX Runtime takes a position that is nearly halfway for a tie.
  const float below = std::floor(position);
  return std::abs(position - below - 0.5f) <= 1e-6f ? below + (rule == "round_prefer_ceil") : std::round(position);
}

Taps resizing_taps(const Context& c, Index size, Index outputs, float scale) {
  const std::string_view transformation = c.word("coordinate_transformation_mode", "half_pixel");
  const std::string_view rounding = c.word("nearest_mode", "round_prefer_floor");
  const bool linear = c.word("mode") == "linear";
  limit_taps(outputs * (1. + linear));
  Taps made;
  for (Index output = 0; output < outputs; ++output) {
    const float at = std::clamp(source_of(transformation, output, scale, outputs, size), 0.f, float(size - 1));
    const Index first = std::min(Index(linear ? at : rounded(rounding, at)), size - 1);
    const float second = linear && first + 1 < size ? at - first : 0;
    made.taps.push_back({first, 1 - second});
    if (second) made.taps.push_back({first + 1, second});
    made.starts.push_back(Index(made.taps.size()));
  }
  return made;
}

Value resize(Context& c, const Value& x) {
  require(c.has("sizes") != c.has("scales"), "it needs either sizes or scales");
  Shape shape = c.integers("sizes");
  std::vector<float> scales = c.has("scales") ? c.line().option("scales")->reals : std::vector<float>();
  require(x.rank() >= 3 && x.rank() <= 5, "it takes one to three spatial axes");
  require(shape.size() + scales.size() == x.shape.size(), "it needs a size or a scale for each axis");
  for (int axis = 0; axis < x.rank(); ++axis) {
    const float size = x.shape[axis];
    if (c.has("sizes")) {
      scales.push_back(size ? shape[axis] / size : 1);
    } else {
      require(scales[axis] > 0 && scales[axis] * size < 0x1p48f, "a scale is out of range");
      shape.push_back(scales[axis] == 1 ? x.shape[axis] : Index(scales[axis] * size));
    }
  }
  if (!count_elements(shape)) return {shape};
  require(!x.empty(), "an empty image cannot be resized");
  require(shape[0] == x.shape[0] && shape[1] == x.shape[1], "it cannot change the batch or the channels");
  if (shape == x.shape) return x;
  std::vector<Taps> taps;
  for (int axis = 2; axis < x.rank(); ++axis) taps.push_back(resizing_taps(c, x.shape[axis], shape[axis], scales[axis]));
  return resample(c, x, shape, std::move(taps), false);
}

}  // namespace

std::vector<Window> read_windows(const Context& c, const Shape& x, const Shape& taps) {
  const std::size_t axes = taps.size();
  if (axes < 1 || axes > 3 || x.size() != 2 + axes) refuse("a window of " + shape_text(taps) + " does not suit a tensor of shape " + shape_text(x));
  const auto check = [](const char* name, const Shape& values, std::size_t count, Index least) {
    const auto fits = [&](Index value) { return least <= value && value < Index(1) << 31; };
    if (values.size() != count || !std::all_of(values.begin(), values.end(), fits))
      refuse(std::string(name) + " must be " + std::to_string(count) + " integers from " + std::to_string(least) + " to 2**31 - 1");
    return values;
  };
  const auto read = [&](const char* name, std::size_t count, Index least) { return check(name, c.integers(name, Shape(count, least)), count, least); };
  check("the window", taps, axes, 1);
  const Shape strides = read("strides", axes, 1), dilations = read("dilations", axes, 1);
  const Shape pads = read("pads", 2 * axes, 0), extra = read("output_padding", axes, 0);
  const std::string_view rule = c.word("auto_pad", "NOTSET");
  std::vector<Window> windows;
  for (std::size_t axis = 0; axis < axes; ++axis) {
    Window w{taps[axis], strides[axis], dilations[axis], pads[axis], pads[axes + axis], extra[axis]};
    if (rule != "NOTSET") {
      const Index size = x[2 + axis], missing = (ceil_div(size, w.stride) - 1) * w.stride + w.span() - size;
      const Index total = rule == "VALID" ? 0 : std::max<Index>(missing, 0);
      w.before = (total + (rule == "SAME_LOWER")) / 2, w.after = total - w.before;
    }
    windows.push_back(w);
  }
  return windows;
}

std::optional<Value> lower_resampling(Context& c) {
  const std::string_view name = c.line().name;
  if (name == "max_pool" || name == "average_pool") return pool(c, c.tensor(0), name == "max_pool");
  if (name == "resize") return resize(c, c.tensor(0));
  return {};
}

}  // namespace kp::onnx
