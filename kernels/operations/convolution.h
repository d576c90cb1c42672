// The rules for the fields that 2-D and 3-D convolutions have in common.
#pragma once

#include "kernels/native/reader.h"

namespace kp {

// What messages call the parts of the fields.
template <std::size_t kAxes>
struct ConvolutionNames {
  const char *input, *weight, *axes, *paddings;
  std::array<const char*, kAxes> sides;
};

// Reads and checks a convolution's sizes, over kAxes spatial axes.
template <std::size_t kAxes>
class ConvolutionFields {
 public:
  using Sizes = std::array<Index, kAxes>;
  using Extents = std::array<Index, 2 + kAxes>;

  Extents input, weight;
  Sizes stride, dilation;
  std::array<Index, 2 * kAxes> padding = {};  // Before and after, for each axis.
  Index groups;

  // The first of `given` are input, weight, stride, padding, dilation and groups.
  ConvolutionFields(Reader& reader, const std::vector<Reader::Value>& given, const ConvolutionNames<kAxes>& names)
      : reader_(reader), names_(names) {
    enum { kInput, kWeight, kStride, kPadding, kDilation, kGroups };
    Extents ones;
    ones.fill(1);
    Extents least_input = ones;
    least_input[0] = 0;  // A batch may be empty.
    input = reader.sizes("input", given.at(kInput), names.input, least_input);
    weight = reader.sizes("weight", given.at(kWeight), names.weight, ones);
    stride = reader.per_axis<kAxes>("stride", given.at(kStride), 1, names.axes);
    dilation = reader.per_axis<kAxes>("dilation", given.at(kDilation), 1, names.axes);
    read_padding(given.at(kPadding));
    groups = reader.size("groups", given.at(kGroups), 1);
  }

  // Checks that the fields agree with each other. Returns the shape of the result.
  Extents checked_output() const {
    check_channels();
    Extents output = {input[0], weight[0]};
    for (std::size_t axis = 0; axis < kAxes; ++axis) {
      if (padded(axis) < span(axis))
        reader_.reject("weight", tuple_text(weight),
                       "the dilated filter (" + extent_text(&ConvolutionFields::span) + ") must fit in the padded input (" +
                           extent_text(&ConvolutionFields::padded) + ")");
      output[2 + axis] = (padded(axis) - span(axis)) / stride[axis] + 1;
    }
    for (const auto& [field, shape] : {std::pair{"input", input}, {"weight", weight}})
      if (const std::string rule = elements_rule(shape.data(), shape.size()); !rule.empty()) reader_.reject(field, tuple_text(shape), rule);
    if (const std::string rule = elements_rule(output.data(), output.size()); !rule.empty()) reader_.reject("padding", padding_text(), rule);
    return output;
  }

 private:
  Index span(std::size_t axis) const { return (weight[2 + axis] - 1) * dilation[axis] + 1; }
  Index padded(std::size_t axis) const { return padding[2 * axis] + input[2 + axis] + padding[2 * axis + 1]; }

  void read_padding(Reader::Value value) {
    const auto set = [&](std::size_t axis, Pair sides) { padding[2 * axis] = sides[0], padding[2 * axis + 1] = sides[1]; };
    if (reader_.lower_case(value)) {
      const bool same = reader_.one_of("padding", value, {"same", "valid"}) == std::string_view("same");
      for (std::size_t axis = 0; same && axis < kAxes; ++axis) set(axis, same_padding(axis));
    } else if (const std::optional<Index> length = reader_.length(value); !length) {
      padding.fill(reader_.size("padding", value, 0));
    } else if (length == Index(kAxes)) {
      for (std::size_t axis = 0; axis < kAxes; ++axis) set(axis, reader_.pair("padding", reader_.item(value, axis), 0, names_.sides[axis]));
    } else {
      reader_.reject("padding", reader_.shown(value),
                     std::string("padding must be an int, ") + names_.axes + ", " + names_.paddings + ", same or valid");
    }
  }

  // The padding that gives an output for each stride of the input. An odd element goes last.
  Pair same_padding(std::size_t axis) const {
    const Index size = input[2 + axis], total = std::max<Index>(0, (size - 1) / stride[axis] * stride[axis] + span(axis) - size);
    const Pair sides = {total / 2, total - total / 2};
    for (const Index side : sides)
      if (side > kMaxSize) reader_.reject("padding", tuple_text(sides), size_rule(names_.axes, std::to_string(side), 0));
    return sides;
  }

  void check_channels() const {
    using std::to_string;
    const Index channels = input[1];
    for (const auto& [count, side] : {std::pair{channels, " input"}, {weight[0], " output"}})
      if (count % groups) reader_.reject("groups", to_string(groups), "groups must divide " + to_string(count) + side + " channels");
    if (weight[1] * groups != channels)
      reader_.reject("weight", tuple_text(weight),
                     "its second size must be C/groups = " + to_string(channels) + "/" + to_string(groups) + " = " + to_string(channels / groups));
  }

  // As in "3x4".
  std::string extent_text(Index (ConvolutionFields::*size)(std::size_t) const) const {
    std::string text;
    for (std::size_t axis = 0; axis < kAxes; ++axis) text += (axis ? "x" : "") + std::to_string((this->*size)(axis));
    return text;
  }

  std::string padding_text() const {
    std::string text = "(";
    for (std::size_t axis = 0; axis < kAxes; ++axis) text += (axis ? ", " : "") + tuple_text(&padding[2 * axis], 2);
    return text + ")";
  }

  Reader& reader_;
  const ConvolutionNames<kAxes>& names_;
};

}  // namespace kp
