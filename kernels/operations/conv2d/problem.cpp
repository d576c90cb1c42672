#include "kernels/operations/conv2d/problem.h"

#include "kernels/native/product_features.h"
#include "kernels/native/reader.h"

namespace kp {
namespace {

// The height or the width of a convolution.
struct Axis {
  Index size, taps, stride, dilation;
  Pair padding = {};

  Index span() const { return (taps - 1) * dilation + 1; }
  Index padded() const { return padding[0] + size + padding[1]; }
  Index outputs() const { return padded() < span() ? 0 : (padded() - span()) / stride + 1; }
};

// The padding that gives an output for each stride of the input. An odd pixel goes last.
Pair same_padding(Reader& reader, const Axis& axis) {
  const Index total = std::max<Index>(0, (axis.size - 1) / axis.stride * axis.stride + axis.span() - axis.size);
  const Pair sides = {total / 2, total - total / 2};
  for (const Index side : sides)
    if (side > kMaxSize) reader.reject("padding", tuple_text(sides), size_rule("(h, w)", std::to_string(side), 0));
  return sides;
}

void read_padding(Reader& reader, Reader::Value padding, Axis& rows, Axis& columns) {
  if (reader.lower_case(padding)) {
    if (reader.one_of("padding", padding, {"same", "valid"}) == std::string_view("same"))
      rows.padding = same_padding(reader, rows), columns.padding = same_padding(reader, columns);
  } else if (const std::optional<Index> length = reader.length(padding); !length) {
    rows.padding = columns.padding = reader.pair("padding", padding, 0);
  } else if (length == 2) {
    rows.padding = reader.pair("padding", reader.item(padding, 0), 0, "(top, bottom)");
    columns.padding = reader.pair("padding", reader.item(padding, 1), 0, "(left, right)");
  } else {
    reader.reject("padding", reader.shown(padding), "padding must be an int, (h, w), ((top, bottom), (left, right)), same or valid");
  }
}

void check_channels(Reader& reader, const Shape& input, const Shape& weight, Index groups) {
  using std::to_string;
  const Index channels = input[1];
  for (const auto& [count, side] : {std::pair{channels, " input"}, {weight[0], " output"}})
    if (count % groups) reader.reject("groups", to_string(groups), "groups must divide " + to_string(count) + side + " channels");
  if (weight[1] * groups != channels)
    reader.reject("weight", tuple_text(weight),
                  "its second size must be C/groups = " + to_string(channels) + "/" + to_string(groups) + " = " + to_string(channels / groups));
}

// Returns the shape of the result before any pooling.
Shape check_extent(Reader& reader, const Shape& input, const Shape& weight, const Axis& rows, const Axis& columns, bool max_pool) {
  const auto area = [](Index height, Index width) { return std::to_string(height) + "x" + std::to_string(width); };
  const Index height = rows.outputs(), width = columns.outputs();
  if (height < 1 || width < 1)
    reader.reject("weight", tuple_text(weight),
                  "the dilated filter (" + area(rows.span(), columns.span()) + ") must fit in the padded input (" +
                      area(rows.padded(), columns.padded()) + ")");
  if (max_pool && std::min(height, width) < 2) reader.reject("max_pool", "True", "pooling needs 2x2 outputs, not " + area(height, width));
  for (const auto& [field, shape] : {std::pair{"input", input}, {"weight", weight}})
    if (const std::string rule = elements_rule(shape.data(), shape.size()); !rule.empty()) reader.reject(field, tuple_text(shape), rule);
  const Shape unpooled = {input[0], weight[0], height, width};
  if (const std::string rule = elements_rule(unpooled.data(), unpooled.size()); !rule.empty())
    reader.reject("padding", "(" + tuple_text(rows.padding) + ", " + tuple_text(columns.padding) + ")", rule);
  return unpooled;
}

}  // namespace

CheckedFields check_conv2d(Reader& reader, const std::vector<Reader::Value>& given) {
  enum { kInput, kWeight, kStride, kPadding, kDilation, kGroups, kDtype, kLayout, kMaxPool };
  const Shape input = reader.sizes("input", given.at(kInput), "(N, C, H, W)", Shape{0, 1, 1, 1});
  const Shape weight = reader.sizes("weight", given.at(kWeight), "(K, C/groups, R, S)", Shape{1, 1, 1, 1});
  const Pair stride = reader.pair("stride", given.at(kStride), 1);
  const Pair dilation = reader.pair("dilation", given.at(kDilation), 1);
  Axis rows{input[2], weight[2], stride[0], dilation[0]}, columns{input[3], weight[3], stride[1], dilation[1]};
  read_padding(reader, given.at(kPadding), rows, columns);
  const Index groups = reader.size("groups", given.at(kGroups), 1);
  const char* dtype = reader.dtype("dtype", given.at(kDtype));
  const char* layout = reader.one_of("layout", given.at(kLayout), {"nchw", "nhwc"});
  const bool max_pool = reader.flag("max_pool", given.at(kMaxPool));
  check_channels(reader, input, weight, groups);
  const Shape unpooled = check_extent(reader, input, weight, rows, columns, max_pool);
  return {{"input", CheckedField::kShape, input},
          {"weight", CheckedField::kShape, weight},
          {"stride", CheckedField::kShape, stride},
          {"padding", CheckedField::kPairs, {rows.padding[0], rows.padding[1], columns.padding[0], columns.padding[1]}},
          {"dilation", CheckedField::kShape, dilation},
          {"groups", CheckedField::kSize, {groups}},
          {"dtype", CheckedField::kText, {}, dtype},
          {"layout", CheckedField::kText, {}, layout},
          {"max_pool", CheckedField::kFlag, {max_pool}},
          {"_unpooled", CheckedField::kShape, unpooled}};
}

Conv2d::Conv2d(const Fields& fields) {
  Index repeated;
  op = "conv2d";
  dtype = dtype_named(fields.text("dtype"));
  fields.sizes("input", n, c, h, w);
  fields.sizes("weight", k, repeated, r, s);
  fields.sizes("stride", stride_h, stride_w);
  fields.sizes("padding", pad_top, pad_bottom, pad_left, pad_right);
  fields.sizes("dilation", dilation_h, dilation_w);
  groups = fields.size("groups");
  channels_last = fields.text("layout") == "nhwc";
  max_pool = fields.size("max_pool");
  out_h = Axis{h, r, stride_h, dilation_h, {pad_top, pad_bottom}}.outputs();
  out_w = Axis{w, s, stride_w, dilation_w, {pad_left, pad_right}}.outputs();
  flops = 2.0 * n * k * pixels() * depth();
  bytes = double(n * (input_size() + output_size()) + k * depth()) * traits(dtype).bytes;
}

void Conv2d::describe(Features& f, Index units) const {
  const Index n = std::max<Index>(this->n, 1), itemsize = traits(dtype).bytes;
  const Index pixels = this->pixels(), depth = this->depth();
  const Index group_c = this->group_c(), group_k = this->group_k();
  const Index x_bytes = n * input_size() * itemsize, w_bytes = k * depth * itemsize;
  const Index y_bytes = n * k * pixels * itemsize, all_bytes = x_bytes + w_bytes + y_bytes;
  // A dilated convolution is tiled as that many interleaved smaller ones.
  const double phases = double(dilation_h) * dilation_w;
  const Index phase_h = ceil_div(out_h, dilation_h), phase_w = ceil_div(out_w, dilation_w);
  const auto tiles = [&](Index side) { return phases * ceil_div(phase_h, side) * ceil_div(phase_w, side); };
  const auto tile_fill = [&](Index side) { return pixels / (side * side * tiles(side)); };

  describe_products(f, n * pixels, group_k, depth, groups, all_bytes, dtype, units);
  f.add("n", n), f.add("c", c), f.add("h", h), f.add("w", w), f.add("k", k), f.add("r", r), f.add("s", s);
  f.add("stride_h", stride_h), f.add("stride_w", stride_w);
  f.add("pad_h", pad_top), f.add("pad_w", pad_left), f.add("dilation", phases);
  f.add("groups", groups), f.add("nhwc", channels_last), f.add("max_pool", max_pool);
  f.add("group_c", group_c), f.add("taps", taps());
  f.add("out_h", out_h), f.add("out_w", out_w), f.add("pixels", pixels);
  f.add("input_bytes", x_bytes), f.add("weight_bytes", w_bytes), f.add("output_bytes", y_bytes);
  f.add("n_alignment", alignment(n));
  f.add("c_alignment", alignment(group_c));
  f.add("pixels_alignment", alignment(pixels));
  f.add("channel_ratio", double(group_k) / group_c);
  f.add("channel_mean", double(group_c) * group_k / (group_c + group_k));
  f.add("tiles_2", n * tiles(2)), f.add("tiles_4", n * tiles(4)), f.add("tiles_6", n * tiles(6));
  f.add("fill_2", tile_fill(2)), f.add("fill_3", tile_fill(3)), f.add("fill_4", tile_fill(4));
  f.add("fill_5", tile_fill(5)), f.add("fill_6", tile_fill(6));
  f.add("fill_6_to_4", tiles(4) / tiles(6));
  f.add("fill_5_to_4", tiles(4) / tiles(5));
  f.add("fill_5_to_6", tiles(6) / tiles(5));
  f.add("column_bytes", double(pixels) * depth * groups * itemsize);

  // A tree cannot divide, and libraries' rules turn on such products and ratios.
  const double rows = n * pixels, flops = 2 * rows * k * depth;
  f.add("image_flops", flops / n);
  f.add("image_bytes", double(all_bytes) / n);
  f.add("image_outputs", pixels * group_k);
  f.add("outputs", rows * k);
  f.add("lowered", rows * depth * groups);
  f.add("depth_to_rows", depth / rows);
  f.add("columns_to_rows", group_k / rows);
  f.add("depth_to_columns", double(depth) / group_k);
  f.add("pixels_to_n", double(pixels) / n);
  f.add("depth_to_pixels", double(depth) / pixels);
  f.add("columns_to_pixels", double(group_k) / pixels);
  f.add("area", h * w), f.add("aspect", double(h) / w);
  f.add("tap_flops", flops / taps());
  f.add("n_c", n * c), f.add("n_k", n * k);
  f.add("coverage", double(out_h) * stride_h / h);
  f.add("pixels_fill_64", fill(pixels, 64));
  f.add("c_fill_8", fill(group_c, 8));
  f.add("columns_fill_32", fill(group_k, 32));
  f.add("taps_fill_3", fill(r, 3) * fill(s, 3));
  f.add("taps_fill_2", fill(r, 2) * fill(s, 2));
  f.add("channel_alignment", alignment(group_c | group_k));
}

std::unique_ptr<Problem> read_conv2d(const Fields& fields) { return std::make_unique<Conv2d>(fields); }

}  // namespace kp
